"""What a sharded model would be if it were whole, so that its identity is the same either way.

A checkpoint or a saved result must know its model again under any number of processes, or *ranks*.
But sharding leaves traces besides the split weights. transformers and FSDP set flags on modules,
a layer counts only its rank's experts, and a call puts *stand-ins* on the layers that are split.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.sharding.parts import groups_of, is_sharded, local, parts_of
from causal.hooks.lowlevel.sharding.sums import summed
from causal.hooks.lowlevel.tensors import SHARDED_LAYER

# Only the modules of a sharded model have these attributes.
_MARKS = {"_is_hooked", "_is_fsdp_managed_module", "_fsdp_use_orig_params", SHARDED_LAYER}


def unsharded_attributes(module: nn.Module) -> dict[str, object]:
    """Returns `vars(module)` as it would be if the model were not sharded."""
    # During a call, an attribute may hold all of the sharded parameter of its name.
    added = {name for name, weight in module._parameters.items() if is_sharded(weight)}
    if not _MARKS.isdisjoint(vars(module)):
        added |= {*_MARKS, "forward"}
    attributes = {name: value for name, value in vars(module).items() if name not in added}
    if attributes.get("_is_expert_parallel"):
        attributes["_is_expert_parallel"] = False
        attributes["num_experts"] = len(next(filter(is_sharded, module.parameters())))
    return attributes


def whole_rows(weight: Tensor, rows: list[int]) -> Tensor:
    """Returns `weight[rows]`, and sends no more than that. Every rank must ask for them."""
    if not is_sharded(weight):
        return torch.stack([weight[row] for row in rows]).detach()
    parts = parts_of(weight)
    block = local(weight)
    places, is_held = parts[0].find(torch.tensor(rows, device=block.device))
    own_rows = block.new_zeros(len(rows), *block.shape[1:])
    own_rows[is_held] = block[places[is_held]]
    for axis, part in enumerate(parts[1:], 1):
        own_rows = part.padded(own_rows, axis)
    # The sum is taken of the bytes, which serves any dtype.
    return summed(own_rows.view(torch.uint8), groups_of(parts)).view(block.dtype)
