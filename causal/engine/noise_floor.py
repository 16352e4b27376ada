"""Measures a sweep's rounding error, by running a few of its cells again in float32."""

from collections.abc import Sequence

import numpy as np
import torch

from causal import statistics
from causal.data.batches import by_example, in_batches, joined
from causal.data.sequences import Ints, TokenSequence
from causal.engine.batch import to_numpy
from causal.engine.budget import sweep_limits
from causal.engine.call import Call
from causal.engine.self_check import points_of
from causal.engine.variant_batch import PLAIN, VariantBatch, unembeds_in_slices
from causal.engine.variants import Measured, Sweep, flattened
from causal.metrics import Metric

_EXAMPLES = 3


def cells_to_rerun(ranked: Ints) -> Ints:
    """Errors grow with effects, so the strongest cells are tried, and two from further down."""
    return np.unique(ranked[[0, min(1, len(ranked) - 1), len(ranked) // 8, len(ranked) // 2]])


@torch.no_grad()
def noise_floor(
    call: Call, sweep: Sweep, metric: Metric, seqs: Sequence[TokenSequence], measured: Measured
) -> float | None:
    """The largest error of one example's effect. `None` if the model cannot run in float32."""
    if not call.rounds_to_half:
        return 0.0
    effects = measured.edited - measured.baseline
    sizes = statistics.mean(abs(effects).reshape(len(effects), measured.baseline.size))
    ranked = np.argsort(-sizes)[: np.isfinite(sizes).sum()]
    if not len(ranked):
        return 0.0
    if (exact := call.in_float32()) is None:
        return None
    cells = cells_to_rerun(ranked)
    chosen = np.argsort(-np.atleast_2d(np.nan_to_num(abs(effects[ranked[0]]))).max(0))[:_EXAMPLES]
    groups = by_example([seq for seq in seqs if seq.example in chosen])

    def errors(indices: list[int]) -> list[float]:
        batch = VariantBatch(exact.context, sweep, metric, joined(groups, indices), PLAIN, limits)
        values = torch.cat([part.values for part in batch.variants(cells.tolist())])
        exact_effects = to_numpy(values - batch.baseline)
        stored = effects[cells][..., batch.examples]
        gaps = exact_effects - stored[tuple(map(slice, exact_effects.shape))]
        return [float(np.nan_to_num(abs(gaps), posinf=0).max())]

    with exact.borrowed():
        # This names the means that variants will need.
        exact.context.prepare(seqs, len(sweep.prompts)).compile(flattened(sweep.variants.cover))
        points = points_of(call.arch, [*sweep.held, *sweep.variants.cover])
        sliced = unembeds_in_slices(exact.context, sweep)
        limits = sweep_limits(call.hooked, seqs, points, call.budget, 0, sliced)
        return max(in_batches(groups, limits, call.may_pad, errors))
