"""Shares jobs out between the replicas of a distributed model, and gives every rank all records.

A *rank* is one process of a `torchrun` job, and a *replica* is the ranks that hold one copy of the
model. A *job* has some steps to do for each example, and yields *records*, which are dicts of
arrays. Its *tally* counts the steps that are done.

The replicas work on their own tasks for a *round* of a few seconds, and then exchange the records
that they have made. So all ranks see the same records in the same order, and the checkpoint and
the progress bar are never more than a round behind.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from causal.engine.call import Call
from causal.engine.checkpoints.folder import Checkpoint, Record
from causal.engine.jobs.job import Job, Tally
from causal.engine.jobs.tasks import Task, tasks_for_replicas
from causal.support.ranks import Ranks
from causal.support.ranks.generators import draw_apart, generator_states, set_generator_states

SHORTEST_ROUND_SECONDS = 2.0
_LONGEST_ROUND_SECONDS = 30.0
# At the end of a round, a replica may wait for another to finish a record. Rounds last for about
# so many records, so that little time is lost in this way.
_RECORDS_PER_ROUND = 10
# A round ends early once the records of all the replicas may take this much memory.
_BYTES_PER_ROUND = 1 << 28


class _Round(NamedTuple):
    """What one replica did in a round, and whether it has finished its tasks."""

    records: list[Record]
    seconds_per_record: float
    is_last: bool


def run_on_replicas(
    call: Call, tallies: Sequence[Tally], checkpoint: Checkpoint | None
) -> Generator[Record, None, None]:
    """Runs this replica's share of what is left, and yields the records of all the replicas."""
    ranks = call.ranks
    unfinished_jobs = [tally.job for tally in tallies if not tally.done.all()]
    if not unfinished_jobs:
        return
    call.context.compute_means_on(ranks)
    for job in unfinished_jobs:
        job.prepare()
    tasks = tasks_for_replicas(tallies, ranks.n_replicas)[ranks.replica_index]
    own_records = _run_tasks([tally.job for tally in tallies], tasks, call.may_pad)
    draw_apart(ranks.replica_index)
    with closing(own_records):
        for records in _rounds(ranks, own_records):
            if checkpoint is not None:
                for record in records:
                    checkpoint.add(record)
                checkpoint.flush()
            yield from records
    set_generator_states(ranks.first(generator_states()))
    for job in unfinished_jobs:
        _agree_on_batch_size(ranks, job)


def _run_tasks(
    jobs: Sequence[Job], tasks: Sequence[Task], pad: bool
) -> Generator[Record, None, None]:
    """Yields the records of this replica's tasks."""
    for task in tasks:
        tally = task.tally(jobs)
        with closing(tally.finish(pad)) as records:
            # `add` marks a record's steps as done, and returns 0 for a repeat, which is dropped.
            yield from filter(tally.add, records)


def _rounds(ranks: Ranks, own_records: Iterator[Record]) -> Iterator[list[Record]]:
    """Yields the records of each round, from all the replicas, until they have all finished."""
    seconds = SHORTEST_ROUND_SECONDS
    while True:
        # Only this replica's ranks agree while it works, so a job inside this one is not shared.
        with ranks.together(), ranks.within_replica() as replica:
            own_round = _work(replica, own_records, seconds, _BYTES_PER_ROUND // ranks.n_replicas)
        rounds = ranks.gather_from_replicas(own_round)
        yield [record for one_round in rounds for record in one_round.records]
        if all(one_round.is_last for one_round in rounds):
            return
        slowest = max(one_round.seconds_per_record for one_round in rounds)
        seconds = max(SHORTEST_ROUND_SECONDS, _RECORDS_PER_ROUND * slowest)
        seconds = min(seconds, _LONGEST_ROUND_SECONDS)


def _work(replica: Ranks, own_records: Iterator[Record], seconds: float, room: int) -> _Round:
    """Makes this replica's records for so many `seconds`, or until they fill `room` bytes."""
    start = time.monotonic()
    records = []
    n_bytes = 0
    for record in own_records:
        records.append(record)
        n_bytes += sum(np.asarray(array).nbytes for array in record.values())
        elapsed = time.monotonic() - start
        is_over = elapsed >= seconds or n_bytes >= room
        # The ranks of a replica compute together, so they all go by the first one's clock.
        if replica.first(is_over):
            return _Round(records, elapsed / len(records), is_last=False)
    return _Round(records, 0.0, is_last=True)


def _agree_on_batch_size(ranks: Ranks, job: Job) -> None:
    """Halves the job's batches as far as any replica had to, since later work may use that size."""
    tokens = ranks.least(job.size.tokens)
    while job.size.tokens > tokens:
        job.size.halve()
