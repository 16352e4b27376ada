"""Finds where, on one model, a TransformerLens hook name is not the tensor of its usual site."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from causal.hooks.architecture.forward_trace import Trace, same
from causal.hooks.architecture.hook_points import Architecture, HookPoint, Location

_NORMS = {"attn_in": "ln1.hook_out", "mlp_in": "ln2.hook_out"}


def misnamed(arch: Architecture, trace: Trace) -> Iterator[tuple[tuple[HookPoint, str], str]]:
    for point, location in arch.locations.items():
        if point.kind in ("q", "k", "v") and not _is_projected(trace, location, point.kind):
            reason = "it comes before a rotation, norm or scale, and the site after it"
            hint = f" (where they rotate, use hook_rot_{point.kind})" * (point.kind != "v")
            yield (point, f"attn.hook_{point.kind}"), reason + hint
        if point.kind == "resid_mid" and location.side == "output":
            reason = "in a post-norm block the bridge puts it on the other side of the norm"
            yield (point, "hook_resid_mid"), reason
            yield (point._replace(kind="attn_out"), "hook_attn_out"), reason
        if point.kind in _NORMS and arch.layer_of(point).branches[point.kind].norm is None:
            yield (point, _NORMS[point.kind]), "no norm of its own comes before this branch"
        if point.kind == "embed" and not _enters_as_it_is(arch, trace, location):
            reason = "the embedding is scaled or normalised before the first block"
            yield (point, "hook_embed"), reason
            yield (point, "embed.hook_out"), reason


def _is_projected(trace: Trace, location: Location, kind: str) -> bool:
    """Whether attention gets the very numbers that a linear layer gave.

    Half precision has so few numbers that single ones match by chance.
    So each unit of the first head must match one output of the layer at every token.
    """
    use = next(use for use in trace.attention_uses if use.module is location.module)
    units = use.tensors[kind][0, 0]
    owner = next(call for call in trace.calls if call.module is location.module)
    outputs = (call.output for call in trace.calls if call.inside(owner) and call.linear)
    return any(
        torch.isin(_digests(units), _digests(output.reshape(len(units), -1))).all()
        for output in outputs
        if output is not None and output.numel() % len(units) == 0
    )


def _digests(values: Tensor) -> Tensor:
    """A whole number for each column of `[token, column]`, which tells columns apart."""
    # Adding zero gives both zeros the same bits.
    bits = (values.float() + 0.0).view(torch.int32).long()
    weights = torch.randint(1 << 20, (len(bits), 1), generator=torch.Generator().manual_seed(0))
    return (bits * weights).sum(0)


def _enters_as_it_is(arch: Architecture, trace: Trace, location: Location) -> bool:
    """Whether the first block gets the embedding, with at most positions added."""
    block = next(call for call in trace.calls if call.module is arch.layers[0].module)
    earlier = [call for call in trace.calls if call.end < block.start]
    embedded = next((call.output for call in earlier if call.module is location.module), None)
    if embedded is None:
        return False
    others = [c.output for c in earlier if c.output is not None and c.module is not location.module]
    sums = (
        embedded + other.view_as(embedded) for other in others if other.numel() == embedded.numel()
    )
    return any(same(total, block.input) for total in (embedded, *sums))
