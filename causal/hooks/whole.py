"""Actions on a whole batch's tensor, for passes that are differentiated or read in bulk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from einops import rearrange
from torch import Tensor

from causal.data.lines import Ints
from causal.hooks.actions import Action, Passing
from causal.hooks.anatomy import Anatomy, Point
from causal.hooks.attention import Attention, handle, handler_of
from causal.hooks.changes import Changes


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
            # The model's code may write in place. So would later actions, which autograd forbids.
            passing.values = passing.original = new.flatten(0, 1).to(passing.values, copy=True)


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


@contextmanager
def keeping_calls(
    anatomy: Anatomy, points: list[Point], kept: dict[Point, Attention]
) -> Iterator[None]:
    """Keep the attention call that each point is in, so that its weights can be recomputed."""

    def keep(point: Point, inner: Any, call: Attention) -> Any:
        kept[point] = call
        return inner(call)

    with Changes() as changes:
        for point in points:
            module = anatomy.taps[point].module
            handle(changes, module, partial(keep, point, handler_of(module)))
        yield


def pattern_of(call: Attention, q: Tensor, k: Tensor) -> Tensor:
    """The call's weights for other queries and keys, all as `[sequence, position, head, unit]`."""
    found = []

    def keep(weights: Tensor, scores: Tensor) -> Tensor:
        found.append(weights)
        return weights

    replace(call, q=q.transpose(1, 2), k=k.transpose(1, 2)).compute(keep)
    return rearrange(found[0], "b h q k -> b q h k")
