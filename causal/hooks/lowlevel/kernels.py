"""Sets aside compiled code and fused kernels, so that a model runs its own PyTorch code.

Hooks, backward rules and mixed precision all work on torch's operations, and a kernel hides those.
Kernels get into a model in three ways that can be undone:

- The `kernels` package, which transformers calls by default on a GPU, binds a kernel to a module
  as its `forward`. It does the same to the wrappers of functions such as rotary embeddings.
- Liger binds its own forwards in the same way.
- transformers sends some functions to flash-linear-attention, mamba-ssm or causal-conv1d wherever
  those are installed, and keeps the PyTorch function in the wrapper's closure.

Any other replaced `forward` may be an intervention of the user's, so it stays. The `Changes` that
is passed in undoes everything when it closes. With `changes.share`, a change that all threads see
is made once, and undone when the last thread is done.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from causal.hooks.lowlevel.changes import AnyFunction, Changes, Override, forward_name

# While a module's kernel is set aside, this attribute names it. A model that has been given other
# kernels then counts as changed, and is examined again.
_KERNEL_ATTRIBUTE = "_causal_kernel"
_kernels_set_aside = WeakKeyDictionary[nn.Module, AnyFunction]()


class _ThreadState(threading.local):
    runs_compiled_code = False


_thread = _ThreadState()


def set_kernels_aside(changes: Changes, modules: list[nn.Module]) -> None:
    """Makes the modules run their PyTorch code, until `changes` closes."""
    _turn_off_compilation(changes)
    # The `kernels` package wraps functions in modules that torch does not list as submodules.
    function_wrappers = [
        wrapper for module in modules for wrapper in vars(module).get("_kernel_funcs", {}).values()
    ]
    for module in (*modules, *function_wrappers):
        attributes = vars(module)
        # If another thread has set the kernel aside already, sharing keeps it aside for this one
        # too.
        if _KERNEL_ATTRIBUTE in attributes or ("forward" in attributes and _has_kernel(module)):
            changes.share(module, partial(_remove_kernel, module))
    # Each family of models, such as Llama, has a file of transformers' with its own functions.
    for file_name in {cls.__module__ for cls in set(map(type, modules))}:
        if file_name.startswith("transformers.models."):
            family_file = sys.modules[file_name]
            for name, function in _pytorch_fallbacks(family_file):
                # This sets `family_file.<name>` to `function`, for this thread alone.
                changes.override(family_file, function, name)


def kernel_of(module: nn.Module) -> AnyFunction | None:
    """Returns the kernel that is set aside on this module, if there is one."""
    return _kernels_set_aside.get(module)


def _turn_off_compilation(changes: Changes) -> None:
    """Makes `torch.compile` run eagerly, as compiled code does not see hooks added later."""
    if "torch._dynamo" not in sys.modules:
        return
    eval_frame = sys.modules["torch._dynamo"].eval_frame

    def force_eager(shared_change: Changes) -> None:
        # `_stance` is torch's present setting of how compiled functions run.
        shared_change.on_close(partial(eval_frame._set_stance, eval_frame._stance))
        eval_frame._set_stance(_EagerStance(eval_frame._stance))

    changes.share("torch.compile", force_eager)


def allow_compiled_code(changes: Changes) -> None:
    """Lets this thread alone run compiled code, which must call no module of the model."""
    changes.set(_thread, "runs_compiled_code", True)


class _EagerStance:
    """torch's stance "force_eager", except that `allow_compiled_code` gets the user's stance."""

    def __init__(self, users_stance: Any) -> None:
        self._users = users_stance
        self._eager = type(users_stance)("force_eager")

    def __getattr__(self, name: str) -> object:
        return getattr(self._users if _thread.runs_compiled_code else self._eager, name)


def _has_kernel(module: nn.Module) -> bool:
    """Returns whether the module's `forward` is a kernel for which its class has PyTorch code."""
    cls = type(module)
    # If accelerate has wrapped the module, its real `forward` is under the name "_old_forward".
    forward = vars(module).get(forward_name(module))
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    if forward.__func__ is cls.forward and "_old_forward" in vars(module):
        return False  # accelerate has only wrapped the class's `forward`.
    if str(forward.__module__).startswith("liger_kernel."):
        return True
    # The `kernels` package marks the modules that it may change, and binds to each the `forward` of
    # a layer from the hub.
    takes_hub_kernels = "_kernel_repo" in vars(module) or hasattr(cls, "kernel_layer_name")
    comes_from_a_layer = getattr(forward, "__qualname__", "").endswith(".forward")
    # A kernel with a special layout of weights comes with a class whose `forward` is a stub.
    code = getattr(cls.forward, "__code__", None)
    is_stub = code is not None and code.co_name == "_noop_forward"
    return takes_hub_kernels and comes_from_a_layer and not is_stub


def _remove_kernel(module: nn.Module, changes: Changes) -> None:
    """Gives the module its class's `forward` again, and keeps the kernel for `kernel_of`."""
    if not _has_kernel(module):  # It is a copy, made while the original's kernel was set aside.
        return
    attributes = vars(module)
    name = forward_name(module)
    kernel = attributes[name]
    changes.on_close(partial(_kernels_set_aside.pop, module, None))
    _kernels_set_aside[module] = kernel
    changes.set(module, _KERNEL_ATTRIBUTE, kernel.__qualname__)
    if name == "_old_forward":
        # accelerate's wrapper calls this attribute, so it is replaced and not deleted.
        changes.set(module, name, MethodType(type(module).forward, module))
    else:
        # The user may give the module another kernel before `changes` closes, and that one stays.
        changes.on_close(partial(attributes.setdefault, name, kernel))
        del attributes[name]


def _pytorch_fallbacks(family_file: ModuleType) -> Iterator[tuple[str, AnyFunction]]:
    """Yields each name in a family's file that leads to another package, with its PyTorch code."""
    for name, value in list(vars(family_file).items()):
        # An enclosing `set_kernels_aside` may have replaced the name already, by an `Override` that
        # keeps the original.
        while type(value) is Override:
            value = value.original
        if isinstance(value, nn.Module):  # The `kernels` package has wrapped it in turn.
            value = _closure_variables(type(value).forward).get("func")
        # transformers' wrapper has this variable in its closure, which is true if the other package
        # is used.
        if type(value) is FunctionType and "is_new_implementation" in value.__code__.co_freevars:
            variables = _closure_variables(value)
            if variables["is_new_implementation"]:
                yield name, _dropping_unknown_options(variables["torch_function"])


def _closure_variables(function: AnyFunction) -> dict[str, object]:
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


@functools.cache
def _dropping_unknown_options(function: AnyFunction) -> AnyFunction:
    """Wraps a function to ignore the options that only a kernel takes, as transformers does."""
    parameters = inspect.signature(function).parameters

    def call(*args: object, **options: object) -> object:
        return function(*args, **{name: options[name] for name in options if name in parameters})

    return call
