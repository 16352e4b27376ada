"""Runs one job's chunks within their limits, and shrinks the limits if memory runs out."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from causal.data.lines import Ints, Line
from causal.engine.budget import (
    Limits,
    budget_of,
    chunks,
    examples_of,
    sweep_limits,
)
from causal.engine.check import PLAIN, choose, points_of, prepared
from causal.engine.checkpoint import Record
from causal.engine.chunk import Chunk, Piece, Strategy
from causal.engine.jobs import Job
from causal.engine.passes import fetched
from causal.errors import CausalError, is_out_of_memory
from causal.hooks.sources import Sources
from causal.metrics import choose_metric

# Values stay on the device this long, as fetching them makes the host wait for it.
_SECONDS_BETWEEN_FETCHES = 0.5
# Reordering the weights costs about as much as it saves on this many unskipped rows.
_ROWS_WORTH_REORDERING = 12_000


@dataclass
class Task:
    """Some variants of job number `job`, on some examples."""

    job: int
    lines: Sequence[Line]
    variants: Ints

    @property
    def tokens(self) -> int:
        return sum(sum(line.lengths) for line in self.lines)


class Work:
    """Make it, and use it, while the model is borrowed."""

    def __init__(self, sources: Sources, job: Job, engine: str, memory: Any) -> None:
        self.sources, self.network, self.job, self.engine = sources, sources.network, job, engine
        self.metric = choose_metric(job.metric, job.prompts, self.network.encoder)
        self.lines = self.network.encoder.lines(job.prompts)
        points = points_of(self.network, [*job.held, *job.variants.cover])
        budget = budget_of(memory, self.network.device)
        self.limits: Limits = sweep_limits(self.network, self.lines, points, budget)
        self.strategy: Strategy | None = None

    def run(self, tasks: Sequence[Task]) -> Generator[Record, None, None]:
        """Records of `values[variant, example]`. Close the iterator to hand the model back."""
        rows = sum(task.tokens * len(task.variants) for task in tasks)
        waiting = list(reversed(tasks))
        while waiting:
            try:
                with self._ready(self.limits.reorder and rows > _ROWS_WORTH_REORDERING):
                    while waiting:
                        task = waiting.pop()
                        pieces = chunks(task.lines, self.limits.tokens, self.network.may_pad)
                        waiting += [Task(task.job, own, task.variants) for own in reversed(pieces)]
                        for _ in pieces:
                            yield from self._chunk(waiting[-1])
                            waiting.pop()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.limits.rows == 1:
                    raise CausalError(
                        "Out of memory with one example and one variant at a time. Free some "
                        "memory, shorten the prompts, or load the model with device_map='auto'."
                    ) from error
                self.limits = self.limits.halved()

    @contextmanager
    def _ready(self, reorder: bool) -> Iterator[None]:
        with torch.no_grad(), self.network.batching(self.limits.rows):
            if self.strategy is None:
                self.strategy = choose(
                    self.network, self.job, self.metric, self.lines, self.engine, self.limits.rows
                )
            with prepared(self.network, self.strategy, reorder):
                yield

    def _chunk(self, task: Task) -> Iterator[Record]:
        """Takes what is finished out of `task.variants`, so that a retry does only the rest."""
        assert self.strategy is not None
        chunk = Chunk(self.sources, self.job, self.metric, task.lines, self.strategy, self.limits)
        pieces: list[Piece] = []
        last, left = time.monotonic(), len(task.variants)
        for piece in chunk.pieces(task.variants.tolist()):
            pieces.append(piece)
            left -= len(piece.variants)
            if left and time.monotonic() - last > _SECONDS_BETWEEN_FETCHES:
                yield self._record(task, chunk, pieces)
                task.variants = task.variants[-left:]
                pieces, last = [], time.monotonic()
        yield self._record(task, chunk, pieces)

    def _record(self, task: Task, chunk: Chunk, pieces: list[Piece]) -> Record:
        examples = np.array(examples_of(task.lines))
        values, present = np.empty((0, len(examples))), np.empty((0, len(examples)), bool)
        if pieces:
            values = fetched(torch.cat([piece.values for piece in pieces]))
            present = np.concatenate([piece.present for piece in pieces])
        absent = np.full(len(examples), np.nan)
        return {
            "job": np.array(task.job),
            "variants": task.variants[: len(values)],
            "examples": examples,
            "values": values,
            "present": present,
            "baseline": fetched(chunk.baseline),
            "source": absent if chunk.source_values is None else fetched(chunk.source_values),
            "noise": absent if chunk.noise is None else fetched(chunk.noise),
            "fast": np.array(chunk.runner is not None),
            "runner": np.array((self.strategy or PLAIN).runner),
        }

    @torch.no_grad()
    def confirms(self, records: Sequence[Record]) -> bool:
        """Whether the strongest cell of some stored records is what a run gives now."""
        effects = [np.nan_to_num(abs(r["values"] - r["baseline"])) * r["present"] for r in records]
        if not any(own.size for own in effects):
            return True
        record, own = max(
            zip(records, effects, strict=True), key=lambda pair: pair[1].max(initial=-1)
        )
        row, column = np.unravel_index(own.argmax(), own.shape)
        lines = [line for line in self.lines if line.example == record["examples"][column]]
        chunk = Chunk(self.sources, self.job, self.metric, lines, PLAIN, self.limits)
        now = fetched(torch.cat([chunk.baseline, chunk.alone(int(record["variants"][row]))]))
        stored = np.array([record["baseline"][column], record["values"][row, column]])
        slack = 0.02 * own.max() + 10 * self.network.behaviour.slack * max(1, abs(stored).max())
        return bool(np.allclose(now, stored, rtol=0, atol=slack, equal_nan=True))

    def seconds(self, number: int) -> float:
        """The time for the whole job, scaled up from a few batches of a typical chunk."""
        small = chunks(self.lines, min(self.limits.tokens, 128), self.network.may_pad)
        lines, count = small[len(small) // 2], len(self.job.variants)
        sample = np.unique(np.linspace(0, count - 1, min(count, 40)).astype(np.int64))
        times = []
        # The first run pays for the self-check, and the second for the baseline alone.
        for variants in (sample[:0], sample[:0], sample):
            start = time.perf_counter()
            list(self.run([Task(number, lines, variants)]))
            times.append(time.perf_counter() - start)
        per_chunk = times[1] + max(0, times[2] - times[1]) * count / max(1, len(sample))
        return (
            per_chunk * Task(number, self.lines, sample).tokens / Task(number, lines, sample).tokens
        )
