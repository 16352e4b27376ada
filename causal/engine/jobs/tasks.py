"""Cuts what is left of some jobs into tasks, for an executor's workers or for replicas.

Workers take tasks from a queue, so they get many small ones. Replicas have no queue, so each gets
a few large tasks that cost about as much as any other replica's.

A *job* has some steps to do for each example, and its *tally* counts those that are done. A *group*
is the sequences of one example.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from causal.data.batches import Group, cut_into_batches
from causal.engine.jobs.job import Job, Tally
from causal.support.arrays import Ints

# An executor gets at least this many tasks, where there are examples enough.
_FEWEST_TASKS = 32
# Setting an example up, as with a sweep's source and baseline, costs about as much as these steps.
_STEPS_OF_SETUP = 4
# A replica's steps come from so many places in the job, as steps in early layers cost more.
_STRETCHES_PER_REPLICA = 16


class Task(NamedTuple):
    """Some steps of some examples of one job."""

    job_number: int
    groups: list[Group]
    steps: Ints

    @property
    def cost(self) -> int:
        """The work in the task, as the tokens that all its steps run."""
        if not len(self.steps):
            return 0
        return _count_tokens(self.groups) * (len(self.steps) + _STEPS_OF_SETUP)

    def tally(self, jobs: Sequence[Job]) -> Tally:
        """Returns a tally in which just this task is left to do."""
        return Tally(jobs[self.job_number], self.job_number, self.groups, self.steps)


def _count_tokens(groups: Iterable[Group]) -> int:
    return sum(sum(seq.lengths) for group in groups for seq in group)


def _unfinished(tally: Tally) -> list[Task]:
    """Returns what is left of a job, as a task for each set of steps that some examples lack."""
    return [Task(tally.number, groups, tally.steps_left(groups[0])) for groups in tally.pending()]


def tasks_for_workers(tally: Tally, pad: bool) -> Iterator[Task]:
    """Yields the unfinished work of a job, in tasks of at most one batch.

    `pad` says whether sequences of different lengths may share a batch.
    """
    unfinished = _unfinished(tally)
    tokens = sum(_count_tokens(task.groups) for task in unfinished)
    for task in unfinished:
        tokens_per_task = min(tally.job.size.tokens, tokens // _FEWEST_TASKS)
        for batch in cut_into_batches(task.groups, tokens_per_task, pad):
            yield task._replace(groups=[task.groups[index] for index in sorted(batch)])


def tasks_for_replicas(tallies: Sequence[Tally], n_replicas: int) -> list[list[Task]]:
    """Returns each replica's share of the unfinished work. Every rank finds the same shares.

    The examples are shared out, unless they are so few or so unequal that sharing out the steps
    would finish sooner.
    """
    shares: list[list[Task]] = [[] for _ in range(n_replicas)]
    loads = np.zeros(n_replicas, np.int64)
    for tally in tallies:
        for task in _unfinished(tally):
            by_examples = _deal_examples(task, loads)
            by_steps = _deal_steps(task, n_replicas)
            parts = min(by_examples, by_steps, key=lambda parts: max(loads + _costs(parts)))
            loads += _costs(parts)
            for share, part in zip(shares, parts, strict=True):
                if part.groups and len(part.steps):
                    share.append(part)
    return shares


def _costs(tasks: Sequence[Task]) -> Ints:
    return np.array([task.cost for task in tasks])


def _deal_examples(task: Task, loads: Ints) -> list[Task]:
    """Returns a part for each replica. The costliest example left goes to the least loaded one."""
    loads = loads.copy()
    costs = _costs([task._replace(groups=[group]) for group in task.groups])
    owners = np.empty(len(costs), np.int64)
    for index in np.argsort(-costs, kind="stable"):
        owners[index] = loads.argmin()
        loads[owners[index]] += costs[index]
    return [
        task._replace(groups=[task.groups[index] for index in np.flatnonzero(owners == replica)])
        for replica in range(len(loads))
    ]


def _deal_steps(task: Task, n_replicas: int) -> list[Task]:
    """Returns a part for each replica, with all the examples and some stretches of the steps."""
    n_steps = len(task.steps)
    n_stretches = min(n_steps, n_replicas * _STRETCHES_PER_REPLICA)
    stretch_of_step = np.arange(n_steps) * n_stretches // n_steps
    # The stretches are dealt forwards and then backwards, so that no replica is always first.
    turn, place = np.divmod(stretch_of_step, n_replicas)
    owners = np.where(turn % 2 == 0, place, n_replicas - 1 - place)
    return [task._replace(steps=task.steps[owners == replica]) for replica in range(n_replicas)]
