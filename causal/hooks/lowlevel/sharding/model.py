"""Finds a model's sharded layers, and puts stand-ins in place of its own parallel code.

Each process is a *rank*. The model's *parallel code* is the `forward` that transformers sets on a
split layer, and the hooks of FSDP2 and of torch's tensor parallelism. It cannot serve a call: it
hides shards in ordinary tensors, and FSDP2 expects every pass to run every layer to the end.

A *stand-in* computes a layer from the ranks' blocks of its weight. The tensors between two
stand-ins are *whole* on every rank, unless a pass keeps them *apart*, so that each rank has only
its own heads and neurons. Whatever is done through a `Changes` is undone when it closes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.attention import handler_of, uses_interface
from causal.hooks.lowlevel.changes import (
    AnyFunction,
    Changes,
    Hook,
    Override,
    is_parallel_code,
    patched_forward,
    user_hooks,
)
from causal.hooks.lowlevel.quantised import replace_forward
from causal.hooks.lowlevel.sharding.experts import ShardedExperts
from causal.hooks.lowlevel.sharding.layers import ShardedEmbedding, ShardedLayer, ShardedLinear
from causal.hooks.lowlevel.sharding.parts import (
    block_of,
    groups_of,
    holders_of,
    is_sharded,
    local,
    parts_of,
    splitting_dimensions,
    wholes,
)
from causal.hooks.lowlevel.sharding.refusals import is_fsdp2
from causal.hooks.lowlevel.sharding.sums import Groups, summed
from causal.hooks.lowlevel.tensors import SHARDED_LAYER
from causal.support.errors import CausalError

# Weights without a stand-in, such as norms and routers, are gathered for each call. They may take
# so many bytes, or this share of the model if that is more.
_MOST_GATHERED_BYTES = 1 << 28
_MOST_GATHERED_SHARE = 0.05
_NO_GRADIENT = (
    "Inside model.edit, a sharded model's weights get no gradient. Freeze them with "
    "requires_grad_(False), or train outside the block."
)

_needs_whole_tensors = ContextVar("needs_whole_tensors", default=False)


@contextmanager
def with_whole_tensors() -> Iterator[None]:
    """Makes the stand-ins take and return whole tensors, even in a pass that keeps them apart."""
    token = _needs_whole_tensors.set(True)
    try:
        yield
    finally:
        _needs_whole_tensors.reset(token)


class ShardedModel:
    """The stand-ins of one sharded model.

    Attributes:
        layers: The stand-in of each module that has one.
        narrowed: The modules that take or return a shard under the model's parallel code.
        may_keep_apart: Whether it has been confirmed that passes may keep those tensors apart.
    """

    def __init__(self, hf: nn.Module) -> None:
        self.hf = hf
        self.layers: dict[nn.Module, ShardedLayer] = {}
        self.narrowed: set[nn.Module] = set()
        self.attention_modules = [module for module in hf.modules() if uses_interface(module)]
        self.may_keep_apart = False
        self._apart_during: Changes | None = None
        self._blocks: list[object] | None = None

    def replica(self) -> list[int]:
        """Returns the ranks that between them hold the same copy of the model as this one."""
        self.reshard()
        holders = {holders_of(weight) for weight in self.hf.parameters() if is_sharded(weight)}
        largest = max(holders, key=len)
        if not all(ranks <= largest for ranks in holders):
            raise CausalError(
                "The model's weights are split between different sets of ranks, none of which "
                "holds them all. Shard them over one device mesh."
            )
        return sorted(largest)

    def reshard(self) -> None:
        """Frees the whole weights that FSDP2 has kept from its last pass."""
        for module in filter(is_fsdp2, self.hf.modules()):
            module.reshard()  # type: ignore[operator]

    def forget_replaced_weights(self) -> bool:
        """Returns whether `find_layers` is due, as it is once a weight has been replaced."""
        self.reshard()
        if self._current_blocks() != self._blocks:
            self._blocks = None
            self.layers = {}
        return self._blocks is None

    def _current_blocks(self) -> list[object]:
        return [local(weight).data_ptr() for weight in self.hf.parameters() if is_sharded(weight)]

    def find_layers(self) -> None:
        """Makes a stand-in for each layer whose weights are split, or refuses the model."""
        self.reshard()
        self.layers = {}
        self.narrowed = set()
        self.may_keep_apart = False
        for path, module in self.hf.named_modules():
            weights = [weight for weight in module._parameters.values() if is_sharded(weight)]
            if not any(map(splitting_dimensions, weights)):
                continue
            _require_ordinary(path, module, weights)
            if ShardedLinear.serves(module):
                self.layers[module] = ShardedLinear(module, self.is_apart)
            elif ShardedEmbedding.serves(module):
                self.layers[module] = ShardedEmbedding(module)
            elif ShardedExperts.serves(module):
                self.layers[module] = ShardedExperts(module)
        self._require_little_to_gather()
        self._blocks = self._current_blocks()

    def _gathered_weights(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Yields each sharded weight that no stand-in takes in blocks, with its module and name."""
        for module in self.hf.modules():
            in_blocks = self.layers[module].in_blocks if module in self.layers else ()
            for name, weight in module._parameters.items():
                if is_sharded(weight) and name not in in_blocks:
                    yield module, name, weight

    def _require_little_to_gather(self) -> None:
        split = [
            (weight.nbytes, f"{type(module).__name__}.{name}")
            for module, name, weight in self._gathered_weights()
            if is_sharded(weight) and splitting_dimensions(weight)
        ]
        model_bytes = sum(weight.nbytes for weight in self.hf.parameters())
        allowed = max(_MOST_GATHERED_BYTES, _MOST_GATHERED_SHARE * model_bytes)
        if sum(size for size, _ in split) > allowed:
            _, largest = max(split)
            raise CausalError(
                f"{largest} is sharded, but is no linear layer, embedding or fused experts, so "
                "every rank would have to hold all of it. Load the model with device_map='auto'."
            )

    def install(self, changes: Changes) -> None:
        """Puts the stand-ins in place of the parallel code, until `changes` closes."""
        if self._blocks is None:  # There are none yet.
            return
        self.reshard()
        for module in self.hf.modules():
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key in [key for key, hook in hooks.items() if is_parallel_code(hook)]:
                    changes.silence(hooks, key)
            if module in self.layers:
                layer = self.layers[module]
                replace_forward(changes, module, partial(_run, layer))
                for name, value in {SHARDED_LAYER: layer, **layer.attributes()}.items():
                    changes.set(module, name, value)
            elif is_parallel_code(vars(module).get("forward")):
                replace_forward(changes, module, MethodType(type(module).forward, module))
        gathered = list(self._gathered_weights())
        values = wholes([weight for _, _, weight in gathered])
        for (module, name, weight), value in zip(gathered, values, strict=True):
            copy = nn.Parameter(value, requires_grad=weight.requires_grad)
            if copy.requires_grad:
                copy.register_hook(partial(_refuse_to_train, weight))
            # An attribute hides the parameter of its name, which `parameters()` still lists.
            changes.set(module, name, copy)

    def require_current_copies(self) -> None:
        """Raises on every rank if a gathered weight and its installed copy no longer agree.

        Inside `model.edit` the user can write to either, and the other would not follow.
        """
        differences: dict[Groups, list[Tensor]] = {}
        for module, name, weight in self._gathered_weights():
            copy = vars(module).get(name)
            if copy is not None and (groups := groups_of(parts_of(weight))):
                block = local(weight)
                differs = (block_of(copy.detach(), weight) != block) & ~block.isnan()
                differences.setdefault(groups, []).append(differs.sum())
        counts = [summed(torch.stack(found).sum(), groups) for groups, found in differences.items()]
        if any(counts):
            raise CausalError(
                "A sharded norm, bias or router was changed inside model.edit, which works on "
                "copies of those. Change the weights before or after the block."
            )

    def keep_apart(self, changes: Changes, apart: bool = True) -> None:
        """Says whether passes keep their tensors apart, for as long as `changes` applies."""
        changes.set(self, "_apart_during", changes if apart and self.may_keep_apart else None)

    def is_apart(self) -> bool:
        """Returns whether the current pass leaves each rank with its own heads and neurons."""
        if self._apart_during is None or _needs_whole_tensors.get():
            return False
        return self._apart_during.applies()

    def is_watched(self) -> bool:
        """Returns whether a method has put code of its own where it would get a shard.

        Such code expects whole tensors, and only the hooks at sites know how to give it those.
        """
        for module in self.narrowed:
            hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            if any(isinstance(hook, Hook) and hook.changes.applies() for hook in hooks):
                return True
            if module in self.layers and _is_overridden(module.forward):
                return True
        return any(_is_overridden(handler_of(module)) for module in self.attention_modules)

    def refuse_user_code_on_shards(self) -> None:
        """Raises if a hook or a `forward` of the user's would be given a shard."""
        for path, module in self.hf.named_modules():
            is_patched = patched_forward(module) is not None
            on_shard = module in self.narrowed and (is_patched or any(user_hooks(module)))
            if on_shard or (module in self.layers and is_patched):
                raise CausalError(
                    f"{path} has a hook or a forward of yours, but each rank runs only its own "
                    "part of that module. Remove it, and use Apply(site, function), which is given "
                    "the whole tensor."
                )


