"""Scores for every edge: attribution patching, its integrated form, and exact patching."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
import xarray as xr

from causal.circuits.circuit import model_record
from causal.circuits.evaluation import bench_for
from causal.circuits.ranking import EdgeScores
from causal.data.lines import Array
from causal.data.prompts import Pairs
from causal.engine.advice import warn_if_partly_read
from causal.engine.budget import Sizes, examples_of
from causal.engine.checkpoint import Call, Checkpoint, Record
from causal.engine.edges import Bench, Trial
from causal.engine.measure import FEWEST_TASKS, check_resources
from causal.engine.options import Estimate, Resources
from causal.engine.remote import as_executor, distribute
from causal.errors import CausalError, check_choice, check_count
from causal.hooks.sources import Sources
from causal.model import Model
from causal.progress import progress_bar

METHODS = ("eap", "eap-ig", "exact")


@dataclass
class _Scorer:
    """Scores tasks of `(examples, first edge)`, here or on a worker."""

    pairs: Pairs
    metric: Any
    method: str
    steps: int
    options: dict[str, Any]
    bench: Bench | None = None

    def run(
        self, sources: Sources, task: tuple[list[int], int], done: Sequence[Record]
    ) -> Generator[Record, None, None]:
        self.bench = self.bench or Bench(sources, self.pairs, self.metric, **self.options)
        totals = _Totals(len(self.bench.graph), len(self.pairs))
        totals.reached[task[0]] = task[1]
        totals.add_all(done)
        while left := totals.tasks(self.bench, task[0]):
            with self.bench.halving():
                yield from self._chunk(self.bench, totals, *left[0])

    def _chunk(
        self, bench: Bench, totals: _Totals, examples: list[int], start: int
    ) -> Generator[Record, None, None]:
        trial = Trial(bench, [line for line in bench.lines if line.example in examples])
        shared = {
            "examples": np.array(trial.examples),
            "unedited": np.stack([trial.clean, trial.ablated]),
        }
        with closing(self._sums(trial, start)) as parts:
            for sums in parts:
                record = shared | {"start": np.array(start), "sums": sums}
                totals.add(record)
                yield record
                start += len(sums)

    def _sums(self, trial: Trial, start: int) -> Generator[Array, None, None]:
        if self.method == "exact":
            yield from trial.effects(start)
        elif self.method == "eap":
            yield trial.attributions([0.0])
        else:
            # The authors' grid: from the corrupt input to a step short of the clean one.
            yield trial.attributions([1 - k / self.steps for k in range(self.steps)])


class _Totals:
    """Sums over examples. Each example's edges are done in order, up to `reached`."""

    def __init__(self, edges: int, examples: int) -> None:
        self.sums, self.reached = np.zeros(edges), np.zeros(examples, dtype=np.int64)
        self.unedited, self._waiting = np.zeros((2, examples)), list[Record]()

    def add(self, record: Record) -> int:
        """Records may come in any order. One that is early waits, and a repeat is never added."""
        before, self._waiting = self.reached.sum(), [*self._waiting, record]
        while ready := [
            own for own in self._waiting if (self.reached[own["examples"]] == own["start"]).all()
        ]:
            examples, start, sums = (ready[0][name] for name in ("examples", "start", "sums"))
            self.sums[start : start + len(sums)] += sums
            self.reached[examples] += len(sums)
            self.unedited[:, examples] = ready[0]["unedited"]
            self._waiting = [
                own
                for own in self._waiting
                if (self.reached[own["examples"]] <= own["start"]).all()
            ]
        return int(self.reached.sum() - before)

    def add_all(self, records: Iterable[Record]) -> None:
        for record in sorted(records, key=lambda record: int(record["start"])):
            self.add(record)
        # What follows a lost piece is done again, perhaps in other batches.
        self._waiting = []

    def tasks(
        self, bench: Bench, among: Sequence[int], tokens: int | None = None
    ) -> list[tuple[list[int], int]]:
        starts = sorted(set(self.reached[among].tolist()) - {len(self.sums)})
        groups = {start: [e for e in among if self.reached[e] == start] for start in starts}
        return [
            (examples_of(own), s)
            for s, group in groups.items()
            for own in bench.chunks(group, tokens)
        ]


