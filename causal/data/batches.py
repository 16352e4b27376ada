"""The one batch loop: it cuts sequences into batches, and cuts again if memory runs out.

A batch is limited by its tokens, and sequences of similar length go together to save padding.
Batches therefore do not come in the order of the examples. Each is a list of indices into the
caller's groups, which are the sequences that must run together, such as those of one example.

The ranks of a sharded model run the same batches. If one runs out of memory, all cut again.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import TypeVar

import torch

from causal.data.sequences import TokenSequence
from causal.support.errors import OutOfMemoryError, is_out_of_memory
from causal.support.progress import report
from causal.support.ranks import Ranks, current_ranks

T = TypeVar("T")
# The sequences of a group must share a batch.
Group = Sequence[TokenSequence]
# Whether the ranks leave running out of memory to the `try_once` of an enclosing batch.
_outer_batch_retries = ContextVar("outer_batch_retries", default=False)


class BatchSize:
    """The most tokens in a batch, padding included. A single group always counts as fitting.

    Args:
        ranks: Those that run the batches, if they may not be those of a running call.
    """

    _ranks: Ranks | None = None
    _has_run_out = False

    def __init__(self, tokens: int, ranks: Ranks | None = None) -> None:
        self.tokens = tokens
        self._ranks = ranks

    def halve(self) -> bool:
        """Halves the size, and returns whether there was anything left to halve."""
        could_halve = self.tokens > 1
        self.tokens = max(1, self.tokens // 2)
        return could_halve

    @property
    def ranks(self) -> Ranks:
        """The ranks that halve this size together. Other replicas may be running other batches."""
        return (self._ranks or current_ranks()).of_replica()

    def try_once(self, run: Callable[[], T]) -> T | None:
        """Returns what `run` returns. If any rank runs out of memory, all halve and get `None`."""
        ranks = self.ranks
        if ranks.is_alone:
            with self.halving():
                return run()
            return None
        if _outer_batch_retries.get():
            return run()
        # A batch's passes are cut into batches too. So that those cost no agreements, they retry
        # for themselves only once this size has run out of memory.
        is_first_try = not self._has_run_out
        token = _outer_batch_retries.set(is_first_try)
        try:
            with self.halving(may_repeat=is_first_try):
                # This raises if another rank ran out, even after `run` has returned on this one.
                return ranks.run_together(run)
            return None
        finally:
            _outer_batch_retries.reset(token)

    @contextmanager
    def halving(self, may_repeat: bool = False) -> Iterator[None]:
        """Ends the block quietly if it runs out of memory, and halves the size for another try.

        It does not agree with other ranks, as `try_once` does. With `may_repeat`, there is another
        try even if nothing is left to halve.
        """
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._has_run_out = True
            if not self.halve() and not may_repeat:
                raise OutOfMemoryError(
                    "Out of memory with one example at a time. Free some memory, shorten the "
                    "prompts, or load the model with device_map='auto'."
                ) from error
            # cuBLAS and cuDNN allocate for themselves, and cannot use what torch has cached.
            torch.cuda.empty_cache()


def by_example(seqs: Iterable[TokenSequence]) -> list[Group]:
    """Returns the sequences in one group for each example."""
    groups: dict[int, list[TokenSequence]] = {}
    for seq in seqs:
        groups.setdefault(seq.example, []).append(seq)
    return list(groups.values())


def sequences_in(groups: Sequence[Group], batch: Iterable[int]) -> list[TokenSequence]:
    """Returns the sequences of a batch's groups as one list, in the order of `groups`."""
    return [seq for index in sorted(batch) for seq in groups[index]]


def cut_into_batches(groups: Sequence[Group], tokens: int, pad: bool) -> list[list[int]]:
    """Returns the groups' indices in batches of at most `tokens` tokens, shortest first.

    Without `pad`, the sequences of a batch have equal lengths. Images and sound are never padded,
    so those of a batch always have one shape.
    """
    # Each is a tuple, as an encoder-decoder's sequence has two lengths.
    lengths = [max(seq.lengths for seq in group) for group in groups]
    # As text, the shapes of images and sounds can be sorted along with `None`.
    media_shapes = [repr(group[0].media.shape if group[0].media else None) for group in groups]
    order = sorted(range(len(groups)), key=lambda i: (media_shapes[i], sum(lengths[i]), lengths[i]))

    def fits(index: int, batch: list[int], n_seqs: int) -> bool:
        # In this order the newest group is the longest, and the others are padded to it.
        return (
            n_seqs * sum(lengths[index]) <= tokens
            and media_shapes[batch[0]] == media_shapes[index]
            and (pad or lengths[batch[0]] == lengths[index])
        )

    batches: list[list[int]] = []
    n_seqs = 0
    for index in order:
        n_seqs += len(groups[index])
        if batches and fits(index, batches[-1], n_seqs):
            batches[-1].append(index)
        else:
            batches.append([index])
            n_seqs = len(groups[index])
    return batches


def in_batches(
    groups: Sequence[Group], size: BatchSize, pad: bool, run: Callable[[list[int]], Iterable[T]]
) -> Generator[T, None, None]:
    """Calls `run` on each batch of indices into `groups`, and yields all that it yields.

    A batch that runs out of memory is retried in parts, so `run` must leave no trace of what it has
    not yet yielded.
    """
    waiting = deque(cut_into_batches(groups, size.tokens, pad))
    # `report` moves the progress bar, if there is one.
    report(coming=len(groups))
    while waiting:
        run_batch = _run_alone if size.ranks.is_alone else _run_together
        if (yield from run_batch(run, waiting[0], size)):
            report(len(waiting.popleft()))
            continue
        # Memory ran out. Each waiting batch is cut by itself, as one may be partly done.
        waiting = deque(
            [batch[index] for index in part]
            for batch in waiting
            for part in cut_into_batches([groups[index] for index in batch], size.tokens, pad)
        )


def _run_alone(
    run: Callable[[list[int]], Iterable[T]], batch: list[int], size: BatchSize
) -> Generator[T, None, bool]:
    """Yields what `run` yields on a batch, and returns whether memory sufficed to the end."""
    with size.halving():
        yield from run(batch)
        return True
    return False


def _run_together(
    run: Callable[[list[int]], Iterable[T]], batch: list[int], size: BatchSize
) -> Generator[T, None, bool]:
    """Works as `_run_alone` does, but yields only what every rank is known to have computed."""

    def all_items() -> Generator[T, None, None]:
        yield from run(batch)

    with closing(all_items()) as items:
        # Asking for two finds the end of a batch of one item, in a single agreement.
        while (taken := size.try_once(lambda: list(islice(items, 2)))) is not None:
            yield from taken
            if len(taken) < 2:
                return True
    return False
