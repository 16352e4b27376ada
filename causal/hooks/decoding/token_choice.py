"""Picks each row's next token, from a random stream that no other row can disturb."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from causal.data.sequences import Array, Ints, TokenSequence
from causal.hooks.lowlevel.tensors import at, cast_like


class GumbelNoise:
    """The largest of the scores plus this noise is a sample from their softmax.

    A prompt's variants get the same noise, so their texts part only where an edit matters.
    Rounding changes a choice only at a near tie, which is not so of a cumulative sum.
    """

    def __init__(self, seed: int, seqs: Sequence[TokenSequence], seq: Ints, draw: Ints) -> None:
        distinct, self.stream = np.unique(np.stack([seq, draw], 1), axis=0, return_inverse=True)
        self.generators = [
            np.random.default_rng(
                [seed, number, own.repeat, own.lengths[0], *own.inputs[0].key, *_started(own)]
            )
            for own, number in ((seqs[index], number) for index, number in distinct.tolist())
        ]

    def added_to(self, scores: Tensor, live: Array) -> Tensor:
        wanted = np.unique(self.stream[live])
        # In float32 a draw is exactly zero once in a few hundred steps, and its token would win.
        draws = [self.generators[i].standard_exponential(scores.shape[1]) for i in wanted.tolist()]
        noise = cast_like(-np.log(np.stack(draws)), scores)
        return scores + at(noise, np.searchsorted(wanted, self.stream).clip(max=len(wanted) - 1))


def _started(seq: TokenSequence) -> list[int]:
    """What an encoder-decoder's output starts with."""
    return [token for own in seq.inputs[1:] for token in own.ids]
