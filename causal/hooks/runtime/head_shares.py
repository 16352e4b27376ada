"""Splits the output of attention's last linear layer into each head's share, and edits the shares.

The shares are the site `head_out`, which TransformerLens calls `hook_result`. The model never
computes them. We compute them beside it from the layer's input, and move the layer's output by as
much as an edit moves them.

A *row* is one token, and `location.module` is that linear layer. The *program* holds the hook
functions of a forward pass. Its `visit` applies them to a tensor, and returns that same object if
they change nothing. `concerns` says whether it has any for these rows. A *variant* is a run with
one of a sweep's edits, and one batch may hold the rows of many.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from causal.hooks.architecture.hook_points import HookPoint, Location
from causal.hooks.interventions.actions import Program
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.changes import forward_without_overrides
from causal.hooks.lowlevel.sharding.parts import Part, padded_block
from causal.hooks.lowlevel.sharding.sums import shared, summed
from causal.hooks.lowlevel.tensors import sharded_layer, to_device, unpatched_weight
from causal.support.arrays import Ints

_ROWS_AT_ONCE = 2048


def head_shares(location: Location, head_values: Tensor, heads: Ints | None = None) -> Tensor:
    """Returns the shares `[row, head, d_model]` of `heads`, or of all heads, without the bias.

    `head_values` is the layer's input, `[row, head, unit]`.
    """
    if (sharded := sharded_layer(location.module)) is not None:
        # The layer is split between processes, each of which has a term of every share.
        padded = padded_block(sharded.local.weight, [sharded.outputs, sharded.inputs])
        terms = _shares_by_weight(location, padded, shared(head_values, sharded.groups), heads)
        return summed(terms, sharded.groups)
    weight = unpatched_weight(location.module)  # Only an ordinary layer has one, `[out, in]`.
    if weight is None:
        return _shares_by_calling_layer(location, head_values, heads)
    return _shares_by_weight(location, weight, head_values, heads)


def _shares_by_weight(
    location: Location, weight: Tensor, head_values: Tensor, heads: Ints | None
) -> Tensor:
    """Multiplies each head's values by its columns of the weight `[out, in]`."""
    head_weights = weight.t().unflatten(0, (location.heads, -1))
    if heads is not None:
        index = to_device(heads, head_values.device)
        head_values = head_values.index_select(1, index)
        head_weights = head_weights.index_select(0, index)
    needs_gradient = torch.is_grad_enabled() and head_values.requires_grad
    if needs_gradient or head_weights.dtype != head_values.dtype:
        return torch.einsum("nhu,hud->nhd", head_values, head_weights).contiguous()
    # Writing through `out=` saves a copy, but allows neither gradients nor mixed dtypes.
    shares = head_values.new_empty(*head_values.shape[:2], location.width)
    torch.bmm(head_values.transpose(0, 1), head_weights.detach(), out=shares.transpose(0, 1))
    return shares


def _shares_by_calling_layer(location: Location, head_values: Tensor, heads: Ints | None) -> Tensor:
    """Gives a quantised, adapted, patched or offloaded layer each head with the others at zero."""
    if heads is None:
        heads = np.arange(location.heads)
    # The library may have overridden `forward` in a way that only suits the current pass's batch.
    forward = forward_without_overrides(location.module)
    head_masks = torch.eye(location.heads).to(head_values)
    bias = _bias(location, head_values)
    # Each call may dequantise the weight, so with few rows one call takes several heads.
    heads_at_once = max(1, _ROWS_AT_ONCE // max(1, len(head_values)))
    outputs = []
    for group in to_device(heads, head_values.device).split(heads_at_once):
        # `masked` is `[row, head of the group, input unit]`, with all other heads' units at zero.
        masked = (head_values[:, None] * head_masks[group, :, None]).flatten(2)
        outputs.append(forward(masked.flatten(0, 1)).unflatten(0, masked.shape[:2]))
    return torch.cat(outputs, 1) - bias


def with_edited_shares(
    program: Program,
    point: HookPoint,
    location: Location,
    rows: Rows,
    head_values: Tensor,
    output: Tensor,
    shard: Part | None = None,
) -> Tensor:
    """Returns the layer's `output`, `[row, d_model]`, moved as far as edits move the shares.

    If the program changes nothing, `output` itself is returned. With a `shard`, `head_values` has
    only those heads, and other processes have the rest.
    """
    program.visited.add(point)  # The pass has reached the point, even if no hook wants these rows.
    if not program.concerns(point, rows):
        return output
    if shard is not None:
        head_values = shard.gathered(head_values, 1)
    edited = output
    # The shares of all heads are large, so each variant's rows get just those that it edits.
    for start, stop in program.row_ranges(point, rows):
        variant_rows = rows[np.arange(start, stop)]
        if not program.concerns(point, variant_rows):
            continue
        heads = program.heads_edited(point, variant_rows)  # `None` stands for all.
        old = head_shares(location, head_values[start:stop], heads)
        new = program.visit(point, old, variant_rows, heads=heads)
        if new is old:
            continue
        moved = output[start:stop] + (new - old).sum(1)
        if old.shape[1] == location.heads and not new.requires_grad:
            # With all heads at zero a difference leaves its rounding, which a norm would blow up.
            # So where all the shares are at hand, a changed row gets their sum.
            changed = (new != old).flatten(1).any(1, keepdim=True)
            moved = torch.where(changed, new.sum(1) + _bias(location, head_values), moved)
        if edited is output:
            edited = output.clone()
        edited[start:stop] = moved
    return edited


def _bias(location: Location, head_values: Tensor) -> Tensor:
    """Returns the layer's output `[1, d_model]` for an input of zeros."""
    if (sharded := sharded_layer(location.module)) is not None:
        no_output = head_values.new_zeros(1, location.width)
        return no_output if sharded.module.bias is None else no_output + sharded.module.bias
    zeros = head_values.new_zeros(1, head_values[0].numel())
    bias: Tensor = forward_without_overrides(location.module)(zeros)
    return bias
