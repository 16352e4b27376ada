"""Tiny random models of many families, and seeded prompts for them."""

import functools
import random

import pytest
import torch
import transformers as tf

import causal

VOCAB, WIDTH, LAYERS, HEADS = 61, 32, 3, 4
_COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = _COMMON | {
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
}
_WIDE = _SIZES | {"intermediate_size": 48}
_GROUPED = _WIDE | {"num_key_value_heads": 2}
_T5 = _COMMON | {"d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": LAYERS, "num_heads": HEADS}
_BART = _COMMON | {"d_model": WIDTH, "max_position_embeddings": 64}
for _stack in ("encoder", "decoder"):
    _BART |= {f"{_stack}_layers": 2, f"{_stack}_attention_heads": 4, f"{_stack}_ffn_dim": 48}

# Those with hand-written hooks in `reference.py`.
DECODERS = {
    "gpt2": ("GPT2LMHeadModel", _SIZES),
    "llama": ("LlamaForCausalLM", _GROUPED),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED | {"head_dim": 16}),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 4}),
    "gemma2": (
        "Gemma2ForCausalLM",
        _GROUPED
        | {"head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 8}
        | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    ),
    "phi3": ("Phi3ForCausalLM", _GROUPED),
    "olmo2": ("Olmo2ForCausalLM", _GROUPED),
    "neox": ("GPTNeoXForCausalLM", _WIDE),
    "neox-sequential": ("GPTNeoXForCausalLM", _WIDE | {"use_parallel_residual": False}),
    "opt": ("OPTForCausalLM", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": WIDTH}),
}
MORE_DECODERS = {
    "gptj": ("GPTJForCausalLM", _SIZES | {"rotary_dim": 4}),
    "gpt-neo": ("GPTNeoForCausalLM", _SIZES | {"attention_types": [[["global"], LAYERS]]}),
    "bloom": ("BloomForCausalLM", _COMMON | {"hidden_size": WIDTH, "n_layer": 3, "n_head": 4}),
    "granite": (
        "GraniteForCausalLM",
        _GROUPED | {"residual_multiplier": 0.3, "logits_scaling": 2.0},
    ),
    "cohere": ("CohereForCausalLM", _GROUPED | {"logit_scale": 0.5}),
    "mixtral": ("MixtralForCausalLM", _GROUPED | {"num_local_experts": 4}),
    "gemma3": ("Gemma3ForCausalLM", _GROUPED | {"head_dim": 8, "sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", _GROUPED),
    "phi": ("PhiForCausalLM", _WIDE),
    "stablelm": ("StableLmForCausalLM", _GROUPED),
    "starcoder2": ("Starcoder2ForCausalLM", _GROUPED),
    "gpt-oss": (
        "GptOssForCausalLM",
        _GROUPED | {"head_dim": 8, "num_local_experts": 4, "sliding_window": 4},
    ),
}
OTHERS = {
    "bert": ("BertForSequenceClassification", _WIDE),
    "roberta": ("RobertaForSequenceClassification", _WIDE),
    "distilbert": ("DistilBertForSequenceClassification", _SIZES | {"hidden_dim": 48}),
    "gpt2-classifier": ("GPT2ForSequenceClassification", _SIZES),
    "t5": ("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 0}),
    "bart": ("BartForConditionalGeneration", _BART),
}
FAMILIES = DECODERS | MORE_DECODERS | OTHERS


def build(family, seed=0, **changes):
    """Gains and biases are random too, and weights large enough for every part to matter."""
    name, options = FAMILIES[family]
    cls = getattr(tf, name)
    torch.manual_seed(seed)
    hf = cls(cls.config_class(**options | changes)).eval()
    with torch.no_grad():
        for parameter in hf.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(0, 0.2)
    return hf


@functools.cache
def tiny(family):
    """Shared between tests, so never change it."""
    return causal.load(build(family))


def tokens(length, seed=0):
    return random.Random(seed).sample(range(3, VOCAB), length)


def random_pairs(lengths=(7, 5, 9), seed=0, answer_lengths=(1, 1), classes=False):
    """Twins of equal length that share a prefix of random length."""
    draw = random.Random(seed)
    clean = [tokens(length, draw.random()) for length in lengths]
    corrupt = []
    for ids in clean:
        at = draw.randrange(len(ids) - 1)
        corrupt.append([*ids[:at], 3 + (ids[at] + 7) % (VOCAB - 3), *ids[at + 1 :]])
    if classes:
        return causal.Pairs(clean, corrupt, 0, 1)
    drawn = [tokens(sum(answer_lengths), draw.random()) for _ in lengths]
    answers, foils = (
        [ids[: answer_lengths[0]] for ids in drawn],
        [ids[answer_lengths[0] :] for ids in drawn],
    )
    return causal.Pairs(clean, corrupt, answers, foils)


def pairs_for(family, **options):
    return random_pairs(classes=tiny(family).encoder.task == "classifier", **options)


def quick_first(families):
    """As parameters. The quick tests take one family per kind of block, and the slow the rest."""
    quick = ("gpt2", "llama", "gemma2", "olmo2", "neox", "gptj", "mixtral", "bert", "bart")
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in families]
