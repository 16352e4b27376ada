"""Finds the layers that hold nearly all of a model's arithmetic, and that treat each row apart.

Only these are worth speeding up, by looking up their outputs or by multiplying in another way.

A *row* is one token's vector, and a *projection* is a block's linear layer. A mixture's experts are
*fused* if one parameter stacks the weights of them all. A location's `time` is its place in the
order of a forward pass.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from causal.hooks.architecture.hook_points import Architecture
from causal.hooks.lowlevel import products
from causal.hooks.lowlevel.changes import patched_forward
from causal.hooks.lowlevel.experts import expert_weight
from causal.hooks.lowlevel.float32 import without_widening
from causal.hooks.lowlevel.quantised import is_quantised_experts
from causal.hooks.lowlevel.tensors import plain_weight, sharded_layer


class LargeLayer(NamedTuple):
    """An ordinary linear layer, or a module of experts whose fused weights have been confirmed.

    Attributes:
        end: The time at which the layer returns.
        weight: Its weight, `[out, in]`. For experts, it is the first expert's down projection.
        routed: Whether it is a module of experts.
        shape: The weight's shape. If the layer is split between processes, `module` and `weight`
            are this one's block, and the shape is the largest block's, so that all agree on sizes.
    """

    module: Any
    end: int
    weight: Tensor
    shape: tuple[int, ...]
    routed: bool = False


def large_layers(arch: Architecture) -> list[LargeLayer]:
    """Returns the large layers that one block calls once, in the order of a forward pass."""
    with without_widening():
        # The weights are read in their stored dtype, even if the model now computes in float32.
        layers = [*_linear_layers(arch), *_expert_layers(arch)]
        large = (layer for layer in layers if math.prod(layer.shape) >= products.SMALLEST)
        return sorted(large, key=lambda layer: layer.end)


def _linear_layers(arch: Architecture) -> Iterator[LargeLayer]:
    """Yields the blocks' ordinary linear layers, except any that runs twice in a pass."""
    projections = [projection for layer in arch.all_layers for projection in layer.projections]
    calls = Counter(projection.module for projection in projections)
    for projection in projections:
        module = projection.module
        if calls[module] == 1 and _runs_original_code(module):
            if (sharded := sharded_layer(module)) is not None:
                block = sharded.local
                shape = (sharded.outputs.longest, sharded.inputs.longest)
                yield LargeLayer(block, projection.end, block.weight, shape)
            # A quantised or adapted layer has no plain weight.
            elif (weight := plain_weight(module)) is not None:
                yield LargeLayer(module, projection.end, weight, weight.shape)


def _expert_layers(arch: Architecture) -> Iterator[LargeLayer]:
    """Yields the modules of experts whose weights are plain, fused parameters."""
    for point, location in arch.locations.items():
        module = location.module
        # A module of experts has a `neuron` point only if its fused weights were confirmed.
        if point.kind == "neuron" and location.side == "experts" and _runs_original_code(module):
            if (sharded := sharded_layer(module)) is not None:
                if not len(sharded.experts):  # There are more processes than experts.
                    continue
                module = sharded.local
            # An adapter leaves no ordinary parameter under this name.
            has_plain_weight = type(module._parameters.get("down_proj")) is nn.Parameter
            if has_plain_weight and not is_quantised_experts(module):
                weight = expert_weight(module, "down_proj", 0)
                # The neurons are timed one step before the module returns.
                yield LargeLayer(module, location.time + 1, weight, weight.shape, routed=True)


def _runs_original_code(module: nn.Module) -> bool:
    """Returns whether neither the user nor accelerate's offloading has replaced its `forward`."""
    return patched_forward(module) is None and not hasattr(module, "_hf_hook")
