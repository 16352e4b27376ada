"""Applies a program to a tensor of which this process has only some heads or neurons.

Each process is a *rank*, and its *shard* is its part of an activation `[row, head, unit]`. Actions
always see the whole shape, so sites keep the unsharded model's numbering:

- Most edits treat each head and neuron by itself. The shard is then padded with zeros, and whatever
  the actions write into the padding is dropped. So a selected head is edited by the rank that holds
  it, and nothing is sent.
- For any other action, such as a recording or an edit along a direction, the tensor is gathered.
"""

from __future__ import annotations

from contextvars import ContextVar, copy_context
from dataclasses import replace

import torch
from torch import Tensor

from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Activation, Program, Recorder
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.sharding.parts import Part
from causal.support.arrays import Ints

# While actions run on a padded shard, this holds its part, and its axis counted from the end.
_padded_shard: ContextVar[tuple[Part, int] | None] = ContextVar("padded_shard", default=None)


def visit_shard(
    program: Program, point: HookPoint, values: Tensor, rows: Rows, shard: Part, axis: int
) -> Tensor:
    """Works as `program.visit` does, on the rank's `shard` along the `axis` -2 or -1."""
    if not program.concerns(point, rows):
        program.visited.add(point)
        return values
    context = copy_context()
    # A gradient must reach an edit's own tensors from the heads of every rank.
    if program.suits_shards(point, rows) and not torch.is_grad_enabled():
        context.run(_padded_shard.set, (shard, axis))
        make_whole = shard.padded
    else:
        make_whole = shard.gathered
    if rows.scores is not None:
        rows = replace(rows, scores=make_whole(rows.scores, axis))
    whole = make_whole(values, axis)
    edited = context.run(program.visit, point, whole, rows)
    return values if edited is whole else shard.split(edited, axis)


class RecorderForEdits(Recorder):
    """Records all of a hook point for later edits there, such as patches.

    Each rank records only its shard, which is all that most edits read. The others' shards are
    fetched if `values` is read by anything else.
    """

    suits_shards = True
    _shard: tuple[Part, int] | None = None

    def apply(self, activation: Activation, row_indices: Ints) -> None:
        self._shard = _padded_shard.get() or self._shard
        super().apply(activation, row_indices)

    @property
    def values(self) -> Tensor:
        if self._shard is not None and self._values is not None and _padded_shard.get() is None:
            shard, axis = self._shard
            self._values = shard.gathered(shard.take(self._values, axis), axis)
            self._shard = None
        return super().values
