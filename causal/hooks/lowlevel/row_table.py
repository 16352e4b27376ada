"""A layer's outputs for rows that it has had before, and the checks that they still hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from causal.data.sequences import Array, Ints
from causal.hooks.lowlevel.float32 import HALVES, as_stored
from causal.hooks.lowlevel.products import multiply
from causal.hooks.lowlevel.quantised import plain_tensors
from causal.hooks.lowlevel.tensors import at, to_device

# In place of a slot: a row that must be multiplied, and one whose output nothing reads.
UNSHARED, PADDING = -1, -2
# Equal rows differ by this much at most, when batches of other shapes have rounded them.
_ROUNDING = 1e-5
_PROBES = 4


class RowTable:
    """One layer's outputs by slot, each with the fingerprint of the input that gave it."""

    def __init__(self) -> None:
        self.outputs = torch.empty(0)
        self.fingerprints: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.outputs.nbytes

    def multiply(
        self, forward: Callable[..., Tensor], slots: Ints, most: int, *given: Tensor, **named: Any
    ) -> Tensor:
        """`forward(*given)`, for a function that treats rows apart.

        Rows with the same slot are expected to be equal. One that is not is multiplied after all.
        No slot is as high as `most`.
        """
        if named or any(tensor.shape[:-1].numel() != len(slots) for tensor in given):
            return forward(*given, **named)
        inputs = [tensor.reshape(len(slots), -1) for tensor in given]
        found = np.stack([_fingerprints(tensor) for tensor in inputs], 1)
        places, has_slot = slots.clip(0), slots >= 0
        stored = self._reserved(int(places.max()) + 1, most, found)

        matches = has_slot & _are_close(found, stored[places])
        needed = ~matches & (slots != PADDING)
        if not needed.any():
            return at(self.outputs, places).view(*given[0].shape[:-1], -1)
        # The first row of each slot that is empty or outdated fills it.
        candidates = np.flatnonzero(needed & has_slot)
        filling = candidates[np.unique(slots[candidates], return_index=True)[1]]
        renewed = stored.copy()
        renewed[slots[filling]] = found[filling]
        needed = ~(has_slot & _are_close(found, renewed[places])) & (slots != PADDING)
        needed[filling] = True
        rows = np.flatnonzero(needed)

        everything = len(rows) == len(slots)
        computed = forward(*(given if everything else (at(tensor, rows) for tensor in inputs)))
        computed = computed.reshape(len(rows), -1)
        self.fingerprints = None  # An interrupt must not leave them beside other outputs.
        self._store(slots[filling], at(computed, np.searchsorted(rows, filling)), len(renewed))
        self.fingerprints = renewed
        if not everything:
            index = to_device(rows, computed.device)
            computed = at(self.outputs, places).index_copy_(0, index, computed)
        return computed.view(*given[0].shape[:-1], -1)

    def _reserved(self, count: int, most: int, like: Array) -> Array:
        """The fingerprints of at least so many slots. An empty slot's is NaN."""
        stored = like[:0] if self.fingerprints is None else self.fingerprints
        if count <= len(stored):
            return stored
        size = min(most, max(count, 2 * len(stored)))
        return np.concatenate([stored, np.full((size - len(stored), *like.shape[1:]), np.nan)])

    def _store(self, slots: Ints, outputs: Tensor, size: int) -> None:
        if len(self.outputs) < size:
            # Padding is given the first slot, which must be finite even while it is empty.
            grown = outputs.new_empty(size, outputs.shape[1])
            grown[: max(1, len(self.outputs))] = self.outputs if len(self.outputs) else 0
            self.outputs = grown
        self.outputs.index_copy_(0, to_device(slots, outputs.device), outputs)


def _are_close(found: Array, stored: Array) -> Array:
    """For fingerprints `[row, argument, probe]`."""
    slack = _ROUNDING * abs(found).sum(2, keepdims=True)
    return np.asarray(((abs(found - stored) <= slack) & (slack < np.inf)).all((1, 2)))


def _fingerprints(rows: Tensor) -> Array:
    """A few numbers for each row, which almost any change to the row moves."""
    return (rows.float() @ _probes(rows.shape[1], rows.device)).cpu().numpy()


@functools.cache
def _probes(width: int, device: torch.device) -> Tensor:
    drawn = np.random.default_rng(0).standard_normal((width, _PROBES), np.float32)
    return to_device(drawn, device)


def weights_digest(model: nn.Module) -> object:
    """A write through `.data` leaves no trace, so only the weights themselves show a change."""
    with as_stored():
        weights = (*model.parameters(), *model.buffers())
        tensors = (part for weight in weights for part in plain_tensors(weight))
        return [(t.shape, t.dtype, t.device, None if t.is_meta else _digest(t)) for t in tensors]


def _digest(weight: Tensor) -> int:
    if not weight.is_cpu and weight.ndim > 1 and weight.dtype in (torch.float32, *HALVES):
        # A product reads every number of the weight, and leaves little to fetch.
        matrix = weight.flatten(0, -2).T
        probes = _probes(len(matrix), weight.device).T
        weight = multiply(probes, matrix) if weight.dtype in HALVES else probes @ matrix
    stored = weight.detach().cpu().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_64_intdigest(stored.numpy().data)
