"""How a model's branches read and write its stream, as plain values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from causal.hooks.architecture.forward_trace import ModuleCall, relative_error, same
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.architecture.traced_block import multiplier


class Affine(NamedTuple):
    """A gain and a bias for each unit."""

    gain: Tensor
    bias: Tensor

    def forward(self, stream: Tensor) -> Tensor:
        return torch.addcmul(self.bias.to(stream), stream, self.gain.to(stream))

    @classmethod
    def between(cls, start: Tensor, end: Tensor) -> Affine | None:
        """If it fits every token, to within rounding."""
        x, y = (own.reshape(-1, end.shape[-1]).double() for own in (start, end))
        centred = x - x.mean(0)
        gain = (centred * y).sum(0) / centred.square().sum(0).clamp_min(1e-300)
        found = cls(gain.float(), (y - gain * x).mean(0).float())
        error = relative_error(found.forward(x) - y.mean(0), y - y.mean(0))
        return found if len(x) > 4 and error < 8 * torch.finfo(end.dtype).eps else None


# Norms and multipliers, one after another.
Transform: TypeAlias = tuple[nn.Module | Affine | float, ...]


def transformed(transform: Transform, stream: Tensor) -> Tensor:
    for step in transform:
        # Calling the module itself would run its hooks again.
        stream = stream * step if isinstance(step, float) else step.forward(stream)
    return stream


def transform_between(
    start: Tensor | None, end: Tensor | None, calls: Sequence[ModuleCall]
) -> Transform | None:
    """What made `end` of `start` among these calls. `None` if it is more than a `Transform`."""
    if start is None or end is None or start.numel() != end.numel():
        return None
    if (scale := multiplier(end, start)) is not None:
        return () if scale == 1 else (scale,)
    readers = (call for call in calls if same(call.input, start))
    for call in (call for call in readers if is_norm(call) and not same(call.input, call.output)):
        later = [other for other in calls if other.start > call.end]
        if (rest := transform_between(call.output, end, later)) is not None:
            return (call.module, *rest)
    return None if (affine := Affine.between(start, end)) is None else (affine,)


def is_norm(call: ModuleCall) -> bool:
    return not call.attends and all(weight.ndim < 2 for weight in call.module.parameters())


@dataclass
class Reader:
    """Where some of a component's `inputs` take the stream, after `transform`.

    Without `columns` it is a module's input. With them it is the output of the linear layer
    `module`, of which `inputs[i]` owns `columns[i]`.
    """

    point: HookPoint
    module: nn.Module
    transform: Transform
    stream: int
    inputs: list[int] = field(default_factory=lambda: [0])
    columns: Tensor | None = None

    def reads_as(self, other: Reader) -> bool:
        """Whether both take the same stream through the same steps."""
        if self.stream != other.stream or len(self.transform) != len(other.transform):
            return False
        steps = zip(self.transform, other.transform, strict=True)
        return all(a is b or (isinstance(a, float) and a == b) for a, b in steps)


@dataclass
class HeadWrites:
    """The way from heads to the stream: the projection, perhaps a norm, and a multiplier."""

    point: HookPoint
    projection: nn.Module
    norm: nn.Module | None
    scale: float


@dataclass
class Wiring:
    """Of one component.

    Attributes:
        output: What it adds to the stream.
        entering: The block's input, if it is the first in its block.
        skip, after: What is done to the stream before its output is added, and afterwards.
    """

    output: HookPoint | None
    readers: list[Reader] = field(default_factory=list)
    heads: HeadWrites | None = None
    entering: HookPoint | None = None
    skip: Transform = ()
    after: Transform = ()

    @property
    def ablated(self) -> list[HookPoint]:
        """The points whose ablation is that of its senders."""
        whole = [self.output] if self.output and (self.heads is None or self.heads.norm) else []
        return [self.heads.point, *whole] if self.heads else whole
