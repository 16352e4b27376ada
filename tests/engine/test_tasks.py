"""Replicas' shares cover the unfinished work exactly once, and cost about the same."""

import numpy as np
import pytest

from causal.data.batches import by_example
from causal.data.sequences import StackInput, TokenSequence
from causal.engine.jobs.job import Job, Tally
from causal.engine.jobs.tasks import tasks_for_replicas


def tally_of(lengths, steps, number=0):
    job = Job()
    job.steps = steps
    job.seqs = [TokenSequence(i, (StackInput((0,) * n, n),)) for i, n in enumerate(lengths)]
    return Tally(job, number, by_example(job.seqs), slice(None))


def cells_of(share, tally):
    """How often each step of each example is in the share."""
    counts = np.zeros(tally.done.shape, int)
    for task in share:
        if task.job_number == tally.number:
            counts[np.ix_([group[0].example for group in task.groups], task.steps)] += 1
    return counts


@pytest.mark.parametrize("n_replicas", [2, 3, 8])
@pytest.mark.parametrize("seed", range(5))
def test_every_unfinished_step_is_in_one_share(n_replicas, seed):
    draw = np.random.default_rng(seed)
    tallies = [
        tally_of(draw.integers(1, 50, draw.integers(1, 12)), steps, number)
        for number, steps in enumerate((1, 3, 200))
    ]
    tallies[1].done = draw.random(tallies[1].done.shape) < 0.5
    tallies[2].done[0, :70] = True
    shares = tasks_for_replicas(tallies, n_replicas)
    for tally in tallies:
        assert np.array_equal(sum(cells_of(share, tally) for share in shares), ~tally.done)


@pytest.mark.parametrize(
    ("lengths", "steps", "splits_steps"),
    [
        ([10] * 8, 144, False),
        ([100, *[10] * 10], 1, False),
        ([10], 144, True),
        ([10] * 3, 144, True),
        ([100, 10], 144, True),
    ],
)
def test_two_replicas_run_equally_many_tokens(lengths, steps, splits_steps):
    tally = tally_of(lengths, steps)
    first, second = (cells_of(share, tally) for share in tasks_for_replicas([tally], 2))
    assert first.sum(1) @ lengths == pytest.approx(second.sum(1) @ lengths, rel=0.05)
    assert (first.any(1) & second.any(1)).any() == splits_steps
    # Early steps cost more, so both need as many of them.
    assert first.sum(0) @ np.arange(steps) == pytest.approx(
        second.sum(0) @ np.arange(steps), rel=0.05
    )


def test_jobs_of_one_step_and_one_example_go_to_different_replicas():
    tallies = [tally_of([10], 1, number) for number in range(4)]
    assert [len(share) for share in tasks_for_replicas(tallies, 4)] == [1] * 4
