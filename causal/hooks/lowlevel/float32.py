"""Runs a half-precision model in float32, one operation at a time, with no copy of the model."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.operations import is_in_place, name_of
from causal.interrupts import guarded

HALVES = (torch.bfloat16, torch.float16)
# They read a few rows of a large table.
_WIDENED_AFTER = {"embedding", "__getitem__", "index_select"}
# They do no arithmetic, so a weight stays as it is stored.
_UNTOUCHED = {
    "__get__", "__len__", "size", "dim", "numel", "stride", "element_size", "data_ptr",
    "is_floating_point", "is_contiguous", "t", "transpose", "unflatten", "detach",
}  # fmt: skip


class _Thread(threading.local):
    entered = widening = False


_thread = _Thread()


def is_widening() -> bool:
    return _thread.widening


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.dtype not in HALVES:
            return value
        wide: Any = value.float()
        wide.widened_from = value.detach()
        return wide
    if type(value) in (list, tuple):
        return type(value)(map(_wide, value))
    return torch.float32 if type(value) is torch.dtype and value in HALVES else value


class _InFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if not _thread.widening or name in _UNTOUCHED:
            return func(*args, **kwargs)
        if name in _WIDENED_AFTER:
            found = func(*args, **kwargs)
            return found.float() if isinstance(found, Tensor) and found.dtype in HALVES else found
        if name in ("half", "bfloat16"):
            return args[0].float()
        kept = int(is_in_place(name) or name in ("__set__", "__setitem__"))
        return func(*args[:kept], *_wide(args[kept:]), **{k: _wide(v) for k, v in kwargs.items()})


def can_widen(model: nn.Module) -> bool:
    """Offloading would take a widened weight for the model's own."""
    weights = list(model.parameters())
    return any(w.dtype in HALVES for w in weights) and not any(w.is_meta for w in weights)


@guarded
def as_stored() -> Iterator[None]:
    """Suspends `in_float32`."""
    with Changes() as changes:
        changes.set(_thread, "widening", False)
        yield


@guarded
def in_float32(model: nn.Module) -> Iterator[None]:
    if _thread.widening:
        yield
        return
    with Changes() as changes:
        tables = [[(t, dict(t)) for t in (vars(m), m._buffers)] for m in model.modules()]
        changes.on_close(lambda: _drop_wide_caches(tables))
        mode = nullcontext() if _thread.entered else _InFloat32()
        changes.set(_thread, "entered", True)
        changes.set(_thread, "widening", True)
        with mode:
            yield


def _drop_wide_caches(tables: list[list[tuple[dict[str, Any], dict[str, Any]]]]) -> None:
    """A module may cache a table in the dtype of the pass, beside the length that it holds."""
    for pair in tables:
        if any(
            _was_widened(old.get(k), v) for now, old in pair for k, v in now.items() if k in old
        ):
            for now, old in pair:
                now |= {k: v for k, v in old.items() if isinstance(v, Tensor | int | None)}


def _was_widened(old: Any, new: Any) -> bool:
    if old is new or not isinstance(new, Tensor) or new.dtype != torch.float32:
        return False
    return old is None or (isinstance(old, Tensor) and old.dtype in HALVES)


def keeping_weights_narrow() -> AbstractContextManager[object]:
    """A backward pass widens each weight again. Otherwise its graph would hold all of them."""

    def pack(tensor: Tensor) -> Any:
        narrow = getattr(tensor if tensor._base is None else tensor._base, "widened_from", None)
        if narrow is None:
            return tensor.detach()
        return narrow, tensor.shape, tensor.stride(), tensor.storage_offset()

    def unpack(saved: Any) -> Any:
        return saved if isinstance(saved, Tensor) else saved[0].float().as_strided(*saved[1:])

    return (
        torch.autograd.graph.saved_tensors_hooks(pack, unpack) if is_widening() else nullcontext()
    )
