"""What decides a result, as a checkpoint records it and a worker is checked against it.

The names and fields below, with each edit's, are the stored schema. A field that is empty is left
out, so adding one keeps old checkpoints; renaming a class changes nothing. Any other change needs
a new `folder.VERSION`. Nothing here depends on how a model is sharded between processes.

A model is *borrowed* while a call has it locked and in eval mode, as it must be to be run.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from importlib.metadata import version
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.chat.conversations import Conversation
from causal.data.fields import AnyOf
from causal.data.media import Media, Sound
from causal.data.prompts import Pairs, Prompts
from causal.data.sequences import StackInput, TokenSequence
from causal.engine.call import Call
from causal.engine.checkpoints.digests import MODULE_STATE, Digester
from causal.engine.loaded_model import ModelHandle
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.edits import STORED_NAMES
from causal.hooks.interventions.site_readout import SiteReadout
from causal.hooks.lowlevel.changes import backward_hooks, patched_forward, user_hooks
from causal.hooks.lowlevel.float32 import without_widening
from causal.hooks.lowlevel.repacked import repacking_note, repacking_of
from causal.hooks.lowlevel.sharding.parts import unsharded_class
from causal.hooks.lowlevel.sharding.unsharded import unsharded_attributes
from causal.hooks.lowlevel.weights_digest import weights_digest
from causal.hooks.lowlevel.weights_identity import weights_of
from causal.hooks.runtime.checks.comparison import Comparison
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.model_identity import digest_of_weights, ranks_of
from causal.hooks.sites import Cell, Site, SpanToken

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Each class has a stored name, and stored fields.
_SCHEMA: dict[type, tuple[str, str]] = {
    StackInput: ("tokens", "ids prompt readout spans segments media"),
    TokenSequence: ("sequence", "example tracks answer foil template repeat spare origin members"),
    Prompts: (
        "prompts",
        "text text_pair answer foil prefix spans template bos chat readout images audio",
    ),
    AnyOf: ("any of", "members"),
    Media: ("media", "tensors per_token"),
    Sound: ("sound", "samples rate"),
    SiteReadout: ("activation", "site"),
    Pairs: ("pairs", "clean corrupt"),
    SpanToken: ("span token", "span index"),
    Cell: ("cell", "whole part"),
    Site: (
        "site",
        "kind layer head unit position key directions features stack path without expert",
    ),
}
# These stored fields are held by attributes of other names.
ATTRIBUTES = {"tracks": "inputs", "spare": "foil_only"}
# These settings differ between copies of one model, and leave its numbers alone.
_INCIDENTAL = re.compile(
    "transformers_version|architectures|dtype|use_cache|name_or_path|.*checkpointing.*|_is_hf_.*"
    "|_?attn_implementation|forward|generate|_causal_.*|_old_forward|output_.*|return_dict"
)
# A model's record holds about so many of its logits, on a prompt of so many tokens.
_RECORDED_LOGITS = 64
_PROBE_LENGTH = 3

# For each model, this keeps the quick digest of its weights and the stored one that goes with it.
_weight_digests = WeakKeyDictionary[HookedModel, tuple[object, str]]()


class SchemaDigester(Digester):
    """Digests this library's own values by their stored names and fields."""

    def parts(self, value: object) -> Iterable[object]:
        if isinstance(value, ModelHandle):  # It is a user's `Model`, as inside a `Patch`.
            with value._hooked.borrowed():
                record = model_record(value._hooked)
            return [record["weights"], record["settings"]]
        if isinstance(value, Conversation):  # It is a chat, which gives its own stored form.
            return [value.stored()]
        if isinstance(value, Mapping):  # The user's function may read it in order.
            return list(value.items())
        schema = _schema_of(type(value))
        if schema is None:
            return super().parts(value)
        stored_name, field_names = schema
        values = {name: getattr(value, ATTRIBUTES.get(name, name)) for name in field_names}
        return [stored_name, {name: item for name, item in values.items() if not _is_empty(item)}]


def _schema_of(cls: type) -> tuple[str, list[str]] | None:
    """Returns the stored name and fields of a class, or of its nearest base that has them."""
    for base in cls.__mro__:
        if base in STORED_NAMES:  # It is a class of edits.
            # An edit's first field is its site as the user gave it, which `sites` normalises.
            _, *other_fields = fields(base)
            return STORED_NAMES[base], ["sites", *(field.name for field in other_fields)]
        if base in _SCHEMA:
            stored_name, field_names = _SCHEMA[base]
            return stored_name, field_names.split()
    return None


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, tuple | dict) and not value)


def digest(value: object) -> str:
    """Returns a digest of any value, which is the same in any process."""
    with without_widening():
        # In here, half-precision tensors are read as they are, and not as float32.
        return SchemaDigester()(value)


