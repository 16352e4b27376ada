"""What a model does under DiffMask's hard masks, and the bias that holds them to the margin."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal.data.sequences import Array
from causal.engine.batch import to_numpy
from causal.engine.minibatches import Minibatches
from causal.masking.gates import Gates
from causal.masking.targets import CleanRun
from causal.metrics import divergence

FIGURES = ["divergence", "agreement", "kept"]
# From where every gate is shut to where every one is open.
_BIASES = range(-11, 17)
# Masks whose sizes are within this factor count as the same.
_ALIKE = 1.1


@torch.no_grad()
def _hard_mask(gates: Gates, depth: int, run: CleanRun) -> Tensor:
    return (gates.log_keep_at(run.states, run.real, depth).exp().cpu() > 0.5) & run.free.cpu()


@torch.no_grad()
def figures(
    gates: Gates, depth: int, run: CleanRun, generator: torch.Generator | None = None
) -> Array:
    """`[example, figure]` for the hard mask; with a generator, for as many random tokens."""
    free, keep = run.free.cpu(), _hard_mask(gates, depth, run)
    if generator is not None:
        drawn = torch.rand(free.shape, generator=generator).masked_fill(~free, 2)
        keep = drawn.argsort().argsort() < keep.sum(1, keepdim=True)
    logits = run.rerun(*gates.masked(run.states, depth, keep | ~free), False)
    stands, kept = (
        logits.argmax(-1) == run.logits.argmax(-1),
        keep.sum(1) / free.sum(1).clamp_min(1),
    )
    return np.stack([to_numpy(own) for own in (divergence(run.logits, logits), stands, kept)], 1)


def all_figures(gates: Gates, depth: int, runs: Minibatches[CleanRun]) -> pd.DataFrame:
    return pd.DataFrame(np.concatenate(runs.map(partial(figures, gates, depth))), None, FIGURES)


def open_to_margin(gates: Gates, depth: int, runs: Minibatches[CleanRun], margin: float) -> None:
    """Raise the bias until the margin is met.

    It goes step by step, since a larger mask may flip a prediction that a smaller one left.
    """

    def kept(bias: float) -> int:
        for probe in gates.depths if gates.on_input else [gates.depths[depth]]:
            probe.bias.data.fill_(bias)
        return sum(runs.map(lambda run: int(_hard_mask(gates, depth, run).sum())))

    tried, lowest = -1, None
    for bias in _BIASES:
        if (size := kept(bias)) <= _ALIKE * tried:
            continue
        if lowest is not None:
            break
        gaps, tried = all_figures(gates, depth, runs)["divergence"], size
        lowest = bias if gaps.mean() <= margin else None
    # Where the needed tokens stand apart from the rest, the safest threshold lies between them.
    kept(bias if lowest is None else (lowest + bias - 1) / 2)
