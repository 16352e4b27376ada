"""`run_jobs`: the one path by which every public function runs its batches.

It resumes from the checkpoint, runs what is left here, on the executor or on replicas, retries
smaller when memory runs out, keeps what is new, and shows the progress.

A *job* has some steps to do for each example, and yields *records*, which are dicts of arrays. Its
`Tally` counts which of its `wanted` steps are done. A record has its job's number under `"job"`,
and its examples' under `"examples"`. A thread that *borrows* the model locks it, and puts it in
eval mode.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from causal.data.batches import BatchSize, by_example
from causal.data.sequences import TokenSequence, examples_of
from causal.engine.call import BareCall, Call
from causal.engine.checkpoints.folder import Checkpoint, Identity, Record
from causal.engine.checkpoints.migrations import job_number
from causal.engine.jobs.executors import distribute
from causal.engine.jobs.job import Job, Tally, run_here
from causal.engine.jobs.replicas import run_on_replicas
from causal.support.arrays import Array, Ints
from causal.support.progress import progress_bar


def run_jobs(
    call: BareCall,
    jobs: Sequence[Job],
    consume: Callable[[Record], object],
    identity: Identity | None = None,
    label: str = "",
    unit: str = "run",
) -> None:
    """Hands `consume` records, in any order, that cover each step of each example exactly once.

    On a distributed model, every rank's `consume` gets the same records in the same order.

    Args:
        identity: What a checkpoint must have been made by. A call with a checkpoint needs one.
        label: The progress bar's title.
        unit: What the progress bar calls one step of one example.
    """
    tallies = [
        Tally(job, number, by_example(job.seqs), job.wanted) for number, job in enumerate(jobs)
    ]
    total = sum(int(np.count_nonzero(~tally.done)) for tally in tallies)
    checkpoint = open_checkpoint(call, identity)

    def accept(record: Record) -> int:
        """Consumes a record unless it repeats another. Returns how many steps it finished."""
        finished = tallies[job_number(record)].add(record)
        if finished:
            consume(record)
        return finished

    resumed = sum(map(accept, checkpoint.records())) if checkpoint else 0
    # An executor's workers may be threads, which could not borrow a model that this thread holds.
    runs_here = call.options.executor is None or call.is_borrowed
    with call.borrowed() if runs_here else nullcontext():
        if not runs_here:
            records = distribute(call, tallies, checkpoint)
        elif isinstance(call, Call) and call.ranks.n_replicas > 1:
            records = run_on_replicas(call, tallies, checkpoint)
        else:
            records = run_here(tallies, call.may_pad, checkpoint)
        progress = progress_bar(total, call.options.progress, label, unit, resumed)
        with closing(records), progress as bar:
            for record in records:
                bar.update(accept(record))
    assert all(tally.done.all() for tally in tallies)


def open_checkpoint(call: BareCall, identity: Identity | None) -> Checkpoint | None:
    """Returns the call's checkpoint, if it has one. A folder of other work is refused."""
    if call.options.checkpoint is None:
        return None
    assert identity is not None
    with call.borrowed():
        return Checkpoint(call.options.checkpoint, identity)


@dataclass
class MapJob(Job):
    """A job of one step, which applies a function to each batch.

    Attributes:
        function: Makes arrays `[example, ...]` from a batch's sequences.
        sized: Returns the size of a batch. It is called in the process that runs the job.
        alone: Whether the function gets one example at a time.
        keep: Takes out of each new record what is too large to pass on, and returns the rest.
    """

    seqs: Sequence[TokenSequence]
    function: Callable[[Sequence[TokenSequence]], Record]
    sized: Callable[[], BatchSize]
    alone: bool = False
    keep: Callable[[Record], Record] | None = None

    @cached_property
    def size(self) -> BatchSize:
        return self.sized()

    def run(self, seqs: Sequence[TokenSequence], steps: Ints) -> Iterator[Record]:
        batches = by_example(seqs) if self.alone else [seqs]
        for batch in batches:
            yield {"examples": np.array(examples_of(batch)), **self.function(batch)}

    def take_in(self, record: Record) -> Record:
        return record if self.keep is None else self.keep(record)


def gathered(records: Sequence[Record], n: int) -> dict[str, Array]:
    """Joins the records' arrays `[example, ...]`, in the order of the `n` examples.

    Where batches differ in their other sizes, floats are padded with NaN, and all else with 0.
    """
    columns = {}
    for name in records[0]:
        if name in ("job", "examples"):
            continue
        parts = [np.asarray(record[name]) for record in records]
        largest_shape = np.max([part.shape for part in parts], 0)
        dtype = np.result_type(*{part.dtype for part in parts})
        padding = np.nan if dtype.kind == "f" else 0
        column = np.full((n, *largest_shape[1:]), padding, dtype)
        for record, part in zip(records, parts, strict=True):
            column[np.ix_(record["examples"], *map(np.arange, part.shape[1:]))] = part
        columns[name] = column
    return columns
