"""`model.generate`: the model's own `generate`, on our tokens and under our edits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from causal.data.lines import Line, Track, batches
from causal.errors import CausalError, is_out_of_memory
from causal.hooks.edits import Edit
from causal.hooks.live import editing
from causal.hooks.network import Network
from causal.hooks.probe import gap
from causal.hooks.traits import probe_tokens

# Any other option may read the padding, the row's number or the batch's length.
_SAFE_IN_BATCHES = {
    "max_new_tokens", "min_new_tokens", "max_length", "do_sample", "temperature", "top_k", "top_p",
    "min_p", "typical_p", "num_beams", "num_return_sequences", "early_stopping", "length_penalty",
    "suppress_tokens", "use_cache", "cache_implementation", "return_dict_in_generate",
    "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id",
    "forced_eos_token_id", "output_attentions", "output_hidden_states",
}  # fmt: skip


def generate(
    network: Network, lines: Sequence[Line], edits: tuple[Edit, ...], options: dict[str, Any]
) -> list[list[tuple[int, ...]]]:
    """For each line, the new tokens of each returned sequence, without the end token."""
    hf, encoder = network.hf, network.current_encoder()
    if not encoder.generates or not hasattr(hf, "generate"):
        raise CausalError(f"{network.anatomy.name} does not generate text. Use model.run.")
    lengths = ("max_new_tokens", "max_length")
    defaults = hf.generation_config
    options = {k: v for k, v in options.items() if v is not None or k not in lengths}
    if (config := options.pop("generation_config", None)) is not None:
        # As options, so that the defaults below do not override it.
        options = _stated(config) | options
    if encoder.task == "seq2seq":
        lines = [_restarted(line, encoder.decoder_start, options) for line in lines]
    ends = options.get("eos_token_id", defaults.eos_token_id)
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    length = {} if "max_length" in options else {"max_new_tokens": 20, "max_length": None}
    pad = next((t for t in (defaults.pad_token_id, *ends) if t is not None), 0)
    options = {"do_sample": False, "pad_token_id": pad} | length | options
    options["return_dict_in_generate"] = False
    for line in lines:
        needed = line.lengths[-1] + options.get("max_new_tokens", 0) - 1
        if encoder.context is not None and needed > encoder.context:
            raise CausalError(
                f"Example {line.example} would run {needed} tokens, past the context length of "
                f"{encoder.context}. Lower max_new_tokens, or shorten the prompt."
            )
    settings = {name: own for name, own in (_stated(defaults) | options).items() if own is not None}
    if encoder.tokenizer is not None and settings.keys() & {"stop_strings", "token_healing"}:
        options.setdefault("tokenizer", encoder.tokenizer)
    seq2seq = encoder.task == "seq2seq"
    safe = _SAFE_IN_BATCHES | ({"forced_bos_token_id"} if seq2seq else set())
    tokens = network.batch_tokens if settings.keys() <= safe else 1
    with network.borrowed():
        pads = network.may_pad and "max_new_tokens" in options
        pads = pads and len({line.lengths[1:] for line in lines}) == 1
        if pads and not seq2seq and tokens > 1 and len({line.lengths for line in lines}) > 1:
            pads = _pads_on_the_left(network, pad)
    found: list[list[tuple[int, ...]]] = [[] for _ in lines]
    with network.loan.held(list(hf.modules())), editing(network, edits) as live:
        live.n_examples = len(lines)
        for batch in batches([line.lengths for line in lines], tokens, pads):
            live.known = [lines[index] for index in batch]
            inputs = _padded([line.tracks[0].ids for line in live.known], pad, left=not seq2seq)
            if seq2seq:
                inputs["decoder_input_ids"] = torch.tensor([x.tracks[1].ids for x in live.known])
            output = hf.generate(**{k: v.to(network.device) for k, v in inputs.items()}, **options)
            skip = inputs["decoder_input_ids" if seq2seq else "input_ids"].shape[1]
            for row, new in enumerate(output[:, skip:].tolist()):
                stop = next((i for i, token in enumerate(new) if token in ends), len(new))
                found[batch[row * len(batch) // len(output)]].append(tuple(new[:stop]))
    return found


def _stated(config: Any) -> dict[str, Any]:
    stated = config.to_diff_dict().items()
    return {name: own for name, own in stated if name[0] != "_" and name != "transformers_version"}


def _restarted(line: Line, usual: tuple[int, ...], options: dict[str, Any]) -> Line:
    """The decoder's first tokens are in the line already, so options must replace them there."""
    first, prefix = options.get("decoder_start_token_id"), line.tracks[1].ids[len(usual) :]
    start = (usual[0] if first is None else first, *usual[1:])
    if "forced_bos_token_id" in options:
        # Without a prefix, `generate` writes the forced token itself.
        forced = options["forced_bos_token_id"]
        start = (start[0], forced) if prefix and forced is not None else start[:1]
    ids = start + prefix
    return replace(line, tracks=(line.tracks[0], Track(ids, len(ids), (len(ids) - 1,))))


def _pads_on_the_left(network: Network, pad: int) -> bool:
    """Whether a padded prompt goes on as it does alone: some families count the padding."""

    def logits(rows: list[tuple[int, ...]]) -> torch.Tensor:
        inputs = {k: v.to(network.device) for k, v in _padded(rows, pad, left=True).items()}
        options = {"max_new_tokens": 2, "max_length": None, "num_beams": 1, "do_sample": False}
        output = network.hf.generate(
            **inputs, **options, num_return_sequences=1, pad_token_id=pad, eos_token_id=None,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        return torch.stack(output.logits)[:, -1]

    if ("left padding", pad) not in network.verified:
        ids = probe_tokens(network.encoder, min(10, (network.encoder.context or 12) - 2))
        try:
            with network.unhooked():
                off = gap(logits([ids, ids[5:]]), logits([ids[5:]]))
        except Exception as error:  # Whatever a model's own code raises rules padding out.
            if is_out_of_memory(error):
                raise
            off = float("inf")
        network.verified["left padding", pad] = off <= network.behaviour.slack
    return bool(network.verified["left padding", pad])


def _padded(rows: list[tuple[int, ...]], pad: int, left: bool) -> dict[str, torch.Tensor]:
    def stack(values: list[torch.Tensor], fill: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(values, True, fill, "left" if left else "right")

    ids = [torch.tensor(row) for row in rows]
    return {
        "input_ids": stack(ids, pad),
        "attention_mask": stack(list(map(torch.ones_like, ids)), 0),
    }
