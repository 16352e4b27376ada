"""Measures the rounding error of a sweep's effects.

Half precision is measured by running a few cells again in float32. Where float32 is not to be had,
or is itself too coarse for a model, the embeddings are moved by their last bit, so that everything
after them rounds another way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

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
from causal.hooks.lowlevel.products import splits_rows
from causal.hooks.lowlevel.tensors import StopForward
from causal.hooks.runtime.model_checks import perturb_embeddings
from causal.metrics import Metric

_EXAMPLES = 4
# In mixed precision, the rms error is at most this share of the largest mean effect.
ERROR_BOUND = 3e-4
# A run that the sample missed may err by this share of the largest effect on any example.
_UNSAMPLED = 3e-4
# The last bit moves most final streams by about 1e-6 of their length, and pythia-70m's by 4e-5.
_SENSITIVE = 1e-5
# The worst of all cells errs by a few times the worst of a sample of cells, or of baselines.
_WORST_OVER_SAMPLED, _WORST_OVER_DRAWN = 3, 5


@dataclass(frozen=True)
class Errors:
    """What a sample of cells shows of the errors of all: a floor, and their root mean square."""

    floor: float = 0.0
    rms: float = 0.0

    @classmethod
    def of(cls, gaps: Array, weights: Ints | None = None) -> Errors:
        """Each of `gaps[cell, ...]` stands for `weights[cell]` cells."""
        gaps = np.nan_to_num(abs(gaps), posinf=0).reshape(len(gaps), -1)
        mean_square = np.average((gaps**2).mean(1), weights=weights)
        return cls(_WORST_OVER_SAMPLED * float(gaps.max()), float(np.sqrt(mean_square)))

    def exceed_bound(self, mean_effects: Array) -> bool:
        """Whether they may, as so small a sample can be off by a factor of two."""
        return 2 * self.rms > ERROR_BOUND * _largest(mean_effects)


def _largest(values: Array) -> float:
    return float(np.nan_to_num(abs(values), posinf=0).max(initial=0))


def least_floor(call: Call, effects: Array) -> float:
    """Where only near rows are rounded, a sample may miss the few runs that had any."""
    if call.half is None or splits_rows(call.hooked.device, call.half):
        return 0.0
    return _UNSAMPLED * _largest(effects)


def cells_to_rerun(sizes: Array) -> tuple[Ints, Ints]:
    """A sample of the finite `sizes`, in order, and how many cells each one stands for.

    Errors grow with effects until rows are far enough to be exact, so the worst may be at any rank.
    Ranks are spaced evenly on a log scale, and each stands for the weaker ones down to the next.
    """
    ranked = np.argsort(-sizes, kind="stable")[: np.isfinite(sizes).sum()]
    steps = np.arange(2 * len(ranked).bit_length())
    ranks = np.unique((2 ** (steps / 2)).astype(np.int64) - 1)
    ranks = ranks[ranks < len(ranked)]
    order = ranked[ranks].argsort()
    return ranked[ranks][order], np.diff(ranks, append=len(ranked))[order]


@torch.no_grad()
def errors_against(
    exact: Call,
    sweep: Sweep,
    metric: Metric,
    seqs: Sequence[TokenSequence],
    strategy: Strategy,
    effects: Array,
) -> Errors:
    """The errors of a few of `effects[variant, (target,) example]`, by the `exact` call."""
    # As `[variant, target, example]`, of the examples that are moved most.
    effects = effects.reshape(len(effects), -1, effects.shape[-1])
    sizes = np.fmax.reduce(np.where(np.isfinite(effects), abs(effects), np.nan), 1)
    examples = np.argsort(-np.nansum(sizes, 0), kind="stable")[:_EXAMPLES]
    sample, weights = cells_to_rerun(sizes[:, examples].ravel())
    if not len(sample):
        return Errors()
    variant, example = sample // len(examples), examples[sample % len(examples)]
    gaps = np.zeros((len(sample), effects.shape[1]))
    groups = by_example([seq for seq in seqs if seq.example in example])
    sweep = replace(sweep, source=None) if sweep.clean is None else sweep

    def compare(indices: list[int]) -> list[None]:
        batch = VariantBatch(
            exact.context, sweep, metric, joined(groups, indices), strategy, limits
        )
        here = np.flatnonzero(np.isin(example, batch.examples))
        only = example[here, None] == batch.run.resolver.examples
        values = torch.cat([part.values for part in batch.variants(variant[here].tolist(), only)])
        found = to_numpy(values - batch.baseline).reshape(len(here), -1, len(batch.examples))
        for row, own in zip(here, found, strict=True):
            stored = effects[variant[row], : len(own), example[row]]
            gaps[row, : len(own)] = own[:, batch.examples.index(example[row])] - stored
        return []

    with exact.borrowed():
        # This names the means that variants will need.
        exact.context.prepare(seqs, len(sweep.prompts)).compile(flattened(sweep.variants.cover))
        points = points_of(exact.arch, [*sweep.held, *sweep.variants.cover])
        sliced = unembeds_in_slices(exact.context, sweep)
        limits = sweep_limits(exact.hooked, seqs, points, exact.budget, 0, sliced)
        list(in_batches(groups, limits, exact.may_pad, compare))
    return Errors.of(gaps, weights)


def amplifies_rounding(call: Call) -> bool:
    """Whether float32's own rounding grows, in this model, to a size that an effect might have."""
    hooked = call.hooked
    with call.borrowed(), torch.no_grad(), Changes() as changes:
        measured, key = hooked.capabilities.rounding, hooked.dtype
        if key not in measured:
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
                moved = float(((one - other).norm(dim=-1) / one.norm(dim=-1)).nan_to_num().median())
            measured[key] = moved
        return measured[key] > _SENSITIVE


def moved_by_rounding(call: Call, run: Callable[[], Array], draws: int) -> float:
    """A floor for the values that `run` gives. Call it while the model is borrowed."""
    first, hooked = run(), call.hooked
    # Only the same prompts, edits and weights give the very same values.
    floors, key = hooked.capabilities.rounding, (hash(first.tobytes()), draws)
    if key not in floors or not first.any():
        with Changes() as changes:
            changes.set(hooked.known, "room", 0)
            perturb_embeddings(changes, hooked)
            moved = np.stack([run() - first for _ in range(draws)])
        floors[key] = _WORST_OVER_DRAWN * _largest(moved)
    return floors[key]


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
