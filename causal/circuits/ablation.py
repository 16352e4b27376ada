"""What a part that is left out of a circuit carries, and the actions that circuits are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
from torch import Tensor

from causal.data.prompts import Pairs, PromptsLike, as_prompts, require_pairs
from causal.data.sequences import Array, Ints
from causal.errors import CausalError, check_choice
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.edits import Composite, Edit, Mean, Resample, Zero
from causal.hooks.interventions.actions import Activation, Program, Recorder, Write
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.tensors import cast_like, to_device
from causal.hooks.runtime.prepared_run import PreparedRun
from causal.hooks.sites import Site

To: TypeAlias = Literal["resample", "mean", "zero"]


def ablating(sites: Sequence[Site], pairs: Pairs | None, to: str, over: PromptsLike | None) -> Edit:
    check_choice("to=", to, ("resample", "mean", "zero"))
    if over is not None and to != "mean":
        raise CausalError("over= gives the prompts of a mean. Pass to='mean', or drop it.")
    if to == "zero":
        return Zero(sites)
    if over is not None:
        return Mean(sites, as_prompts(over))
    corrupt = require_pairs(pairs, f"A circuit with to={to!r}").corrupt
    return Mean(sites, corrupt) if to == "mean" else Resample(sites, corrupt)


@dataclass(frozen=True, eq=False, repr=False)
class CircuitEdit(Composite):
    """All but the parts `kept` get the `ablation`. `info` has the model and what the parts are."""

    ablation: Edit
    kept: Array
    info: Mapping[str, Any]

    def __repr__(self) -> str:
        kept = f"{self.kept.sum():,} of {len(self.kept):,}"
        return f"{type(self).__name__}({kept}, else {type(self.ablation).__name__})"


class Step(Write):
    """Calls `function(values, rows)` on the `live` rows; it may return new values."""

    def __init__(
        self,
        point: HookPoint,
        start: Ints,
        stop: Ints,
        function: Callable[[Tensor, Rows], Tensor | None],
        is_last: bool,
    ) -> None:
        self.point, self.first, self.stop, self.function = point, start, stop, function
        self.parts, self.fired, self.edit, self.is_last = (), True, None, is_last

    @property
    def present(self) -> Array:
        return np.ones(len(self.stop), bool)

    def apply(self, activation: Activation, mine: Ints) -> None:
        seq, position = activation.rows.seq[mine], activation.rows.position[mine]
        if not len(mine := mine[(position >= self.first[seq]) & (position < self.stop[seq])]):
            return
        old, everyone = activation.values, len(mine) == len(activation.values)
        index = to_device(mine, old.device)
        # The model's code may write in place, into what it is given or what it gave.
        new = self.function(old.index_select(0, index), activation.rows[mine])
        if new is not None and everyone:
            activation.values = activation.original = new.to(old, copy=True).contiguous()
        elif new is not None:
            activation.write(index, new)


class Ablation:
    """An edit, compiled for some sequences so that a circuit can apply it in part.

    Attributes:
        start: For each sequence, the first position that can differ from the unedited run.
    """

    def __init__(self, run: PreparedRun, *edits: Edit, alone: bool = True) -> None:
        """Unless it is `alone`, other edits may act before the twins first differ."""
        self.run, self.seqs, self.writes = run, run.resolver.seqs, run.compile(edits)
        first = np.minimum.reduce([write.first for write in self.writes])
        self.start = first * (alone and run.resolver.arch.causal)
        self._program = Program(self.writes)

    def _lengths(self, input_index: int) -> Ints:
        return np.array([seq.lengths[input_index] for seq in self.seqs])

    def live(self, input_index: int) -> Array:
        """`[seq, position]`: the tokens that a circuit can change."""
        lengths = self._lengths(input_index)
        positions = np.arange(lengths.max())
        return (positions >= self.start[:, None]) & (positions < lengths[:, None])

    def covers(self, input_index: int, rows: Rows) -> Array:
        """Padding and generated tokens have no ablated value."""
        return (rows.position >= 0) & (rows.position < self._lengths(input_index)[rows.seq])

    def step(
        self,
        point: HookPoint,
        function: Callable[[Tensor, Rows], Tensor | None],
        is_last: bool = False,
    ) -> Step:
        return Step(point, self.start, self._lengths(point.input_index), function, is_last)

    def of(self, point: HookPoint, values: Tensor, rows: Rows) -> Tensor:
        """What the whole edit makes of these rows."""
        return self._program.visit(point, values, rows)

    def of_features(self, features: Tensor, rows: Rows) -> Tensor:
        """Likewise, for an edit of one site's features and in their terms."""
        ((part,),) = (write.parts for write in self.writes)
        hits, slots = part.region.positions.distinct.locate(rows.seq, rows.position)
        index, rows = to_device(hits, features.device), rows[hits]
        old = part.region.take(features[index], rows)
        new = cast_like(part.rule(old, rows, slots), old).expand_as(old)
        return features.index_copy(0, index, part.region.put(features[index], new, rows))

    def recorded(self, points: Iterable[HookPoint]) -> dict[HookPoint, Recorder]:
        """In a run under the whole edit. They are filled before the next pass."""
        recorders = {p: Recorder(self.run.resolver.region(p.site, p)) for p in points}
        if recorders:
            actions = [*self.run.model_edits, *self.writes, *recorders.values()]
            self.run.pending.append(partial(self.run.hooked.run, self.seqs, actions))
        return recorders
