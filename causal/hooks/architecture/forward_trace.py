"""Watches one short forward pass, to learn what calls what."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from causal.hooks.lowlevel.attention import (
    SOFTMAXES,
    Attention,
    AttentionOutput,
    handle,
    uses_interface,
)
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import first_tensor


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, with copies of its leading input and output.

    Attributes:
        given, returned: Everything that went in and came out, for a member of a list of modules.
        attends: Whether it computes attention itself, in the open or not.
    """

    module: nn.Module
    path: str
    start: int
    input: Tensor | None
    end: int = 0
    output: Tensor | None = None
    tuple_length: int = 0
    only_call: bool = True
    given: list[Any] = field(default_factory=list)
    returned: list[Any] = field(default_factory=list)
    attends: bool = False

    def inside(self, other: ModuleCall) -> bool:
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
class AttentionUse:
    """One use of attention.

    Attributes:
        tensors: Its queries, keys and values; empty where only its softmax was seen.
        weighted: Whether its one softmax was shown to give the weights on the values.
    """

    module: nn.Module
    time: int
    heads: int
    queries: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    weighted: bool = False


@dataclass
class Trace:
    calls: list[ModuleCall] = field(default_factory=list)
    attention_uses: list[AttentionUse] = field(default_factory=list)
    # Whether attention takes a top k of anything.
    selects: bool = False


def same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.numel() != b.numel():
        return False
    return torch.equal(a.flatten(), b.flatten().to(a.dtype))


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The size of their difference, as a share of how much `expected` varies. NaN is no match."""
    if got.shape != expected.shape:
        return float("inf")
    got, expected = (t.detach().cpu().double().nan_to_num(neginf=0) for t in (got, expected))
    spread = expected - expected.mean() if expected.numel() > 8 else expected.abs().clamp_min(1)
    return float((got - expected).norm() / spread.norm().clamp_min(1e-30))


def unsilenced(queries: int, heads: int) -> Tensor:
    """`[query, head]`: each head is silenced at positions of its own, which spell its number."""
    return (torch.arange(1, heads + 1) >> torch.arange(queries)[:, None].clamp_max(30)) % 2 == 1


def trace_forward(model: nn.Module, inputs: dict[str, Any], silence: bool = False) -> Trace:
    """With `silence`, heads give zero where they are not `speaking`."""
    tracer = _Tracer(silence)
    listed = {m for parent in model.modules() if isinstance(parent, nn.ModuleList) for m in parent}
    with Changes() as changes, torch.no_grad(), tracer:
        for path, module in model.named_modules():
            changes.before(module, partial(tracer.enter, path, module in listed))
            changes.after(module, tracer.leave)
            if uses_interface(module):
                handle(changes, module, tracer.attend)
        model(**inputs)
    counts = Counter(call.module for call in tracer.trace.calls)
    for call in tracer.trace.calls:
        call.only_call = counts[call.module] == 1
    return tracer.trace


def _snapshot(value: object) -> Tensor | None:
    tensor = first_tensor(value)
    return None if tensor is None else tensor.detach().to("cpu", copy=True)


class _Tracer(TorchFunctionMode):
    def __init__(self, silence: bool) -> None:
        super().__init__()
        self.silence, self.trace, self.clock = silence, Trace(), itertools.count(step=10)
        self.running: list[ModuleCall] = []

    def enter(self, path: str, listed: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = ModuleCall(module, path, next(self.clock), _snapshot((args, kwargs)))
        call.given = [*args, *kwargs.values()] if listed else []
        self.running.append(call)
        self.trace.calls.append(call)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self.running.pop()
        call.end, call.output = next(self.clock), _snapshot(output)
        call.tuple_length = len(output) if isinstance(output, tuple | list) else 0
        call.returned = tree_leaves(output) if call.given else []

    def attend(self, call: Attention) -> AttentionOutput:
        self.running[-1].attends = True
        output, weights = call.compute()
        if call.q.ndim != 4:
            return output, weights
        _, heads, queries, _ = call.q.shape
        tensors = {kind: getattr(call, kind).detach().cpu() for kind in "qkv"}
        use = AttentionUse(call.module, next(self.clock), heads, queries, tensors)
        self.trace.attention_uses.append(use)
        if self.silence and output.shape[1:3] == (queries, heads):
            output = output * unsilenced(queries, heads).to(output)[..., None]
            use.weighted = _weights_give(call, output)
        return output, weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.scaled_dot_product_attention:
            self.running[-1].attends = True
        if func in (torch.topk, Tensor.topk):
            self.trace.selects |= any(uses_interface(call.module) for call in self.running)
        if func not in SOFTMAXES or uses_interface((call := self.running[-1]).module):
            return result
        call.attends |= any(word in type(call.module).__name__ for word in ("Attention", "Attn"))
        if result.ndim == 4 and result.shape[3] > 1:
            _, heads, queries, _ = result.shape
            self.trace.attention_uses.append(
                AttentionUse(call.module, next(self.clock), heads, queries)
            )
            if self.silence:
                return _silenced(result)
        return result


def _silenced(weights: Tensor) -> Tensor:
    return weights * unsilenced(weights.shape[2], weights.shape[1]).to(weights).T[..., None]


def _weights_give(call: Attention, silenced: Tensor) -> bool:
    """Whether silencing the weights of a call is the same as silencing its output."""
    fits: list[bool] = []

    def change(weights: Tensor, scores: Tensor) -> Tensor:
        fits.append(
            weights.shape[:-1] == call.q.shape[:-1] and weights.shape[-1] >= call.k.shape[2]
        )
        return _silenced(weights) if fits[-1] else weights

    output = call.compute(change)[0]
    return fits == [True] and relative_error(output, silenced) < (
        0.02 if output.itemsize > 2 else 0.3
    )
