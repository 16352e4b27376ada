"""Refuses the ways of splitting a model between processes that cannot be followed.

Each process would see its part of a layer, such as half of the heads, and take it for the whole.
Only a `DTensor` says which part that is.
"""

from __future__ import annotations

import torch
from torch import nn

from causal.hooks.lowlevel.sharding.parts import is_sharded
from causal.support.errors import CausalError

_FIX = "Load it with distributed_config=DistributedConfig(...), and tp_size, ep_size or fsdp_size."


def in_distributed_job() -> bool:
    """Returns whether this process has joined others through torch.distributed."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_shards(modules: list[nn.Module]) -> bool:
    """Returns whether any of the modules has a `DTensor` for a weight, or is wrapped by FSDP2."""
    return in_distributed_job() and any(
        # FSDP2 gathers a layer's weights while it runs, so their type does not always show it.
        is_fsdp2(module) or any(map(is_sharded, module._parameters.values()))
        for module in modules
    )


def is_fsdp2(module: nn.Module) -> bool:
    return any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__)


def refuse_unknown_sharding(modules: list[nn.Module]) -> None:
    """Raises if the modules are split between processes by anything but `DTensor`s."""
    way = (
        next(filter(None, map(_unknown_sharding, modules)), None) if in_distributed_job() else None
    )
    if way is not None:
        raise CausalError(
            f"The model's weights are sharded between processes by {way}, which is not supported. "
            f"{_FIX}"
        )


def refuse_sharded(modules: list[nn.Module]) -> None:
    """Raises if the modules are split between processes in any way."""
    refuse_unknown_sharding(modules)
    if has_shards(modules):
        raise CausalError(
            "The module's weights are sharded between processes, so each would see only its own "
            "heads and neurons. Only causal.load follows that: call it once the model is sharded."
        )


def _unknown_sharding(module: nn.Module) -> str | None:
    """Returns the name of the unsupported way in which the module is sharded, or `None`."""
    # A config is copied and saved, but only the model that was split has the mesh.
    if vars(module).get("_device_mesh") is not None:
        distributed_config = getattr(vars(module).get("config"), "distributed_config", None)
        if (getattr(distributed_config, "pp_size", None) or 1) > 1:
            return "pipeline parallelism"
    classes = {cls.__name__ for cls in type(module).__mro__}
    has_flat_weight = "_flat_param" in vars(module) or "_flat_param" in module._parameters
    if has_flat_weight or "FullyShardedDataParallel" in classes:
        return "the first version of FSDP"
    for weight in module._parameters.values():
        if hasattr(weight, "ds_id"):
            return "DeepSpeed's ZeRO-3"
        if type(weight).__name__ == "ShardedTensor":
            return "ShardedTensors"
    return None
