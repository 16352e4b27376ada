"""Temporary changes to torch modules, each undone when its context ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from causal.data.lines import Array


class Stop(Exception):
    """Ends a forward pass once everything wanted from it is in hand."""


def to_device(array: Array, device: torch.device) -> Tensor:
    """Indices are worked out on the host, so the device is never waited for."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def first_tensor(value: Any) -> Tensor | None:
    """The tensor that a module's arguments or output lead with."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return next((t for item in items if (t := first_tensor(item)) is not None), None)
    return None


def swap_first(value: Any, new: Tensor) -> Any:
    """`value` with its leading tensor replaced."""
    if isinstance(value, Tensor):
        return new
    if isinstance(value, dict):
        key = next(key for key, item in value.items() if first_tensor(item) is not None)
        return type(value)(**{**value, key: swap_first(value[key], new)})
    at = next(i for i, item in enumerate(value) if first_tensor(item) is not None)
    items = [*value[:at], swap_first(value[at], new), *value[at + 1 :]]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


@contextmanager
def override(module: Any, replacement: Callable[..., Any], name: str = "forward") -> Iterator[None]:
    """Replace one method of one object. Its hooks still run."""
    previous = vars(module).get(name)
    try:
        vars(module)[name] = replacement
        yield
    finally:
        if previous is None:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = previous


def _observes(hook: Any) -> bool:
    """transformers leaves hooks behind that only collect hidden states."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


@contextmanager
def output_hook(module: nn.Module, hook: Callable[..., Any]) -> Iterator[None]:
    """A forward hook that runs after the user's own, but before those that collect outputs."""
    hooks = module._forward_hooks
    order = list(hooks)
    try:
        with module.register_forward_hook(hook):
            for key in order:
                if _observes(hooks[key]):
                    hooks.move_to_end(key)  # type: ignore[attr-defined]
            yield
    finally:
        for key in [*order, *(key for key in hooks if key not in order)]:
            if key in hooks:
                hooks.move_to_end(key)  # type: ignore[attr-defined]


def has_user_hooks(modules: list[nn.Module]) -> bool:
    """Whether code that we cannot see into runs inside the model."""
    tables = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
    for module in modules:
        if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
            return True
        tables += (module._forward_hooks, module._forward_pre_hooks)
    return any(not _observes(hook) for table in tables for hook in table.values())


@contextmanager
def without_hooks(modules: list[nn.Module]) -> Iterator[None]:
    names = ("_forward_hooks", "_forward_pre_hooks")
    saved = [(module, name, getattr(module, name)) for module in modules for name in names]
    try:
        for module, name, hooks in saved:
            vars(module)[name] = type(hooks)()
        yield
    finally:
        for module, name, hooks in saved:
            vars(module)[name] = hooks


@contextmanager
def frozen(modules: list[nn.Module]) -> Iterator[None]:
    """No dropout, and no gradients for the weights."""
    training = [module for module in modules if module.training]
    learning = [
        parameter
        for module in modules
        for parameter in module._parameters.values()
        if parameter is not None and parameter.requires_grad
    ]
    try:
        for module in training:
            module.training = False
        for parameter in learning:
            parameter.requires_grad_(False)
        yield
    finally:
        for module in training:
            module.training = True
        for parameter in learning:
            parameter.requires_grad_(True)
