"""The one implementation of each edit: an edit and a scope in, actions out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Ints, numbering
from causal.errors import CausalError, warn
from causal.hooks import edits as kinds
from causal.hooks.actions import Action, Mask, Part, Recorder, Rule, Write
from causal.hooks.anatomy import Point
from causal.hooks.edits import Edit, Where
from causal.hooks.plumbing import like, to_device
from causal.hooks.positions import NEVER
from causal.hooks.regions import Region, Rows, Subspace
from causal.hooks.scope import Scope, axes

if TYPE_CHECKING:
    from causal.hooks.sources import Donors


class Binder:
    """Turns edits into actions on the lines of one scope.

    Attributes:
        numbers, n_examples: Each line's example as the user counts them, and how many there are.
        disturbed: For each line, where the baseline first departs from a source run of the
            same tokens.
        baseline: The baseline run's tensors, for `Freeze`.
    """

    def __init__(self, scope: Scope, n_examples: int, donors: Donors | None = None) -> None:
        self.scope, self.donors = scope, donors
        numbers, self.n_examples = numbering(scope.lines, n_examples)
        self.numbers = np.array(numbers)
        self.disturbed = np.full(len(scope.lines), NEVER)
        self.baseline: dict[Point, Recorder] = {}
        self._noise: dict[Any, np.ndarray] = {}

    def bind(self, edits: Iterable[Edit]) -> list[Write]:
        return [action for edit in edits for action in self._bind(edit)]

    def hold(self, actions: Iterable[Action]) -> None:
        """Note that the baseline runs with these actions."""
        self.disturbed = np.minimum.reduce([self.disturbed, *(a.first for a in actions)])

    def _bind(self, edit: Edit) -> list[Write]:
        build = next((_PARTS[kind] for kind in type(edit).__mro__ if kind in _PARTS), None)
        if build is None:
            raise CausalError(f"{type(edit).__name__} is no known edit. Use Apply(site, function).")
        value = getattr(edit, "value", getattr(edit, "vector", None))
        actions: list[Write] = []
        for point, sites in self.scope.by_point(edit.sites).items():
            shaped = value is not None and value.numel() > 1
            regions = self.scope.disjoint(sites, point, merge_units=not shaped)
            if isinstance(edit, kinds.Relay):
                actions += [Release(region) for region in regions]
                continue
            parts = [build(self, edit, region) for region in regions]
            if isinstance(edit, kinds.Block):
                actions.append(Mask(parts, self.scope.lines))
            else:
                actions.append(Write(parts, triggers=not isinstance(edit, kinds.Freeze)))
        for action in actions:
            action.edit = edit
        return actions

    def _zero(self, edit: Edit, region: Region) -> Part:
        return Part(region, lambda old, rows, slots: torch.zeros_like(old))

    def _block(self, edit: Edit, region: Region) -> Part:
        part, keys = self._zero(edit, region), region.keys
        if keys is not None and self.scope.anatomy.causal:
            part.first = lambda: np.maximum(region.positions.first, keys.first)
        return part

    def _set(self, edit: kinds.Set, region: Region) -> Part:
        part = Part(region, self._lookup(edit, edit.value, region))
        if not self.scope.lenient and self._overwrites_foils(edit.value, region):
            warn(
                f"{edit} writes the same values at a foil's tokens as at its answer's. If they "
                "were recorded on the answer, use position='prompt', or Patch."
            )
        return part

    def _overwrites_foils(self, value: Tensor, region: Region) -> bool:
        shown = [axis for axis, keep in axes(region).items() if keep]
        if dict(zip(shown[::-1], value.shape[::-1], strict=False)).get("position", 1) == 1:
            return False
        rows = zip(self.scope.lines, region.positions.table, strict=True)
        return any(x.spare and own.max() >= x.tracks[region.point.track].prompt for x, own in rows)

    def _add(self, edit: kinds.Add, region: Region) -> Part:
        lookup = self._lookup(edit, edit.vector, region)
        return Part(region, lambda old, rows, slots: old + like(lookup(old, rows, slots), old))

    def _lookup(self, edit: Edit, value: Tensor, region: Region) -> Rule:
        """Each row's share of a value that broadcasts against `run[site]`."""
        shown, points = axes(region), self.scope.anatomy.points(region.site)
        sizes = dict(zip(shown, (self.n_examples, len(points), *region.shape), strict=True))
        wanted = {axis: sizes[axis] for axis in shown if shown[axis]}
        given = dict(zip(reversed(wanted), reversed(value.shape), strict=False))
        # A chunk or a generation step may be narrower than the whole call.
        ragged = ("position", "key") if self.scope.lenient else ()
        if value.ndim > len(wanted) or any(
            size not in (1, wanted[axis]) and not (axis in ragged and size > wanted[axis])
            for axis, size in given.items()
        ):
            raise CausalError(
                f"{edit}: the shape {list(value.shape)} does not broadcast against the site's, "
                f"{wanted}. Reshape it. If tokens follow the prompt, position='prompt' skips them."
            )
        full = value.reshape([given.get(axis, 1) for axis in shown])
        table = full[:, points.index(region.point) if full.shape[1] > 1 else 0]
        if region.subspace is not None and table.shape[-1] == 1:
            table = _along_directions(edit, table, region.subspace)

        def lookup(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
            example = self.numbers[rows.line] * (table.shape[0] > 1)
            where = (to_device(i, table.device) for i in (example, slots * (table.shape[1] > 1)))
            return table[tuple(where)][..., : old.shape[-1]]

        return lookup

    def _noisy(self, edit: kinds.Noise, region: Region) -> Part:
        point, keys = region.point, region.keys

        def draw(line_index: int, position: int) -> np.ndarray:
            line = self.scope.lines[line_index]
            width = len(line.tracks[point.key_track].ids) if keys else region.n_units
            key = (edit.seed, point, line_index, position, width)
            if key not in self._noise:
                prompt = line.tracks[0].ids[: line.tracks[0].prompt]
                entropy = [edit.seed, line.repeat, position, *_seed_of(point), *prompt]
                # Units first, so that a longer row of keys starts with the same numbers.
                shape = (width, region.n_heads)
                self._noise[key] = np.random.default_rng(entropy).standard_normal(shape).T
            return self._noise[key]

        def rule(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
            draws = [
                draw(*row) for row in zip(rows.line.tolist(), rows.position.tolist(), strict=True)
            ]
            width = max(drawn.shape[1] for drawn in draws)
            noise = np.stack(
                [np.pad(d, ((0, 0), (0, width - d.shape[1]))) for d in draws] if keys else draws
            )
            selected = region.take(torch.from_numpy(noise), Rows(rows.line, rows.position))
            return old + like(edit.std * selected, old)

        return Part(region, rule)

    def _apply(self, edit: kinds.Apply, region: Region) -> Part:
        shown = list(axes(region).values())[3:]
        dropped = tuple(axis for axis, keep in zip((1, 2), shown, strict=True) if not keep)

        def call(old: Tensor, rows: Rows) -> Tensor:
            given = old.squeeze(dropped).clone()
            where = (self.numbers[rows.line], rows.position)
            new = edit.function(given, Where(*(to_device(a, old.device) for a in where)))
            if not isinstance(new, Tensor) or new.shape != given.shape:
                got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
                raise CausalError(
                    f"{edit} returned {got}. Return rows like its input, {list(given.shape)}."
                )
            return new.reshape(old.shape).to(old)

        def rule(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
            if region.keys is None:
                return call(old, rows)
            # The function must not see padding, which depends on the batch.
            counts, new = (region.keys.table[rows.line] >= 0).sum(1), old.clone()
            for count in np.unique(counts).tolist():
                index = np.flatnonzero(counts == count)
                new[index, :, :count] = call(old[index, :, :count], rows[index])
            return new

        return Part(region, rule)

    def _patch(self, edit: kinds.Patch, region: Region) -> Part:
        assert self.donors is not None
        donor, point = self.donors.of(edit.source), region.point
        if not self.scope.lenient:
            donor.check(edit, region)

        def first() -> Ints:
            table = region.positions.table
            since = np.minimum(donor.divergence, self.disturbed)[:, None]
            return np.where(table >= since, table, NEVER).min(axis=1)

        def rule(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
            partner = donor.partner(point.track, rows.line, rows.position[:, None])
            table = donor.values(point)
            index = (to_device(a, table.device) for a in (rows.line, partner[:, 0].clip(0)))
            new = region.pick(region.encode(table[tuple(index)]))
            paired = partner >= 0
            if region.keys is not None:
                columns = donor.partner(point.key_track, rows.line, region.keys.table[rows.line])
                paired = paired & (columns >= 0)
                new = new.gather(2, to_device(columns.clip(0), new.device)[:, None].expand_as(old))
            if paired.all():
                return new
            return torch.where(to_device(paired, old.device)[:, None], new.to(old), old)

        return Part(region, rule, first)

    def _mean(self, edit: kinds.Mean, region: Region) -> Part:
        assert self.donors is not None
        average = self.donors.sources.average(edit, region)
        if not self.scope.lenient:
            lines, slots = np.nonzero(region.positions.table >= 0)
            average.locate(self.scope.lines, lines, slots)

        def rule(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
            table = average.values(region.point)
            where = average.locate(self.scope.lines, rows.line, slots)
            new = table[tuple(to_device(a, table.device) for a in where)]
            # An autoencoder may be for one head, which is then the only one averaged.
            new = (region if average.site.head is None else replace(region, heads=None)).pick(new)
            return torch.nn.functional.pad(new, (0, old.shape[-1] - new.shape[-1]))

        return Part(region, rule)

    def _freeze(self, edit: Edit, region: Region) -> Part:
        def rule(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
            table = self.baseline[region.point].values
            index = (to_device(a, table.device) for a in (rows.line, rows.position))
            return region.take(region.encode(table[tuple(index)]), rows)

        return Part(region, rule, lambda: np.full(len(self.scope.lines), NEVER))


def _seed_of(point: Point) -> bytes:
    """Saved results hang on these very bytes."""
    return f"({point.stack!r}, {point.kind!r}, {point.layer!r})".encode()


def _along_directions(edit: Edit, distances: Tensor, subspace: Subspace) -> Tensor:
    """A number on directions is a distance along each one's unit vector."""
    step = subspace.unit_step()
    if step is None and distances.any():
        raise CausalError(
            f"{edit}: no vector lies that far along all these directions at once. Give "
            "independent directions, or a whole vector."
        )
    step = subspace.rows[0] if step is None else step
    return distances * to_device(step, distances.device)


class Release(Write):
    """`Relay`: writes what `capture` took from an earlier run of the same variant.

    A fast engine fills only the rows that the earlier run changed; the rest need no writing.
    """

    def __init__(self, region: Region) -> None:
        capture = self.capture = Recorder(region)

        def rule(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
            table = capture.values
            new = table[to_device(rows.line, table.device), to_device(slots, table.device)]
            filled = to_device(capture.filled[rows.line, slots], old.device)
            return torch.where(filled[:, None, None], new.to(old), old)

        def first() -> Ints:
            return np.where(capture.filled, region.positions.table, NEVER).min(axis=1)

        super().__init__([Part(region, rule, first)])


_PARTS: dict[type[Edit], Callable[[Binder, Any, Region], Part]] = {
    kinds.Zero: Binder._zero,
    kinds.Block: Binder._block,
    kinds.Set: Binder._set,
    kinds.Add: Binder._add,
    kinds.Noise: Binder._noisy,
    kinds.Apply: Binder._apply,
    kinds.Patch: Binder._patch,
    kinds.Mean: Binder._mean,
    kinds.Freeze: Binder._freeze,
    kinds.Relay: Binder._zero,
}
