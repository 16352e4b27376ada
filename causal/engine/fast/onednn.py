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
        and hooked.hf.dtype == torch.float32
        and not hooked.user_hooks
        and not torch.is_autocast_enabled("cpu")
    )


def _weight(module: Any) -> Tensor | None:
    """`[out, in]`, if the module is a plain linear layer worth the trouble."""
    if type(module) is not nn.Linear and type(module).__name__ != "Conv1D":
        return None
    weight: Tensor = module.weight
    if "forward" in vars(module) or type(weight) is not nn.Parameter or weight.numel() < _SMALLEST:
        return None
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return None
    return weight if type(module) is nn.Linear else weight.t()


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
        if self.reorder and not self.weight.is_mkldnn:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)
        name, algorithm = self.fusion or ("none", "")
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, name, [], algorithm)


@contextmanager
def packed(
    hooked: HookedModel, kept: dict[nn.Module, PackedLinear], reorder: bool
) -> Iterator[None]:
    """With `reorder`, weights are copied into oneDNN's layout when first used, and `kept`."""
    pairs = [(p.module, p.activation) for layer in hooked.arch.layers for p in layer.projections]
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
        yield
