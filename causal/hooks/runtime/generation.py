"""`model.generate`: the model's own `generate`, on our tokens and under our edits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from causal.data.batches import BatchSize, in_batches
from causal.data.sequences import StackInput, TokenSequence
from causal.errors import CausalError, attempt
from causal.hooks.architecture.config import probe_tokens
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.edits import Edit
from causal.hooks.runtime.edit_context import editing
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.inputs import media_arguments

# Any other option may read the padding, the row's number or the batch's length.
_SAFE_IN_BATCHES = {
    "max_new_tokens", "min_new_tokens", "max_length", "do_sample", "temperature", "top_k", "top_p",
    "min_p", "typical_p", "num_beams", "num_return_sequences", "early_stopping", "length_penalty",
    "suppress_tokens", "use_cache", "cache_implementation", "return_dict_in_generate",
    "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id",
    "forced_eos_token_id", "output_attentions", "output_hidden_states",
}  # fmt: skip


def generate(
    hooked: HookedModel,
    seqs: Sequence[TokenSequence],
    edits: tuple[Edit, ...],
    options: dict[str, Any],
) -> list[list[tuple[int, ...]]]:
    """For each prompt, the new tokens of each returned sequence, without the end token."""
    from transformers import GenerationMixin

    hf, encoder = hooked.hf, hooked.current_encoder()
    if not encoder.generates or not hasattr(hf, "generate"):
        raise CausalError(f"{hooked.arch.name} does not generate text. Use model.run.")
    lengths = ("max_new_tokens", "max_length")
    defaults = hf.generation_config
    options = {k: v for k, v in options.items() if v is not None or k not in lengths}
    if (config := options.pop("generation_config", None)) is not None:
        # As options, so that the defaults below do not override it.
        options = _stated(config) | options
    if encoder.task == "seq2seq":
        seqs = [_restarted(seq, encoder.decoder_start, options) for seq in seqs]
    ends = options.get("eos_token_id", defaults.eos_token_id)
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    length = {} if "max_length" in options else {"max_new_tokens": 20, "max_length": None}
    pad = next((t for t in (defaults.pad_token_id, *ends) if t is not None), 0)
    options = {"do_sample": False, "pad_token_id": pad} | length | options
    options["return_dict_in_generate"] = False
    for seq in seqs:
        needed = seq.lengths[-1] + options.get("max_new_tokens", 0) - 1
        if encoder.context is not None and needed > encoder.context:
            raise CausalError(
                f"Example {seq.example} would run {needed} tokens, past the context length of "
                f"{encoder.context}. Lower max_new_tokens, or shorten the prompt."
            )
    settings = {name: v for name, v in (_stated(defaults) | options).items() if v is not None}
    if encoder.tokenizer is not None and settings.keys() & {"stop_strings", "token_healing"}:
        options.setdefault("tokenizer", encoder.tokenizer)
    seq2seq = encoder.task == "seq2seq"
    safe = _SAFE_IN_BATCHES | ({"forced_bos_token_id"} if seq2seq else set())
    tokens = hooked.batch_tokens if settings.keys() <= safe and not hooked.int8_layers else 1
    with hooked.borrowed():
        pads = hooked.may_pad and "max_new_tokens" in options
        pads = pads and seqs[0].media is None and len({seq.lengths[1:] for seq in seqs}) == 1
        if pads and not seq2seq and tokens > 1 and len({seq.lengths for seq in seqs}) > 1:
            pads = _pads_on_the_left(hooked, pad)

    def continuations(batch: list[int]) -> list[tuple[int, list[int]]]:
        editor.known = [seqs[index] for index in batch]
        inputs = _padded([seq.inputs[0].ids for seq in editor.known], pad, left=not seq2seq)
        media = [seq.media for seq in editor.known if seq.media is not None]
        inputs = {} if encoder.medium else inputs
        inputs |= media_arguments(media, editor.known[0].lengths[0], hf.dtype, hooked.device)
        if seq2seq:
            inputs["decoder_input_ids"] = torch.tensor([x.inputs[1].ids for x in editor.known])
        output = run(**{k: v.to(hooked.device) for k, v in inputs.items()}, **options)
        rows = output[:, inputs["decoder_input_ids" if seq2seq else "input_ids"].shape[1] :]
        return [(batch[i * len(batch) // len(rows)], new) for i, new in enumerate(rows.tolist())]

    found: list[list[tuple[int, ...]]] = [[] for _ in seqs]
    with hooked.lock.held(list(hf.modules())), editing(hooked, edits) as editor:
        # A speech model's own `generate` cuts the sound up, and hides its first tokens.
        run = (
            partial(editor.generate, partial(GenerationMixin.generate, hf))
            if encoder.medium
            else hf.generate
        )
        editor.n_examples, groups = len(seqs), [[seq] for seq in seqs]
        for index, new in in_batches(groups, BatchSize(tokens), pads, continuations):
            found[index].append(tuple(itertools.takewhile(lambda token: token not in ends, new)))
    return found


def _stated(config: Any) -> dict[str, Any]:
    stated = config.to_diff_dict().items()
    return {
        name: value for name, value in stated if name[0] != "_" and name != "transformers_version"
    }


def _restarted(
    seq: TokenSequence, usual: tuple[int, ...], options: dict[str, Any]
) -> TokenSequence:
    """The decoder's first tokens are in the sequence already, so options must replace them."""
    first, prefix = options.get("decoder_start_token_id"), seq.inputs[1].ids[len(usual) :]
    start = (usual[0] if first is None else first, *usual[1:])
    if "forced_bos_token_id" in options:
        # Without a prefix, `generate` writes the forced token itself.
        forced = options["forced_bos_token_id"]
        start = (start[0], forced) if prefix and forced is not None else start[:1]
    ids = start + prefix
    return replace(seq, inputs=(seq.inputs[0], StackInput(ids, len(ids), (len(ids) - 1,))))


def _pads_on_the_left(hooked: HookedModel, pad: int) -> bool:
    """Whether a padded prompt goes on as it does alone: some families count the padding."""

    def logits(rows: list[tuple[int, ...]]) -> torch.Tensor:
        inputs = {k: v.to(hooked.device) for k, v in _padded(rows, pad, left=True).items()}
        options = {"max_new_tokens": 2, "max_length": None, "num_beams": 1, "do_sample": False}
        output = hooked.hf.generate(
            **inputs, **options, num_return_sequences=1, pad_token_id=pad, eos_token_id=None,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        return torch.stack(output.logits)[:, -1]

    if ("left padding", pad) not in hooked.verified:
        ids = probe_tokens(hooked.encoder, min(10, (hooked.encoder.context or 12) - 2))
        with hooked.unhooked():
            off = attempt(lambda: relative_error(logits([ids, ids[5:]]), logits([ids[5:]])))
        agrees = isinstance(off, float) and off <= hooked.capabilities.slack
        hooked.verified["left padding", pad] = agrees
    return bool(hooked.verified["left padding", pad])


def _padded(rows: list[tuple[int, ...]], pad: int, left: bool) -> dict[str, torch.Tensor]:
    def stack(values: list[torch.Tensor], fill: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(values, True, fill, "left" if left else "right")

    ids = [torch.tensor(row) for row in rows]
    return {
        "input_ids": stack(ids, pad),
        "attention_mask": stack(list(map(torch.ones_like, ids)), 0),
    }
