"""The other runs that edits draw on: `Patch`'s source and `Mean`'s prompts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.alignment import align, first_difference
from causal.data.lines import Ints, Line, Reads, batches, numbering, teacher_forced
from causal.data.prompts import as_prompts
from causal.errors import CausalError, warn
from causal.hooks.actions import Action, Recorder, Write
from causal.hooks.anatomy import Point
from causal.hooks.edits import Edit, Mean, Patch, Relay
from causal.hooks.loan import Frames
from causal.hooks.network import Network
from causal.hooks.plumbing import to_device
from causal.hooks.regions import Region
from causal.hooks.rules import Binder
from causal.hooks.scope import Scope
from causal.hooks.sites import Cell, Site


def _key(prompts: Any) -> Any:
    return prompts if isinstance(prompts, str) else id(prompts)


class Sources:
    """What one call has learned about the prompts that its edits name."""

    def __init__(self, network: Network, frames: Frames) -> None:
        self.network, self.frames = network, frames
        self.outer = Sources(network, frames[:-1]) if frames else None
        self.warned: set[Any] = set()
        self._examples: dict[Any, tuple[Any, list[Line]]] = {}
        self.averages: dict[Any, Average] = {}

    def examples(self, prompts: Any) -> list[Line]:
        if _key(prompts) not in self._examples:
            given = as_prompts(prompts)
            examples = self.network.encoder.examples(
                given, read=given.answer is not None, advise=False
            )
            self._examples[_key(prompts)] = (prompts, examples)
        return self._examples[_key(prompts)][1]

    def average(self, edit: Mean, region: Region) -> Average:
        site = region.site
        position = site.position.whole if isinstance(site.position, Cell) else site.position
        whole = site._narrow(
            layer=None, unit=None, directions=None, without=(),
            head=site.head if site.features is not None and isinstance(site.head, int) else None,
            position=position if edit.per == "position" else "prompt",
        )  # fmt: skip
        key = (_key(edit.over), edit.per, whole)
        if key not in self.averages:
            self.averages[key] = Average(self, edit, whole, region.point)
        self.averages[key].points.add(region.point)
        return self.averages[key]

    def open(self, lines: Sequence[Line], n_examples: int, lenient: bool = False) -> Run:
        self.network.confirm_length(max(max(line.lengths) for line in lines))
        return Run(self, Scope(self.network.anatomy, lines, lenient), n_examples)


class Run:
    """Lines made ready to run: their binder, and the actions of the enclosing `model.edit`s.

    `earlier` is the same lines at an earlier step of generation, whose source runs still serve.
    """

    def __init__(
        self, sources: Sources, scope: Scope, n_examples: int, earlier: Run | None = None
    ) -> None:
        self.network, self.scope = sources.network, scope
        self.donors: Donors = (
            earlier.donors if earlier else Donors(sources, scope.lines, n_examples)
        )
        self.binder = Binder(scope, n_examples, self.donors)
        self.outer: Run | None = None
        self.ambient: list[Write] = []
        if sources.outer is not None:
            self.outer = Run(sources.outer, scope, n_examples, earlier.outer if earlier else None)
            self.ambient = self.outer.ambient + self.outer.bind(sources.frames[-1])
            # Source runs share these edits, but may resolve their positions differently.
            self.binder.disturbed = np.zeros(len(scope.lines), dtype=np.int64)

    def bind(self, edits: Sequence[Edit]) -> list[Write]:
        self.donors.expect(edits)
        return self.binder.bind(edits)

    def require_spans(self) -> None:
        """A source run under `model.edit` must have the spans that those edits name."""
        strict = Scope(self.network.anatomy, self.scope.lines)
        for region in (part.region for action in self.ambient for part in action.parts):
            site, point = region.site, region.point
            for selector, track in ((site.position, point.track), (site.key, point.key_track)):
                for item in selector if isinstance(selector, tuple) else (selector,):
                    if item != "generated" and not isinstance(item, int):
                        strict.positions(item, track)

    def prefetch(self) -> None:
        """Do the runs that the bound edits need. They cannot start inside another pass."""
        if self.outer is not None:
            self.outer.prefetch()
        self.donors.prefetch()

    def execute(
        self, actions: Iterable[Action], reads: Reads | None = None, vocabulary: Ints | None = None
    ) -> Tensor | None:
        if self.outer is not None:
            self.outer.prefetch()
        return self.network.run(self.scope.lines, [*self.ambient, *actions], reads, vocabulary)


class Donors:
    """The source runs for some lines. Each runs once."""

    def __init__(self, sources: Sources, lines: Sequence[Line], n_examples: int) -> None:
        self.sources, self.lines, self.n_examples = sources, lines, n_examples
        self._donors: dict[Any, Donor] = {}

    def of(self, source: Any) -> Donor:
        if _key(source) not in self._donors:
            self._donors[_key(source)] = Donor(self.sources, source, self.lines, self.n_examples)
        return self._donors[_key(source)]

    def prefetch(self) -> None:
        for donor in self._donors.values():
            donor.run()
        for average in list(self.sources.averages.values()):
            average.compute()

    def expect(self, edits: Iterable[Edit]) -> None:
        """Say what will be needed, so that one run records all of it."""
        for edit in edits:
            if isinstance(edit, Relay):
                self.expect(edit.via)
            elif isinstance(edit, Patch):
                for site in edit.sites:
                    self.of(edit.source).points.update(self.sources.network.anatomy.points(site))


class Donor:
    """One source's run, line for line with the lines that it is patched into."""

    def __init__(self, sources: Sources, source: Any, into: Sequence[Line], n: int) -> None:
        examples = sources.examples(source)
        # The user's source follows the user's examples, of which these may be a part.
        by_origin = into[0].origin is not None and examples[0].origin is None
        numbers, count = numbering(into, n) if by_origin else ([x.example for x in into], n)
        if len(examples) not in (1, count):
            raise CausalError(
                f"The source has {len(examples)} prompts, but {count} are run. Give one source "
                "prompt, or one per example."
            )
        self.sources, self.key, self.into, self.n_examples = sources, _key(source), into, n
        self.lines = [
            line.with_prompt_of(examples[number % len(examples)])
            for line, number in zip(into, numbers, strict=True)
        ]
        self.points: set[Point] = set()
        self._values: dict[Point, Tensor] = {}
        self._partners: dict[int, Ints] = {}

    def partner(self, track: int, line: Ints, positions: Ints) -> Ints:
        """The source's position for each of `positions[row]`, or -1."""
        if track not in self._partners:
            pairs = zip(self.into, self.lines, strict=True)
            partners = [align(mine.tracks[track], theirs.tracks[track]) for mine, theirs in pairs]
            table = np.full((len(partners), max(map(len, partners)) + 1), -1)
            for row, partner in zip(table, partners, strict=True):
                row[: len(partner)] = partner
            self._partners[track] = table
        table = self._partners[track]
        return table[line[:, None], np.minimum(positions, table.shape[1] - 1)]

    @cached_property
    def divergence(self) -> Ints:
        """Before this position a causal model computes the same on both prompts."""
        network, found = self.sources.network, np.zeros(len(self.lines), dtype=np.int64)
        for index, (mine, theirs) in enumerate(zip(self.into, self.lines, strict=True)):
            if network.anatomy.causal and (network.may_pad or mine.lengths == theirs.lengths):
                partner = self.partner(-1, np.array([index]), np.arange(mine.lengths[0])[None])[0]
                found[index] = first_difference(mine.tracks[0], theirs.tracks[0], partner)
        return found

    def check(self, edit: Patch, region: Region) -> None:
        """Warn, once, if selected tokens have no partner."""
        if self.key in self.sources.warned:
            return
        point, everyone = region.point, np.arange(len(self.lines))
        uneven = [
            a.tracks[0].prompt != b.tracks[0].prompt
            for a, b in zip(self.into, self.lines, strict=True)
        ]
        if any(uneven) and (point.stack != "decoder"):
            self.sources.warned.add(self.key)
            at = uneven.index(True)
            table = region.positions.table
            alone = (table >= 0) & (self.partner(point.track, everyone, table) < 0)
            warn(
                f"Example {self.into[at].example} has {self.into[at].tracks[0].prompt} tokens and "
                f"its source {self.lines[at].tracks[0].prompt}. Prompts of unequal length are "
                "aligned by their spans, then common prefix, then from the right; unpaired tokens "
                f"({int(alone.sum())} selected here) are left as they are, and positions are those "
                "of the prompt that is run. pairs.alignment(model) shows the pairing."
            )

    def values(self, point: Point) -> Tensor:
        """`[line, position, head, unit]`, at the source's own positions."""
        return self._values[point]

    def run(self, only_first: bool | None = None, vocabulary: Ints | None = None) -> Tensor | None:
        """Record the expected points. With `only_first` set, also give the logits at the reads."""
        points = self.points - self._values.keys()
        if not points and only_first is None:
            return None
        run = self.sources.open(self.lines, self.n_examples, lenient=True)
        run.require_spans()
        recorders = [Recorder(run.scope.region(whole_site(point), point)) for point in points]
        reads = None if only_first is None else Reads(self.lines, only_first)
        logits = run.execute(recorders, reads, vocabulary)
        self._values |= {recorder.point: recorder.values for recorder in recorders}
        return logits


