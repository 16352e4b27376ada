"""Multiplies tokens that prompts start with only once, in unedited whole passes.

In a causal model a row is fixed by the tokens up to it. So twins share all their rows before the
first difference, and examples those of a system prompt.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import Ints, TokenSequence
from causal.engine.fast.differences import linear_layers
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import at, fingerprint, to_device
from causal.hooks.runtime.hooked_model import HookedModel

T = TypeVar("T")


class _Products:
    """One layer's outputs and the fingerprints of its inputs, at `slot[prefix]` unless it is -1."""

    def __init__(self, like: Tensor) -> None:
        self.slot: Ints = np.empty(0, np.int64)
        self.outputs = self.prints = like.new_empty(0)

    def keep_first(self, count: int) -> None:
        """They were also the first to be multiplied."""
        self.slot = self.slot[:count]
        self.outputs, self.prints = self.outputs[:count].clone(), self.prints[:count].clone()


class SharedPrefix:
    """For one job. What all its sequences start with is kept from one batch to the next.

    Args:
        room: The bytes that the kept products may take.
    """

    def __init__(self, hooked: HookedModel, seqs: Sequence[TokenSequence], room: float) -> None:
        weights = linear_layers(hooked)
        self.hooked, self.modules = hooked, list(weights)
        self.most_rows = room // (1 + sum(hooked.dtype.itemsize * len(w) for w in weights.values()))
        self.common = tuple(os.path.commonprefix([seq.inputs[0].ids for seq in seqs]))
        self.kept: dict[nn.Module, _Products] = {}

    def during(self, passes: Callable[[], T]) -> T:
        """If a row turns out to depend on more than its prefix, `passes` runs again unaided."""
        self.numbers = {(i - 1, token): i for i, token in enumerate(self.common)}
        self.suspects: list[Tensor] = []
        self.numbered: tuple[Rows, Ints, Ints] | None = None
        kept, self.kept = self.kept, {}  # A batch that fails leaves nothing behind.
        with Changes() as changes:
            for module in self.modules:
                changes.override(module, partial(self._multiply, kept, module, module.forward))
            result = passes()
        if self.suspects and torch.stack([s.to(self.hooked.device) for s in self.suspects]).any():
            self.modules = []
            return passes()
        for module, products in kept.items():
            first = products.slot[: len(self.common)]
            if np.array_equal(first, np.arange(len(self.common))):
                products.keep_first(len(first))
                self.kept[module] = products
        return result

    def _prefixes(self, seqs: Sequence[TokenSequence], rows: Rows) -> tuple[Ints, Ints]:
        """The number of each row's prefix, and the rows that are not padding."""
        if self.numbered is None or self.numbered[0] is not rows:
            numbers, real, number = list[int](), [], -1
            for seq, position in zip(rows.seq.tolist(), rows.position.tolist(), strict=True):
                ids = seqs[seq].inputs[0].ids
                if 0 <= position < len(ids):
                    key = (number if position else -1, ids[position])
                    number = self.numbers.setdefault(key, len(self.numbers))
                    real.append(len(numbers))
                numbers.append(number)
            self.numbered = rows, np.array(numbers), np.array(real)
        return self.numbered[1:]

    def _multiply(
        self,
        kept: dict[nn.Module, _Products],
        module: nn.Module,
        own: Callable[[Tensor], Tensor],
        given: Tensor,
    ) -> Tensor:
        seqs, rows = self.hooked.running
        full = len(self.numbers) > self.most_rows
        if full or 0 not in rows or given.shape[:-1].numel() != len(rows[0]):
            return own(given)
        prefixes, real = self._prefixes(seqs, rows[0])
        if len(self.numbers) > self.most_rows:
            return own(given)
        products, inputs = kept.setdefault(module, _Products(given)), given.flatten(0, -2)
        missing = len(self.numbers) - len(products.slot)
        products.slot = slot = np.pad(products.slot, (0, missing), constant_values=-1)
        distinct, first = np.unique(prefixes, return_index=True)
        prints = fingerprint(inputs)
        if len(fresh := first[slot[distinct] < 0]):
            slot[prefixes[fresh]] = len(products.prints) + np.arange(len(fresh))
            products.outputs = torch.cat([products.outputs, own(at(inputs, fresh))])
            products.prints = torch.cat([products.prints, at(prints, fresh)])
        index = to_device(slot[prefixes], given.device)
        differs = (products.prints[index] - prints).abs() > 1e-4 * inputs.norm(dim=1)
        self.suspects.append(at(differs, real).any())
        return products.outputs.index_select(0, index).view(*given.shape[:-1], -1)
