"""Temporary changes to the user's modules, all of which are undone.

    with Changes() as changes:
        changes.after(module, hook)
        model(**inputs)

Hooks and overridden methods act only in the thread that made them, so another thread can run the
same model unedited. The undo of a change is recorded before the change is made, and is safe to run
twice. A `KeyboardInterrupt` can therefore land on any line without leaving the model changed.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, Self, cast

from torch import nn
from torch.nn.modules import module as torch_module

from causal.support.interrupts import Guarded

# Stands for the value of an attribute that was not set.
ABSENT = object()
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")

# A hook or method of the model, whose arguments are the family's affair.
AnyFunction = Callable[..., Any]
# A module's hooks, by the ids of their handles, in the order in which they run.
HookTable = dict[int, AnyFunction]


class Link(Protocol):
    """An attribute's value that remembers the value which it replaced."""

    previous: object


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # The `Changes` that are open in this thread, outermost first.
        self.open_changes: list[Changes] = []


_thread = _ThreadState()


class Changes(Guarded["Changes"]):
    """A set of changes that are undone, last first, when its `with` block ends.

    Args:
        thread: The thread in which its hooks act. The default is the current thread.
        when: A further condition for its hooks to act.
        tracked: False if it may outlive the `Changes` inside which it was entered.
    """

    def __init__(
        self,
        thread: threading.Thread | None = None,
        when: Callable[[], bool] | None = None,
        tracked: bool = True,
    ) -> None:
        self.thread = thread or threading.current_thread()
        self._when = when
        self._tracked = tracked
        self._undo: list[Callable[[], object]] = []

    def enter(self) -> Self:
        """Lists it among this thread's open `Changes`, where `close_inner` finds it.

        `Guarded` calls this at the start of the `with` block, and `close` at its end.
        """
        open_changes = _thread.open_changes if self._tracked else []
        self.on_close(lambda: open_changes.remove(self) if self in open_changes else None)
        open_changes.append(self)
        return self

    def close(self) -> None:
        """Undoes every change. An undo stays listed until it has finished, so it can be retried."""
        while self._undo:
            self._undo[-1]()
            self._undo.pop()

    def close_inner(self) -> None:
        """Closes the `Changes` entered after this one, which an interrupt may have left open."""
        open_changes = _thread.open_changes
        while self in open_changes and open_changes[-1] is not self:
            open_changes[-1].close()

    def applies(self) -> bool:
        """Returns whether its hooks and overrides should act now, in the current thread."""
        # Closing empties the list of undos.
        is_open_here = bool(self._undo) and threading.current_thread() is self.thread
        return is_open_here and (self._when is None or self._when())

    def on_close(self, undo: Callable[[], object]) -> None:
        """Records an undo. Call this before making the change that it undoes."""
        self._undo.append(undo)

    def set(self, owner: object, name: str, value: object) -> None:
        """Sets an attribute. Unlike a hook, an attribute is seen by every thread."""
        attributes = vars(owner)
        self.on_close(partial(_restore, attributes, name, attributes.get(name, ABSENT)))
        attributes[name] = value

    def share(self, key: Hashable, make: Callable[[Changes], None]) -> None:
        """Takes part in a change that every thread sees.

        The first `Changes` to share `key` makes the change, by calling `make`. The change is undone
        when the last one closes.
        """
        self.on_close(partial(_stop_sharing, self, key))
        with _sharing_lock:
            shared_change, sharers = _shared.setdefault(key, (Changes(), set()))
            is_first = not sharers
            sharers.add(self)
            if is_first:
                make(shared_change)

    def before(
        self, module: nn.Module, hook: AnyFunction, first: bool = False, others: bool = False
    ) -> None:
        """Calls `hook(module, args, kwargs)` before the module runs.

        With `first`, it runs before the module's other hooks. With `others`, it acts in every
        thread except this one.
        """
        wrapped = Hook(self, hook, others)
        self.on_close(partial(_unhook, module, wrapped))
        module.register_forward_pre_hook(wrapped, with_kwargs=True, prepend=first)

    def after(self, module: nn.Module, hook: AnyFunction, always: bool = False) -> None:
        """Calls `hook(module, args, output)` after the module, and with `always` even if it raises.

        The hook runs after the user's hooks, but before those with which transformers collects
        hidden states, so that the collected states include an edit.
        """
        wrapped = Hook(self, hook)
        hooks = module._forward_hooks
        collectors = [key for key, other in hooks.items() if _is_collector(other)]
        if collectors:
            # The collectors are about to be moved behind our hook.
            self.on_close(partial(_restore_order, hooks, list(hooks)))
        self.on_close(partial(_unhook, module, wrapped))
        module.register_forward_hook(wrapped, always_call=always)
        for key in collectors:
            hooks.move_to_end(key)  # type: ignore[attr-defined]

    def override(
        self,
        owner: object,
        function: AnyFunction,
        name: str = "forward",
        default: AnyFunction | None = None,
    ) -> None:
        """Replaces one method of one object, in this thread. A module's hooks still run.

        Other threads get the original method, or `default` if the object has none.
        """
        self.link(owner, name, Override(self, function, getattr(owner, name, default)))

    def link(self, owner: object, name: str, link: Link) -> None:
        """Sets an attribute to a value that remembers its predecessor.

        Links on one attribute form a chain, so threads can undo theirs in any order.
        """
        link.previous = vars(owner).get(name, ABSENT)
        self.on_close(partial(_unlink, vars(owner), name, link))
        vars(owner)[name] = link

    def silence(self, hooks: HookTable, key: int) -> None:
        """Makes one of a module's hooks do nothing, in any thread. The hook keeps its place."""
        hook = hooks[key]
        self.on_close(lambda: hooks.update({key: hook}) if key in hooks else None)
        hooks[key] = _inactive_hook()

    def without_user_hooks(self, modules: Iterable[nn.Module]) -> None:
        """Hides the forward hooks that the user has put on the modules. Ours stay."""
        for module in modules:
            for table_name in _HOOK_TABLES:
                hooks = getattr(module, table_name)
                our_hooks = [(key, hook) for key, hook in hooks.items() if not _is_foreign(hook)]
                # The whole table is swapped for one with only our hooks, so transformers'
                # collectors are hidden along with the user's.
                if any(not _is_collector(hook) for hook in _foreign_hooks(hooks)):
                    self.set(module, table_name, type(hooks)(our_hooks))


