"""The engine's entry: check some jobs, run what is left of them, and gather the values."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from causal.engine import identity_v1
from causal.engine.advice import warn_if_partly_read, warn_of_futile_edits
from causal.engine.budget import chunks, require_room
from causal.engine.checkpoint import Call, Checkpoint, Record
from causal.engine.chunk import flattened
from causal.engine.jobs import Job, Measured
from causal.engine.options import Estimate, Estimated, Resources
from causal.engine.remote import as_executor, distribute
from causal.engine.table import Table
from causal.engine.work import Task, Work
from causal.errors import CausalError, check_choice
from causal.hooks.sources import Sources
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
        futile = jobs[0].advise and _advise(works[0])
        if resources.get("dry_run"):
            raise Estimated(_estimate(works, variants, examples))
        checkpoint = None
        if (folder := resources.get("checkpoint")) is not None:
            checkpoint = Checkpoint(folder, call_of(works))

    tables = [Table(len(job.variants), len(job.prompts)) for job in jobs]
    for record in checkpoint.records() if checkpoint else ():
        tables[int(record["job"])].fill(record)
    tasks = [tables[number].tasks(number, work.lines) for number, work in enumerate(works)]
    total = sum(table.size for table in tables)
    with network.borrowed() if executor is None else nullcontext():
        if executor is None:
            records = _locally(works, tasks)
            records = records if checkpoint is None else checkpoint.keeping(records)
        else:
            small = [piece for w, own in zip(works, tasks, strict=True) for piece in _split(w, own)]
            records = distribute(model, _Service(jobs, engine, memory), small, executor, checkpoint)
        done = sum(table.filled for table in tables)
        with closing(records), progress_bar(total, progress, done=done) as bar:
            for record in records:
                bar.update(tables[int(record["job"])].fill(record))
    # In half precision a result warns of its rounding noise instead.
    if jobs[0].advise and not futile and jobs[0].variants.cover and model.hf.dtype.itemsize > 2:
        tables[0].warn_if_flat()
    return [t.measured(w.job, _info(model, w)) for t, w in zip(tables, works, strict=True)]


def _advise(work: Work) -> bool:
    """Whether an edit can have no effect."""
    warn_if_partly_read(work.metric, work.lines, work.job.prompt_only)
    run = work.sources.open(work.lines, len(work.job.prompts), lenient=True)
    return warn_of_futile_edits(run, work.job, work.metric)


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


def call_of(works: Sequence[Work]) -> Call:
    def aspects(held: Sequence[Any]) -> dict[str, Any]:
        return {
            "data set": [(w.lines, w.job.source, w.job.clean, w.metric.data) for w in works],
            "metric": [work.metric.function or work.metric.name for work in works],
            "site or edit": [
                (h, w.job.variants.identity) for h, w in zip(held, works, strict=True)
            ],
        }

    def confirm(records: list[Record]) -> bool:
        stored = [record for record in records if "values" in record]
        return all(
            work.confirms([r for r in stored if r["job"] == n]) for n, work in enumerate(works)
        )

    network, first = works[0].network, works[0]
    call = Call(network, aspects([work.job.held for work in works]), confirm)
    if first.lines[0].origin is not None and len(works) == 1:
        edits = (first.job.held, *network.loan.frames)
        held, *frames = (identity_v1.for_each_draw(network, first.lines, own) for own in edits)
        call.version_1 = (aspects([held]), frames)
    return call


def _info(model: Model, work: Work) -> dict[str, Any]:
    return model._describe(work.job.prompts, work.lines) | {
        "metric": work.metric.name,
        "edits": [repr(edit) for edit in work.job.held],
    }
