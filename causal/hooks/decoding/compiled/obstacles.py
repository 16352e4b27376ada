"""Says why a model, an edit or a step cannot be compiled. Each reason ends up in a warning.

An *action* is the hook function of an edit, and a `Program` holds those of a batch. A *step* is the
forward pass on one new token of each row. `first_rows` says which tokens the first step runs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.architecture.hook_points import Architecture, HookPoint
from causal.hooks.decoding.compiled.edit_schedule import BUFFERED_EDITS, actions_of, acts_in_steps
from causal.hooks.decoding.compiled.static_step import cache_name
from causal.hooks.interventions.actions import Action, Program, Write
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.compressed import is_offloaded
from causal.hooks.runtime.hooked_model import HookedModel
from causal.support.errors import warn


def warn_of_eager_decoding(reason: str) -> None:
    warn(f"Decoding runs eagerly despite compile=True, as {reason}.")


def model_obstacle(hooked: HookedModel) -> str | None:
    """Returns why the model's steps cannot be compiled as it is now, or `None`."""
    hf = hooked.hf
    weights = list(hf.parameters())
    weight_classes = {type(weight).__name__ for weight in weights}
    if hooked.sharded is not None:
        return "the model is sharded between processes"
    if hooked.quantised.stand_ins or hooked.quantised.rounding:
        return "the model is quantised"
    if other_classes := weight_classes - {nn.Parameter.__name__}:
        return f"the model has weights of the class {min(other_classes)}"
    if len({weight.device for weight in weights}) > 1 or any(map(is_offloaded, hf.modules())):
        return "the model is offloaded, or is on several devices"
    if hooked.user_hooks:
        return (
            "the model has hooks or a replaced forward of yours, which a compiled step would skip"
        )
    if torch.is_autocast_enabled(hooked.device.type):
        return "autocast is on, whose mixed dtypes a static cache cannot hold"
    if not hooked.arch.causal:
        return f"{hooked.arch.name} is not a single causal decoder"
    if not getattr(hf, "_can_compile_fullgraph", False):
        return f"transformers does not compile {hooked.arch.name} as one graph"
    return None


def edit_obstacle(arch: Architecture, program: Program, first_rows: Rows) -> str | None:
    """Returns why an action cannot be compiled, or `None`. The prompt always runs eagerly."""
    for _, action in actions_of(program):
        reason = why_unbuffered(arch, action)
        if reason is not None and acts_in_steps(action, first_rows):
            return reason
    return None


def why_unbuffered(arch: Architecture, action: Action) -> str | None:
    """Returns why `EditBuffers` cannot stand for an action, or `None` if they can."""
    edit = getattr(action, "edit", None)
    if type(action) is not Write or type(edit) not in BUFFERED_EDITS:
        return f"{edit} acts on new tokens, where only Zero, Add, Set and Mean are compiled"
    if any(part.region.autoencoder is not None for part in action.parts):
        return f"{edit} edits an autoencoder's features"
    # The buffers' masks can leave out tokens, heads and units, but not a part of each vector.
    holes = [hole for part in action.parts for hole in part.region.kept]
    if any(hole.subspace is not None for hole in holes):
        return f"{edit} leaves out directions, which a compiled step cannot do"
    if not has_one_row_per_text(arch, action.point):
        return f"{edit} is at a site of the kind {action.point.site_kind!r}, which is not compiled"
    return None


def has_one_row_per_text(arch: Architecture, point: HookPoint) -> bool:
    """Returns whether, in a step, the model has one tensor there with a row for each text."""
    location = arch.locations[point]
    if point.stack is not None or point.is_key_or_value or point.has_keys or location.routed:
        return False
    return location.side not in ("experts", "shares") and not location.heads_first


def step_obstacle(inputs: Mapping[str, Any]) -> str | None:
    """Returns why a step with these arguments cannot run on a static cache, or `None`."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    cache = inputs.get(cache_name())
    if cache is None or not inputs.get("use_cache", True):
        return "the model runs without a cache of keys and values"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"the options or the model ask for a special cache ({type(cache).__name__})"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or layer.keys is None:
            return (
                f"a layer's cache holds other things than keys and values ({type(layer).__name__})"
            )
    n_rows = len(cache.layers[0].keys)
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            width = cache.get_seq_length() + 1 if name == "attention_mask" else 1
            is_usual = value.shape == (n_rows, width)
        else:
            # `generate` hands on the tokenizer of its stop strings, which the model ignores.
            is_usual = value is cache or isinstance(value, bool | int | None) or name == "tokenizer"
        if not is_usual:
            return f"the model's steps take {name} in a form that has no fixed buffer"
    return None
