"""`model.generate`: the model's own `generate`, on our tokens and under our edits.

`hooked` holds the Hugging Face model, `hf`, and the `encoder` that tokenises for it. A
`TokenSequence` is one tokenised prompt, and its last input is the decoder's. While the model is
*borrowed*, it is locked and in eval mode. `GenerationOptions` holds the `arguments` that go to
`generate`, the `settings` that result from those and the model's defaults, and the end tokens,
`ends`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from causal.data.batches import BatchSize, in_batches
from causal.data.sequences import TokenSequence
from causal.hooks.decoding.compiled.steps import compiling_generate
from causal.hooks.edits import Edit
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.runtime.edit_context import editing
from causal.hooks.runtime.generation_options import GenerationOptions
from causal.hooks.runtime.hooked_model import HookedModel


def generate(
    hooked: HookedModel,
    seqs: Sequence[TokenSequence],
    edits: tuple[Edit, ...],
    generate_options: dict[str, Any],
) -> list[str | list[int]]:
    """Returns the continuations of each prompt in turn, without their end tokens."""
    from transformers import GenerationMixin

    options = GenerationOptions(hooked, generate_options)
    encoder = hooked.encoder
    # This sets an encoder-decoder's start tokens, and refuses a prompt that would grow too long.
    seqs = options.started(hooked, seqs)
    reads_text = options.settings.keys() & {"stop_strings", "token_healing"}
    if reads_text and encoder.tokenizer is not None:
        options.arguments.setdefault("tokenizer", encoder.tokenizer)
    # Short trials show whether a prompt gets the same text in a batch, and with padding, as alone.
    with hooked.borrowed():
        may_batch = len(seqs) > 1 and options.may_batch(hooked) and options.keeps_rows_apart(hooked)
        may_pad = may_batch and options.may_pad(hooked, seqs)
        batch_size = BatchSize(hooked.batch_tokens if may_batch else 1)

    def continue_batch(batch: list[int]) -> list[tuple[int, list[int]]]:
        """Returns the index of a prompt and its new tokens, for each sequence that is returned."""
        # `editor` and `model_generate` are set below. The editor needs the sequences for their
        # named spans, which token ids do not show.
        editor.known_seqs = [seqs[index] for index in batch]
        inputs = options.inputs(hooked, editor.known_seqs)
        prompt_ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        assert prompt_ids is not None
        compiling = compiling_generate(hooked, editor) if options.compile else nullcontext()
        with Changes() as changes, compiling:
            # Options that read the prompt's tokens, such as a ban on repeats, must not see padding.
            options.hide_padding(changes, hooked)
            output_ids = model_generate(**inputs, **options.arguments)
        rows = output_ids[:, prompt_ids.shape[1] :].tolist()
        # With `num_return_sequences`, each prompt has several rows in turn.
        rows_per_prompt = len(rows) // len(batch)
        return [(batch[row // rows_per_prompt], new_ids) for row, new_ids in enumerate(rows)]

    by_prompt: list[list[str | list[int]]] = [[] for _ in seqs]
    # The lock keeps other threads out. `editing` hooks the model as `model.edit` does.
    with hooked.lock.held(list(hooked.hf.modules())), editing(hooked, edits) as editor:
        editor.n_examples = len(seqs)  # Otherwise the editor would take one batch for all examples.
        model_generate = hooked.hf.generate
        if encoder.medium:  # The model's encoder reads an image or a sound.
            # A speech model's own `generate` cuts the sound up, and hides its first tokens. So
            # transformers' general one is used, wrapped by the editor so that the edits apply.
            model_generate = partial(editor.generate, partial(GenerationMixin.generate, hooked.hf))
        groups = [[seq] for seq in seqs]  # A batch never splits a group.
        for index, new_ids in in_batches(groups, batch_size, may_pad, continue_batch):
            prompt = seqs[index].inputs[-1].ids
            written = _up_to_the_end(new_ids, options)
            text = encoder.continuation(prompt, written, options.skip_special_tokens)
            by_prompt[index].append(text)
    return [text for texts in by_prompt for text in texts]


def _up_to_the_end(new: list[int], options: GenerationOptions) -> tuple[int, ...]:
    """Returns the new tokens without the end token and any padding."""
    tokens = list(itertools.takewhile(lambda token: token not in options.ends, new))
    # A sample that stops before the others is padded, with no end token before the padding.
    stops = options.settings.keys() & {"stop_strings", "stopping_criteria"}
    if stops and options.settings.get("num_return_sequences", 1) > 1:
        while tokens and tokens[-1] == options.arguments["pad_token_id"]:
            tokens.pop()
    return tuple(tokens)