# For each key given to `Changes.share`: the change itself, and the `Changes` that need it.
_shared: dict[Hashable, tuple[Changes, set[Changes]]] = {}
_sharing_lock = threading.RLock()


def _stop_sharing(changes: Changes, key: Hashable) -> None:
    """Takes `changes` off a shared change, and undoes that change if nobody else needs it."""
    with _sharing_lock:
        if key in _shared:
            shared_change, sharers = _shared[key]
            sharers.discard(changes)
            if not sharers:
                shared_change.close()
                del _shared[key]
    with suppress(RuntimeError):
        _sharing_lock.release()  # An interrupt may have left the lock held.


class Hook:
    """A torch hook that calls `function` only while its `Changes` applies.

    With `others`, it calls `function` in every thread except that of its `Changes`.
    """

    def __init__(self, changes: Changes, function: AnyFunction, others: bool = False) -> None:
        self.changes = changes
        self.function = function
        self.others = others

    def __call__(self, *args: object) -> object:
        if self.others:
            acts = threading.current_thread() is not self.changes.thread
        else:
            acts = self.changes.applies()
        return self.function(*args) if acts else None

    def __deepcopy__(self, memo: dict[int, object]) -> Hook:
        """Returns a hook that does nothing, so that a copy of the model is not edited."""
        return _inactive_hook()


class Override:
    """A method that calls `function` while its `Changes` applies, and `original` otherwise."""

    previous: object = ABSENT

    def __init__(self, changes: Changes, function: AnyFunction, original: Any) -> None:
        self.changes = changes
        self.function = function
        self.original = original

    def __call__(self, *args: object, **kwargs: object) -> object:
        function = self.function if self.changes.applies() else self.original
        return function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> Override:
        """Returns an override that never applies, so that a copy of the model is not edited."""
        # An empty `Changes` never applies. The copy's `previous` must not lead back to the original
        # model.
        copied = Override(Changes(), _do_nothing, copy.deepcopy(self.original, memo))
        copied.previous = ABSENT if self.previous is ABSENT else copied.original
        return copied


def _do_nothing(*args: object) -> None:
    pass


def _inactive_hook() -> Hook:
    """Returns a hook that never acts, because its `Changes` is empty."""
    return Hook(Changes(), _do_nothing)


