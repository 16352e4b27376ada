"""`Minibatches`: batches that are run many times, as in training and search.

A *group* is the sequences of one example. If a function runs out of memory in `try_once`, the size
of a batch is halved, and the result is `None`.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Self, TypeVar

import numpy as np

from causal.data.batches import BatchSize, by_example, cut_into_batches, in_batches, sequences_in
from causal.data.sequences import StackInput, TokenSequence, examples_of
from causal.hooks.interventions.positions import NEVER
from causal.support.arrays import Ints
from causal.support.ranks import Ranks, current_ranks

T = TypeVar("T")
R = TypeVar("R")


class Minibatches(BatchSize, Generic[T]):
    """Examples that are cut into batches, each of which is prepared once if there is room.

    Args:
        tokens: The most tokens in a batch.
        pad: Whether sequences of different lengths may share a batch.
        prepare: Makes what a step needs from a batch's sequences, such as their source's run.
        nbytes: Returns the size of a prepared batch.
        room: The bytes that prepared batches may take between their uses.
    """

    def __init__(
        self,
        seqs: Sequence[TokenSequence],
        tokens: int,
        pad: bool,
        prepare: Callable[[Sequence[TokenSequence]], T],
        nbytes: Callable[[T], float],
        room: int,
    ) -> None:
        super().__init__(tokens)
        self.groups = by_example(seqs)
        self._pad = pad
        self._prepare = prepare
        self._nbytes = nbytes
        self._room = room
        # Each prepared batch is kept with its size, by the numbers of its examples.
        self._kept: dict[tuple[int, ...], tuple[T, float]] = {}

    def part(self, examples: Iterable[int] | None = None, tokens: int = NEVER) -> Self:
        """Returns a view with fewer examples or smaller batches, which shares what is kept.

        `NEVER` is a huge number, so by default the batches keep their size.
        """
        part = copy.copy(self)
        if examples is not None:
            part.groups = [self.groups[example] for example in examples]
        part.tokens = min(self.tokens, tokens)
        return part

    def clear(self) -> None:
        """Drops the prepared batches, and keeps no more."""
        self._kept.clear()
        self._room = 0

    @property
    def ranks(self) -> Ranks:
        """Every replica runs all these batches, and what is learned depends on how they are cut."""
        return current_ranks()

    def halve(self) -> bool:
        self.clear()
        return super().halve()

    def cut(self) -> list[list[TokenSequence]]:
        """Returns the sequences of each batch, at the present size."""
        return [
            sequences_in(self.groups, batch)
            for batch in cut_into_batches(self.groups, self.tokens, self._pad)
        ]

    def prepared(self, seqs: Sequence[TokenSequence]) -> T:
        """Returns the prepared batch of these sequences, and keeps it if there is room."""
        key = tuple(examples_of(seqs))
        if key in self._kept:
            batch, _ = self._kept[key]
            return batch
        batch = self._prepare(seqs)
        size = self._nbytes(batch)
        used = sum(kept_size for _, kept_size in self._kept.values())
        if size + used <= self._room:
            self._kept[key] = (batch, size)
        return batch

    def sample(self, n: int, seed: int) -> list[T]:
        """Returns at most `n` different prepared batches, in the order that training takes them."""

        def prepare_sample() -> list[T]:
            batches = self.cut()
            order = shuffled(len(batches), seed, len(batches))
            return [self.prepared(batches[index]) for index in order[:n]]

        while True:  # If memory runs out, the batches are cut again at half the size.
            if (sample := self.try_once(prepare_sample)) is not None:
                return sample

    def map(self, function: Callable[[T], R]) -> list[R]:
        """Returns the function's value on each prepared batch."""

        def run(indices: list[int]) -> list[R]:
            return [function(self.prepared(sequences_in(self.groups, indices)))]

        # `self` is the size, which `in_batches` halves if memory runs out.
        return list(in_batches(self.groups, self, self._pad, run))


def numbered(n: int, size: int, prepare: Callable[[Ints], T]) -> Minibatches[T]:
    """Returns batches of `size` out of `n` examples that are not prompts. None of them is kept.

    `prepare` gets the numbers of a batch's examples.
    """

    def prepare_seqs(seqs: Sequence[TokenSequence]) -> T:
        return prepare(np.array(examples_of(seqs)))

    return Minibatches(
        placeholders(n), size, pad=False, prepare=prepare_seqs, nbytes=lambda _: 1, room=0
    )


def placeholders(n: int) -> list[TokenSequence]:
    """Returns `n` examples of one token each, so that a size in tokens counts examples."""
    # Each has one input, whose ids are `(0,)` and whose prompt is that 1 token.
    return [TokenSequence(example, (StackInput((0,), 1),)) for example in range(n)]


def shuffled(n: int, seed: int, length: int) -> list[int]:
    """Returns `length` numbers below `n`, in epochs that each have every number once."""
    generator = np.random.default_rng(seed)
    epochs = [generator.permutation(n).tolist() for _ in range(0, length, n)]
    return [number for epoch in epochs for number in epoch][:length]
