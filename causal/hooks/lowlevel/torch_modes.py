"""Hands back torch's gradient mode and its stack of function modes, however a call ends.

An interrupt can land between the end of a `with torch.no_grad()` block and its cleanup. Gradients
would then stay off for the rest of the user's program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from causal.hooks.lowlevel.changes import Changes

P = ParamSpec("P")
R = TypeVar("R")


def restore_torch_modes_on_close(changes: Changes) -> None:
    """Makes `changes` put back the modes that are now in force."""
    depth = torch._C._len_torch_function_stack()
    grad_enabled = torch.is_grad_enabled()

    def restore() -> None:
        while torch._C._len_torch_function_stack() > depth:
            torch._C._pop_torch_function_stack()
        torch.set_grad_enabled(grad_enabled)

    changes.on_close(restore)


def restores_torch_modes(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function, so that it ends in the modes in which it was called."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with Changes() as changes:
            restore_torch_modes_on_close(changes)
            return function(*args, **kwargs)

    return run
