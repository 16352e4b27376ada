"""A float32 model's weights in a quicker form on a CPU. Each has at most one copy at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.tensors import fingerprint


class _Copy(NamedTuple):
    weight: Tensor
    fingerprint: Tensor


# By module and part. The copies last from call to call, and go when the module goes.
_kept = WeakKeyDictionary[nn.Module, dict[Hashable, _Copy]]()


def packed(module: nn.Module, part: Hashable, weight: Tensor) -> Tensor:
    """In oneDNN's layout."""

    def pack() -> Tensor:
        reordered: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 512)
        return reordered

    return _copy(module, part, weight, weight.dtype, pack)


def in_half(module: nn.Module, weight: Tensor, half: torch.dtype) -> Tensor:
    return _copy(module, None, weight, half, lambda: weight.to(half))


def _copy(
    module: nn.Module,
    part: Hashable,
    weight: Tensor,
    dtype: torch.dtype,
    make: Callable[[], Tensor],
) -> Tensor:
    """A write through `.data` leaves no trace, so the weight itself shows whether it changed."""
    copies, now = _kept.setdefault(module, {}), fingerprint(weight)
    kept = copies.get(part)
    if kept is None or kept.weight.dtype != dtype or not torch.equal(kept.fingerprint, now):
        kept = copies[part] = _Copy(make(), now)
    return kept.weight


def release(model: nn.Module) -> None:
    for module in model.modules():
        _kept.pop(module, None)
