"""Turns the actions of a batch into the contents of `EditBuffers`, step by step.

What an edit means is not written here again. The offsets are what the batch's `Program` makes of
zeros, and the erased units are those that an edit's regions select. Both are found for many steps
at once, so that a single step costs one copy.

A `Write` is the action of one edit at one hook point. Each of its *parts* has a *region*, whose
`subspace` is the span of any directions. A *variant* is one set of edits to compare. `first_rows`
has the sequence, variant and position of each row in the first step, with the position -1 for a
text that has ended.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.decoding.compiled.edit_buffers import EditBuffers, Room
from causal.hooks.edits import Add, Mean, Set, Zero
from causal.hooks.interventions.actions import Action, Activation, Part, Program, Write
from causal.hooks.interventions.regions import Region, Rows
from causal.hooks.lowlevel.tensors import cast_like, to_device
from causal.support.arrays import Array, Ints

# A subclass may mean something else, so an edit must have exactly one of these classes.
BUFFERED_EDITS = (Zero, Add, Set, Mean)
# The steps that are prepared together are at most so many, and have at most so many offsets.
_MOST_STEPS_AHEAD = 64
_MOST_NUMBERS_AHEAD = 1 << 24


class _Erasure(NamedTuple):
    """A region that is erased in one stage of `EditBuffers`, in some rows of the batch."""

    stage: int
    region: Region
    rows: Ints


def actions_of(program: Program) -> Iterator[tuple[int | None, Action]]:
    """Yields each action with its variant, which is `None` for one that acts on every row."""
    for actions in program.shared.values():
        yield from ((None, action) for action in actions)
    for variant_actions in program.by_variant.values():
        yield from variant_actions


def acts_in_steps(action: Action, first_rows: Rows) -> bool:
    """Returns whether an action may still act after the prompt has been run."""
    # The cache holds keys and values unedited, so an edit of the prompt's acts in every step.
    if not isinstance(action, Write) or not action.parts or action.point.is_key_or_value:
        return True
    live = first_rows[first_rows.position >= 0]
    last_positions = (part.region.positions.table[live.seq].max(1) for part in action.parts)
    return any((last >= live.position).any() for last in last_positions)


class EditSchedule:
    """The edits of one batch, for each of its steps.

    Args:
        writes: The actions that buffers can hold, each with its variant or `None`.
        n_steps: The most steps that may be run.
    """

    def __init__(
        self, writes: list[tuple[int | None, Write]], first_rows: Rows, n_steps: int
    ) -> None:
        self.first_rows = first_rows
        self.n_steps = n_steps
        due = [(variant, write) for variant, write in writes if acts_in_steps(write, first_rows)]
        self._shared_writes = [write for variant, write in due if variant is None]
        self._program = _program_of_copies(due)
        self._erasures = _erasures(writes, first_rows)
        self._buffers: list[EditBuffers] = []
        self._steps_ahead = range(0)
        # These are the buffers' rows in use, and their values by step. Tensors of one dtype are
        # listed together, as a GPU copies those in one go.
        self._targets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._tables: dict[torch.dtype, list[Tensor]] = defaultdict(list)

    def room_at(self, point: HookPoint) -> Room:
        """Returns the room that the edits at a hook point need."""
        projections = [
            Room(erasure.stage // 2 + 1, len(erasure.region.subspace.rows))
            for erasure in self._erasures.get(point, ())
            if erasure.region.subspace is not None
        ]
        return Room(*map(max, zip(*projections, strict=True)))

    def start(self, buffers: Mapping[HookPoint, EditBuffers]) -> None:
        """Clears the buffers of any earlier edits, and writes the directions to them."""
        for point, buffer in buffers.items():
            for tensor in buffer.tensors:
                tensor.zero_()
            for erasure in self._erasures.get(point, ()):
                _write_directions(buffer, erasure)
        self._buffers = [buffers[point] for point in self._program.points]
        self._steps_ahead = range(0)

    def load(self, step: int) -> None:
        """Writes the edits of one step to the buffers."""
        if not self._buffers:
            return
        if step not in self._steps_ahead:
            self._prepare_from(step)
        index = step - self._steps_ahead.start
        for dtype, targets in self._targets.items():
            torch._foreach_copy_(targets, [table[index] for table in self._tables[dtype]])

    def note_fired(self, step: int, live: Array | None) -> None:
        """Marks the shared edits that acted in a step, on a text that had not ended."""
        unfired = [write for write in self._shared_writes if not write.fired]
        if not unfired:
            return
        rows = self._rows_in(range(step, step + 1))
        if live is not None:
            rows = rows[live]
        for write in unfired:
            hits = (part.region.positions.locate(rows.seq, rows.position) for part in write.parts)
            write.fired = any(len(row_indices) for row_indices, _ in hits)

    def _rows_in(self, steps: range) -> Rows:
        """Returns the rows of several steps, those of one step after those of the one before."""
        n_rows = len(self.first_rows)
        rows = self.first_rows[np.tile(np.arange(n_rows), len(steps))]
        position = rows.position + np.repeat(steps, n_rows)
        return replace(rows, position=np.where(rows.position >= 0, position, -1))

    def _prepare_from(self, step: int) -> None:
        """Computes the buffers' contents for this step and some of the next."""
        numbers_per_step = sum(buffer.offset.numel() for buffer in self._buffers)
        count = min(_MOST_STEPS_AHEAD, _MOST_NUMBERS_AHEAD // numbers_per_step, self.n_steps - step)
        self._steps_ahead = range(step, step + max(count, 1))
        rows = self._rows_in(self._steps_ahead)
        self._targets.clear()
        self._tables.clear()
        for buffer in self._buffers:
            zeros = buffer.offset.new_zeros(len(rows), *buffer.offset.shape[1:])
            self._add_table(buffer.offset, self._program.visit(buffer.point, zeros, rows))
            for stage, erased in self._erased(buffer.point, zeros, rows).items():
                self._add_table(buffer.erased[stage], erased)

    def _add_table(self, target: Tensor, values: Tensor) -> None:
        """Notes the values that a buffer's tensor takes, one step's rows after another's."""
        n_rows = len(self.first_rows)
        self._targets[target.dtype].append(target[:n_rows])
        self._tables[target.dtype].append(values.unflatten(0, (-1, n_rows)))

    def _erased(self, point: HookPoint, zeros: Tensor, rows: Rows) -> dict[int, Tensor]:
        """Returns, for each stage that is in use, the mask of where it acts in these rows."""
        step_starts = np.arange(0, len(rows), len(self.first_rows))
        marks: dict[int, Activation] = defaultdict(lambda: Activation(zeros, rows))
        for erasure in self._erasures.get(point, ()):
            # Without its directions, a region selects the whole vectors that they lie in.
            region = replace(erasure.region, subspace=None)
            mark = Write([Part(region, lambda old, rows, slots: torch.ones_like(old))])
            mark.apply(marks[erasure.stage], (step_starts[:, None] + erasure.rows).ravel())
        return {stage: marked.values.bool() for stage, marked in marks.items()}


def _program_of_copies(writes: list[tuple[int | None, Write]]) -> Program:
    """Returns a program of copies, so that a step which is only prepared marks no edit as fired."""
    by_variant: dict[int | None, list[Write]] = defaultdict(list)
    for variant, write in writes:
        by_variant[variant].append(copy.copy(write))
    n_variants = max((variant + 1 for variant in by_variant if variant is not None), default=0)
    return Program(by_variant[None], [by_variant[variant] for variant in range(n_variants)])


def _erasures(
    writes: list[tuple[int | None, Write]], first_rows: Rows
) -> dict[HookPoint, list[_Erasure]]:
    """Returns what the edits erase at each hook point, in stages that keep their order."""
    erasures: dict[HookPoint, list[_Erasure]] = defaultdict(list)
    # The stage of the latest erasure, by hook point and variant.
    stages: dict[tuple[HookPoint, int | None], int] = {}
    for variant, write in writes:  # The shared ones come first, as they act first.
        if isinstance(write.edit, Add):
            continue
        point = write.point
        rows = np.arange(len(first_rows))
        if variant is not None:
            rows = np.flatnonzero(first_rows.variant == variant)
        stage = stages.get((point, variant), stages.get((point, None), 0))
        for part in write.parts:
            stage += stage % 2  # This is the next stage for units, unless the latest was one.
            if part.region.subspace is not None:
                stage += 1
            erasures[point].append(_Erasure(stage, part.region, rows))
        stages[point, variant] = stage
    return dict(erasures)


def _write_directions(buffer: EditBuffers, erasure: _Erasure) -> None:
    """Writes an erasure's directions, if it has any, to its rows of the buffer."""
    subspace = erasure.region.subspace
    if subspace is None:
        return
    projection = erasure.stage // 2
    rank = len(subspace.rows)
    rows = to_device(erasure.rows, buffer.offset.device)
    buffer.directions[projection, rows, :rank] = cast_like(subspace.rows, buffer.offset)
    buffer.inverses[projection, rows, :, :rank] = cast_like(subspace.inverse, buffer.offset)
