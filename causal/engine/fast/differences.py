"""Puts the difference form in place of the linear layers of a sweep's variants.

    y = y_baseline + half(x - x_baseline) @ W_half

The baseline's pass keeps each large linear layer's input and output. In a variant's pass, each row
is matched with the baseline's row of the same sequence and position. The arithmetic itself is in
`hooks/lowlevel/difference_form.py`. A layer whose rows cannot be matched is multiplied as usual.

A *variant* is a run with some edits, the *baseline* is the run without them, and a *row* is one
token of one run. `hooked.rows_running` gives the sequence and position of each row in the current
pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import TokenSequence
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel import products, weight_copies
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.difference_form import BaselineLayer, Difference, Match
from causal.hooks.lowlevel.float32 import without_widening
from causal.hooks.lowlevel.tensors import Snapshots
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.large_layers import LargeLayer
from causal.support.arrays import Ints


def _linear_layers(hooked: HookedModel) -> list[LargeLayer]:
    """Returns the large layers except `routed` experts, which get too few rows to gain."""
    return [layer for layer in hooked.large_layers if not layer.routed]


def baseline_bytes(hooked: HookedModel) -> int:
    """Returns the bytes of one token's float32 inputs and outputs, at all the linear layers."""
    return 4 * sum(sum(layer.shape) for layer in _linear_layers(hooked))


class _BaselineRows(NamedTuple):
    """A linear layer's inputs and outputs `[row, width]` in the baseline.

    `input_index` says which of the model's inputs the rows are of: an encoder-decoder has two.
    """

    input_index: int
    inputs: Tensor
    outputs: Tensor


class Differences:
    """The difference form for one batch of sequences.

    Args:
        half: The dtype in which differences are multiplied.
        copies: Where to keep half-precision weights for the rest of the call, if there is room. On
            a CPU they are also packed, and no gradient passes a packed weight.
    """

    def __init__(
        self,
        hooked: HookedModel,
        seqs: Sequence[TokenSequence],
        half: torch.dtype,
        copies: dict[nn.Module, Tensor] | None,
    ) -> None:
        self.hooked = hooked
        self.seqs = seqs
        self.half = half
        self.copies = copies
        self.layers = _linear_layers(hooked)
        self._baselines: dict[nn.Module, _BaselineRows] = {}
        # For each of the model's inputs, this is `[seq, position]`: each token's baseline row.
        self._row_numbers: dict[int, Ints] = {}
        self._forget_last()

    def _forget_last(self) -> None:
        """Drops what is kept for the next layer, which often has the same rows or input."""
        self._matched_rows: Rows | None = None
        self._match: Match | None = None
        self._difference: Difference | None = None

    @contextmanager
    def keeping(self, snapshots: Snapshots) -> Iterator[None]:
        """Keeps each layer's rows. Enter it inside the baseline's pass, where it sees them all.

        `snapshots` copies the rows, as the model may go on to write to them.
        """
        with Changes() as changes:
            for layer in self.layers:
                module = layer.module
                changes.override(module, partial(self._keep, snapshots, module, module.forward))
            yield

    @contextmanager
    def multiplying(self) -> Iterator[None]:
        """Makes the variants that run inside it use the difference form."""
        with Changes() as changes:
            changes.on_close(self._forget_last)
            for layer in self.layers:
                module = layer.module
                if module in self._baselines:
                    changes.override(module, partial(self._multiply, layer, module.forward))
            yield

    def _keep(
        self,
        snapshots: Snapshots,
        module: nn.Module,
        forward: Callable[..., Tensor],
        *args: Tensor,
        **kwargs: object,
    ) -> Tensor:
        """Runs a layer in the baseline, and keeps its rows if it has one for each token."""
        output = forward(*args, **kwargs)
        if kwargs:  # Only a plain call, with the input as its argument, can be stood in for.
            return output
        for input_index, rows in self.hooked.rows_running(self.seqs).items():
            if len(rows) != args[0].shape[:-1].numel():
                continue
            if input_index not in self._row_numbers:
                # Padding has the position -1, so it lands in a spare last column.
                numbers = np.zeros((len(self.seqs), rows.position.max() + 2), np.int64)
                numbers[rows.seq, rows.position] = np.arange(len(rows))
                self._row_numbers[input_index] = numbers
            inputs = snapshots.of(args[0]).flatten(0, -2)
            outputs = snapshots.of(output).flatten(0, -2)
            self._baselines[module] = _BaselineRows(input_index, inputs, outputs)
            break
        return output

    def _multiply(
        self, layer: LargeLayer, forward: Callable[..., Tensor], *args: Tensor, **kwargs: object
    ) -> Tensor:
        """Stands in for a layer in a variant's pass."""
        kept = self._baselines[layer.module]
        rows = self.hooked.rows_running(self.seqs).get(kept.input_index)
        # Only a plain call with one row for each running token can be matched.
        if kwargs or rows is None or len(rows) == 0 or len(rows) != args[0].shape[:-1].numel():
            return forward(*args, **kwargs)
        inputs = args[0]
        # A `Match` holds each row's index in the baseline, and serves all layers with these rows.
        if self._match is None or self._matched_rows is not rows:
            self._match = Match(self._row_numbers[kept.input_index][rows.seq, rows.position])
            self._matched_rows = rows
        with without_widening():
            # In here, half-precision weights are not turned into float32 as they are used.
            half_weight = self._half_weight(layer)
            bias = layer.module.bias
            baseline = BaselineLayer(layer.weight, half_weight, bias, kept.inputs, kept.outputs)
            # Layers with the same input, such as those for queries and keys, share a difference.
            if self._difference is None or not self._difference.is_of(inputs):
                self._difference = Difference(inputs, baseline, self._match)
            return self._difference.through(baseline)  # This computes the formula at the top.

    def _half_weight(self, layer: LargeLayer) -> Tensor:
        """Returns a layer's weight in half precision, from `copies` if those are kept."""
        module = layer.module
        weight = layer.weight
        if self.copies is None:
            return weight.to(self.half)
        if module not in self.copies:
            # To pack is to copy into the layout that the CPU multiplies fastest. `packed` can tell
            # a module's weights apart by a key, which is `None` as there is only one.
            if weight.is_cpu and products.packs(self.half):
                self.copies[module] = weight_copies.packed(module, None, self.half, weight)
            else:
                self.copies[module] = weight.to(self.half)
        return self.copies[module]
