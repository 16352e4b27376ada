"""Fits a user's `DistributedConfig` to the processes that `torchrun` has started.

Each process is a *rank*. The config says how many ranks hold one copy of the model between them,
which is a *replica*. Any further ranks become further replicas, which share out the examples.

This module imports transformers, so it is imported only once a config is given.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import timedelta

import torch
from transformers.distributed import DistributedConfig

from causal.hooks.lowlevel.sharding.refusals import in_distributed_job
from causal.support.errors import CausalError

# One rank may read a large model's weights far later than another, which waits so long for it.
_LONGEST_WAIT = timedelta(hours=2)


class _ReplicatedConfig(DistributedConfig):
    """A config whose replicas are wrapped in FSDP only if `fsdp_size` asks for it.

    transformers takes replicas to be for training, and wraps them so as to average their gradients.
    That needs an FSDP plan, which some families lack, and it slows every pass.
    """

    @property
    def dp_size(self) -> int:
        """transformers applies FSDP if this is above 1. Its mesh has the replicas either way."""
        return 1 if self.fsdp_size == 1 else int(super().dp_size)


def options_for_this_rank(
    device: object, options: dict[str, object]
) -> tuple[torch.device | None, dict[str, object]]:
    """Connects the ranks. Returns this one's device, and its options for `from_pretrained`."""
    if device is not None or options.get("device_map") is not None:
        raise CausalError(
            "With distributed_config=, each rank takes a device of its own. Drop device= and "
            "device_map=, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    config = _sharding_config(options["distributed_config"])
    if _rank_count() == 1:
        return None, options | {"distributed_config": None}
    own_device = _device_of_this_rank()
    _connect(own_device)
    return own_device, options | {"distributed_config": config}


def connect_whole_models(requested: object, device: torch.device) -> None:
    """Connects ranks that each hold a whole model already, this one on `device`."""
    if _sharding_config(requested) is not None:
        raise CausalError(
            "A live model cannot be split. Give causal.load its name or folder, or pass "
            "DistributedConfig() to make each rank a replica of the whole model."
        )
    if _rank_count() > 1:
        _connect(torch.device("cpu") if device.type == "mps" else device)


def _sharding_config(requested: object) -> DistributedConfig | None:
    """Returns the config for `from_pretrained`, or `None` if each rank holds the whole model."""
    config = _as_config(requested)
    if config.pp_size > 1:
        raise CausalError(
            "Pipeline parallelism is not supported, as no rank would have all the layers. Use "
            "tp_size or fsdp_size in place of pp_size."
        )
    per_replica = config.tp_size * config.fsdp_size
    needed = per_replica * config.dp_replicate_size
    n_ranks = _rank_count()
    if n_ranks == 1 and needed > 1:
        raise CausalError(
            f"This distributed_config needs {needed} processes, and there is just this one. Start "
            f"the program with `torchrun --nproc-per-node {needed}`."
        )
    if n_ranks % per_replica:
        raise CausalError(
            f"Each copy of the model takes {per_replica} ranks (tp_size x fsdp_size), but there "
            f"are {n_ranks}. Start a multiple of {per_replica}, or change the sizes."
        )
    n_replicas = n_ranks // per_replica
    if config.dp_replicate_size not in (1, n_replicas):
        raise CausalError(
            f"dp_replicate_size={config.dp_replicate_size} needs {needed} ranks, but there are "
            f"{n_ranks}. Leave it out, and all spare ranks become replicas."
        )
    if per_replica == 1:
        return None
    if n_replicas == 1:
        return replace(config)  # It is a copy, as the model keeps it.
    return _ReplicatedConfig(**asdict(config) | {"dp_replicate_size": n_replicas})


def _as_config(requested: object) -> DistributedConfig:
    if isinstance(requested, DistributedConfig):
        return requested
    if not isinstance(requested, Mapping):
        raise CausalError(
            "distributed_config= takes a transformers.distributed.DistributedConfig, or a dict "
            f"such as {{'tp_size': 8}}, not {requested!r:.60}."
        )
    try:
        # `from_dict` would pass over a misspelt key.
        return DistributedConfig(**requested)
    except (TypeError, ValueError) as error:
        raise CausalError(f"Cannot use distributed_config={dict(requested)}: {error}") from None


def _rank_count() -> int:
    """Returns the number of processes in this job, which is 1 outside `torchrun`."""
    if in_distributed_job():
        return torch.distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def _device_of_this_rank() -> torch.device:
    """Returns the device that this rank has to itself."""
    accelerator = torch.accelerator.current_accelerator(True)  # `True` checks that it is available.
    # torch.distributed has no backend for MPS.
    if accelerator is None or accelerator.type == "mps":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    count = torch.accelerator.device_count()
    if index >= count:
        raise CausalError(
            f"Each rank needs a device of its own, and this machine has only {count}. Start the "
            f"program with `torchrun --nproc-per-node {count}`."
        )
    return torch.device(accelerator.type, index)


def _connect(device: torch.device) -> None:
    """Connects this rank to the others, unless the user or an earlier load has done so."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if not torch.distributed.is_initialized():
        backend = torch.distributed.get_default_backend_for_device(device)
        torch.distributed.init_process_group(backend, timeout=_LONGEST_WAIT)
