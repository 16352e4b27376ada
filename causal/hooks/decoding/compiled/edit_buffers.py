"""The form that `Zero`, `Add`, `Set` and `Mean` take inside a compiled step.

Each of them erases some of an activation, and adds something that does not depend on it. So does
any series of them. An *erasure* zeroes some units, or projects some directions out. The *offset* is
what the whole series makes of an activation of zeros:

    edited = erasures(activation) + offset

A *row* is one text of the batch, and an *action* is a hook function on `[row, head, unit]`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action, Activation
from causal.hooks.lowlevel.tensors import at_least_float32
from causal.support.arrays import Ints

# Made-up edits erase one in so many units, and add at most so much to each.
_ERASE_EVERY = 16
_MADE_UP_OFFSET = 0.1


class Room(NamedTuple):
    """The room for erasures along directions at one hook point. That for units is always there.

    Attributes:
        projections: How many times in a row directions can be projected out.
        rank: The most directions in one projection.
    """

    projections: int = 0
    rank: int = 0

    def holds(self, other: Room) -> bool:
        return self.projections >= other.projections and self.rank >= other.rank


class EditBuffers(Action):
    """Applies whatever edits its tensors now hold. If they are all zero, it changes nothing.

    The erasures act in *stages*, of which the even ones zero units and the odd ones project. Stage
    `2 * i + 1` uses the directions of projection `i`.

    Attributes:
        erased: `[stage, row, head, unit]`, where each stage acts.
        offset: `[row, head, unit]`.
        directions: `[projection, row, rank, unit]`, filled up with zeros.
        inverses: Their pseudo-inverses, `[projection, row, unit, rank]`.
    """

    def __init__(self, point: HookPoint, room: Room, offset: Tensor) -> None:
        n_rows, _, n_units = offset.shape
        self.point = point
        self.offset = offset
        self.erased = offset.new_zeros(2 * room.projections + 1, *offset.shape, dtype=torch.bool)
        self.directions = offset.new_zeros(room.projections, n_rows, room.rank, n_units)
        self.inverses = offset.new_zeros(room.projections, n_rows, n_units, room.rank)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.erased, self.offset, self.directions, self.inverses]

    def make_up_edits(self) -> None:
        """Fills every tensor with edits that move the logits, to try a new graph with."""
        n_units = self.offset.shape[-1]
        for tensor in self.tensors:
            tensor.zero_()
        for stage, erased in enumerate(self.erased):
            erased[..., stage % _ERASE_EVERY :: _ERASE_EVERY] = True
        self.offset.copy_(torch.linspace(-_MADE_UP_OFFSET, _MADE_UP_OFFSET, n_units))
        self.directions[:, :, :1] = n_units**-0.5
        self.inverses.copy_(self.directions.mT)

    def apply(self, activation: Activation, row_indices: Ints) -> None:
        values = activation.values
        for stage in range(len(self.erased)):
            if stage % 2 == 0:
                values = values.masked_fill(self.erased[stage], 0)
            else:
                along = self._projected(values, stage // 2)
                values = torch.where(self.erased[stage], values - along, values)
        activation.values = values + self.offset.to(values.dtype)

    def _projected(self, values: Tensor, projection: int) -> Tensor:
        """Returns the part of `values` that lies along each row's directions."""
        coordinates = at_least_float32(values) @ self.inverses[projection]
        return (coordinates @ self.directions[projection]).to(values.dtype)
