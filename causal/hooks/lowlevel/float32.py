"""Runs a half-precision model in float32, one operation at a time, with no copy of the model.

Half precision's rounding is large enough to hide a wrong runner from the self-check.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from causal.hooks.lowlevel.changes import Changes
from causal.interrupts import guarded

_HALVES = (torch.bfloat16, torch.float16)
# They read a few rows of a large table.
_LOOKUPS = ("embedding", "__getitem__", "index_select")


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


class _InFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _LOOKUPS:
            return _wide(func(*args, **kwargs))
        in_place = name.endswith("_") and not name.startswith("__")
        kept = int(in_place or name in ("__get__", "__set__", "__setitem__"))
        rest, kwargs = tree_map(_wide, (args[kept:], kwargs))
        return func(*args[:kept], *rest, **kwargs)


def can_widen(model: nn.Module) -> bool:
    """Offloading would take a widened weight for the model's own."""
    weights = list(model.parameters())
    return any(w.dtype in _HALVES for w in weights) and not any(w.is_meta for w in weights)


@guarded
def in_float32(model: nn.Module) -> Iterator[None]:
    with Changes() as changes:
        # A module may cache a table in the dtype of the pass.
        for module in model.modules():
            for table in (vars(module), module._buffers):
                cached = {k: v for k, v in table.items() if v is None or isinstance(v, Tensor)}
                changes.on_close(partial(table.update, cached))
        with _InFloat32():
            yield
