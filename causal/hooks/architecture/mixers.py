"""Token mixers other than softmax attention: linear attention, convolutions, state-space layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.architecture.dataflow import Summand
from causal.hooks.architecture.forward_trace import ModuleCall, unsilenced
from causal.hooks.architecture.hook_points import Location, Mixer
from causal.hooks.architecture.traced_block import TracedBlock
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.operations import intercept
from causal.hooks.lowlevel.tensors import first_tensor, swap_first

# How many tensors with an axis of heads are tried in a block. A gate may come after the real one.
_TRIES = 4


def non_mixing(
    model: nn.Module, inputs: dict[str, Any], blocks: Sequence[TracedBlock]
) -> list[TracedBlock]:
    """The blocks whose last row of output stays as it was when their other rows change."""
    found: list[TracedBlock] = []

    def scramble(block: TracedBlock, module: nn.Module, args: Any, kwargs: Any) -> Any:
        given = first_tensor((args, kwargs))
        assert given is not None and block.call.input is not None
        stream = block.call.input.to(given, copy=True)
        stream[..., :-1, :] = -stream[..., :-1, :].flip(-1)
        return swap_first((args, kwargs), stream)

    def compare(block: TracedBlock, module: nn.Module, args: Any, output: Any) -> None:
        now, before, stream = (
            torch.as_tensor(tensor)[..., -1, :].cpu()
            for tensor in (first_tensor(output), block.call.output, block.call.input)
        )
        # Routing to experts regroups rows, which moves the last bits.
        rounding = max(4 * torch.finfo(now.dtype).eps, 1e-4)
        if (now - before).float().norm() <= rounding * (before - stream).float().norm():
            found.append(block)

    # A mixer whose weights are all zero is still a mixer.
    doubtful = [
        block
        for block in blocks
        if not block.layer.attends
        and len(block.flow.branches) == 1
        and not any(isinstance(module, nn.Conv1d) for module in block.call.module.modules())
    ]
    with Changes() as changes, torch.no_grad():
        for block in doubtful:
            changes.before(block.call.module, partial(scramble, block))
            changes.after(block.call.module, partial(compare, block))
        if doubtful:
            model(**inputs)
    return found


def mixers_in(block: TracedBlock, branch: Summand) -> list[Mixer]:
    """For each term of the branch that does not attend, the module that holds all its products."""
    found = []
    for term in block.flow.terms(branch):
        times = [node.time for node in block.flow.upstream(term.node) if node.product]
        holders = (call for call in block.inner if call.only_call and all(map(call.spans, times)))
        holder = next((call for call in holders if not call.spans(branch.total.time)), None)
        if holder is not None and not block.attends_in(term.node):
            inside = [c for c in block.linears if c.inside(holder) and block.row_per_token(c.input)]
            found.append(Mixer(holder.module, holder.end, tuple(call.module for call in inside)))
    return found


def falls_silent(clean: Tensor | None, silenced: Tensor | None, queries: int, heads: int) -> bool:
    """Whether a layer's input is the heads side by side, given it with heads `unsilenced`."""
    if (
        clean is None
        or silenced is None
        or clean.shape[-1] % heads
        or silenced.shape != clean.shape
    ):
        return False
    width = clean.shape[-1] // heads
    live, heard = (
        t.cpu().reshape(-1, queries, heads, width).any(-1).any(0) for t in (clean, silenced)
    )
    # A head that has been pruned to zero is silent either way.
    expected = unsilenced(queries, heads) & live.any(0)
    return not (heard & ~expected).any() and bool((heard.any(0) == expected.any(0)).all())


def find_heads(model: nn.Module, inputs: dict[str, Any], blocks: Sequence[TracedBlock]) -> None:
    """Where attention did not show them: a tensor `[token, head, unit]` before the projection."""
    waiting = {}
    for block in blocks:
        if block.mixer is not None and block.point("head") not in block.arch.locations:
            waiting[block] = _candidates(block, block.mixer)
            if not block.layer.attends and not waiting[block]:
                block.lacks(["head"], "its token mixer has no heads")
            elif not block.layer.attends:
                block.missing("head", "no linear layer reads its mixer's heads side by side")
    for attempt in range(_TRIES):
        trials = {b: found[attempt] for b, found in waiting.items() if attempt < len(found)}
        with Changes() as changes, torch.no_grad():
            for block, (out, heads, place) in trials.items():
                assert place.operation is not None
                intercept(changes, place.module, place.operation, _silence)
                changes.before(out.module, partial(_confirm, block, out, heads))
            if trials:
                model(**inputs)
        waiting = {b: c for b, c in waiting.items() if b.point("head") not in b.arch.locations}


def _candidates(block: TracedBlock, mixer: Summand) -> list[tuple[ModuleCall, int, Location]]:
    """The projection, a number of heads and where to silence them; the finest and latest first."""
    linears = block.linears_behind(mixer.node)
    if not linears or (out := linears[-1]).entering is None or not block.row_per_token(out.input):
        return []
    found, width = [], out.entering.shape[-1]
    for node in block.flow.upstream(out.entering):
        *tokens, heads, units = (0, 0, *node.operand_shape)[2 * (len(node.operand_shape) > 2) :]
        if heads * units == width and min(heads, units) > 1 and block.per_token((*tokens, width)):
            found.append((heads, node))
    found.sort(key=lambda pair: (-pair[0], -pair[1].time))
    places = ((heads, block.at_operation(node, 0, width)) for heads, node in found[:_TRIES])
    return [(out, heads, place) for heads, place in places if place is not None]


def _silence(tensor: Any) -> Tensor | None:
    if not isinstance(tensor, Tensor):
        return None
    return tensor * unsilenced(*tensor.shape[-3:-1]).to(tensor)[..., None]


def _confirm(block: TracedBlock, out: ModuleCall, heads: int, _: Any, *given: Any) -> None:
    if out.input is not None and falls_silent(
        out.input, first_tensor(given), block.tokens[-1], heads
    ):
        width = out.input.shape[-1] // heads
        block.found("head", Location(out.module, "input", out.start, width, heads))
