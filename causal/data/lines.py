"""Tokenised examples, the token sequences that they need run, and where those are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Array = NDArray[Any]


@dataclass(frozen=True)
class Track:
    """The tokens that one stack of blocks runs. The first `prompt` of them are the prompt.

    `segments` are the token type ids, if the model takes them and any is not 0.
    """

    ids: tuple[int, ...]
    prompt: int
    readout: tuple[int, ...] = ()
    spans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    segments: tuple[int, ...] = ()

    def continued(self, tokens: tuple[int, ...]) -> Track:
        return replace(self, ids=self.ids[: self.prompt] + tokens)

    @property
    def continuation(self) -> tuple[int, ...]:
        return self.ids[self.prompt :]


@dataclass(frozen=True)
class Line:
    """One row of a batch: an example, perhaps followed by teacher-forced tokens.

    An encoder-decoder's line has two tracks. The last track is the one that is read.
    """

    example: int
    tracks: tuple[Track, ...]
    answer: tuple[int, ...] = ()
    foil: tuple[int, ...] = ()
    template: str | None = None
    # How many earlier examples have the same tokens; it gives repeats their own noise.
    repeat: int = 0
    # A second line of the same example, which exists only to score the foil.
    spare: bool = False
    # In a part of the user's examples: its number among them, and how many they are.
    origin: tuple[int, int] | None = None

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(len(track.ids) for track in self.tracks)

    def continued(self, tokens: tuple[int, ...]) -> Line:
        return replace(self, tracks=(*self.tracks[:-1], self.tracks[-1].continued(tokens)))

    def with_prompt_of(self, other: Line) -> Line:
        """The other line's prompt, followed and scored like this line."""
        moved = replace(
            other,
            example=self.example,
            answer=self.answer,
            foil=self.foil,
            spare=self.spare,
            origin=self.origin,
        )
        return moved.continued(self.tracks[-1].continuation)


def numbering(lines: Sequence[Line], n: int) -> tuple[list[int], int]:
    """Each line's example as the user counts them, and their number; `n` if they are all here."""
    origins = [line.origin or (line.example, n) for line in lines]
    return [number for number, _ in origins], origins[0][1]


def teacher_forced(examples: Sequence[Line], generates: bool) -> list[Line]:
    """The lines that score every answer and foil: one each, unless their tokens part ways."""
    if not generates:
        return list(examples)
    lines = []
    for example in examples:
        answer, foil = example.answer[:-1], example.foil[:-1]
        if answer[: len(foil)] == foil:
            lines.append(example.continued(answer) if answer else example)
        else:
            lines.append(replace(example, foil=()).continued(answer))
            lines.append(replace(example, answer=(), spare=True).continued(foil))
    return lines


class Reads:
    """Every place where a list of lines is read, as parallel arrays.

    Attributes:
        line, position: Where the logits are taken.
        example: Counted from 0 within these lines.
        answer, foil: The token scored there, or -1.
        first: Whether this is the example's readout proper.
    """

    def __init__(self, lines: Sequence[Line], only_first: bool = False) -> None:
        rows, example = [], -1
        for index, line in enumerate(lines):
            example += not line.spare
            readout = line.tracks[-1].readout
            count = 1 if only_first else max(1, len(line.answer), len(line.foil))
            for step in range(count):
                position = readout[step] if step < len(readout) else readout[0] + step
                answer = line.answer[step] if step < len(line.answer) else -1
                foil = line.foil[step] if step < len(line.foil) else -1
                rows.append((index, position, example, answer, foil, step == 0 and not line.spare))
        columns = np.array(rows, dtype=np.int64).T.copy()
        self.line, self.position, self.example, self.answer, self.foil = columns[:5]
        self.first = columns[5].astype(bool)
        self.n_examples = int(self.example.max()) + 1

    def __len__(self) -> int:
        return len(self.line)


def batches(
    sizes: Sequence[tuple[int, ...]],
    tokens: int,
    pad: bool,
    weights: Sequence[int] | None = None,
) -> list[list[int]]:
    """Indices grouped by similar length, each group about `tokens` tokens at most once padded."""
    groups: list[list[int]] = []
    count = 0
    for index in sorted(range(len(sizes)), key=lambda i: (sum(sizes[i]), sizes[i])):
        weight = 1 if weights is None else weights[index]
        fits = groups and (count + weight) * sum(sizes[index]) <= tokens
        if fits and (pad or sizes[groups[-1][0]] == sizes[index]):
            groups[-1].append(index)
            count += weight
        else:
            groups.append([index])
            count = weight
    return groups