def _is_overridden(function: AnyFunction) -> bool:
    """Returns whether an `Override` now puts something in place of a function's original."""
    while isinstance(function, Override):
        if function.changes.applies() and function.function is not function.original:
            return True
        function = function.original
    return False


def _require_ordinary(path: str, module: nn.Module, weights: list[Any]) -> None:
    """Refuses a split module whose weights are quantised or offloaded."""
    for weight in weights:
        block = local(weight)
        is_plain = type(block) is Tensor and block.is_floating_point() and block.itemsize > 1
        if not is_plain:
            raise CausalError(
                f"{path} is both quantised and sharded, which is not supported. Shard the model in "
                "bfloat16, or load the quantised one with device_map='auto'."
            )
        if block.device.type != weight.device_mesh.device_type:
            raise CausalError(f"{path} is sharded and offloaded. Drop fsdp_cpu_offload.")


def _run(layer: ShardedLayer, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Is the `forward` of a sharded layer during a call."""
    output = layer(*args, *kwargs.values())
    weight = layer.module._parameters[layer.in_blocks[0]]
    if weight.requires_grad and torch.is_grad_enabled():
        # The weights are frozen, except in the user's own passes inside `model.edit`.
        return output + _NoTraining.apply(weight)
    return output


class _NoTraining(torch.autograd.Function):
    """Returns a zero that refuses to give a weight its gradient, which would silently be lost."""

    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        return local(weight).new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> None:
        raise CausalError(_NO_GRADIENT)


def _refuse_to_train(weight: Tensor, gradient: Tensor) -> None:
    """Is called with the gradient of a gathered weight's copy, which the weight would not get."""
    if weight.requires_grad:
        raise CausalError(_NO_GRADIENT)
