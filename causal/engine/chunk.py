"""Runs variants on one chunk of examples, the plain way or a fast one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array, Ints, Line
from causal.engine.budget import Limits
from causal.engine.jobs import Job
from causal.hooks.actions import Action, Program, Recorder, Write
from causal.hooks.anatomy import Point
from causal.hooks.edits import Edit, Freeze, Relay
from causal.hooks.plumbing import to_device
from causal.hooks.positions import NEVER
from causal.hooks.replay import Items, ReplayRunner
from causal.hooks.rules import Release
from causal.hooks.sources import Sources, whole_site
from causal.hooks.suffix import SuffixRunner
from causal.metrics import Metric, Scorer


@dataclass(frozen=True)
class Strategy:
    runner: Literal["plain", "replay", "suffix"]
    packed: bool = False

    @property
    def engine(self) -> str:
        return "plain" if self.runner == "plain" else "fast"


@dataclass
class Piece:
    """The values `[variant, example]` of some variants, still on the device."""

    variants: Ints
    values: Tensor
    present: Array


@dataclass
class _Bound:
    """A variant as actions. `earlier` is the run that its `Relay` takes values from."""

    index: int
    actions: Sequence[Write]
    earlier: Sequence[Action]
    present: Array


def flattened(edits: Iterable[Edit]) -> Iterator[Edit]:
    for edit in edits:
        yield edit
        if isinstance(edit, Relay):
            yield from flattened(edit.via)


class Chunk:
    """Makes the source and baseline runs at once; `pieces` then runs the variants."""

    def __init__(
        self,
        sources: Sources,
        job: Job,
        metric: Metric,
        lines: Sequence[Line],
        strategy: Strategy,
        limits: Limits,
    ) -> None:
        self.job, self.lines, self.network, self.limits = job, lines, sources.network, limits
        self.run = run = sources.open(lines, len(job.prompts), lenient=True)
        self.scorer = Scorer(metric, lines, strategy.engine == "fast" and self.network.narrows)
        self.example = np.cumsum([not line.spare for line in lines]) - 1
        self.held = run.bind(job.held)
        run.binder.hold(self.held)
        cover = list(flattened(job.variants.cover))
        run.donors.expect(cover)
        self.source = self._unedited_runs()
        run.prefetch()

        points = {edit: run.scope.by_point(edit.sites).keys() for edit in cover}
        frozen = {p for edit in cover if isinstance(edit, Freeze) for p in points[edit]}
        joins = {p for edit in cover if not isinstance(edit, Freeze) for p in points[edit]}
        run.binder.baseline = {p: Recorder(run.scope.region(whole_site(p), p)) for p in frozen}
        self.shared = [*run.ambient, *self.held]
        program = Program([*self.shared, *run.binder.baseline.values()])
        reads, vocabulary = self.scorer.reads, self.scorer.vocabulary
        self.where = (reads.line, reads.position)
        self.runner: SuffixRunner | ReplayRunner | None = None
        if strategy.runner == "plain":
            logits = self._whole_pass(program)
        else:
            runner = SuffixRunner if strategy.runner == "suffix" else ReplayRunner
            self.runner = runner(self.network, lines, reads, joins)
            logits = self.runner.baseline(program, self.where, vocabulary)
        if metric.needs_reference and self.scorer.reference is None:
            self.scorer.reference = logits
        self.terms = self.scorer.terms(logits)
        self.baseline = self.scorer.combine(self.terms)
        self.source_values = None if self.source is None else self.scorer(self.source)
        self.noise = self._noise(logits) if self.network.hf.dtype.itemsize < 4 else None

    def _noise(self, logits: Tensor) -> Tensor:
        """How far the metric moves when each logit is off by about its last bit."""
        generator, step = torch.Generator().manual_seed(0), torch.finfo(self.network.hf.dtype).eps
        shakes = 1 + step * torch.randn(4, *logits.shape, generator=generator).to(logits.device)
        moved = torch.stack([self.scorer(logits.float() * shake) for shake in shakes])
        return (moved - self.baseline).square().mean(0).sqrt()

    def _unedited_runs(self) -> Tensor | None:
        """Set the reference for KL, and give the source's logits."""
        job, scorer, source = self.job, self.scorer, None
        only_first = not scorer.metric.scores_tokens
        if job.source is not None:
            source = self.run.donors.of(job.source).run(only_first, scorer.vocabulary)
        if scorer.metric.needs_reference:
            if job.clean is not None:
                own = job.clean is job.source
                scorer.reference = source if own else self.run.donors.of(job.clean).run(True)
            elif self.held:
                scorer.reference = self.run.execute((), scorer.reads)
        return source

    def pieces(self, indices: Iterable[int]) -> Iterator[Piece]:
        """Run these variants, stacked into batches."""
        batch: list[_Bound] = []
        filled = 0
        for index in indices:
            variant = self._bind(index)
            cost = self._cost(variant)
            if batch and filled + cost > self.limits.rows:
                yield self._run(batch)
                batch, filled = [], 0
            batch.append(variant)
            filled += cost
        if batch:
            yield self._run(batch)

    def alone(self, index: int) -> Tensor:
        """One variant's values."""
        return self._run([self._bind(index)]).values[0]

    def values(self, variants: Sequence[Sequence[Action]]) -> Tensor:
        """`[variant, example]`, for variants that are actions already."""
        return self.scorer.combine(self._terms(list(variants)))

    def _bind(self, index: int) -> _Bound:
        edits, binder = self.job.variants[index], self.run.binder
        actions = binder.bind(edits or ())
        captures = [a.capture for a in actions if isinstance(a, Release)]
        via = binder.bind(e for edit in edits or () if isinstance(edit, Relay) for e in edit.via)
        lines = np.full(len(self.lines), edits is not None and not edits)
        for action in via or actions:
            lines |= action.present & action.triggers
        # A head or MLP is caught before it is frozen, but a stream after its own patch.
        streams = [a for a in captures if a.point.kind.startswith("resid")]
        earlier = [*(a for a in captures if a not in streams), *via, *streams]
        return _Bound(index, actions, earlier, np.bincount(self.example, lines) > 0)

    def _starts(self, actions: Sequence[Action]) -> tuple[Ints, Ints]:
        """The lines that these actions can change, and from which position."""
        first = np.minimum.reduce([np.full(len(self.lines), NEVER), *(a.first for a in actions)])
        lines = np.flatnonzero(first < NEVER)
        return lines, first[lines] * self.network.anatomy.causal

    def _cost(self, variant: _Bound) -> int:
        if self.runner is None:
            return NEVER
        lines, starts = self._starts(variant.earlier or variant.actions)
        return max(1, self.runner.cost(starts, lines))

    def _run(self, batch: list[_Bound]) -> Piece:
        if any(variant.earlier for variant in batch):
            self._terms([variant.earlier for variant in batch], read=False)
        terms = self._terms([variant.actions for variant in batch])
        indices = np.array([variant.index for variant in batch])
        return Piece(indices, self.scorer.combine(terms), np.stack([v.present for v in batch]))

    def _whole_pass(self, program: Program) -> Tensor:
        return self.network.forward(self.lines, np.arange(len(self.lines)), program, self.where)

    def _terms(self, variants: list[Sequence[Action]], read: bool = True) -> Tensor:
        """`[variant, read, 2]`. What a variant cannot reach keeps the baseline's terms."""
        terms = self.terms.repeat(len(variants), 1, 1)
        if self.runner is None:
            for owner, actions in enumerate(variants):
                if actions:
                    logits = self._whole_pass(Program([*self.shared, *actions]))
                    terms[owner] = self.scorer.terms(logits)
            return terms
        for owners, reads, logits in self._changed(variants, read):
            index = (to_device(owners, terms.device), to_device(reads, terms.device))
            terms[index] = self.scorer.terms(logits, reads)
        return terms

    def _changed(
        self, variants: list[Sequence[Action]], read: bool
    ) -> Iterator[tuple[Ints, Ints, Tensor]]:
        lines, starts = zip(*map(self._starts, variants), strict=True)
        owner = np.arange(len(variants)).repeat([len(own) for own in lines])
        if not len(owner):
            return
        joins = [self._join(actions) for actions in variants]
        items = Items(owner, np.concatenate(lines), np.concatenate(starts), joins)
        program, vocabulary = Program(self.shared, variants), self.scorer.vocabulary
        if isinstance(self.runner, ReplayRunner):
            yield from self.runner.run(program, items, vocabulary)
        elif self.runner is not None:
            owners, reads, stream = self.runner.run(program, items)
            step = self.limits.logit_rows if vocabulary is None else max(1, len(reads))
            for start in range(0, len(reads) if read else 0, step):
                part = slice(start, start + step)
                yield owners[part], reads[part], self.network.read(stream[part], vocabulary)

    def _join(self, actions: Sequence[Action]) -> Point | None:
        taps = self.network.anatomy.taps
        points = (action.point for action in actions if action.triggers)
        return min(points, key=lambda point: taps[point].time, default=None)
