"""Takes apart the module that holds all the experts of a mixture-of-experts layer.

transformers calls such a module with three tensors, and gets back the weighted sum `[row, unit]`:

- `rows` `[row, unit]`, one for each token;
- `chosen` `[row, choice]`, the indices of the experts that the router chose;
- `weights` `[row, choice]`, the router's weight for each of those.

A *share* is one term of that sum. The experts' matrices are stacked in fused weights such as
"down_proj", so there is no submodule to hook, and this file recomputes what happens inside. A
quantised module has a *stand-in*, which computes with its dequantised weights.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.changes import Changes, forward_name
from causal.hooks.lowlevel.products import of_usual_length
from causal.hooks.lowlevel.quantised import stand_in_of
from causal.hooks.lowlevel.tensors import sharded_layer, to_device
from causal.support.arrays import Ints

# Takes `rows`, `chosen` and `weights`, and returns the weighted sum of the experts' outputs.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes a fused weight's name and rows, and multiplies each row by its expert's part of that weight.
Project = Callable[[str, Tensor], Tensor]


def replace_experts(changes: Changes, module: nn.Module, function: Callable[..., Tensor]) -> None:
    """Makes the module run `function(original_forward, rows, chosen, weights)`."""
    # If accelerate has wrapped the module, its real `forward` is under another name.
    name = forward_name(module)
    forward = getattr(module, name)

    def replacement(*args: Tensor, **kwargs: Tensor) -> Tensor:
        def original_forward(*tensors: Tensor) -> Tensor:
            """Passes each tensor by position or by keyword, as the model did."""
            keywords = dict(zip(kwargs, tensors[len(args) :], strict=True))
            return forward(*tensors[: len(args)], **keywords)

        return function(original_forward, *args, *kwargs.values())

    changes.override(module, replacement, name)


def shares(experts: Experts, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Returns the shares `[row, choice, unit]`, by giving the model each choice as a row."""
    repeated_rows = rows.repeat_interleave(chosen.shape[1], 0)
    outputs = experts(repeated_rows, chosen.reshape(-1, 1), weights.reshape(-1, 1))
    return outputs.view(*chosen.shape, -1)


