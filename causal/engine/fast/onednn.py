"""Optional: float32 linear layers on a CPU through oneDNN, with the activation fused in.

It uses private torch operators. The engine checks its numbers before relying on it, and nothing
else depends on this file. Set `CAUSAL_PACK=0` to turn it off.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.experts import Experts, expert_output, neurons_of, replace_experts
from causal.hooks.lowlevel.float32 import HALVES, as_stored, is_widening
from causal.hooks.lowlevel.tensors import fingerprint, plain_weight
from causal.hooks.runtime.activations import recognised
from causal.hooks.runtime.hooked_model import HookedModel

# Smaller matrices gain less than the call costs.
_SMALLEST = 1 << 15
# With AVX2 alone, oneDNN wins only with packed weights and few rows, and fusing loses.
_WIDE_VECTORS, _FEW_ROWS = torch.backends.cpu.get_cpu_capability() != "AVX2", 160
# By module and part: a weight's fingerprint and its packed copy. They go when the module goes.
_kept = WeakKeyDictionary[nn.Module, dict[Hashable, tuple[Tensor, Tensor]]]()


def available(hooked: HookedModel) -> bool:
    return (
        os.environ.get("CAUSAL_PACK") != "0"
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and hooked.device.type == "cpu"
        and hooked.dtype == torch.float32
        and not hooked.user_hooks
        and not torch.is_autocast_enabled("cpu")
    )


def _weight(module: Any) -> Tensor | None:
    """`[out, in]`, if the module is a plain linear layer worth the trouble."""
    weight = plain_weight(module)
    if weight is None or "forward" in vars(module) or weight.numel() < _SMALLEST:
        return None
    return weight if _is_usable(weight) else None


def _is_usable(weight: Tensor) -> bool:
    """`in_float32` widens a half-precision weight for each product."""
    widened = weight.dtype in HALVES and is_widening()
    return weight.device.type == "cpu" and (weight.dtype == torch.float32 or widened)


def _packed_copy(module: nn.Module, part: Hashable, weight: Tensor) -> Tensor:
    """A write through `.data` leaves no trace, so the weight itself shows whether it changed."""
    copies, now = _kept.setdefault(module, {}), fingerprint(weight)
    if part not in copies or not torch.equal(copies[part][0], now):
        copies[part] = now, torch.ops.mkldnn._reorder_linear_weight(weight, 512)
    return copies[part][1]


@dataclass
class PackedLinear:
    """For one call. `pack` gives the weight in oneDNN's layout, if there is room for that."""

    weight: Tensor
    bias: Tensor | None
    fusion: tuple[str, str] | None
    pack: Callable[[Tensor], Tensor] | None

    @cached_property
    def _best_weight(self) -> Tensor:
        if self.pack is None or self.weight.dtype != torch.float32:
            return self.weight
        return self.pack(self.weight)

    def __call__(self, rows: Tensor) -> Any:
        many = rows.shape[:-1].numel() >= _FEW_ROWS
        if not _WIDE_VECTORS and (many or not self._best_weight.is_mkldnn):
            return nn.functional.linear(rows, self.weight, self.bias)
        name, algorithm = self.fusion or ("none", "")
        weight = self._best_weight
        return torch.ops.mkldnn._linear_pointwise(rows, weight, self.bias, name, [], algorithm)


class PackedExperts:
    """A module of experts whose fused weights discovery has confirmed."""

    def __init__(self, module: Any, reorder: bool) -> None:
        self.module, self.reorder = module, reorder
        self.layers: dict[tuple[str, int], PackedLinear] = {}

    def _project(self, name: str, rows: Tensor, expert: int) -> Any:
        if (name, expert) not in self.layers:
            with as_stored():  # A widened part would be a copy.
                module, weight = self.module, getattr(self.module, name)[expert]
            bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
            pack = partial(_packed_copy, module, (name, expert)) if self.reorder else None
            self.layers[name, expert] = PackedLinear(
                weight.T if module.is_transposed else weight, bias, None, pack
            )
        return self.layers[name, expert](rows)

    def __call__(self, own: Experts, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        module, total = self.module, torch.zeros_like(rows)
        experts, order = chosen.flatten().sort(stable=True)
        used, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))
        tokens, shares = (
            (order // chosen.shape[1]).split(counts),
            weights.flatten()[order].split(counts),
        )
        for expert, index, share in zip(used, tokens, shares, strict=True):
            project = partial(self._project, expert=expert)
            output = expert_output(module, project, neurons_of(module, project, rows[index]))
            total.index_add_(0, index, output.mul_(share[:, None]))
        return total


def _expert_modules(hooked: HookedModel) -> Iterator[nn.Module]:
    for point, place in hooked.arch.locations.items():
        if (
            point.kind == "neuron"
            and place.side == "experts"
            and "forward" not in vars(place.module)
        ):
            weight = place.module.down_proj
            if type(weight) is nn.Parameter and _is_usable(weight):
                yield from [place.module] * (weight[0].numel() >= _SMALLEST)


@contextmanager
def packed(hooked: HookedModel, layers: dict[nn.Module, Any], reorder: bool) -> Iterator[None]:
    """`layers` lasts for a call. With `reorder`, weights are packed when they are first used."""
    pairs = [
        (p.module, p.activation) for layer in hooked.arch.all_layers for p in layer.projections
    ]
    with Changes() as changes:
        for module, activation in [*pairs, (hooked.hf.get_output_embeddings(), None)]:
            if (weight := _weight(module)) is None:
                continue
            if module not in layers:
                fusion = recognised(activation) if _WIDE_VECTORS else None
                pack = partial(_packed_copy, module, None) if reorder else None
                layers[module] = PackedLinear(weight, cast(Any, module).bias, fusion, pack)
            changes.override(module, layers[module])
            if layers[module].fusion is not None:
                changes.override(activation, lambda rows: rows)
        for module in _expert_modules(hooked):
            experts = layers.setdefault(module, PackedExperts(module, reorder))
            replace_experts(changes, module, experts)
        yield


def release(hooked: HookedModel) -> None:
    """Frees the model's packed weights."""
    for module in hooked.hf.modules():
        _kept.pop(module, None)
