"""Connects a program to a running model. All activation hooks are registered here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from einops import rearrange
from torch import Tensor, nn

from causal.errors import CausalError
from causal.hooks.actions import Program
from causal.hooks.anatomy import Anatomy, Point, Tap
from causal.hooks.attention import Attention, CatchSoftmax, handle
from causal.hooks.changes import Changes
from causal.hooks.plumbing import first_tensor, swap_first
from causal.hooks.regions import Rows

# The rows now passing a point, given their count (for keys, the count per sequence matters).
Layout = Callable[[Point, int], Rows]


class Wires:
    """Carries tensors between a model's taps and a program.

    `program` and `layout` may be changed between forward passes while the taps stay in place.
    """

    def __init__(self, anatomy: Anatomy, program: Program, layout: Layout) -> None:
        self.anatomy, self.program, self.layout = anatomy, program, layout
        self._entered: set[nn.Module] = set()

    def attach(self, changes: Changes, attention: bool = True) -> None:
        """`attention=False` leaves the attention function to the caller."""
        inner: dict[nn.Module, Point] = {}
        # Where two points share a hook's place, the earlier must be registered first.
        for point in sorted(self.program.points, key=self._order):
            tap = self.anatomy.taps[point]
            if tap.side == "attention":
                inner[tap.module] = point
            else:
                self._attach(changes, point, tap)
        for module, point in inner.items() if attention else ():
            handle(changes, module, partial(self.attend, point))

    def require_visits(self, points: Iterable[Point]) -> None:
        """A hook that never fires would pass for an edit without effect."""
        if missed := set(points) - self.program.visited:
            _, kind, layer = min(missed, key=self._order)
            where = f"{kind!r}" + f" of layer {layer}" * (layer is not None)
            raise CausalError(
                f"{self.anatomy.name} ran without passing through {where}, so nothing was edited "
                "or recorded there. Undo whatever bypasses that module, such as a replaced "
                "forward, a fused kernel or layer drop."
            )

    def _order(self, point: Point) -> tuple[int, bool]:
        return self.anatomy.taps[point].time, point.kind != "module"

    def _attach(self, changes: Changes, point: Point, tap: Tap) -> None:
        module = tap.module
        if (owner := tap.within) is not None:
            changes.before(owner, lambda *_: self._entered.add(owner))
            changes.after(owner, lambda *_: self._entered.discard(owner), always=True)
        if tap.side == "output":
            changes.after(module, partial(self._on_output, point, tap))
        elif tap.side == "softmax":
            changes.override(module, partial(self._on_forward, point, module.forward))
        else:
            changes.before(module, partial(self._on_input, point, tap))

    def _visit(self, point: Point, tap: Tap, tensor: Tensor | None) -> Tensor | None:
        """The edited tensor, or `None` if it is unchanged."""
        if tensor is None or point not in self.program.points:
            return None
        if tap.within is not None and tap.within not in self._entered:
            return None
        values = tensor.reshape(-1, tap.heads, tap.width)
        values = values if tap.scale == 1 else values * tap.scale
        edited = self.program.visit(point, values, self.layout(point, len(values)))
        if edited is values:
            return None
        if tap.scale != 1:
            edited = edited / tap.scale
        return edited.reshape(tensor.shape)

    def _on_output(self, point: Point, tap: Tap, module: Any, args: Any, output: Any) -> Any:
        edited = self._visit(point, tap, first_tensor(output))
        return None if edited is None else swap_first(output, edited)

    def _on_input(self, point: Point, tap: Tap, module: Any, args: Any, kwargs: Any) -> Any:
        tensor = first_tensor((args, kwargs))
        edited = self._visit(point, tap, tensor)
        if edited is None or tensor is None:
            return None
        if tap.side == "shared":
            tensor.copy_(edited)
            return None
        return swap_first((args, kwargs), edited)

    def _on_forward(self, point: Point, forward: Any, *args: Any, **kwargs: Any) -> Any:
        with CatchSoftmax(partial(self._on_weights, point, None, 0)):
            return forward(*args, **kwargs)

    def heads(self, point: Point, tensor: Tensor, rows: Rows | None = None) -> Tensor:
        """Pass queries, keys or values, `[batch, head, position, unit]`, through the program."""
        if point not in self.program.points:
            return tensor
        values = rearrange(tensor, "b h t u -> (b t) h u")
        rows = self.layout(point, len(values)) if rows is None else rows
        edited = self.program.visit(point, values, rows)
        return (
            tensor if edited is values else rearrange(edited, "(b t) h u -> b h t u", b=len(tensor))
        )

    def mix(self, point: Point, call: Attention, rows: Rows | None = None) -> Any:
        """Compute attention, passing its weights through the program."""
        pattern = point._replace(kind="pattern")
        if pattern not in self.program.points:
            return call.compute()
        return call.compute(partial(self._on_weights, pattern, rows, call.k.shape[2]))

    def attend(self, point: Point, call: Attention) -> Any:
        q, k, v = (self.heads(point._replace(kind=kind), getattr(call, kind)) for kind in "qkv")
        return self.mix(point, replace(call, q=q, k=k, v=v))

    def _on_weights(
        self, point: Point, rows: Rows | None, n_keys: int, weights: Tensor, scores: Tensor
    ) -> Tensor:
        if point not in self.program.points:
            return weights
        batch = len(weights)
        values = rearrange(weights, "b h q k -> (b q) h k")
        if rows is None:
            # Attention sinks add columns after the keys, so count keys from `k` where we can.
            keys = self.layout(point._replace(kind="k"), batch * (n_keys or weights.shape[-1]))
            rows = self.layout(point, len(values))
            if keys.key_offset is not None:
                offsets = keys.key_offset.reshape(batch, -1)[:, 0]
                rows = replace(rows, key_offset=offsets.repeat(weights.shape[2]))
        scores = rearrange(scores, "b h q k -> (b q) h k")
        edited = self.program.visit(point, values, replace(rows, scores=scores))
        if edited is values:
            return weights
        return rearrange(edited, "(b q) h k -> b h q k", b=batch).contiguous()
