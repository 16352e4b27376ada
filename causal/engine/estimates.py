"""First-order estimates of every cell of a sweep, from gradients (AtP*, Kramár et al. 2024)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.engine.passes import Batch
from causal.hooks.actions import Action, Program
from causal.hooks.anatomy import Point
from causal.hooks.attention import Attention
from causal.hooks.cells import Grid
from causal.hooks.edits import Edit
from causal.hooks.gates import gated
from causal.hooks.regions import Rows
from causal.hooks.whole import Keep, Whole, keeping_calls, pattern_of


def closed_gates(batch: Batch, grid: Grid) -> Tensor:
    dtype = torch.promote_types(batch.network.hf.dtype, torch.float32)
    shape = (len(batch.lines), *grid.shape)
    return torch.zeros(shape, dtype=dtype, device=batch.network.device, requires_grad=True)


def existing(batch: Batch, grid: Grid) -> np.ndarray:
    """`[cell, example]`: whether the cell selects anything there."""
    scope, found = batch.run.scope, np.zeros((*grid.shape, len(batch.lines)), bool)
    for site, has in zip(grid.sites, grid.has, strict=True):
        track = scope.anatomy.points(site)[0].track
        whole = scope.positions(site.position, track)
        if "position" in grid.by and site.position is None:
            whole = scope.positions("prompt", track)
        own = whole.present
        for dim, axis in enumerate(grid.by):
            covered = np.array([[part in has[axis]] for part in grid.parts[axis]])
            if axis in ("position", "span"):
                tables = (scope.positions(part, track, lenient=True) for part in grid.parts[axis])
                covered = covered & np.array([whole.within(table).present for table in tables])
            own = own & np.expand_dims(covered, [d for d in range(len(grid.by)) if d != dim])
        found |= own
    return found.reshape(len(grid), -1) @ (batch.example[:, None] == np.arange(len(batch.examples)))


def estimate(batch: Batch, grid: Grid, edit: Edit) -> tuple[Tensor, Tensor]:
    """Signed estimates and GradDrop scores, each `[example, cell]`.

    GradDrop takes one backward pass per layer with that layer's branches cut, so that a direct
    and an indirect effect cannot cancel. Queries and keys go through the real softmax.
    """
    anatomy, gates = batch.network.anatomy, closed_gates(batch, grid)
    rescored = [site.kind in ("q", "k") for site in grid.sites]
    points = [
        p
        for site, own in zip(grid.sites, rescored, strict=True)
        if own
        for p in anatomy.points(site)
    ]
    patterns = list(dict.fromkeys(point._replace(kind="pattern") for point in points))
    kept = {
        p._replace(kind=k): Keep(p._replace(kind=k), k == "pattern")
        for p in patterns
        for k in ("q", "k", "pattern")
    }
    actions: list[Action] = [
        a for a in gated(batch.run, grid, edit, gates) if a.point not in points
    ]
    cut: list[Any] = [None]

    def cuttable(layer: Any, values: Tensor) -> Tensor | None:
        if not values.requires_grad:
            return None
        values = values.clone()
        values.register_hook(lambda gradient: gradient * (cut[0] != layer))
        return values

    branches = [point for point in anatomy.taps if point.kind in ("attn_out", "mlp_out")]
    layer_of = {point: (point.track, point.layer) for point in branches}
    actions += [*kept.values(), *(Whole(p, partial(cuttable, layer_of[p])) for p in branches)]
    calls: dict[Point, Attention] = {}
    logits = batch.logits(actions, around=lambda _: keeping_calls(anatomy, patterns, calls))
    # A batch may have none of the cells, and so no path to the gates.
    total, by_cut = batch.values(logits).sum() + 0 * gates.sum(), []
    inputs = [gates, *(kept[point].value for point in patterns)]
    for cut[0] in [None, *dict.fromkeys(layer_of.values())]:
        by_cut.append(torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True))
    effects, *slopes = (torch.stack(own, dim=1) for own in zip(*by_cut, strict=True))
    effects = effects.reshape(len(batch.lines), len(by_cut), -1)
    with torch.no_grad():
        for cell in range(len(grid)) if patterns else ():
            for point, change in _pattern_changes(batch, grid, edit, cell, kept, calls):
                slope = slopes[patterns.index(point)]
                effects[..., cell] += (slope * change[:, None]).flatten(2).sum(-1).to(effects)
    effects = batch.per_example(effects)
    dropped = effects[:, 1:].abs().sum(1) / max(1, len(by_cut) - 2)
    return effects[:, 0], torch.maximum(dropped, effects[:, 0].abs())


def _pattern_changes(
    batch: Batch,
    grid: Grid,
    edit: Edit,
    cell: int,
    kept: dict[Point, Keep],
    calls: dict[Point, Attention],
) -> Iterator[tuple[Point, Tensor]]:
    sites = tuple(site for site in grid.cell(cell) if site.kind in ("q", "k"))
    actions: Sequence[Action] = batch.run.binder.bind([edit._at(sites)]) if sites else ()
    program = Program(actions)

    def edited(point: Point) -> Tensor:
        values, table = kept[point].value, batch.run.scope.positions(None, point.track).table
        rows = Rows(np.arange(len(table)).repeat(table.shape[1]), table.ravel())
        return program.visit(point, values.flatten(0, 1), rows).view_as(values)

    for point in {action.point._replace(kind="pattern") for action in actions}:
        q, k = (edited(point._replace(kind=kind)) for kind in "qk")
        yield point, pattern_of(calls[point], q, k) - kept[point].value
