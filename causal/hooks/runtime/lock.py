"""Holds the user's module for one call, and hands it back as it was.

Hooks are registered on the module itself, so calls from different threads must take turns. There is
one `ModelLock` for each module, however many `Model`s wrap it. The lock also lists the open
`with model.edit(...)` blocks, each of which covers only the thread that opened it.

A `Changes` notes each change that is made through it, and undoes them, last first, when it closes.
`guarded` is a `contextmanager` that cleans up even after an interrupt on the way in or out.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from causal.hooks.edits import Edit
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.kernels import set_kernels_aside
from causal.hooks.lowlevel.torch_modes import restore_torch_modes_on_close
from causal.hooks.lowlevel.torch_precision import ask_for_float32
from causal.support.errors import warn
from causal.support.interrupts import guarded

# The edits of each enclosing `with model.edit(...)`, outermost first.
EditStack = tuple[tuple[Edit, ...], ...]


@dataclass(eq=False)
class EditBlock:
    """An open `with model.edit(...)`.

    Attributes:
        thread: The thread that opened the block.
        older_threads: The threads that were running when it was opened.
        warned: Whether the user has been told that another thread runs the model unedited.
    """

    edits: tuple[Edit, ...]
    thread: threading.Thread = field(default_factory=threading.current_thread)
    older_threads: set[threading.Thread] = field(default_factory=lambda: set(threading.enumerate()))
    warned: bool = False


class ModelLock:
    """The turn-taking and the open edit blocks of one module.

    Attributes:
        holder: The thread whose turn it is.
        in_library_call: Whether the holder's forward passes are the library's. Those apply the
            edits of the open blocks themselves, so the blocks' hooks must stay out of them.
        blocks: The open blocks of all threads, oldest first.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.holder: threading.Thread | None = None
        self.in_library_call = False
        self.blocks: list[EditBlock] = []

    def blocks_of(self, thread: threading.Thread) -> list[EditBlock]:
        return [block for block in self.blocks if block.thread is thread]

    @property
    def edit_stack(self) -> EditStack:
        """The edits of each block that this thread has open."""
        return tuple(block.edits for block in self.blocks_of(threading.current_thread()))

    def outside_library_calls(self) -> bool:
        """Returns whether a forward pass in this thread is the user's."""
        return not (self.in_library_call and self.holder is threading.current_thread())

    def warn_if_left_out(self) -> None:
        """Warns a worker thread that runs unedited, if another's block may be meant to cover it.

        That is so if the main thread opened the block, or if the worker started after it.
        """
        thread = threading.current_thread()
        main = threading.main_thread()
        if self.edit_stack or thread is main:
            return
        for block in self.blocks:
            if not block.warned and (block.thread is main or thread not in block.older_threads):
                block.warned = True
                warn(
                    "This thread runs the model unedited: a model.edit block covers only the "
                    "thread that opened it. Open the block inside the thread's own function."
                )

    def take_turn(self, changes: Changes) -> bool:
        """Waits for other threads, and keeps them out until `changes` closes.

        Returns False if it was this thread's turn already.
        """
        if self.holder is threading.current_thread():
            return False
        changes.on_close(self._release)
        self._lock.acquire()
        changes.set(self, "holder", threading.current_thread())
        return True

    def _release(self) -> None:
        with suppress(RuntimeError):  # An interrupt may have come before the lock was acquired.
            self._lock.release()

    def _wait_for_turn(self, *_: object) -> None:
        """Is a hook that holds up another thread's forward pass until this call has ended."""
        with Changes() as changes:
            self.take_turn(changes)

    @guarded
    def held(self, modules: list[nn.Module]) -> Iterator[None]:
        """Keeps other threads out, and turns off dropout, weights' gradients, kernels and TF32.

        `modules` are all of the model's, with the model itself first. A *kernel* is a fused
        replacement for a module's `forward`. A nested use does nothing more.
        """
        with Changes() as changes:
            if self.take_turn(changes):
                # Another thread that calls the model, or its encoder or decoder, directly must wait
                # too. A hook with `others` acts in every thread but this one.
                for module in modules:
                    # Only transformers' whole models, such as an encoder, have a `base_model`.
                    if module is modules[0] or hasattr(type(module), "base_model"):
                        changes.before(module, self._wait_for_turn, first=True, others=True)
                restore_torch_modes_on_close(changes)
                _freeze(changes, modules)
                set_kernels_aside(changes, modules)
                ask_for_float32(changes, modules)
                # An interrupt may leave a `Changes` inside this one open, and that is undone first.
                changes.on_close(changes.close_inner)
            yield


_locks: WeakKeyDictionary[nn.Module, ModelLock] = WeakKeyDictionary()


def lock_of(module: nn.Module) -> ModelLock:
    """Returns the module's lock, which is made on first use."""
    return _locks.setdefault(module, ModelLock())


def _freeze(changes: Changes, modules: list[nn.Module]) -> None:
    """Puts modules in eval mode, with weights that a backward pass may use but does not train."""
    trainable = []
    for module in modules:
        if module.training:
            changes.set(module, "training", False)
        tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for table in tables:
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if tensor.is_inference():  # autograd refuses to save such a tensor.
                    changes.on_close(partial(table.__setitem__, name, tensor))
                    table[name] = _outside_inference_mode(tensor)
                elif tensor.requires_grad and tensor.is_leaf:
                    trainable.append(tensor)

    def unfreeze() -> None:
        for tensor in trainable:
            tensor.requires_grad_(True)

    changes.on_close(unfreeze)
    for tensor in trainable:
        tensor.requires_grad_(False)


def _outside_inference_mode(tensor: Tensor) -> Tensor:
    """Returns an ordinary tensor with the memory of one that was made in inference mode."""
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        view.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(view, requires_grad=False)
        return view
