"""Multiplies only a variant's difference from the baseline, in half precision.

    y = y_baseline + half(x - x_baseline) @ W_half

Rounding then scales with the effect and not with the activations. The formula holds for any
baseline row, so a row that is matched wrongly costs digits, which the noise floor then shows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import Ints, TokenSequence
from causal.hooks.lowlevel.changes import Changes, patched_forward
from causal.hooks.lowlevel.float32 import as_stored
from causal.hooks.lowlevel.tensors import plain_weight, to_device
from causal.hooks.runtime.hooked_model import HookedModel

# Smaller layers, such as routers, gain nothing and stay in float32.
_SMALLEST = 1 << 15


def linear_layers(hooked: HookedModel) -> dict[nn.Module, Tensor]:
    """The `[out, in]` weights of those that one block calls on every token."""
    counts = Counter(p.module for layer in hooked.arch.all_layers for p in layer.projections)
    once = (m for m, count in counts.items() if count == 1 and patched_forward(m) is None)
    weights = {module: plain_weight(module) for module in once if not hasattr(module, "_hf_hook")}
    return {m: w for m, w in weights.items() if w is not None and w.numel() >= _SMALLEST}


def baseline_bytes(hooked: HookedModel) -> int:
    """Of one token's inputs and outputs at those layers."""
    return sum(4 * sum(weight.shape) for weight in linear_layers(hooked).values())


@dataclass
class _Baseline:
    """A layer's rows, which belong to one of the model's inputs, and `row[seq, position]`."""

    inputs: Tensor
    outputs: Tensor
    input_index: int
    row: Ints


class Differences:
    """For one batch of sequences. `copies` keeps a float32 model's weights in half precision."""

    def __init__(
        self,
        hooked: HookedModel,
        seqs: Sequence[TokenSequence],
        half: torch.dtype,
        copies: dict[nn.Module, Tensor] | None,
    ) -> None:
        self.hooked, self.seqs, self.half, self.copies = hooked, seqs, half, copies
        self.weights, self.kept = linear_layers(hooked), dict[nn.Module, _Baseline]()

    def keeping(self) -> Any:
        """Run the baseline inside this."""
        return self._overriding(self._keep)

    def multiplying(self) -> Any:
        """Run variants inside this."""
        return self._overriding(self._multiply)

    @contextmanager
    def _overriding(self, function: Callable[..., Tensor]) -> Iterator[None]:
        with Changes() as changes:
            for module in self.weights:
                changes.override(module, partial(function, module, module.forward))
            yield

    def _keep(self, module: nn.Module, own: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        output, count = own(given), given.shape[:-1].numel()
        for input_index, rows in self.hooked.rows_running(self.seqs).items():
            if len(rows) == count:
                row = np.zeros((len(self.seqs), rows.position.max() + 2), np.int64)
                row[rows.seq, rows.position] = np.arange(count)
                # The model may go on to change either in place.
                inputs, outputs = (t.reshape(count, -1).clone() for t in (given, output))
                self.kept[module] = _Baseline(inputs, outputs, input_index, row)
                break
        return output

    def _multiply(
        self, module: nn.Module, own: Callable[[Tensor], Tensor], given: Tensor
    ) -> Tensor:
        kept = self.kept.get(module)
        rows = self.hooked.rows_running(self.seqs).get(kept.input_index) if kept else None
        if kept is None or rows is None or len(rows) != given.shape[:-1].numel():
            return own(given)
        index = to_device(kept.row[rows.seq, rows.position], given.device)
        with as_stored():
            # The baseline less the variant, which needs no second temporary.
            less = kept.inputs.index_select(0, index).sub_(given.reshape(len(rows), -1))
            output, weight = kept.outputs.index_select(0, index), self._weight(module)
            if self.half == torch.bfloat16:
                output.sub_(nn.functional.linear(less.to(self.half), weight))
            else:
                # float16 has a narrow range, so each row is brought to the middle of it.
                size = less.abs().amax(1, keepdim=True).clamp_min_(1e-30)
                product = nn.functional.linear(less.div_(size).to(self.half), weight)
                output.addcmul_(product, size, value=-1)
        return output.view(*given.shape[:-1], -1)

    def _weight(self, module: nn.Module) -> Tensor:
        copies = {} if self.copies is None else self.copies
        if module not in copies:
            copies[module] = self.weights[module].to(self.half)
        return copies[module]
