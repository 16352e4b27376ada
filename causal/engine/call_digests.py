"""What the ranks of a distributed model compare when a call begins: its inputs and their machines.

A function counts with its source and with every value that it can reach, as in a checkpoint. So a
vector that was drawn without a seed shows wherever it is used.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from causal.data.prompts import Prompts
from causal.engine.call import BareCall
from causal.engine.checkpoints.identity import SchemaDigester
from causal.engine.loaded_model import ModelHandle
from causal.hooks.lowlevel.changes import user_hooks
from causal.hooks.lowlevel.float32 import without_widening
from causal.hooks.lowlevel.products import cpu_has_bfloat16
from causal.hooks.runtime.hooked_model import HookedModel
from causal.metrics.definitions import Generated
from causal.results.provenance.repeatable import Repeatable
from causal.support.errors import attempt

# Ranks may differ in these arguments, which leave the numbers alone.
_FREE_ARGUMENTS = ("progress",)
# The first rank's folder or judge serves all, so the others need only agree that there is one.
_OF_FIRST_RANK = ("checkpoint", "path", "judge")
_NUMBERED_DEVICE = re.compile(r"(cuda|xpu):\d+")


class _CallDigester(SchemaDigester):
    """Digests an argument without running a model, and without what is natural to each rank."""

    def __call__(self, value: object) -> str:
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, str) and (device := _NUMBERED_DEVICE.fullmatch(value)):
            return device[1]
        if isinstance(value, Tensor) and hasattr(value, "device_mesh"):  # It is a shard.
            return str(value.shape)
        if isinstance(value, ModelHandle):
            hooked = value._hooked
            return f"{hooked.identity.name} {hooked.hf.dtype} {len(hooked.arch.locations)}"
        if isinstance(value, HookedModel | BareCall) or hasattr(type(value), "base_model"):
            return type(value).__name__
        return super().__call__(value)

    def parts(self, value: object) -> Iterable[object]:
        if hasattr(value, "data_vars") and isinstance(value, Mapping):  # It is xarray's dataset.
            return _parts_of_dataset(value)
        if isinstance(value, Generated):  # All ranks take the scores of the first one's judge.
            return [value.options, value.n, value.seed]
        if isinstance(value, Prompts):
            return [*super().parts(value), value.data]
        return super().parts(value)

    def parts_of_instance(self, value: Any) -> list[object]:
        if not type(value).__module__.startswith("causal.") or not hasattr(value, "__dict__"):
            return super().parts_of_instance(value)
        # A result's `info` has the time that it took. Cached properties and other private
        # attributes may have been filled by a figure that one rank drew.
        names = vars(value).keys() - {"info"} - set(dir(type(value)))
        if not isinstance(value, Repeatable):
            names = {name for name in names if not name.startswith("_")}
        return [type(value).__name__, {name: vars(value)[name] for name in sorted(names)}]


def _parts_of_dataset(dataset: Any) -> list[object]:
    """Returns a dataset's values, or for a store of `collect` what identifies them."""
    if "identity" not in dataset.attrs:
        return [(name, array.to_numpy()) for name, array in dataset.items()]
    # A store may be far larger than memory. Its labels tell which part of it has been selected.
    labels = [(name, array.to_numpy()) for name, array in sorted(dataset.coords.items())]
    return [dataset.attrs["identity"], sorted(dataset.data_vars), labels]


def digests_of_call(arguments: Mapping[str, object], hooked: HookedModel) -> dict[str, str | None]:
    """Returns digests of the arguments, and of the state that the user has put the model in.

    Each is under the words for it, and is `None` if it cannot be read.
    """

    def digest(value: object) -> str | None:
        # What cannot be read must not raise here, where the other ranks would not hear of it.
        with without_widening():
            outcome = attempt(lambda: _CallDigester()(value))
        return outcome if isinstance(outcome, str) else None

    arguments = {
        name: value is None if name in _OF_FIRST_RANK else value
        for name, value in arguments.items()
    }
    digests = {
        f"{name}=": digest(value)
        for name, value in arguments.items()
        if name not in _FREE_ARGUMENTS and not name.endswith("options")
    }
    device_type = hooked.device.type
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    hooks = [hook for module in hooked.hf.modules() for hook in user_hooks(module) if hook]
    return digests | {
        "the open model.edit blocks": digest(hooked.lock.edit_stack),
        "the hooks on the model": digest(hooks),
        "torch's gradient mode or autocast": str((torch.is_grad_enabled(), autocast)),
    }


def machine_of(device: torch.device) -> dict[str, object]:
    """Returns what decides the kernels that are chosen, and the last bits of their results.

    Ranks that round differently would choose different tokens or experts, and reach different
    verdicts in the self-checks.
    """
    machine: dict[str, object] = {"versions": _versions()}
    for variable in ("CAUSAL_HALF_PRODUCTS", "CAUSAL_PACK"):
        machine[variable] = os.environ.get(variable)
    if device.type == "cuda":
        return machine | {"device": torch.cuda.get_device_name(device)}
    if device.type != "cpu":
        return machine | {"device": device.type}
    instructions = torch.backends.cpu.get_cpu_capability()
    instructions += " bfloat16" if cpu_has_bfloat16() else ""
    instructions += " AMX" if torch.cpu._is_amx_tile_supported() else ""
    return machine | {"device": instructions, "number of threads": torch.get_num_threads()}


@functools.cache
def _versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "numpy"))
