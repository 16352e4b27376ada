"""Tests the sites that were found by editing them. One that fails is refused from then on."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Line
from causal.hooks.actions import Action, Program
from causal.hooks.anatomy import Point
from causal.hooks.behaviour import Comparison
from causal.hooks.changes import Changes
from causal.hooks.plumbing import first_tensor, swap_first
from causal.hooks.probe import gap, watch
from causal.hooks.traits import call_options
from causal.hooks.whole import Keep, Whole

if TYPE_CHECKING:
    from causal.hooks.network import Network


def confirm_sites(network: Network, line: Line) -> None:
    _confirm_rows(network, line)
    _confirm_branch_inputs(network, line)
    _confirm_middles(network, line)


def _confirm_rows(network: Network, line: Line) -> None:
    """A tensor must hold one example's tokens in order, then the next one's."""
    inputs = network.inputs([line], np.zeros(3, np.int64))[0] | call_options(network.hf)
    for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
        inputs[name][2, -1] = inputs[name][2, 0]
    anatomy, calls = network.anatomy, {c.module: c for c in watch(network.hf, inputs).calls}
    streams = [
        _holds_the_tokens(network, line, track, calls[stack.layers[0].module].input)
        for track, stack in enumerate(anatomy.stacks)
    ]
    for point, tap in list(anatomy.taps.items()):
        if tap.side in ("attention", "softmax") or tap.within is not None:
            continue
        call, length = calls.get(tap.module), line.lengths[point.track]
        tensor = None if call is None else call.output if tap.side == "output" else call.input
        if point.kind in ("resid_pre", "resid_post"):
            fits = streams[point.track]
        else:
            fits = tensor is not None and tensor.numel() == 3 * length * tap.heads * tap.width
        if tensor is None or not fits or gap(*tensor.reshape(3, -1)[:2]) > 0.3:
            anatomy.refuse(point, "its rows are not the tokens of a batch, in order")


def _holds_the_tokens(network: Network, line: Line, track: int, stream: Tensor | None) -> bool:
    """Some models pad their stream further, and then nothing may hang on the further rows."""
    length = line.lengths[track]
    if stream is None or len(stream) != 3 or stream.shape[1] <= length:
        return stream is not None and stream.shape[:2] == (3, length)
    # The third example differs from the others in its last token.
    if (stream[2] != stream[0]).any(-1).nonzero().flatten().tolist() != [length - 1]:
        return False

    def scramble(module: Any, args: Any, output: Any) -> Any:
        rows = first_tensor(output)
        assert rows is not None
        return swap_first(output, torch.cat([rows[:, :length], _reversed(rows[:, length:])], 1))

    comparison = Comparison(network, line)
    with Changes() as changes:
        changes.after(network.anatomy.stacks[track].layers[0].module, scramble)
        return comparison.agrees(comparison.untouched)


def _run(network: Network, line: Line, actions: list[Action]) -> None:
    rows = np.zeros(1, np.int64)
    network.forward([line], rows, Program(actions), (rows, rows))


def _confirm_branch_inputs(network: Network, line: Line) -> None:
    """With all its heads or neurons at zero, a branch gives its bias alone, at every token."""
    anatomy, ends = network.anatomy, dict[Point, Point]()
    taps = dict(anatomy.taps)
    for point in anatomy.taps:
        if point.kind in ("head", "neuron"):
            end = point._replace(kind="attn_out" if point.kind == "head" else "mlp_out")
            assert isinstance(point.layer, int)
            mlp = anatomy.stacks[point.track].layers[point.layer].mlp
            if end.kind == "mlp_out" and mlp is not None:
                taps[end] = mlp
            if end in taps:
                ends[point] = end
    kept = {point: Keep(end) for point, end in ends.items()}
    with Changes() as changes:
        changes.set(network, "anatomy", replace(anatomy, taps=taps))
        _run(network, line, [*(Whole(point, torch.zeros_like) for point in ends), *kept.values()])
    for point, keep in kept.items():
        value = keep.value[0].float()
        rounding = 8 * max(torch.finfo(keep.value.dtype).eps, 1e-7) * value.abs().max()
        if not (value - value[0]).abs().max() <= rounding:
            anatomy.refuse(
                point, f"with the likeliest tensor at zero, {keep.point.kind} still varies"
            )


def _confirm_middles(network: Network, line: Line) -> None:
    """`resid_mid` is changed in place, which must reach the skip connection as `attn_out` does."""
    anatomy = network.anatomy
    points = [p for p, tap in anatomy.taps.items() if tap.side == "shared"]
    points = [p for p in points if p._replace(kind="attn_out") in anatomy.taps]
    if not points:
        return
    moved, after = {point: Keep(point) for point in points}, _ends(network, points)
    branches = [Whole(point._replace(kind="attn_out"), _reversed) for point in points]
    _run(network, line, [*branches, *moved.values(), *after.values()])
    again = _ends(network, points)
    written = [Whole(point, lambda _, own=own: own.value) for point, own in moved.items()]  # type: ignore[misc]
    _run(network, line, [*written, *again.values()])
    for point in points:
        if end := after.get(point):
            if gap(again[point].value, end.value) > 1e-3 + 4 * torch.finfo(end.value.dtype).eps:
                anatomy.refuse(point, "an edit there would miss the skip connection")


def _ends(network: Network, points: list[Point]) -> dict[Point, Keep]:
    stacks = {"cross": "decoder"}
    ends = {p: Point(stacks.get(p.stack or "", p.stack), "resid_post", p.layer) for p in points}
    return {point: Keep(end) for point, end in ends.items() if end in network.anatomy.taps}


def _reversed(values: Tensor) -> Tensor:
    return -values.flip(-1)
