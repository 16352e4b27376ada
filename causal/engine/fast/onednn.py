"""Optional: float32 linear layers on a CPU through oneDNN, with the activation fused in.

It uses private torch operators. The engine checks its numbers before relying on it, and nothing
else depends on this file. Set `CAUSAL_PACK=0` to turn it off.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.experts import Experts, expert_output, neurons_of, replace_experts
from causal.hooks.lowlevel.float32 import HALVES, as_stored, is_widening
from causal.hooks.lowlevel.tensors import plain_weight
from causal.hooks.runtime.hooked_model import HookedModel

_FUSIBLE: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    ("gelu", "tanh"): partial(nn.functional.gelu, approximate="tanh"),
    ("gelu", "none"): nn.functional.gelu,
    ("swish", ""): nn.functional.silu,
}
# Smaller matrices gain less than the call costs.
_SMALLEST = 1 << 15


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


def _fusion(activation: nn.Module | None) -> tuple[str, str] | None:
    if activation is not None:
        grid = torch.linspace(-6, 6, 49)
        output = activation(grid.clone())
        for name, function in _FUSIBLE.items():
            if torch.allclose(output, function(grid), rtol=0, atol=2e-6):
                return name
    return None


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, fusion: tuple[str, str] | None) -> None:
        self.weight, self.bias, self.fusion, self.reorder = weight, bias, fusion, False

    def __call__(self, rows: Tensor) -> Any:
        if self.reorder and not self.weight.is_mkldnn and self.weight.dtype == torch.float32:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)
        name, algorithm = self.fusion or ("none", "")
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, name, [], algorithm)


class PackedExperts:
    """A module of experts whose fused weights discovery has confirmed."""

    def __init__(self, module: Any) -> None:
        self.module, self.reorder = module, False
        self.layers: dict[tuple[str, int], PackedLinear] = {}

    def _project(self, name: str, rows: Tensor, expert: int) -> Any:
        if (name, expert) not in self.layers:
            with as_stored():  # A widened part would be a copy.
                module, weight = self.module, getattr(self.module, name)[expert]
            bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
            self.layers[name, expert] = PackedLinear(
                weight.T if module.is_transposed else weight, bias, None
            )
        self.layers[name, expert].reorder |= self.reorder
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
def packed(hooked: HookedModel, kept: dict[nn.Module, Any], reorder: bool) -> Iterator[None]:
    """With `reorder`, weights are copied into oneDNN's layout when first used, and `kept`."""
    pairs = [
        (p.module, p.activation) for layer in hooked.arch.all_layers for p in layer.projections
    ]
    with Changes() as changes:
        for module, activation in [*pairs, (hooked.hf.get_output_embeddings(), None)]:
            if (weight := _weight(module)) is None:
                continue
            if module not in kept:
                kept[module] = PackedLinear(
                    weight, cast("Tensor | None", module.bias), _fusion(activation)
                )
            kept[module].reorder |= reorder
            changes.override(module, kept[module])
            if kept[module].fusion is not None:
                changes.override(activation, lambda rows: rows)
        for module in _expert_modules(hooked):
            kept.setdefault(module, PackedExperts(module)).reorder |= reorder
            replace_experts(changes, module, kept[module])
        yield
