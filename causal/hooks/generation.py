"""`model.generate`: the model's own `generate`, on our tokens and under our edits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from causal.data.lines import Line, batches
from causal.errors import CausalError
from causal.hooks.attention import our_backend
from causal.hooks.edits import Edit
from causal.hooks.live import editing
from causal.hooks.network import Network
from causal.hooks.plumbing import frozen

# These read the padded ids or their length, so they would make a result depend on its batch.
_SEE_PADDING = (
    "repetition_penalty", "no_repeat_ngram_size", "min_length", "logits_processor",
    "encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "stopping_criteria",
)  # fmt: skip


def generate(
    network: Network, lines: Sequence[Line], edits: tuple[Edit, ...], options: dict[str, Any]
) -> list[list[tuple[int, ...]]]:
    """For each line, the new tokens of each returned sequence, without the end token."""
    hf, encoder = network.hf, network.encoder
    if not encoder.generates:
        raise CausalError(f"{network.anatomy.name} does not generate text. Use model.run.")
    defaults, options = hf.generation_config, dict(options)
    if (config := options.pop("generation_config", None)) is not None:
        # As options, so that the defaults below do not override it.
        stated = config.to_diff_dict().items()
        options = {k: v for k, v in stated if k[0] != "_" and k != "transformers_version"} | options
    ends = options.get("eos_token_id", defaults.eos_token_id)
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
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
    with network.borrowed():
        pads = network.may_pad and "max_new_tokens" in options
    settings = (options.get(name, getattr(defaults, name, None)) for name in _SEE_PADDING)
    pads = pads and all(value in (None, 0, 1.0) for value in settings)
    seq2seq = encoder.task == "seq2seq"
    pads = pads and len({line.lengths[1:] for line in lines}) == 1
    found: list[list[tuple[int, ...]]] = [[] for _ in lines]
    modules = list(hf.modules())
    with network.loan.lock, frozen(modules), our_backend(modules), editing(network, edits) as live:
        live.n_examples = len(lines)
        for batch in batches([line.lengths for line in lines], network.batch_tokens, pads):
            live.known = [lines[index] for index in batch]
            inputs = _padded([line.tracks[0].ids for line in live.known], pad, left=not seq2seq)
            if seq2seq:
                inputs["decoder_input_ids"] = torch.tensor([x.tracks[1].ids for x in live.known])
            output = hf.generate(**{k: v.to(network.device) for k, v in inputs.items()}, **options)
            skip = inputs["decoder_input_ids" if seq2seq else "input_ids"].shape[1]
            for row, tokens in enumerate(output[:, skip:].tolist()):
                stop = next((i for i, token in enumerate(tokens) if token in ends), len(tokens))
                found[batch[row * len(batch) // len(output)]].append(tuple(tokens[:stop]))
    return found


def _padded(rows: list[tuple[int, ...]], pad: int, left: bool) -> dict[str, torch.Tensor]:
    def stack(values: list[torch.Tensor], fill: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(values, True, fill, "left" if left else "right")

    ids = [torch.tensor(row) for row in rows]
    return {
        "input_ids": stack(ids, pad),
        "attention_mask": stack(list(map(torch.ones_like, ids)), 0),
    }
