"""Tokenised examples, the token sequences that they need run, and where those are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Array = NDArray[Any]
# Stands for the patches or frames that a tower reads, where an index of `inputs` is wanted.
TOWER = 2


@dataclass(frozen=True)
class StackInput:
    """The tokens that one stack of blocks runs. The first `prompt` of them are the prompt.

    `segments` are the token type ids, if the model takes them and any is not 0.
    """

    ids: tuple[int, ...]
    prompt: int
    readout: tuple[int, ...] = ()
    spans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    segments: tuple[int, ...] = ()

    def continued(self, tokens: tuple[int, ...]) -> StackInput:
        return replace(self, ids=self.ids[: self.prompt] + tokens)

    @property
    def continuation(self) -> tuple[int, ...]:
        return self.ids[self.prompt :]


@dataclass(frozen=True)
class TokenSequence:
    """One row of a batch: an example, perhaps followed by teacher-forced tokens.

    An encoder-decoder's sequence has two `inputs`. The last is the one that is read.
    """

    # Its number in the call, which it keeps in any batch, checkpoint and worker.
    example: int
    inputs: tuple[StackInput, ...]
    answer: tuple[int, ...] = ()
    foil: tuple[int, ...] = ()
    template: str | None = None
    # How many earlier examples have the same tokens; it gives repeats their own noise.
    repeat: int = 0
    # A second sequence of the same example, which exists only to score the foil.
    foil_only: bool = False
    # In a part of the user's examples: its number among them, and how many they are.
    origin: tuple[int, int] | None = None
    # If tokens were removed from the prompt: as it was, which still seeds its noise.
    unperturbed: tuple[int, ...] = ()

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(len(stack_input.ids) for stack_input in self.inputs)

    def input(self, index: int) -> StackInput:
        return self.inputs[index]

    def continued(self, tokens: tuple[int, ...]) -> TokenSequence:
        return replace(self, inputs=(*self.inputs[:-1], self.inputs[-1].continued(tokens)))

    def with_prompt_of(self, other: TokenSequence) -> TokenSequence:
        """The other sequence's prompt, followed and scored like this sequence."""
        moved = replace(
            other,
            example=self.example,
            answer=self.answer,
            foil=self.foil,
            foil_only=self.foil_only,
            origin=self.origin,
        )
        return moved.continued(self.inputs[-1].continuation)


def numbering(seqs: Sequence[TokenSequence], n: int) -> tuple[list[int], int]:
    """Each sequence's example as the user counts them, and their number, by default `n`."""
    origins = [seq.origin or (seq.example, n) for seq in seqs]
    return [number for number, _ in origins], origins[0][1]


def teacher_forced(examples: Sequence[TokenSequence], generates: bool) -> list[TokenSequence]:
    """The sequences that score every answer and foil: one each, unless their tokens part ways."""
    if not generates:
        return list(examples)
    seqs = []
    for example in examples:
        answer, foil = example.answer[:-1], example.foil[:-1]
        if answer[: len(foil)] == foil:
            seqs.append(example.continued(answer) if answer else example)
        else:
            seqs.append(replace(example, foil=()).continued(answer))
            seqs.append(replace(example, answer=(), foil_only=True).continued(foil))
    return seqs


class Reads:
    """Every place where a list of sequences is read, as parallel arrays.

    Attributes:
        sequence, position: Where the logits are taken.
        example: Counted from 0 within these sequences.
        answer, foil: The token scored there, or -1.
        first: Whether this is the example's readout proper.
    """

    def __init__(self, seqs: Sequence[TokenSequence], only_first: bool = False) -> None:
        rows, example = [], -1
        for index, seq in enumerate(seqs):
            example += not seq.foil_only
            readout = seq.inputs[-1].readout
            count = 1 if only_first else max(1, len(seq.answer), len(seq.foil))
            for step in range(count):
                position = readout[step] if step < len(readout) else readout[0] + step
                answer = seq.answer[step] if step < len(seq.answer) else -1
                foil = seq.foil[step] if step < len(seq.foil) else -1
                rows.append(
                    (index, position, example, answer, foil, step == 0 and not seq.foil_only)
                )
        columns = np.array(rows, dtype=np.int64).T.copy()
        self.seq, self.position, self.example, self.answer, self.foil = columns[:5]
        self.first = columns[5].astype(bool)
        self.n_examples = int(self.example.max()) + 1

    def __len__(self) -> int:
        return len(self.seq)


def examples_of(seqs: Sequence[TokenSequence]) -> list[int]:
    return [seq.example for seq in seqs if not seq.foil_only]
