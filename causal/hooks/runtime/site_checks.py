"""Tests the sites that were found by editing them. One that fails is refused from then on."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.sequences import TokenSequence
from causal.hooks.architecture.forward_trace import relative_error, trace_forward
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action, Program
from causal.hooks.interventions.batch_actions import Capture, Transform
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import first_tensor, swap_first
from causal.hooks.runtime.forward import ForwardRunner
from causal.hooks.runtime.model_checks import Comparison


def confirm_sites(hooked: ForwardRunner, seq: TokenSequence) -> None:
    _confirm_rows(hooked, seq)
    _confirm_branch_inputs(hooked, seq)
    _confirm_middles(hooked, seq)


def _confirm_rows(hooked: ForwardRunner, seq: TokenSequence) -> None:
    """A tensor must hold one example's tokens in order, then the next one's."""
    inputs = hooked.probe_inputs(copies=3)
    for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
        inputs[name][2, -1] = inputs[name][2, 0]
    arch, calls = hooked.arch, {c.module: c for c in trace_forward(hooked.hf, inputs).calls}
    streams = [
        _holds_the_tokens(hooked, seq, input_index, calls[stack.layers[0].module].input)
        for input_index, stack in enumerate(arch.stacks)
    ]
    for point, location in list(arch.locations.items()):
        if location.side in ("attention", "softmax") or location.within is not None:
            continue
        call, length = calls.get(location.module), seq.lengths[point.input_index]
        tensor = None if call is None else call.output if location.side == "output" else call.input
        if point.kind in ("resid_pre", "resid_post"):
            fits = streams[point.input_index]
        else:
            fits = (
                tensor is not None
                and tensor.numel() == 3 * length * location.heads * location.width
            )
        if tensor is None or not fits or relative_error(*tensor.reshape(3, -1)[:2]) > 0.3:
            arch.refuse(point, "its rows are not the tokens of a batch, in order")


def _holds_the_tokens(
    hooked: ForwardRunner, seq: TokenSequence, input_index: int, stream: Tensor | None
) -> bool:
    """Some models pad their stream further, and then nothing may hang on the further rows."""
    length = seq.lengths[input_index]
    if stream is None or len(stream) != 3 or stream.shape[1] <= length:
        return stream is not None and stream.shape[:2] == (3, length)
    # The third example differs from the others in its last token.
    if (stream[2] != stream[0]).any(-1).nonzero().flatten().tolist() != [length - 1]:
        return False

    def scramble(module: Any, args: Any, output: Any) -> Any:
        rows = first_tensor(output)
        assert rows is not None
        return swap_first(output, torch.cat([rows[:, :length], _reversed(rows[:, length:])], 1))

    comparison = Comparison(hooked, seq)
    with Changes() as changes:
        changes.after(hooked.arch.stacks[input_index].layers[0].module, scramble)
        return comparison.agrees(comparison.untouched)


def _run(hooked: ForwardRunner, seq: TokenSequence, actions: list[Action]) -> None:
    rows = np.zeros(1, np.int64)
    hooked.forward([seq], rows, Program(actions), (rows, rows))


def _confirm_branch_inputs(hooked: ForwardRunner, seq: TokenSequence) -> None:
    """With all its heads or neurons at zero, a branch gives its bias alone, at every token."""
    arch, ends = hooked.arch, dict[HookPoint, HookPoint]()
    locations = dict(arch.locations)
    for point in arch.locations:
        if point.kind in ("head", "neuron"):
            end = point._replace(kind="attn_out" if point.kind == "head" else "mlp_out")
            assert isinstance(point.layer, int)
            mlp = arch.stacks[point.input_index].layers[point.layer].mlp
            if end.kind == "mlp_out" and mlp is not None:
                locations[end] = mlp
            if end in locations:
                ends[point] = end
    kept = {point: Capture(end) for point, end in ends.items()}
    with Changes() as changes:
        changes.set(hooked, "arch", replace(arch, locations=locations))
        _run(hooked, seq, [*(Transform(point, torch.zeros_like) for point in ends), *kept.values()])
    for point, keep in kept.items():
        value = keep.value[0].float()
        rounding = 8 * max(torch.finfo(keep.value.dtype).eps, 1e-7) * value.abs().max()
        if not (value - value[0]).abs().max() <= rounding:
            arch.refuse(point, f"with the likeliest tensor at zero, {keep.point.kind} still varies")


def _confirm_middles(hooked: ForwardRunner, seq: TokenSequence) -> None:
    """`resid_mid` is changed in place, which must reach the skip connection as `attn_out` does."""
    arch = hooked.arch
    points = [p for p, location in arch.locations.items() if location.side == "shared"]
    points = [p for p in points if p._replace(kind="attn_out") in arch.locations]
    if not points:
        return
    moved, after = {point: Capture(point) for point in points}, _ends(hooked, points)
    branches = [Transform(point._replace(kind="attn_out"), _reversed) for point in points]
    _run(hooked, seq, [*branches, *moved.values(), *after.values()])
    again = _ends(hooked, points)
    written = [Transform(p, partial(lambda new, _: new, c.value)) for p, c in moved.items()]
    _run(hooked, seq, [*written, *again.values()])
    for point in points:
        if end := after.get(point):
            if (
                relative_error(again[point].value, end.value)
                > 1e-3 + 4 * torch.finfo(end.value.dtype).eps
            ):
                arch.refuse(point, "an edit there would miss the skip connection")


def _ends(hooked: ForwardRunner, points: list[HookPoint]) -> dict[HookPoint, Capture]:
    stacks = {"cross": "decoder"}
    ends = {p: HookPoint(stacks.get(p.stack or "", p.stack), "resid_post", p.layer) for p in points}
    return {point: Capture(end) for point, end in ends.items() if end in hooked.arch.locations}


def _reversed(values: Tensor) -> Tensor:
    return -values.flip(-1)
