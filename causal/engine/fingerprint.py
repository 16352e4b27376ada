"""Digests of what decides a result, the same in any process on any machine."""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causal.errors import CausalError
from causal.hooks.network import Network
from causal.model import Model

# Settings that differ between copies of one model and leave its numbers alone.
_INCIDENTAL = ("transformers_version", "architectures", "dtype", "use_cache")
_LIBRARIES = ("torch", "numpy", "scipy", "pandas", "transformers", "causal")


_MODULE_STATE = set(vars(nn.Module()))


def digest(value: Any) -> str:
    """Of data by its content, and of a function by its code and the values that it uses."""
    return _Digester()(value)


def model_digest(network: Network) -> str:
    config = network.hf.config.to_dict()
    kept = {k: v for k, v in config.items() if not k.startswith("_") and k not in _INCIDENTAL}
    tensors = chain(_weights(network.hf), network.hf.named_buffers())
    weights = {name: digest(own) for name, own in tensors}
    # A module may have been swapped, or a scale or epsilon set, without the config saying so.
    modules = [
        (type(module).__name__, {k: v for k, v in vars(module).items() if isinstance(v, float)})
        for module in network.hf.modules()
    ]
    return digest([kept, weights, modules])


def signature(module: nn.Module) -> dict[str, Any]:
    """A few weights from all over the model, which survive a change of dtype or device."""
    tensors = [tensor for _, tensor in _weights(module) if tensor.ndim > 1]
    chosen = tensors[:: max(1, len(tensors) // 16)]
    values = [tensor[len(tensor) // 2].flatten()[:4].float().tolist() for tensor in chosen]
    return {"dtype": str(tensors[0].dtype), "values": [value for own in values for value in own]}


def require_same_model(one: Mapping[str, Any], other: Mapping[str, Any], what: str) -> None:
    """Each is a record with a `model` and its `signature`."""
    mine, theirs = one["signature"], other["signature"]
    slack = 1e-6 if mine["dtype"] == theirs["dtype"] else 1e-2
    alike = one.get("shape") == other.get("shape") and len(mine["values"]) == len(theirs["values"])
    if not alike or not np.allclose(mine["values"], theirs["values"], slack, 1e-7):
        raise CausalError(
            f"This {what} belongs to another model: {one['model']}, whose weights are not those of "
            f"the {other['model']} given. Load that model, or make the {what} anew."
        )


def hooks_digest(network: Network) -> str:
    """Of the user's own torch hooks. Call it while the model is borrowed."""
    return digest(
        [
            [
                *(list(table.values()) for table in (own._forward_pre_hooks, own._forward_hooks)),
                None if hasattr(own, "_hf_hook") else vars(own).get("forward"),
            ]
            for own in network.hf.modules()
        ]
    )


def _weights(hf: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in hf.named_modules():
        for name, tensor in module.named_parameters(recurse=False):
            offloaded: Any = getattr(module, "_hf_hook", None)
            yield f"{path}.{name}", offloaded.weights_map[name] if tensor.is_meta else tensor


class _Digester:
    def __init__(self) -> None:
        # Objects are kept, so that no id is reused.
        self.seen: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | int | float | np.generic | range):
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = (value, "cycle")
            content = self._content(value)
            if not isinstance(content, bytes):
                content = "\0".join(map(self, content)).encode(errors="surrogatepass")
            self.seen[id(value)] = (value, hashlib.sha256(content).hexdigest()[:32])
        return self.seen[id(value)][1]

    def _content(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return f"{value.dtype}{value.shape}".encode() + raw.tobytes()
        if isinstance(value, np.ndarray):
            return [value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
        if isinstance(value, Mapping):
            return sorted(self(item) for item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self, value))
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, Model):
            return [model_digest(value._network)]
        if isinstance(value, nn.Module):
            parts = [
                (
                    type(m).forward,
                    _members(m, type(m).forward),
                    {k: v for k, v in vars(m).items() if k not in _MODULE_STATE},
                )
                for m in value.modules()
            ]
            return [parts, value.state_dict()]
        if callable(value) or isinstance(value, types.CodeType | types.ModuleType):
            return self._code(value)
        return _state(value)

    def _code(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__, _members(value.__self__, value.__func__)]
        if isinstance(value, types.FunctionType):
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            if (value.__module__ or "").partition(".")[0] in (
                *_LIBRARIES,
                *sys.stdlib_module_names,
            ):
                return [value.__qualname__, captured]
            used = {name: value.__globals__.get(name) for name in _names(value.__code__)}
            members = [_members(owner, value) for owner in (*used.values(), *captured)]
            defaults = [value.__defaults__, value.__kwdefaults__]
            return [value.__code__, defaults, captured, used, members]
        if hasattr(value, "__name__"):
            return [value.__name__, inspect.getattr_static(value, "__wrapped__", None)]
        call = type(value).__call__
        return [call, _members(value, call), *_state(value)]


def _members(owner: Any, function: Any) -> dict[str, Any]:
    """What the function names in one of the user's modules or classes, and what that names."""
    owner = owner if isinstance(owner, type | types.ModuleType) else type(owner)
    found: dict[str, Any] = {}
    waiting = [function] if _is_the_users(owner) else []
    while waiting:
        code = getattr(waiting.pop(), "__code__", None)
        for name in set(_names(code)) - found.keys() if code else ():
            member = inspect.getattr_static(owner, name, None)
            member = member.fget if isinstance(member, property) else member
            found[name] = getattr(member, "__func__", member)
            waiting += [found[name]] * isinstance(owner, type)
    return found


def _is_the_users(owner: Any) -> bool:
    name = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
    package = name.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _state(value: Any) -> list[Any]:
    if is_dataclass(value):
        return [type(value).__name__, *(getattr(value, field.name) for field in fields(value))]
    if hasattr(value, "to_numpy"):
        return [value.to_numpy()]
    own = _is_the_users(type(value))
    slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor) if own else ()
    state = getattr(value, "__dict__", {}) | {k: getattr(value, k, None) for k, _ in slots}
    public = {k: v for k, v in state.items() if own or k[0] != "_"}
    # An address in a default repr would differ from one process to the next.
    return [type(value).__name__, public or repr(value).partition(" at 0x")[0]]
