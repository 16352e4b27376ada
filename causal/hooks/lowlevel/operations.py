"""A way to tensors that no module takes or returns: one torch operation in a module's own code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from causal.hooks.lowlevel.changes import Changes

# The code that calls an operation, and the instruction in it.
CallSite = tuple[CodeType, int]


@dataclass(frozen=True)
class Operation:
    """Attributes:
    repeat: How often the module has been through this call site before, in the same call.
    operand: Which argument is meant; `None` for the result.
    """

    name: str
    call_site: CallSite
    repeat: int
    operand: int | None = None


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", ""))


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.startswith("__")


def call_site() -> CallSite:
    """From inside a `__torch_function__`: where the model's code called the operation."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_name == "__torch_function__"
        or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame = frame.f_back
    assert frame is not None
    return frame.f_code, frame.f_lasti


class _Intercept(TorchFunctionMode):
    def __init__(self, operation: Operation, change: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self.operation, self.change, self.passed = operation, change, -1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wanted, kwargs = self.operation, kwargs or {}
        here = name_of(func) == wanted.name and call_site() == wanted.call_site
        self.passed += here
        if not here or self.passed != wanted.repeat:
            return func(*args, **kwargs)
        if (at := wanted.operand) is None:
            result = func(*args, **kwargs)
            return result if (new := self.change(result)) is None else new
        if (new := self.change(args[at])) is not None:
            # The caller of an operation in place may go on with its first operand.
            new = args[0].copy_(new) if at == 0 and is_in_place(wanted.name) else new
            args = (*args[:at], new, *args[at + 1 :])
        return func(*args, **kwargs)


def intercept(
    changes: Changes,
    module: nn.Module,
    operation: Operation,
    change: Callable[[Tensor], Tensor | None],
) -> None:
    """`change` returns the tensor's replacement, or `None`."""
    forward = module.forward

    def watched(*args: Any, **kwargs: Any) -> Any:
        with _Intercept(operation, change):
            return forward(*args, **kwargs)

    changes.override(module, watched)