def shares_through_neurons(
    module: nn.Module,
    edit: Callable[[Tensor], Tensor],
    rows: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """Returns the shares `[row, choice, unit]`, with the neurons passed through `edit`.

    The neurons are `[row, choice, unit]` too. They are computed from the fused weights of
    transformers' `ExpertsInterface`. `architecture/experts.py` confirms that on each module.
    """
    sharded = sharded_layer(module)  # It stands in for experts that are split between processes.
    by_choice = ChosenExperts(module, chosen) if sharded is None else sharded.chosen_experts(chosen)
    neurons = by_choice.neurons(rows.repeat_interleave(chosen.shape[1], 0))
    neurons = edit(neurons.view(*chosen.shape, -1))
    outputs = by_choice.outputs(neurons.flatten(0, 1))
    return (outputs.view(*chosen.shape, -1) * weights[..., None]).to(rows.dtype)


class ChosenExperts:
    """Runs a module's experts in two steps, on a row for each entry of `chosen.flatten()`."""

    def __init__(self, module: nn.Module, chosen: Tensor) -> None:
        self.module = module
        self._groups = choices_by_expert(chosen)
        self._original_order = torch.cat([choices for _, choices in self._groups]).argsort()

    def neurons(self, rows: Tensor) -> Tensor:
        """Returns the neurons of each row's expert."""
        return _neurons(self.module, self._project, rows)

    def outputs(self, neurons: Tensor) -> Tensor:
        """Returns the output of each row's expert, before the router's weight is applied."""
        return _output_of_neurons(self.module, self._project, neurons)

    def _project(self, name: str, inputs: Tensor) -> Tensor:
        parts = [
            projected(self.module, expert, name, inputs[choices])
            for expert, choices in self._groups
        ]
        return torch.cat(parts)[self._original_order]


def choices_by_expert(chosen: Tensor) -> list[tuple[int, Tensor]]:
    """Returns each expert that was chosen, with its indices in `chosen.flatten()`."""
    sorted_experts, order = chosen.flatten().sort(stable=True)
    experts, counts = sorted_experts.unique_consecutive(return_counts=True)
    return list(zip(experts.tolist(), order.split(counts.tolist()), strict=True))


def expert_weight(module: Any, name: str, expert: int) -> Tensor:
    """Returns one expert's part `[out, in]` of a fused weight, as it is stored or dequantised."""
    stand_in = stand_in_of(module)
    if stand_in is not None:
        return cast("Tensor", stand_in.weight(name, expert).dequantised())
    sharded = sharded_layer(module)
    if sharded is None:
        weight: Tensor = getattr(module, name).select(0, expert)
    else:
        weight = sharded.weight_of(name, expert)
    return weight.T if module.is_transposed else weight


def expert_bias(module: nn.Module, name: str, expert: int) -> Tensor | None:
    """Returns one expert's bias for the fused weight `name`, if the experts have biases."""
    return getattr(module, f"{name}_bias")[expert] if module.has_bias else None


def projected(module: nn.Module, expert: int, name: str, rows: Tensor) -> Tensor:
    """Returns the output of one expert's linear layer `name` for the rows."""
    stand_in = stand_in_of(module)
    if stand_in is not None:
        return cast("Tensor", stand_in.project(expert, name, rows))
    weight = expert_weight(module, name, expert)
    return nn.functional.linear(rows.to(weight.dtype), weight, expert_bias(module, name, expert))


def one_expert_at_a_time(
    module: nn.Module,
    project_by: Callable[[int, str, Tensor], Tensor],
    rows: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """Returns the module's output, with each expert's tensors small enough to stay in the cache.

    `project_by(expert, name, rows)` applies one linear layer of one expert.
    """
    total = torch.zeros_like(rows)
    weights = weights.reshape(-1, 1)
    for expert, choices in choices_by_expert(chosen):
        tokens = choices // chosen.shape[1]
        project = partial(project_by, expert)
        # `of_usual_length` pads the index to one of a few lengths, so that a compiled CPU kernel is
        # reused. The slice drops the padding again.
        neurons = _neurons(module, project, rows.index_select(0, of_usual_length(tokens)))
        output = _output_of_neurons(module, project, neurons)[: len(tokens)]
        total.index_add_(0, tokens, output * weights.index_select(0, choices))
    return total


def _neurons(module: Any, project: Project, rows: Tensor) -> Tensor:
    """Returns the experts' activations, after the up projection and any gate."""
    if module.has_gate:
        return module._apply_gate(project("gate_up_proj", rows))
    return module.act_fn(project("up_proj", rows))


def _output_of_neurons(module: Any, project: Project, neurons: Tensor) -> Tensor:
    """Returns the experts' outputs, before the router's weights are applied."""
    outputs = project("down_proj", neurons)
    return module.post_expert_norm(outputs) if module.has_post_expert_norm else outputs


class ByExpert:
    """Moves values between `[row, choice, unit]` and `[row, expert, unit]`.

    The expert axis has a slot for each of the `wanted` experts, or for all if that is `None`. A
    slot is zero in a row that did not choose its expert. If some experts are not wanted, one more
    slot holds their sum.
    """

    def __init__(self, chosen: Tensor, n_experts: int, wanted: Ints | None) -> None:
        if wanted is None:
            wanted = np.arange(n_experts)
        self._n_wanted = len(wanted)
        self._n_slots = min(n_experts, self._n_wanted + 1)
        # The wanted experts get the first slots, and all others share the one after them.
        slot_of_expert = np.full(n_experts, self._n_wanted)
        slot_of_expert[wanted] = np.arange(self._n_wanted)
        self._slot_of_choice = to_device(slot_of_expert, chosen.device)[chosen]
        rows = torch.arange(len(chosen), device=chosen.device)[:, None]
        # This is each choice's place in `[row, expert]`, with those two axes flattened.
        self._flat_index = (rows * self._n_slots + self._slot_of_choice).flatten()

    def spread(self, values: Tensor) -> Tensor:
        """Turns `[row, choice, unit]` into `[row, expert, unit]`."""
        by_expert = values.new_zeros(len(values) * self._n_slots, values.shape[-1])
        by_expert.index_add_(0, self._flat_index, values.flatten(0, 1))
        return by_expert.view(len(values), self._n_slots, -1)

    def by_choice(self, by_expert: Tensor, unwanted: Tensor) -> Tensor:
        """Turns `[row, expert, unit]` back into `[row, choice, unit]`.

        Choices of experts that are not wanted take their values from `unwanted`, of that shape.
        """
        values = by_expert.flatten(0, 1)[self._flat_index].view(unwanted.shape)
        is_wanted = self._slot_of_choice < self._n_wanted
        return torch.where(is_wanted[..., None], values, unwanted)
