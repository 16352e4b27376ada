"""The stand-in for a module of experts whose weights are split between processes.

Each process is a *rank*. Expert parallelism and FSDP2 give it some of the experts, and tensor
parallelism some of each expert's neurons. Either way its `local` module is an ordinary, smaller
module of experts, and the layer's output is the sum of all ranks' outputs.

The module takes `rows` `[row, unit]`, the experts `chosen` for each, `[row, choice]`, and the
router's `weights` for those. `summed` adds up a tensor over the ranks, and `shared` its gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel import experts
from causal.hooks.lowlevel.sharding.layers import ShardedLayer
from causal.hooks.lowlevel.sharding.parts import groups_of, local, padded_block, parts_of
from causal.hooks.lowlevel.sharding.sums import shared, summed


class ShardedExperts(ShardedLayer):
    """Stands in for transformers' fused experts.

    Attributes:
        experts, neurons: This rank's part of the experts, and of each one's neurons.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.in_blocks = tuple(module._parameters)
        parts = parts_of(module.down_proj)  # It is `[expert, unit, neuron]`, unless transposed.
        self.experts = parts[0]
        self.neurons = parts[1 if module.is_transposed else 2]
        self.groups = groups_of(parts)
        self.local.num_experts = len(self.experts)
        self.local._is_expert_parallel = False  # It never gets a choice of another rank's expert.

    @staticmethod
    def serves(module: nn.Module) -> bool:
        """Returns whether the module has the fused weights of transformers' `ExpertsInterface`."""
        return hasattr(module, "has_gate") and "down_proj" in module._parameters

    def attributes(self) -> dict[str, object]:
        # Under expert parallelism, transformers counts only the rank's own experts.
        return {"num_experts": self.experts.size}

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows, chosen, weights = inputs
        rows = shared(rows, self.groups)
        weights = shared(weights, self.groups)
        if not self.experts.groups:
            return summed(self.local(rows, chosen, weights), self.groups)
        # Each choice of an expert that this rank holds becomes a row with that one choice.
        choices, local_experts = self._held_choices(chosen)
        tokens = choices // chosen.shape[1]
        held_rows = rows[tokens]
        held_weights = weights.reshape(-1, 1)[choices]
        if len(choices):
            outputs = self.local(held_rows, local_experts[:, None], held_weights)
        else:
            # This empty result depends on both inputs, so the rank takes part in a backward pass.
            outputs = held_rows * held_weights
        total = torch.zeros_like(rows).index_add(0, tokens, outputs.to(rows.dtype))
        return summed(total, self.groups)

    def _held_choices(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this rank's indices in `chosen.flatten()`, and their experts in `local`."""
        local_experts, is_held = self.experts.find(chosen.flatten())
        choices = is_held.nonzero()[:, 0]
        return choices, local_experts[choices]

    def chosen_experts(self, chosen: Tensor) -> _ChosenShards:
        """Returns what `experts.ChosenExperts` is for a module that is whole."""
        return _ChosenShards(self, *self._held_choices(chosen))

    def weight_of(self, name: str, expert: int) -> Tensor:
        """Returns all of one expert's part of a fused weight, as it is stored."""
        weight = self.module._parameters[name]
        _, *parts = parts_of(weight)
        block = local(weight)
        (place,), (is_held,) = self.experts.find(torch.tensor([expert], device=block.device))
        held = torch.where(is_held, block[place], 0)
        return summed(padded_block(held, parts), self.groups)


class _ChosenShards:
    """Runs sharded experts in two steps, on a row for each choice. Both give whole tensors.

    Args:
        choices: The rows whose experts this rank holds.
        local_experts: Those experts' numbers in the rank's `local` module.
    """

    def __init__(self, layer: ShardedExperts, choices: Tensor, local_experts: Tensor) -> None:
        self.layer = layer
        self.choices = choices
        # One spare row is computed and dropped, so that there is a result even with no choice.
        spare = choices.new_zeros(1)
        self.rows_computed = torch.cat([choices, spare])
        self.local = experts.ChosenExperts(layer.local, torch.cat([local_experts, spare]))

    def neurons(self, rows: Tensor) -> Tensor:
        """Returns all the neurons of each row's expert."""
        layer = self.layer
        neurons = self._on_held_rows(self.local.neurons, shared(rows, layer.groups))
        return summed(layer.neurons.padded(neurons, -1), layer.groups)

    def outputs(self, neurons: Tensor) -> Tensor:
        """Returns the output of each row's expert, before the router's weight is applied."""
        layer = self.layer
        held_neurons = layer.neurons.take(shared(neurons, layer.groups), -1)
        return summed(self._on_held_rows(self.local.outputs, held_neurons), layer.groups)

    def _on_held_rows(self, compute: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Applies `compute` to the rows of this rank's experts. The other rows give zeros."""
        outputs = compute(inputs[self.rows_computed])[:-1]
        return outputs.new_zeros(len(inputs), outputs.shape[1]).index_copy(0, self.choices, outputs)
