"""The engine's entry: check some jobs, run what is left of them, and gather the values."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from causal.data.lines import Line
from causal.engine.budget import chunks, require_room
from causal.engine.checkpoint import Checkpoint, Record
from causal.engine.chunk import flattened
from causal.engine.fingerprint import digest, hooks_digest, model_digest
from causal.engine.jobs import Job, Measured
from causal.engine.options import Estimate, Estimated, Resources
from causal.engine.remote import as_executor, distribute
from causal.engine.table import Table
from causal.engine.work import Task, Work
from causal.errors import CausalError, check_choice
from causal.hooks.sources import Sources
from causal.metrics import Metric
from causal.model import Model
from causal.progress import progress_bar

# An executor gets at least this many tasks, where there are examples enough.
FEWEST_TASKS = 32


def measure(
    model: Model,
    jobs: Sequence[Job],
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> list[Measured]:
    check_choice("engine", engine, ("auto", "fast", "plain"))
    check_resources(resources)
    network, sources, memory = model._network, model._sources(), resources.get("memory")
    executor = None if resources.get("executor") is None else as_executor(resources["executor"])
    variants, examples = sum(len(job.variants) for job in jobs), len(jobs[0].prompts)
    require_room(
        variants * examples,
        f"{variants:,} variants x {examples:,} examples",
        "Sweep fewer axes with by=, a part of the site, or a slice of the examples at a time.",
    )
    with network.borrowed():
        works = [Work(sources, job, engine, memory) for job in jobs]
        for work in works:
            # Bad sites and spans are refused now, whichever chunk they are in.
            edits = [*work.job.held, *flattened(work.job.variants.cover)]
            sources.open(work.lines, len(work.job.prompts)).bind(edits)
        if resources.get("dry_run"):
            raise Estimated(_estimate(works, variants, examples))
        checkpoint = None
        if (folder := resources.get("checkpoint")) is not None:
            checkpoint = Checkpoint(
                folder, identity_of(model, [(w.job, w.lines, w.metric) for w in works])
            )
            checkpoint.claim()

    tables = [Table(len(job.variants), len(job.prompts)) for job in jobs]
    for record in checkpoint.records() if checkpoint else ():
        tables[int(record["job"])].fill(record)
    tasks = [tables[number].tasks(number, work.lines) for number, work in enumerate(works)]
    total = sum(table.size for table in tables)
    with ExitStack() as stack:
        if executor is None:
            stack.enter_context(network.borrowed())
            records = _locally(works, tasks)
            records = records if checkpoint is None else checkpoint.keeping(records)
        else:
            small = [piece for w, own in zip(works, tasks, strict=True) for piece in _split(w, own)]
            records = distribute(model, _Service(jobs, engine, memory), small, executor, checkpoint)
        stack.enter_context(closing(records))
        bar = stack.enter_context(progress_bar(total, progress, done=sum(t.filled for t in tables)))
        for record in records:
            bar.update(tables[int(record["job"])].fill(record))
    return [t.measured(w.job, _info(model, w)) for t, w in zip(tables, works, strict=True)]


def check_resources(resources: Any) -> None:
    for name in resources:
        check_choice("argument", name, Resources.__annotations__)
    if not isinstance(folder := resources.get("checkpoint"), str | os.PathLike | None):
        raise CausalError(f"checkpoint= is the path of a folder, not {folder!r}.")


def _locally(works: list[Work], tasks: list[list[Task]]) -> Generator[Record, None, None]:
    for work, own in zip(works, tasks, strict=True):
        yield from work.run(own)


def _split(work: Work, tasks: list[Task]) -> list[Task]:
    tokens = min(work.limits.tokens, sum(task.tokens for task in tasks) // FEWEST_TASKS)
    pad = work.network.may_pad
    return [replace(task, lines=own) for task in tasks for own in chunks(task.lines, tokens, pad)]


@dataclass
class _Service:
    jobs: Sequence[Job]
    engine: str
    memory: Any
    works: dict[int, Work] = field(default_factory=dict)

    def run(
        self, sources: Sources, task: Task, done: Sequence[Record]
    ) -> Generator[Record, None, None]:
        job = self.jobs[task.job]
        if task.job not in self.works:
            self.works[task.job] = Work(sources, job, self.engine, self.memory)
        tasks = [task]
        if done:
            table = Table(len(job.variants), len(job.prompts))
            for record in done:
                table.fill(record)
            tasks = table.tasks(task.job, task.lines, task.variants)
        return self.works[task.job].run(tasks)


def _estimate(works: list[Work], variants: int, examples: int) -> Estimate:
    seconds = sum(work.seconds(number) for number, work in enumerate(works))
    result, strategy = 8 * variants * examples, works[0].strategy
    assert strategy is not None
    peak = max(work.limits.peak for work in works) + result
    return Estimate(variants, examples, peak, result, seconds, strategy.engine)


def model_identity(model: Model) -> dict[str, str]:
    network = model._network
    return {
        "model": model_digest(network),
        "set of hooks or model.edit": digest([hooks_digest(network), network.loan.frames]),
    }


def identity_of(model: Model, jobs: Sequence[tuple[Job, Sequence[Line], Metric]]) -> dict[str, str]:
    return model_identity(model) | {
        "data set": digest([(lines, j.source, j.clean, metric.data) for j, lines, metric in jobs]),
        "metric": digest([metric.function or metric.name for *_, metric in jobs]),
        "site or edit": digest([(job.held, job.variants.identity) for job, *_ in jobs]),
    }


def _info(model: Model, work: Work) -> dict[str, Any]:
    return model._describe(work.job.prompts, work.lines) | {
        "metric": work.metric.name,
        "edits": [repr(edit) for edit in work.job.held],
    }
