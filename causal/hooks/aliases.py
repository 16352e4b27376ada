"""Finds where, on one model, a TransformerLens hook name is not the tensor of its usual site."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from causal.hooks.anatomy import Anatomy, Point, Tap
from causal.hooks.probe import Trace, same


def misnamed(anatomy: Anatomy, trace: Trace) -> Iterator[tuple[tuple[Point, str], str]]:
    for point, tap in anatomy.taps.items():
        if point.kind in ("q", "k", "v") and not _is_projected(trace, tap, point.kind):
            reason = "it comes before a rotation, norm or scale, and the site after it"
            hint = f" (where they rotate, use hook_rot_{point.kind})" * (point.kind != "v")
            yield (point, f"attn.hook_{point.kind}"), reason + hint
        if point.kind == "resid_mid" and tap.side == "output":
            reason = "in a post-norm block the bridge puts it on the other side of the norm"
            yield (point, "hook_resid_mid"), reason
            yield (point._replace(kind="attn_out"), "hook_attn_out"), reason
        if point.kind == "embed" and not _enters_as_it_is(anatomy, trace, tap):
            reason = "the embedding is scaled or normalised before the first block"
            yield (point, "hook_embed"), reason
            yield (point, "embed.hook_out"), reason


def _is_projected(trace: Trace, tap: Tap, kind: str) -> bool:
    """Whether attention gets the very numbers that a linear layer gave."""
    last = next(own for own in trace.mixings if own.module is tap.module).tensors[kind][0, 0, -1]
    owner = next(call for call in trace.calls if call.module is tap.module)
    outputs = [call.output for call in trace.calls if call.inside(owner) and call.linear]
    return any(own is not None and torch.isin(last.float(), own.float()).all() for own in outputs)


def _enters_as_it_is(anatomy: Anatomy, trace: Trace, tap: Tap) -> bool:
    """Whether the first block gets the embedding, with at most positions added."""
    block = next(call for call in trace.calls if call.module is anatomy.layers[0].module)
    earlier = [call for call in trace.calls if call.end < block.start]
    embedded = next((call.output for call in earlier if call.module is tap.module), None)
    if embedded is None:
        return False
    others = [c.output for c in earlier if c.output is not None and c.module is not tap.module]
    sums = (embedded + own.view_as(embedded) for own in others if own.numel() == embedded.numel())
    return any(same(own, block.input) for own in (embedded, *sums))
