"""Stand-ins for linear layers and embeddings whose weights are split between processes.

Each process is a *rank*. A stand-in has a `local` module, which is an ordinary layer with the
rank's block of the weight, and communicates before and after calling it. So whatever speeds up an
ordinary layer, such as mixed precision or oneDNN, is applied to `local` and never communicates.

A `Part` holds this rank's indices along one axis. `summed` adds up a tensor over some ranks, and
`shared` does the same to its gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.float32 import without_widening
from causal.hooks.lowlevel.sharding.parts import (
    groups_of,
    local,
    local_copy,
    padded_block,
    parts_of,
)
from causal.hooks.lowlevel.sharding.sums import Groups, shared, summed


class ShardedLayer:
    """Computes a module's output from every rank's block of its weights.

    Attributes:
        local: An ordinary module with this rank's blocks.
        groups: The groups of ranks between which the weights are split.
        in_blocks: The names of the weights that stay in blocks. The module's others are gathered.
    """

    groups: Groups
    in_blocks: tuple[str, ...] = ("weight",)

    def __init__(self, module: Any) -> None:
        self.module = module
        self.local = local_copy(module)

    def __call__(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def attributes(self) -> dict[str, object]:
        """Returns the module's attributes that must have other values during a call."""
        return {}


class ShardedLinear(ShardedLayer):
    """Stands in for a linear layer, whichever of its axes are split.

    Args:
        is_apart: Returns whether the current pass leaves each rank with its own heads and neurons.

    Attributes:
        outputs, inputs: This rank's part of the layer's output and input units.
        takes_part: Whether the model's own parallel code gives the layer only this rank's inputs.
        gives_part: Whether that code has it return only this rank's outputs.
    """

    def __init__(self, module: Any, is_apart: Callable[[], bool]) -> None:
        super().__init__(module)
        self.is_apart = is_apart
        self.takes_part = False
        self.gives_part = False
        self.is_transposed = not isinstance(module, nn.Linear)  # GPT-2's `Conv1D` is `[in, out]`.
        parts = parts_of(module.weight)
        self.outputs, self.inputs = reversed(parts) if self.is_transposed else parts
        self.groups = groups_of(parts)
        block = local(module.weight)
        block = block.T if self.is_transposed else block
        self.local = nn.Linear(1, 1, bias=False, device="meta")
        self.local.weight = nn.Parameter(block, requires_grad=False)

    @staticmethod
    def serves(module: nn.Module) -> bool:
        """Returns whether the module is a linear layer and does nothing more."""
        is_conv1d = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
        return is_conv1d or type(module).forward is nn.Linear.forward

    def __call__(self, *inputs: Tensor) -> Tensor:
        (rows,) = inputs
        is_apart = self.is_apart()
        if not (is_apart and self.takes_part):
            rows = self.inputs.take(shared(rows, self.groups), -1)
        output: Tensor = self.local(rows)
        bias = self.module.bias
        if is_apart and self.gives_part:
            return output if bias is None else output + self.outputs.take(bias, 0)
        output = summed(self.outputs.padded(output, -1), self.groups)
        return output if bias is None else output + bias

    def whole_weight(self) -> Tensor:
        """Returns all of the weight, `[out, in]`, as it is stored."""
        return self.joined(self.local.weight)

    def joined(self, block: Tensor) -> Tensor:
        """Returns the matrix `[out, in]` of which each rank has the same block as of the weight."""
        with without_widening():
            return summed(padded_block(block, [self.outputs, self.inputs]), self.groups)

    def rows_of_weight(self, wanted: Tensor) -> Tensor:
        """Returns `weight[wanted]`, `[output, in]`, without gathering the rest of the weight."""
        places, is_held = self.outputs.find(wanted)
        rows = torch.where(is_held[:, None], self.local.weight[places], 0)
        return summed(self.inputs.padded(rows, 1), self.groups)


class ShardedEmbedding(ShardedLayer):
    """Stands in for a table of embeddings, whose `tokens` or `units` are split."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.tokens, self.units = parts_of(module.weight)
        self.groups = groups_of([self.tokens, self.units])
        self.local.padding_idx = None  # It only matters to the weight's gradient.

    @staticmethod
    def serves(module: nn.Module) -> bool:
        """Returns whether the module is a table that takes nothing but ids, and may scale rows."""
        code = getattr(type(module).forward, "__code__", None)
        takes_only_ids = code is not None and code.co_argcount == 2  # The first is `self`.
        return isinstance(module, nn.Embedding) and takes_only_ids

    def __call__(self, *inputs: Tensor) -> Tensor:
        (ids,) = inputs
        places, is_held = self.tokens.find(ids)
        rows = torch.where(is_held[..., None], self.local(places), 0)
        return summed(self.units.padded(rows, -1), self.groups)