def whole_site(point: Point) -> Site:
    if isinstance(point.layer, str):
        return Site(point.kind, path=point.layer, stack=point.stack)
    return Site(point.kind, point.layer, stack=point.stack)


class Average:
    """A site's mean over some prompts, `[template, slot, head, unit]`, streamed in batches.

    The last template stands for all the prompts together.
    """

    def __init__(self, sources: Sources, edit: Mean, site: Site, point: Point) -> None:
        self.sources, self.site, self.pooled = sources, site, edit.per == "token"
        examples = sources.examples(edit.over)
        self.n_examples = len(examples)
        self.lines = teacher_forced(examples, sources.network.encoder.generates)
        templates = dict.fromkeys(line.template for line in self.lines if line.template)
        self.templates = {} if self.pooled else {name: i for i, name in enumerate(templates)}
        self.points: set[Point] = set()
        self._values: dict[Point, Tensor] = {}
        named = isinstance(site.position, int | tuple) or site.position is None
        scope = Scope(sources.network.anatomy, self.lines, lenient=named)
        table = scope.region(site, point).positions.table
        # A foil's line repeats its example's prompt, which must count once.
        prompts = np.array([[line.tracks[point.track].prompt] for line in self.lines])
        once = table >= prompts * [[line.spare] for line in self.lines]
        members = np.zeros((len(self.templates) + 1, len(self.lines), 1), bool)
        members[-1] = True
        for index, line in enumerate(self.lines):
            members[self.templates.get(line.template or "", -1), index] = True
        # Answer tokens count only in slots that no prompt reaches, whichever way a site names them.
        in_prompt = members & once & (table < prompts)
        self.counted = np.where(in_prompt.any(1, keepdims=True), in_prompt, members & once)
        self.counts = self.counted.sum(1)

    def locate(self, lines: Sequence[Line], line: Ints, slots: Ints) -> tuple[Ints, Ints]:
        """Where in `values` each row's mean is."""
        if self.pooled:
            return np.zeros_like(line), np.zeros_like(line)
        names = [lines[index].template if self.templates else None for index in line.tolist()]
        groups = np.array([self.templates.get(n, -2) if n else -1 for n in names], dtype=np.int64)
        counts = np.pad(self.counts, ((0, 0), (0, 1)))
        lacking = (groups == -2) | (
            counts[groups.clip(-1), slots.clip(max=counts.shape[1] - 1)] == 0
        )
        if lacking.any():
            at = int(lacking.argmax())
            what = (
                f"its template {names[at]!r}" if groups[at] == -2 else f"its position {slots[at]}"
            )
            raise CausalError(
                f"Example {lines[line[at]].example}: no prompt of over= has {what}, so there is "
                "no mean to put there. Add such prompts, select other positions, or use "
                "per='token'."
            )
        return groups, slots

    def values(self, point: Point) -> Tensor:
        return self._values[point]

    @torch.no_grad()
    def compute(self) -> None:
        network, points = self.sources.network, self.points - self._values.keys()
        if not points:
            return
        sums: dict[Point, Tensor] = {}
        sizes = [line.lengths for line in self.lines]
        for batch in batches(sizes, network.batch_tokens, network.may_pad):
            run = self.sources.open([self.lines[i] for i in batch], self.n_examples, lenient=True)
            run.require_spans()
            recorders = [Recorder(run.scope.region(self.site, point)) for point in points]
            run.execute(recorders)
            for recorder in recorders:
                values = recorder.values.to(
                    torch.promote_types(recorder.values.dtype, torch.float32)
                )
                weights = self.counted[:, batch, : values.shape[1]]
                spec = "gns,nshu->ghu" if self.pooled else "gns,nshu->gshu"
                total = torch.einsum(spec, to_device(weights, values.device).to(values), values)
                total = total[:, None] if self.pooled else total
                sums[recorder.point] = _padded_sum(sums.get(recorder.point), total)
        counts = self.counts.sum(1, keepdims=True) if self.pooled else self.counts
        for point, total in sums.items():
            divisor = to_device(counts[:, : total.shape[1]].clip(1), total.device)
            self._values[point] = total / divisor[:, :, None, None]


def _padded_sum(one: Tensor | None, other: Tensor) -> Tensor:
    if one is None:
        return other
    total = one.new_zeros([max(sizes) for sizes in zip(one.shape, other.shape, strict=True)])
    for part in (one, other):
        total[tuple(map(slice, part.shape))] += part
    return total