def score_edges(
    model: Model,
    pairs: Pairs,
    method: str = "eap-ig",
    metric: Any = None,
    *,
    steps: int = 5,
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> EdgeScores:
    """How much the metric changes when each edge alone carries its corrupt value.

        causal.score_edges(model, pairs).top(200)

    Args:
        method: `"eap"` estimates it from the clean run's gradient (Syed et al. 2023). `"eap-ig"`
            averages the gradient over inputs between corrupt and clean (Hanna et al. 2024).
            `"exact"` patches every edge, which takes one partial run each.
        steps: The inputs that `"eap-ig"` averages over.

    The other arguments are those of `patch`.
    """
    check_choice("method", method, METHODS)
    check_count("steps", steps)
    check_resources(resources)
    executor = None if resources.get("executor") is None else as_executor(resources["executor"])
    options = {"engine": engine, "memory": resources.get("memory")}
    options["variants"] = 1024 if method == "exact" else 1
    scorer, checkpoint = _Scorer(pairs, metric, method, steps, options), None
    with bench_for(model, pairs, metric, **options) as bench:
        warn_if_partly_read(bench.metric, bench.lines)
        if method == "eap" and bench.metric.needs_reference:
            raise CausalError(
                "KL is at its minimum on the clean run, so plain EAP has no gradient and would "
                "return rounding noise. Use method='eap-ig', or a metric such as 'logit_diff'."
            )
        totals, everyone = _Totals(len(bench.graph), len(pairs)), list(range(len(pairs)))
        if resources.get("dry_run"):
            return _estimate(bench, method, steps)  # type: ignore[return-value]
        if (folder := resources.get("checkpoint")) is not None:
            aspects = {
                "data set": [bench.lines, pairs],
                "metric": [bench.metric.function or bench.metric.name],
                "site or edit": ["edges", method, steps * (method == "eap-ig")],
            }
            # Version 1 had the data columns in the pairs.
            own = aspects | {"data set": [bench.lines, pairs, bench.metric.data]}
            old = (aspects, model._network.loan.frames)
            checkpoint = Checkpoint(
                folder, Call(bench.network, own, partial(_confirms, bench), old)
            )
            totals.add_all(checkpoint.records())
        info = model._describe(pairs.clean, bench.lines) | bench.info() | model_record(model)
    with (
        model._network.borrowed() if executor is None else nullcontext(),
        torch.inference_mode(False),
    ):
        if executor is None:
            scorer.bench, sources = bench, model._sources()
            records = (
                r for task in totals.tasks(bench, everyone) for r in scorer.run(sources, task, ())
            )
            records = records if checkpoint is None else checkpoint.keeping(records)
        else:
            tokens = sum(line.lengths[0] for line in bench.lines) // FEWEST_TASKS
            tasks = totals.tasks(bench, everyone, max(1, tokens))
            records = distribute(model, scorer, tasks, executor, checkpoint)
        size, done = len(bench.graph) * len(pairs), int(totals.reached.sum())
        with closing(records), progress_bar(size, progress, method, "edge", done) as bar:
            for record in records:
                bar.update(totals.add(record))
    if (totals.reached < len(bench.graph)).any():
        raise CausalError("Some of the workers' results did not fit together. Run the call again.")
    if not np.isfinite(totals.sums).all():
        raise CausalError(
            "Some scores are not finite. Check the metric, or load the model in float32."
        )
    clean, corrupt = totals.unedited.mean(1).tolist()
    info |= {
        "title": f"Edge scores by {method}",
        "method": method,
        "steps": steps,
        "clean": clean,
        "corrupt": corrupt,
    }
    return EdgeScores(xr.Dataset({"score": ("edge", totals.sums / len(pairs))}), info)


def _confirms(bench: Bench, records: list[Record]) -> bool:
    """Whether one example's clean and corrupt values are still the stored ones."""
    example, stored = records[0]["examples"][0], records[0]["unedited"][:, :1]
    trial = Trial(bench, [line for line in bench.lines if line.example == example])
    slack = 10 * bench.network.behaviour.slack * max(1, abs(stored).max())
    return bool(np.allclose([trial.clean, trial.ablated], stored, rtol=0, atol=slack))


def _estimate(bench: Bench, method: str, steps: int) -> Estimate:
    """From one chunk: one gradient, or one batch of edges from the middle."""
    lines, edges = bench.chunks()[0], len(bench.graph)
    began = time.perf_counter()
    trial = Trial(bench, lines)
    ready = time.perf_counter()
    if method == "exact":
        with closing(trial.effects(edges // 2)) as batches:
            repeats = edges / len(next(batches))
    else:
        trial.attributions([0.5])
        repeats = steps if method == "eap-ig" else 1
    seconds = (
        (ready - began + (time.perf_counter() - ready) * repeats) * len(bench.lines) / len(lines)
    )
    sizes = Sizes(bench.network, lines)
    peak = trial.size + trial.rows * (
        sizes.depth * sizes.block + 2 * len(bench.graph.receivers) * sizes.stream
    )
    return Estimate(edges, len(bench.pairs), peak, 8 * edges, seconds, bench.strategy.engine)
