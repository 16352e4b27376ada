"""Real ranks agree, fail together and end the job, here on bare collectives with no model."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from causal import CausalError
from causal.data.batches import BatchSize, in_batches
from causal.engine.memory import FreeMemory, free_memory, free_on, sharing_memory
from causal.engine.passes.minibatches import placeholders
from causal.support.errors import attempt
from causal.support.ranks import Ranks, add_up, attempt_together, watcher
from causal.support.ranks.ledger import LEDGER
from tests.distributed.processes import Processes

slow = pytest.mark.slow


def in_pairs():
    """Returns ranks whose replicas have two each, and the group of this one's replica."""
    rank = dist.get_rank()
    first = rank - rank % 2
    return Ranks([first, first + 1]), dist.new_subgroups(2)[0]


def summed(value, group):
    tensor = torch.full((3,), float(value))
    add_up(tensor, group)
    return tensor[0].item()


def raised(function):
    """Returns the type, the text and the notes of what a function raises."""
    try:
        function()
    except BaseException as error:
        return type(error), str(error), "".join(getattr(error, "__notes__", ()))
    raise AssertionError("Nothing was raised.")


def agree():
    ranks, _ = in_pairs()
    with ranks.together():
        with ranks.within_replica() as replica:
            own = replica.gather(ranks.rank), replica.on_first(lambda: ranks.rank)
        large = ranks.gather(bytes([ranks.rank]) * 50_000 * ranks.rank)
        return own, ranks.least(9 - ranks.rank), [(len(part), set(part)) for part in large]


@slow
def test_ranks_agree_among_all_or_within_a_replica(four):
    large = [(0, set()), (50_000, {1}), (100_000, {2}), (150_000, {3})]
    assert four.run(agree) == [(([0, 1], 0), 6, large)] * 2 + [(([2, 3], 2), 6, large)] * 2


def fail_at_every_point():
    """Each rank in turn fails at each point of nested blocks, and then all go on."""
    ranks, group = in_pairs()
    outcomes = []

    def program(culprit, failing_point):
        def point(number):
            if (ranks.rank, number) == (culprit, failing_point):
                raise KeyError(f"{culprit} at {number}")

        with ranks.together():
            point(0)
            assert attempt(lambda: summed(1, group)) == 2
            with ranks.within_replica():
                point(1)
                add_up(torch.ones(2, 5, dtype=torch.bfloat16), group)
                point(2)
            point(3)
            ranks.gather("x" * 50_000)
            point(4)

    for culprit in (0, 3):
        for number in range(5):
            kind, text, notes = raised(lambda: program(culprit, number))  # noqa: B023
            names_culprit = ranks.rank == culprit or f"raised on rank {culprit}" in notes
            outcomes.append((kind, text, names_culprit, summed(ranks.rank, group)))
    return outcomes


@slow
def test_all_ranks_raise_the_error_of_one_and_stay_in_step(four):
    for outcomes, total in zip(four.run(fail_at_every_point), (1, 1, 5, 5), strict=True):
        texts = [f"'{culprit} at {number}'" for culprit in (0, 3) for number in range(5)]
        assert outcomes == [(KeyError, text, True, total) for text in texts]


def fail_in_several_ways():
    ranks, group = in_pairs()

    class Unpicklable(Exception):
        pass

    def program(errors):
        with ranks.together():
            if ranks.rank in errors:
                raise errors[ranks.rank]
            summed(1, group)

    def try_something():
        if ranks.rank == 1:
            raise TypeError("no")
        return summed(1, group)

    with ranks.together():
        tried = repr(attempt_together(try_something)), summed(1, group)
    return (
        raised(lambda: program({1: Unpicklable("odd")}))[1],
        raised(lambda: program({0: ValueError(), 1: KeyboardInterrupt()}))[0],
        raised(lambda: ranks.on_first(lambda: 1 / 0))[0],
        tried,
    )


@slow
def test_any_kind_of_failure_is_shared(two):
    shared = (KeyboardInterrupt, ZeroDivisionError, ("TypeError('no')", 2))
    assert two.run(fail_in_several_ways) == [("Unpicklable: odd", *shared), ("odd", *shared)]


def batches_with_a_rank_ahead():
    """Sums are queued as on a GPU, so rank 0 fetches a batch that rank 1 never computed."""
    ranks, group = in_pairs()
    fetched = []

    def run(batch):
        sums = [torch.tensor([index + 1.0]) for index in batch]
        queue = []
        for tensor in sums:
            if ranks.rank == 1 and len(queue) == 2:
                time.sleep(0.1)
                raise torch.OutOfMemoryError
            queue.append(LEDGER.start(tensor, group))
        for work in queue:
            work.wait()
        fetched.append(torch.cat(sums).tolist())
        yield from fetched[-1]

    size = BatchSize(8)
    with ranks.together():
        groups = [[seq] for seq in placeholders(8)]
        return list(in_batches(groups, size, False, run)), size.tokens, fetched[0]


