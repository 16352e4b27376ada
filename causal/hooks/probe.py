"""Watches one short forward pass, to learn what calls what."""

from __future__ import annotations

import itertools
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.attention import Attention, CatchSoftmax, handling, uses_interface
from causal.hooks.plumbing import first_tensor


@dataclass(eq=False)
class Call:
    """One call of a module, with copies of its leading input and output."""

    module: nn.Module
    path: str
    start: int
    input: Tensor | None
    end: int = 0
    output: Tensor | None = None
    tuple_length: int = 0
    only_call: bool = True

    def inside(self, other: Call) -> bool:
        return other.start < self.start and self.end < other.end

    @property
    def linear(self) -> bool:
        weight = getattr(self.module, "weight", None)
        return (
            isinstance(weight, Tensor)
            and weight.ndim == 2
            and not isinstance(self.module, nn.Embedding)
            and not self.tuple_length
        )


@dataclass
class Mixing:
    """One use of attention. `shapes` is empty where only its softmax was seen."""

    module: nn.Module
    time: int
    heads: int
    shapes: dict[str, torch.Size] = field(default_factory=dict)


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    mixings: list[Mixing] = field(default_factory=list)


def same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.numel() != b.numel():
        return False
    return torch.equal(a.flatten(), b.flatten().to(a.dtype))


def watch(model: nn.Module, inputs: dict[str, Any]) -> Trace:
    trace, clock = Trace(), itertools.count(step=10)
    running: list[Call] = []

    def snapshot(value: Any) -> Tensor | None:
        tensor = first_tensor(value)
        return None if tensor is None else tensor.detach().to("cpu", copy=True)

    def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        running.append(Call(module, path, next(clock), snapshot((args, kwargs))))
        trace.calls.append(running[-1])

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        call = running.pop()
        call.end, call.output = next(clock), snapshot(output)
        call.tuple_length = len(output) if isinstance(output, tuple) else 0

    def attend(call: Attention) -> tuple[Tensor, Tensor | None]:
        shapes = {"q": call.q.shape, "k": call.k.shape, "v": call.v.shape}
        trace.mixings.append(Mixing(call.module, next(clock), call.q.shape[1], shapes))
        return call.compute()

    def softmax(weights: Tensor, scores: Tensor) -> Tensor:
        module = running[-1].module
        if weights.ndim == 4 and not uses_interface(module):
            trace.mixings.append(Mixing(module, next(clock), weights.shape[1]))
        return weights

    with ExitStack() as stack, torch.no_grad(), CatchSoftmax(softmax):
        for path, module in model.named_modules():
            before = partial(enter, path)
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
            if uses_interface(module):
                stack.enter_context(handling(module, attend))
        model(**inputs)
    counts = Counter(call.module for call in trace.calls)
    for call in trace.calls:
        call.only_call = counts[call.module] == 1
    return trace
