"""Measures the rounding error of a sweep's effects.

Half precision is measured by running a few cells again in float32. Where float32 is not to be had,
or is itself too coarse for a model, the embeddings are moved by their last bit, so that everything
after them rounds another way.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from causal import statistics
from causal.data.batches import BatchSize, by_example, in_batches, joined
from causal.data.sequences import Array, Ints, TokenSequence
from causal.engine.batch import Batch, to_numpy
from causal.engine.budget import sweep_limits
from causal.engine.call import Call
from causal.engine.self_check import points_of
from causal.engine.variant_batch import Strategy, VariantBatch, unembeds_in_slices
from causal.engine.variants import Sweep, flattened
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Program
from causal.hooks.interventions.batch_actions import Capture
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import StopForward
from causal.hooks.runtime.model_checks import perturb_embeddings
from causal.metrics import Metric

_EXAMPLES = 2
# In mixed precision, the rms error is at most this share of the largest mean effect.
ERROR_BOUND = 3e-4
# The last bit moves most models' final stream by under 1e-6 of its length, and Pythia's by 1e-4.
_SENSITIVE = 1e-5
# The worst of many cells errs by a few times what the baseline does in a few draws.
_WORST_OVER_DRAWN = 5


def cells_to_rerun(ranked: Ints) -> Ints:
    """The strongest cell, the second, the fourth and so on.

    Errors grow with effects until rows are far enough to be exact, so the worst may be at any rank.
    """
    return np.sort(ranked[2 ** np.arange(len(ranked).bit_length()) - 1])


def exceeds_bound(errors: Array, mean_effects: Array) -> bool:
    """`errors` are those of `cells_to_rerun`, most of which are strong, so they overstate the rest."""
    largest = np.nan_to_num(abs(mean_effects), posinf=0).max(initial=0)
    return bool(np.sqrt(np.mean(errors**2)) > ERROR_BOUND * largest)


@torch.no_grad()
def errors_against(
    exact: Call,
    sweep: Sweep,
    metric: Metric,
    seqs: Sequence[TokenSequence],
    strategy: Strategy,
    effects: Array,
) -> Array:
    """The errors of a few of `effects[variant, (target,) example]`, by the `exact` call."""
    sizes = statistics.mean(abs(effects).reshape(len(effects), effects[:1].size))
    ranked = np.argsort(-sizes)[: np.isfinite(sizes).sum()]
    if not len(ranked):
        return np.zeros(1)
    cells = cells_to_rerun(ranked)
    chosen = np.argsort(-np.atleast_2d(np.nan_to_num(abs(effects[ranked[0]]))).max(0))[:_EXAMPLES]
    groups = by_example([seq for seq in seqs if seq.example in chosen])
    sweep = replace(sweep, source=None) if sweep.clean is None else sweep

    def errors(indices: list[int]) -> list[Array]:
        batch = VariantBatch(
            exact.context, sweep, metric, joined(groups, indices), strategy, limits
        )
        values = torch.cat([part.values for part in batch.variants(cells.tolist())])
        exact_effects = to_numpy(values - batch.baseline)
        stored = effects[cells][..., batch.examples]
        gaps = exact_effects - stored[tuple(map(slice, exact_effects.shape))]
        return [abs(gaps[np.isfinite(gaps)])]

    with exact.borrowed():
        # This names the means that variants will need.
        exact.context.prepare(seqs, len(sweep.prompts)).compile(flattened(sweep.variants.cover))
        points = points_of(exact.arch, [*sweep.held, *sweep.variants.cover])
        sliced = unembeds_in_slices(exact.context, sweep)
        limits = sweep_limits(exact.hooked, seqs, points, exact.budget, 0, sliced)
        found = np.concatenate(list(in_batches(groups, limits, exact.may_pad, errors)))
    return found if found.size else np.zeros(1)


def amplifies_rounding(call: Call) -> bool:
    """Whether float32's own rounding grows, in this model, to a size that an effect might have."""
    hooked = call.hooked
    with call.borrowed(), torch.no_grad(), Changes() as changes:
        if (key := ("amplifies rounding", hooked.dtype)) not in hooked.verified:
            changes.without_user_hooks(hooked.hf.modules())
            changes.set(hooked.known, "room", 0)
            perturb_embeddings(changes, hooked)
            stack, copies = hooked.arch.stacks[-1], np.zeros(2, np.int64)
            end = Capture(HookPoint(stack.name, "resid_post", len(stack.layers) - 1))
            moved = 0.0
            if hooked.arch.has(end.point) and hooked.dtype == torch.float32:
                with suppress(StopForward):
                    program = Program([end], stop=end.point)
                    hooked.forward([hooked.probe_sequence(12)], copies, program, (copies, copies))
                one, other = end.value
                moved = float(((one - other).norm(dim=-1) / one.norm(dim=-1)).nan_to_num().max())
            hooked.verified[key] = moved > _SENSITIVE
        return bool(hooked.verified[key])


def moved_by_rounding(call: Call, run: Callable[[], Array], draws: int) -> float:
    """A floor for the values that `run` gives. Call it while the model is borrowed."""
    first, hooked = run(), call.hooked
    # Only the same prompts, edits and weights give the very same values.
    floors, key = hooked.verified.setdefault("floors", {}), (hash(first.tobytes()), draws)
    if key not in floors or not first.any():
        with Changes() as changes:
            changes.set(hooked.known, "room", 0)
            perturb_embeddings(changes, hooked)
            moved = np.stack([run() - first for _ in range(draws)])
        floors[key] = _WORST_OVER_DRAWN * float(np.nan_to_num(abs(moved), posinf=0).max())
    return float(floors[key])


@torch.no_grad()
def own_rounding(
    call: Call, sweep: Sweep, metric: Metric, seqs: Sequence[TokenSequence], size: BatchSize
) -> float:
    """The floor in the precision that the call computes in."""
    groups, draws = by_example(seqs), int(np.clip(len(sweep.variants) // 8, 2, 4))

    def floor(indices: list[int]) -> list[float]:
        batch = Batch(call.context, joined(groups, indices), len(sweep.prompts), metric, sweep.held)
        batch.compare_with(sweep.clean)

        def values() -> Array:
            found = to_numpy(batch.values(batch.logits()))
            # KL is flat where the runs agree, and its root is the change in log-probabilities.
            return np.sqrt(2 * abs(found)) if metric.needs_reference else found

        return [moved_by_rounding(call, values, draws)]

    with call.borrowed():
        return max(in_batches(groups, size, call.may_pad, floor))
