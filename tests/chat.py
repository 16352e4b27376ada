"""A tiny chat model, whose tokens are bytes and whose template does what real ones do."""

import functools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import causal
from tests.families import build

# It trims turns, drops earlier thinking, can turn thinking off, rejects one role and ignores one.
TEMPLATE = """
{%- for message in messages -%}
  {%- if message.role == 'narrator' -%}{{ raise_exception('No narrators') }}{%- endif -%}
  {%- set said = message.content | trim -%}
  {%- if message.role == 'assistant' and not loop.last -%}
    {%- set said = said.split('</think>')[-1] -%}
  {%- endif -%}
  {%- if message.role == 'tool' -%}{%- set said = said | tojson -%}{%- endif -%}
  {%- if message.role != 'aside' -%}{{ '<s>' + message.role + '\n' + said + '</s>' }}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{ '<s>assistant\n' }}{%- if enable_thinking is false -%}<think></think>{%- endif -%}
{%- endif -%}
"""


def tokenizer():
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


@functools.cache
def chat_model():
    hf = build("llama", vocab_size=259, max_position_embeddings=256)
    return causal.load(hf, tokenizer=tokenizer())


def said(*turns):
    """Messages, from roles and contents in turn."""
    return [{"role": r, "content": c} for r, c in zip(turns[::2], turns[1::2], strict=True)]
