"""`Job`: the one form in which work reaches `run_jobs`, and `Tally`, which counts what is done.

A *record* is a dict of arrays that finishes some steps of some examples. A *group* is the sequences
of one example, and `pad` says whether sequences of different lengths may share a batch.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from causal.data.batches import BatchSize, Group, in_batches, sequences_in
from causal.data.sequences import TokenSequence
from causal.engine.checkpoints.folder import Checkpoint, Record
from causal.engine.portable import Portable
from causal.support.arrays import Ints


class Job(Portable):
    """Work on some examples, in the same number of steps for each.

    As a `Portable`, it leaves its cached properties out when it is pickled for a worker.

    Attributes:
        seqs: The sequences of all the examples.
        steps: The number of steps. In a sweep, each variant is one.
        wanted: The steps that are to be run.
    """

    seqs: Sequence[TokenSequence]
    steps = 1
    wanted: Ints | slice = slice(None)

    @property
    def size(self) -> BatchSize:
        """How large a batch may be. Make it a cached property, so that a worker sizes its own."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Decides what must be alike on all replicas, before each of them works alone."""
        _ = self.size

    def run(self, seqs: Sequence[TokenSequence], steps: Ints) -> Iterator[Record]:
        """Runs these steps on one batch. Each record holds the numbers of its `"examples"`."""
        raise NotImplementedError

    def take_in(self, record: Record) -> Record:
        """Gets each new record once, where it was made. Returns the part that is passed on."""
        return record

    def steps_of(self, record: Record) -> Ints:
        """Returns the steps that a record finishes, for all of its examples."""
        return np.arange(self.steps)


class Tally:
    """Which steps of a job are done for which examples. Nothing is ever counted twice.

    Attributes:
        number: The job's place among those that run together. Its records hold that as `"job"`.
        groups: The sequences of each example.
        done: A mask `[example, step]`. A step that is not wanted counts as done.
    """

    def __init__(
        self, job: Job, number: int, groups: Sequence[Group], wanted: Ints | slice
    ) -> None:
        self.job = job
        self.number = number
        self.groups = groups
        self._row_of_example = {group[0].example: row for row, group in enumerate(groups)}
        self.done = np.ones((len(groups), job.steps), bool)
        self.done[:, wanted] = False

    def add(self, record: Record) -> int:
        """Marks a record's steps as done, and returns their number over all its examples.

        Returns 0 if any of them was done already. The caller must then drop the record.
        """
        rows = np.array([self._row_of_example[example] for example in record["examples"].tolist()])
        steps = self.job.steps_of(record)
        cells = np.ix_(rows, steps)
        if self.done[cells].any():
            return 0
        self.done[cells] = True
        return len(rows) * len(steps)

    def steps_left(self, group: Group) -> Ints:
        """Returns the steps that an example still lacks."""
        return np.flatnonzero(~self.done[self._row_of_example[group[0].example]])

    def pending(self) -> list[list[Group]]:
        """Returns the unfinished examples, in lists of those that lack the same steps."""
        by_steps_done: dict[bytes, list[Group]] = {}
        for group, done in zip(self.groups, self.done, strict=True):
            if not done.all():
                by_steps_done.setdefault(np.packbits(done).tobytes(), []).append(group)
        return list(by_steps_done.values())

    def finish(self, pad: bool) -> Generator[Record, None, None]:
        """Runs what is left in this process. Call it inside `call.borrowed()`.

        That block locks the model, and puts it in eval mode and in the call's precision.
        """
        for groups in self.pending():
            records = in_batches(groups, self.job.size, pad, partial(self._run, groups))
            with closing(records):
                yield from map(self.job.take_in, records)

    def _run(self, groups: Sequence[Group], batch: list[int]) -> Iterator[Record]:
        """Yields the records of one batch, which lists indices into `groups`."""
        # A batch that is tried again after running out of memory may be partly done.
        unfinished = [index for index in batch if len(self.steps_left(groups[index]))]
        if not unfinished:
            return
        steps = self.steps_left(groups[unfinished[0]])
        for record in self.job.run(sequences_in(groups, unfinished), steps):
            yield {"job": np.array(self.number), **record}


def run_here(
    tallies: Sequence[Tally], pad: bool, checkpoint: Checkpoint | None, writer: str = ""
) -> Generator[Record, None, None]:
    """Runs what is left of some jobs in this process, and yields their records.

    The caller must add each record to its tally. Each goes to the checkpoint first, in a file whose
    name has `writer` in it, and an interrupt loses none.
    """
    try:
        for tally in tallies:
            with closing(tally.finish(pad)) as records:
                for record in records:
                    if checkpoint is not None:
                        checkpoint.add(record, writer)
                    yield record
    finally:
        if checkpoint is not None:
            checkpoint.flush(writer)
