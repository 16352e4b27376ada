"""A digest of a model's weights that is quick enough to take in every call."""

from __future__ import annotations

import torch
import xxhash
from torch import Tensor, nn

from causal.hooks.lowlevel.float32 import HALVES, as_stored
from causal.hooks.lowlevel.products import multiply
from causal.hooks.lowlevel.quantised import plain_tensors
from causal.hooks.lowlevel.row_table import probes


def weights_digest(model: nn.Module) -> object:
    """A write through `.data` leaves no trace, so only the weights themselves show a change."""
    with as_stored():
        weights = (*model.parameters(), *model.buffers())
        tensors = (part for weight in weights for part in plain_tensors(weight))
        return [(t.shape, t.dtype, t.device, None if t.is_meta else digest_of(t)) for t in tensors]


def digest_of(weight: Tensor) -> int:
    if not weight.is_cpu and weight.ndim > 1 and weight.dtype in (torch.float32, *HALVES):
        # A product reads every number of the weight, and leaves little to fetch.
        matrix = weight.flatten(0, -2).T
        rows = probes(len(matrix), weight.device).T
        weight = multiply(rows, matrix) if weight.dtype in HALVES else rows @ matrix
    stored = weight.detach().cpu().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_64_intdigest(stored.numpy().data)
