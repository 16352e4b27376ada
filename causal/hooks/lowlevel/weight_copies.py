"""Weights in oneDNN's own layout, which a CPU reads more quickly. Each has at most one copy."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.weights_digest import digest_of


class _Copy(NamedTuple):
    weight: Tensor
    source: object


# By module and part. The copies last from call to call, and go when the module goes.
_kept = WeakKeyDictionary[nn.Module, dict[Hashable, _Copy]]()


def packed(module: nn.Module, part: Hashable, dtype: torch.dtype, weight: Tensor) -> Tensor:
    """A write through `.data` leaves no trace, so the weight itself shows whether it changed."""
    stored = weight if weight.is_contiguous() else weight.T
    copies, source = _kept.setdefault(module, {}), (digest_of(stored), weight.stride(), dtype)
    if part not in copies or copies[part].source != source:
        copies[part] = _Copy(torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 512), source)
    return copies[part].weight


def exist(model: nn.Module) -> bool:
    return any(module in _kept for module in model.modules())


def release(model: nn.Module) -> None:
    for module in model.modules():
        _kept.pop(module, None)
