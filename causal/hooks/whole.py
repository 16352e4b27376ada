"""Actions on a whole batch's tensor, for passes that are differentiated or read in bulk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from causal.data.lines import Ints
from causal.errors import CausalError
from causal.hooks.actions import Action, Passing, visible
from causal.hooks.anatomy import Anatomy, Point
from causal.hooks.attention import Attention, handler_of, handling


def _batched(passing: Passing) -> Tensor:
    """Every sequence of a whole pass starts at position 0."""
    return passing.values.unflatten(0, (int((passing.rows.position == 0).sum()), -1))


class Whole(Action):
    """The tensor `[sequence, position, head, unit]` becomes `function(tensor)`, unless `None`."""

    def __init__(self, point: Point, function: Callable[[Tensor], Tensor | None]) -> None:
        self.point, self.function = point, function

    def apply(self, passing: Passing, mine: Ints) -> None:
        new = self.function(_batched(passing))
        if new is not None:
            # Later actions write in place, which autograd forbids on this tensor.
            passing.values = passing.original = new.flatten(0, 1).to(passing.values.dtype)


class Keep(Action):
    """Keeps the tensor as `value`. With `watch`, gradients can be taken with respect to it."""

    value: Tensor

    def __init__(self, point: Point, watch: bool = False) -> None:
        self.point, self.watch = point, watch

    def apply(self, passing: Passing, mine: Ints) -> None:
        self.value = _batched(passing).clone()
        if self.watch:
            self.value.requires_grad_()
            passing.values = passing.original = self.value.flatten(0, 1).clone()


class Hide(Action):
    """No query attends to the keys `hidden[sequence, key]`, as under an attention mask.

    A mask proper would also renumber positions in some families. A query that is left with
    nothing attends to itself.
    """

    def __init__(self, point: Point, hidden: Tensor) -> None:
        self.point, self.hidden = point, hidden

    def apply(self, passing: Passing, mine: Ints) -> None:
        assert passing.rows.scores is not None
        if passing.values is not passing.original:
            raise CausalError(
                "Masking tokens would undo the edit of a pattern. Use removal='token'."
            )
        scores = passing.rows.scores.unflatten(0, (len(self.hidden), -1))
        queries, keys = scores.shape[1], scores.shape[3]
        hidden = torch.nn.functional.pad(self.hidden, (0, keys - self.hidden.shape[1]))
        blocked = hidden.to(scores.device)[:, None, None] | ~visible(scores)
        itself = torch.eye(queries, keys, dtype=torch.bool, device=scores.device)[:, None]
        blocked = blocked & ~(blocked.all(-1, keepdim=True) & itself)
        weights = scores.masked_fill(blocked, torch.finfo(scores.dtype).min).softmax(-1)
        passing.values = weights.flatten(0, 1).to(passing.values.dtype)


@contextmanager
def keeping_calls(
    anatomy: Anatomy, points: list[Point], kept: dict[Point, Attention]
) -> Iterator[None]:
    """Keep the attention call that each point is in, so that its weights can be recomputed."""

    def keep(point: Point, inner: Any, call: Attention) -> Any:
        kept[point] = call
        return inner(call)

    with ExitStack() as stack:
        for point in points:
            module = anatomy.taps[point].module
            stack.enter_context(handling(module, partial(keep, point, handler_of(module))))
        yield


def pattern_of(call: Attention, q: Tensor, k: Tensor) -> Tensor:
    """The call's weights for other queries and keys, all as `[sequence, position, head, unit]`."""
    found = []

    def keep(weights: Tensor, scores: Tensor) -> Tensor:
        found.append(weights)
        return weights

    replace(call, q=q.transpose(1, 2), k=k.transpose(1, 2)).compute(keep)
    return rearrange(found[0], "b h q k -> b q h k")