def model_record(hooked: HookedModel) -> dict[str, object]:
    """Returns all that tells a model from another, as JSON. The model must be borrowed."""
    hf = hooked.hf
    # The pass comes first, as it resets the state that long prompts leave in rotary embeddings.
    with hooked.unhooked():
        # Making a `Comparison` runs the untouched model on a made-up prompt. Only those logits are
        # wanted here, and `model_difference` compares them later.
        comparison = Comparison(hooked, hooked.probe_sequence(_PROBE_LENGTH))
        logits = comparison.expected.float().cpu().flatten()
    stride = max(1, len(logits) // _RECORDED_LOGITS)
    _root, *classes = [
        (path, unsharded_class(module).__name__) for path, module in hf.named_modules()
    ]
    return {
        "weights": _stored_digest(hooked),
        "settings": {name: digest(values)[:12] for name, values in _settings(hf).items()},
        "logits": logits[::stride].nan_to_num(neginf=0).tolist(),
        # This is the relative error in the logits that the model's rounding can explain.
        "rounding": hooked.capabilities.tolerance,
        "transformers": version("transformers"),
        "classes": digest(classes),
        # This adds `"repacked"` if bitsandbytes has reordered 4-bit weights for a CPU. That can
        # round their scales, which a refusal then gives as the cause.
        **repacking_of(hf.modules()),
    }


def _stored_digest(hooked: HookedModel) -> str:
    """Returns the digest of the weights that is stored.

    It takes seconds, so it is taken again only when a far quicker digest shows a change.
    """
    quick: object = None
    if hooked.ranks is not None:
        quick = digest_of_weights(hooked)
    # Off the CPU the quick digest may miss a last bit, and workers must agree to the bit.
    elif all(weight.is_cpu for weight in hooked.hf.parameters()):
        quick = weights_digest(hooked.hf)
    last_quick, stored = _weight_digests.get(hooked, (None, ""))
    # Sharded weights are gathered one at a time, by all ranks or by none.
    ranks = ranks_of(hooked)
    if any(ranks.gather(quick is None or quick != last_quick)):
        digests = [digest(tensor) for _, tensor in weights_of(hooked.hf, gathered=True)]
        stored = ranks.first(digest(digests))
        _weight_digests[hooked] = (quick, stored)
    return stored


def model_difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """Says in what two `model_record`s differ, or returns `None` if they are of the same model.

    An upgrade of transformers may add, drop and rename settings and classes. The logits then show
    whether that mattered.
    """
    if one["weights"] != other["weights"]:
        return "its weights" + repacking_note(one, other)
    for name in sorted(one["settings"].keys() & other["settings"].keys()):
        if one["settings"][name] != other["settings"][name]:
            return name
    if one["transformers"] == other["transformers"] and one["classes"] != other["classes"]:
        return "the classes of its modules"
    error = relative_error(torch.tensor(one["logits"]), torch.tensor(other["logits"]))
    if error > 2 * max(one["rounding"], other["rounding"]):
        return "its logits"
    return None


def hooks_digest(call: Call) -> str:
    """Returns a digest of the user's torch hooks and autocast, and the edits of `model.edit`."""
    hf = call.model.hf
    # `user_hooks` gives the lists of hooks before and after a module, and `patched_forward` a
    # `forward` that the user has put in its place.
    module_hooks = {
        path: [user_hooks(module), patched_forward(module)]
        for path, module in hf.named_modules()
        if any(user_hooks(module)) or patched_forward(module) is not None
    }
    global_hooks = [
        list(nn.modules.module._global_forward_pre_hooks.values()),
        list(nn.modules.module._global_forward_hooks.values()),
    ]
    parts: list[object] = [module_hooks, global_hooks, call.edit_stack]
    # The rest count only where they are present, so that other calls keep their digests.
    if hooks := backward_hooks(hf):
        parts.append(hooks)
    if call.precision.autocast:
        parts.append(str(call.precision.autocast))
    # These quantised layers compute with dequantised weights, and not with their own kernels.
    if call.hooked.quantised.stand_ins:
        parts.append("dequantised")
    return digest(parts)


def state_of(call: Call) -> tuple[dict[str, object], str]:
    """Borrows the model, and returns its `model_record` and the call's `hooks_digest`."""
    with call.borrowed():
        return model_record(call.hooked), hooks_digest(call)


def _settings(hf: PreTrainedModel) -> dict[str, list[tuple[str, object]]]:
    """Returns the config, and every module's flags and buffers, each with the path of its owner.

    One setting of all layers has one name, such as `"model.layers.*.self_attn.scaling"`.
    """
    settings: dict[str, list[tuple[str, object]]] = defaultdict(list)

    def gather(path: str, values: Mapping[str, object], with_private: bool) -> None:
        for name, value in values.items():
            if _INCIDENTAL.fullmatch(name) or (name.startswith("_") and not with_private):
                continue
            if isinstance(value, dict) and path.startswith("config"):
                nested = {str(key): item for key, item in value.items()}
                gather(f"{path}.{name}", nested, with_private=False)
            elif _is_setting(value):
                name_in_any_layer = re.sub(r"\.\d+(?=\.)", ".*", f"{path}.{name}")
                settings[name_in_any_layer].append((path, value))

    gather("config", hf.config.to_dict(), with_private=False)
    for path, module in hf.named_modules():
        # `MODULE_STATE` names the attributes that every torch module has.
        attributes = unsharded_attributes(module)
        flags = {name: value for name, value in attributes.items() if name not in MODULE_STATE}
        # The private attributes of a whole model are transformers' bookkeeping.
        is_whole_model = hasattr(type(module), "base_model")
        gather(path, flags | module._buffers, with_private=not is_whole_model)
    return settings


def _is_setting(value: object) -> bool:
    """Whether a value is plain data: text, numbers, a tensor, or a collection of those."""
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    if isinstance(value, dict):  # An adapter's scaling is one.
        return bool(value) and all(type(item) is float for item in value.values())
    if isinstance(value, Tensor):
        return not value.is_meta
    return value is None or isinstance(value, str | int | float | np.generic)
