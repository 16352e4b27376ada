"""The identity that checkpoints of format version 1 carry. It must never change."""

from __future__ import annotations

import inspect
import types
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any

import numpy as np

from causal.data.lines import Line, Track
from causal.data.prompts import Prompts, as_prompts
from causal.engine.digests import Digester, attributes_of, is_a_librarys, members, names
from causal.engine.identity import weights_of
from causal.hooks.changes import own_forward, user_hooks
from causal.hooks.edits import Add, Apply, Edit, Patch, Set
from causal.hooks.network import Network
from causal.hooks.scope import Scope, axes
from causal.hooks.sites import Cell, Site, SpanToken
from causal.model import Model

_INCIDENTAL = ("transformers_version", "architectures", "dtype", "use_cache")
# Each class's name at the time, and its fields in the order of the time.
_CLASSES: dict[type, tuple[str, str]] = {
    Track: ("Track", "ids prompt readout spans"),
    Line: ("Line", "example tracks answer foil template repeat spare"),
    SpanToken: ("SpanToken", "span index"),
    Cell: ("Cell", "whole part"),
    Site: ("Site", "kind layer head unit position key directions features stack path without"),
}


class _Version1(Digester):
    def content(self, value: Any) -> Any:
        return [_model(value._network)] if isinstance(value, Model) else super().content(value)

    def class_attributes(self, owner: Any) -> dict[str, Any]:
        return {}

    def code(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.FunctionType):
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            if is_a_librarys(value):
                return [value.__qualname__, captured]
            used = {name: value.__globals__.get(name) for name in names(value.__code__)}
            reached = [members(owner, value) for owner in (*used.values(), *captured)]
            return [
                value.__code__,
                [value.__defaults__, value.__kwdefaults__],
                captured,
                used,
                reached,
            ]
        if hasattr(value, "__name__"):
            return [value.__name__, inspect.getattr_static(value, "__wrapped__", None)]
        call = type(value).__call__
        return [call, members(value, call), *self.state(value)]

    def state(self, value: Any) -> list[Any]:
        if type(value) in _CLASSES:
            name, known = _CLASSES[type(value)]
            # Version 1 had no segments, so it must not pass for a sequence that has them.
            added = [value.segments] if getattr(value, "segments", ()) else []
            return [name, *(getattr(value, field) for field in known.split()), *added]
        if is_dataclass(value):  # The user's, or an edit, whose names are public.
            return [type(value).__name__, *(getattr(value, field.name) for field in fields(value))]
        if hasattr(value, "to_numpy"):
            return [value.to_numpy()]
        name, state = attributes_of(value)
        if isinstance(value, Prompts) and value.text_pair is None:
            del state["text_pair"]
        return [name, state]


def digest(value: Any) -> str:
    return _Version1()(value)


def _model(network: Network) -> str:
    config = network.hf.config.to_dict()
    kept = {k: v for k, v in config.items() if not k.startswith("_") and k not in _INCIDENTAL}
    tensors = chain(weights_of(network.hf), network.hf.named_buffers())
    modules = [
        (type(module).__name__, {k: v for k, v in vars(module).items() if isinstance(v, float)})
        for module in network.hf.modules()
    ]
    return digest([kept, {name: digest(own) for name, own in tensors}, modules])


def identity(network: Network, aspects: dict[str, Any], frames: Any) -> dict[str, str]:
    hooks = [[*user_hooks(m, collectors=True), own_forward(m)] for m in network.hf.modules()]
    own = {"model": _model(network), "set of hooks or model.edit": digest([digest(hooks), frames])}
    return own | {name: digest(value) for name, value in aspects.items()}


def for_each_draw(
    network: Network, lines: Sequence[Line], edits: Sequence[Edit]
) -> tuple[Any, ...]:
    """`trace` repeats each prompt, and used to repeat the edits' values to match."""
    samples = len({line.example for line in lines}) // (lines[0].origin or (0, 1))[1]
    scope, found = Scope(network.anatomy, lines, lenient=True), []
    for edit in edits:
        if isinstance(edit, Patch) and len(source := as_prompts(edit.source)) > 1:
            edit = Patch(edit.site, source[np.arange(len(source)).repeat(samples)])
        elif isinstance(edit, Apply):
            wrapper = ["_for_each_draw.<locals>.<lambda>", [edit.function, samples]]
            edit = Apply(edit.site, edit.function)
            vars(edit)["function"] = wrapper
        elif isinstance(edit, Set | Add):
            site, value = edit.sites[0], edit.value if isinstance(edit, Set) else edit.vector
            region = scope.region(site, network.anatomy.points(site)[0])
            if value.ndim == sum(axes(region).values()) and len(value) > 1:
                edit = type(edit)(edit.site, value.repeat_interleave(samples, 0))
        found.append(edit)
    return tuple(found)