@slow
def test_nothing_that_was_computed_from_a_dummy_is_accepted(two):
    ahead, behind = two.run(batches_with_a_rank_ahead)
    assert ahead[2][:3] == [2, 4, 3]  # The last is a sum with a dummy.
    assert ahead[:2] == behind[:2] == ([2, 4, 6, 8, 10, 12, 14, 16], 2)


def inner_batches_that_do_not_fit():
    ranks, group = in_pairs()
    groups = [[seq] for seq in placeholders(4)]

    def inner(batch):
        if ranks.rank == 0 and len(batch) > 1:
            raise MemoryError
        return [summed(batch[0], group)]

    def outer(batch):
        return [list(in_batches(groups, BatchSize(4), False, inner))]

    def never(batch):
        return inner([0, 1])

    with ranks.together():
        result = list(in_batches(groups[:1], BatchSize(1), False, outer))
        return result, raised(lambda: list(in_batches(groups, BatchSize(2), False, never)))[1][:40]


@slow
def test_batches_inside_a_batch_are_halved_too_and_a_hopeless_one_is_refused(two):
    expected = ([[0, 2, 4, 6]], "Out of memory with one example at a time")
    assert two.run(inner_batches_that_do_not_fit) == [expected] * 2


def interrupt(interrupted):
    ranks, group = in_pairs()
    steps = []

    def program():
        with ranks.together():
            for step in range(1000):
                if step == 3 and ranks.rank in interrupted:
                    signal.raise_signal(signal.SIGINT)
                with ranks.together():
                    summed(1, group)
                steps.append(step)

    return raised(program)[0], steps, signal.getsignal(signal.SIGINT), LEDGER.is_interrupted


@slow
@pytest.mark.parametrize("interrupted", [[1], [0, 1]])
def test_ctrl_c_stops_all_ranks_at_one_point(two, interrupted):
    expected = (KeyboardInterrupt, [0, 1, 2], signal.default_int_handler, False)
    assert two.run(interrupt, interrupted) == [expected] * 2


def test_ranks_share_the_memory_of_their_host_and_device():
    everyone = [
        FreeMemory("a", 1000, "a 0", 90),
        FreeMemory("a", 900, "a 0", 80),
        FreeMemory("b", 600, "b 0", 50),
    ]
    with sharing_memory(everyone):
        assert (free_memory(), free_on(torch.device("cpu"))) == (450, 450)
        assert free_on(torch.device("cuda")) == 40
    assert free_memory() > 450


def go_wrong(how, log):
    """Rank 1 goes wrong, and rank 0 writes its standard error to the log."""
    ranks, group = in_pairs()
    watcher.SECONDS_OF_SILENCE = 2 if how == "frozen" else 20
    watcher.SECONDS_TO_SETTLE = watcher.SECONDS_BEFORE_SAYING_WHO_IS_LATE = 1
    if ranks.rank == 0:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    elif how == "late":
        while "waiting" not in (log.read_text() if log.exists() else ""):
            time.sleep(0.05)
    with ranks.together():
        if ranks.rank == 0:
            if how == "stuck":
                threading.Event().wait()
        elif how in ("killed", "frozen"):
            os.kill(os.getpid(), signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        elif how == "stuck":
            raise ValueError("the cause")
        elif how == "out of step":
            ranks.gather(None)
        return summed(1, group)


ENDINGS = {
    "killed": "no sign of life from rank 1",
    "frozen": "no sign of life from rank 1",
    "stuck": "ValueError: the cause\n\nThe other ranks did not come to a stop",
    "out of step": "wait for each other at different points",
}


@slow
@pytest.mark.parametrize("how", ENDINGS)
def test_a_job_that_cannot_go_on_ends_and_says_why(how, tmp_path):
    log = tmp_path / "log"
    with Processes(2) as job:
        job.start(go_wrong, how, log)
        job.processes[0].join(60)
        assert job.processes[0].exitcode == 1
    assert ENDINGS[how] in log.read_text()


@slow
def test_a_rank_says_whom_it_waits_for(tmp_path):
    with Processes(2) as job:
        assert job.run(go_wrong, "late", tmp_path / "log") == [2, 2]
    assert "Rank 0 is waiting in a step that all ranks take for rank 1." in (
        (tmp_path / "log").read_text()
    )


def begin_different_calls():
    ranks, _ = in_pairs()
    with pytest.raises(CausalError, match="a on rank 0; b on rank 1"):
        with ranks.call("ab"[ranks.rank], None):
            pass
    with ranks.call("c", ranks.rank) as values:
        return values


@slow
def test_different_calls_are_refused_and_the_ranks_go_on(two):
    assert two.run(begin_different_calls) == [[0, 1]] * 2