def _restore(attributes: dict[str, object], name: str, value: object) -> None:
    """Puts an attribute back, or removes it if its earlier `value` was `ABSENT`."""
    if value is ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def _unlink(attributes: dict[str, object], name: str, link: Link) -> None:
    """Takes one link out of an attribute's chain, even if later links have been put over it."""
    current = attributes.get(name)
    if current is link:
        _restore(attributes, name, link.previous)
        return
    while hasattr(current, "previous"):
        if current.previous is link:
            current.previous = link.previous
        current = current.previous


def _unhook(module: nn.Module, hook: Hook) -> None:
    """Removes a hook without its handle, which an interrupt could have lost."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, other in hooks.items() if other is hook]:
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)
            del hooks[key]


def _restore_order(hooks: HookTable, order: list[int]) -> None:
    """Puts the hooks back in an earlier order, followed by any that have been added since."""
    added = [key for key in hooks if key not in order]
    for key in [*order, *added]:
        if key in hooks:
            hooks.move_to_end(key)  # type: ignore[attr-defined]


def _is_collector(hook: AnyFunction) -> bool:
    """Returns whether the hook is one that transformers leaves behind to collect hidden states."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def is_parallel_code(function: object) -> bool:
    """Returns whether a hook or a `forward` is there to run a model that is split over ranks."""
    source = str(getattr(function, "__module__", ""))
    return source.startswith(("torch.distributed.", "transformers.distributed."))


def _is_foreign(hook: AnyFunction) -> bool:
    """Returns whether the hook was added neither by a `Changes` nor by sharding the model."""
    return not isinstance(hook, Hook) and not is_parallel_code(hook)


def _foreign_hooks(hooks: HookTable) -> list[AnyFunction]:
    return list(filter(_is_foreign, hooks.values()))


def forward_name(module: nn.Module) -> str:
    """Returns the name of the attribute that holds the module's real `forward`.

    accelerate installs a `forward` that moves inputs and fetches offloaded weights, and keeps the
    real one as `_old_forward`. Code that needs the weights must run inside that wrapper.
    """
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def patched_forward(module: nn.Module) -> AnyFunction | None:
    """Returns what the user has set as this one module's `forward`, if anything.

    Our overrides, accelerate's wrapper and transformers' parallel code do not count.
    """
    forward = vars(module).get("forward", ABSENT)
    while isinstance(forward, Override):
        forward = forward.previous
    # accelerate marks the modules that it has wrapped with `_hf_hook`.
    if forward is ABSENT or hasattr(module, "_hf_hook") or is_parallel_code(forward):
        return None
    return cast("AnyFunction", forward)


def forward_without_overrides(module: nn.Module) -> AnyFunction:
    """Returns the `forward` under our overrides, which may only suit the current pass's batch."""
    forward: AnyFunction = module.forward
    while isinstance(forward, Override):
        forward = forward.original
    return forward


def user_hooks(module: nn.Module, collectors: bool = False) -> list[list[AnyFunction]]:
    """Returns two lists: the user's hooks before the module, and those after it.

    With `collectors`, the hooks with which transformers collects hidden states are included.
    """
    tables = (_foreign_hooks(getattr(module, name)) for name in _HOOK_TABLES)
    return [[hook for hook in table if collectors or not _is_collector(hook)] for table in tables]


def has_user_hooks(modules: list[nn.Module]) -> bool:
    """Returns whether a hook or a replaced `forward` of the user's runs inside the model."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    # This runs at each use of the model, so each condition starts with a cheap test.
    for module in modules:
        if "forward" in vars(module) and patched_forward(module) is not None:
            return True
        if (module._forward_hooks or module._forward_pre_hooks) and any(user_hooks(module)):
            return True
    return False


def backward_hooks(model: nn.Module) -> dict[str, list[list[AnyFunction]]]:
    """Returns the backward pre-hooks and hooks of each module that has any, by the module's path.

    The hooks that torch runs on every module are under "*".
    """
    tables = {
        path: (module._backward_pre_hooks, module._backward_hooks)
        for path, module in model.named_modules()
    }
    tables["*"] = (torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks)
    return {
        path: [list(pre_hooks.values()), list(hooks.values())]
        for path, (pre_hooks, hooks) in tables.items()
        if pre_hooks or hooks
    }
