"""What quantised layers need beyond being called.

bitsandbytes' 8-bit layers round their inputs, except in columns where any row of the batch has an
outlier. So a token's output depends a little on every other row, of other prompts too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.changes import Changes

# The spacing of a row that is rounded to 8 bits, as a share of its largest entry.
INT8_STEP = 1 / 127


def int8_layers(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if hasattr(vars(module).get("state"), "threshold")]


def one_sequence_at_a_time(changes: Changes, layers: Sequence[Any], n_seqs: int) -> None:
    """Each of a batch's sequences gets the outliers that it would get alone."""

    def apart(forward: Any, rows: Tensor) -> Tensor:
        whole = len(rows) % n_seqs == 0
        return torch.cat([forward(own) for own in rows.chunk(n_seqs if whole else 1)])

    for layer in layers:
        changes.override(layer, partial(apart, layer.forward))


def without_outliers(changes: Changes, layers: Sequence[Any]) -> None:
    for layer in layers:
        changes.set(layer.state, "threshold", 0.0)


def without_repacking(changes: Changes, modules: Iterable[nn.Module]) -> None:
    """On a CPU with bfloat16 instructions, a 4-bit layer would repack itself for good.

    Its kernel would then round every input, and pass no gradient.
    """
    for module in modules:
        if vars(module).get("support_avx512bf16_for_cpu"):
            changes.set(module, "support_avx512bf16_for_cpu", False)


def plain_tensors(weight: Tensor) -> list[Tensor]:
    """Those that a weight is stored in. torchao's are made of several."""
    if not hasattr(weight, "__tensor_flatten__"):
        return [weight]
    names = weight.__tensor_flatten__()[0]
    return [part for name in names for part in plain_tensors(getattr(weight, name))]
