"""Checks a finished sweep against float32: finds its noise floor, and the variants to run again.

A sample of cells, each one variant on one example, is run with exact products. If the sample shows
that the difference form may have broken the error bound, the strongest variants are chosen to be
run again, as they err the most.

A *variant* is one list of edits, and its *effect* is the change of the metric from the *baseline*
run. A metric per token has an effect on each *target* token. The *difference form* multiplies a
variant's difference from the baseline in half precision. The *noise floor* is how far rounding may
have moved an effect. A model is *borrowed* while a call has it locked and in eval mode.

`Errors` holds a sample's gaps from float32. `error_bound` is the rms error that the difference form
must stay under, and the true error is taken to be at most `SAMPLE_MARGIN` times a sample's. A job's
*strategy* is its runner and kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from causal.data.batches import by_example, in_batches, sequences_in
from causal.engine.batch import Batch, to_numpy
from causal.engine.call import Call
from causal.engine.sweeps.noise_floor import (
    SAMPLE_MARGIN,
    Errors,
    cells_at_ranks,
    cells_to_rerun,
    error_bound,
    moved_by_rounding,
    noise_floor,
)
from causal.engine.sweeps.sweep_job import SweepJob
from causal.engine.sweeps.variant_batch import VariantBatch
from causal.support import statistics
from causal.support.arrays import Array, Ints

# A sample is drawn from so many examples: those that the variants move most.
_SAMPLED_EXAMPLES = 4
# A second sample has so many cells, at evenly spaced ranks.
_CONFIRMING_CELLS = 32
# These shares of the strongest variants are considered for a rerun, before all of them are.
_RERUN_SHARES = (0, 1 / 8, 1 / 4, 1 / 2)
# A first sample needs no second if its rms error is this many times under the bound.
_CLEAR_MARGIN = 5

# A sampler gets the sizes of cells' effects, and returns some cells and their weights. A weight is
# the number of cells that a sampled one stands for.
Sampler = Callable[[Array], tuple[Ints, Ints]]


class RoundingCheck(NamedTuple):
    """The noise `floor` holds once the variants that are `too_coarse` have been run in float32."""

    floor: float
    too_coarse: Ints


def check_rounding(job: SweepJob, effects: Array, rounded: bool) -> RoundingCheck:
    """Returns the noise floor of a sweep's `effects`, and the variants that must be run again.

    Args:
        effects: `[variant, (target,) example]`.
        rounded: Whether the difference form made any, here or before a checkpoint was resumed.
    """
    call = job.call
    too_coarse = np.arange(0)
    if not len(effects):
        return RoundingCheck(0.0, too_coarse)

    errors: Errors | None
    if not rounded and not call.precision.in_half:  # Nothing was computed in half precision.
        errors = Errors.none()
    elif (exact_call := call.in_float32()) is None:  # The model cannot run in float32.
        errors = None
    else:
        # This sampler takes cells of all sizes of effect, with more among the strongest.
        samples = [CellSample(effects, cells_to_rerun)]
        _measure_errors(job, exact_call, samples[0])
        if rounded:
            too_coarse, more_samples = _variants_to_rerun(job, exact_call, effects, samples[0])
            samples += more_samples
        errors = Errors(np.concatenate([sample.errors.gaps.ravel() for sample in samples]))

    if len(too_coarse) == len(effects):  # Every effect will be exact.
        errors = Errors.none()
        rounded = False
    rounded_effects = effects if rounded else None
    # The last argument is called only where float32 is no standard to compare with.
    floor = noise_floor(call, errors, rounded_effects, partial(_floor_by_perturbation, job))
    return RoundingCheck(floor, too_coarse)


def _variants_to_rerun(
    job: SweepJob, exact_call: Call, effects: Array, first: CellSample
) -> tuple[Ints, list[CellSample]]:
    """Returns the variants to run again to keep the error bound, and the further samples taken.

    The strongest variants err most, so it is often enough to run some of those again. The `first`
    sample has few cells of the other variants, so a new sample of those must confirm the choice.
    """
    bound = error_bound(statistics.mean(effects))
    strengths = np.nansum(_effect_sizes(effects) ** 2, 1)
    strongest_first = np.argsort(-strengths, kind="stable")
    samples: list[CellSample] = []
    if _CLEAR_MARGIN * first.errors.rms() <= bound:
        return strongest_first[:0], samples
    for share in _RERUN_SHARES:
        rerun = strongest_first[: math.ceil(share * len(strongest_first))]
        # The cells in the mask `mended` count as exact.
        if SAMPLE_MARGIN * first.errors.rms(mended=np.isin(first.variants, rerun)) <= bound:
            of_the_rest = CellSample(effects, _evenly_spaced_cells, without=rerun)
            _measure_errors(job, exact_call, of_the_rest)
            samples.append(of_the_rest)
            # The rerun variants will be exact, so the rms over all variants is this much smaller.
            if SAMPLE_MARGIN * of_the_rest.errors.rms() * math.sqrt(1 - share) <= bound:
                return rerun, samples
    return strongest_first, samples


def _with_target_axis(effects: Array) -> Array:
    """Returns `[variant, target, example]`, with one target if the metric is not per token."""
    return effects.reshape(len(effects), -1, effects.shape[-1])


def _effect_sizes(effects: Array) -> Array:
    """Returns `[variant, example]`: the largest finite effect on any target, or else NaN."""
    effects = _with_target_axis(effects)
    sizes: Array = np.fmax.reduce(np.where(np.isfinite(effects), abs(effects), np.nan), 1)
    return sizes


def _evenly_spaced_cells(sizes: Array) -> tuple[Ints, Ints]:
    """A `Sampler` that takes cells at evenly spaced ranks."""
    count = np.isfinite(sizes).sum()
    return cells_at_ranks(sizes, np.arange(_CONFIRMING_CELLS) * count // _CONFIRMING_CELLS)


class CellSample:
    """A few of a sweep's `effects[variant, (target,) example]`, to be run again in float32.

    It has no cell of the variants `without`.

    Attributes:
        variants: The variant of each sampled cell.
        examples: The example of each sampled cell.
        errors: Their gaps `[cell, target]` from float32, which `compare_with` fills in.
    """

    def __init__(self, effects: Array, sampler: Sampler, without: Ints | None = None) -> None:
        self._effects = _with_target_axis(effects)
        sizes = _effect_sizes(effects)
        if without is not None:
            sizes[without] = np.nan
        moved_most = np.argsort(-np.nansum(sizes, 0), kind="stable")[:_SAMPLED_EXAMPLES]
        # The sampler numbers the cells of `[variant, sampled example]` row by row.
        cells, weights = sampler(sizes[:, moved_most].ravel())
        self.variants, columns = np.divmod(cells, len(moved_most))
        self.examples = moved_most[columns]
        n_targets = self._effects.shape[1]
        self.errors = Errors(np.zeros((len(cells), n_targets)), weights)

    def compare_with(self, exact_batch: VariantBatch) -> None:
        """Runs the cells whose examples are in the batch, and fills in their errors."""
        cells = np.flatnonzero(np.isin(self.examples, exact_batch.examples))
        # This mask is `[cell, seq]`. Each cell needs only the sequences of its own example.
        wanted_seqs = self.examples[cells, None] == exact_batch.run.resolver.examples
        parts = exact_batch.variants(self.variants[cells].tolist(), wanted_seqs)
        values = torch.cat([part.values for part in parts])
        exact_effects = _with_target_axis(to_numpy(values - exact_batch.baseline))
        n_targets = exact_effects.shape[1]  # A batch has only its own examples' targets.
        for row, cell in enumerate(cells):
            example = self.examples[cell]
            exact = exact_effects[row, :, exact_batch.examples.index(example)]
            rounded = self._effects[self.variants[cell], :n_targets, example]
            self.errors.gaps[cell, :n_targets] = exact - rounded


def _measure_errors(job: SweepJob, exact_call: Call, sample: CellSample) -> None:
    """Fills in a sample's errors, on the job's cached batch if it has one and memory allows."""
    if not len(sample.variants):
        return
    with job.call.borrowed():
        _ = job.strategy  # It has to be chosen in the call's own precision.

    def compare_in_cached_batch() -> bool:
        batch = job.cached_exact_batch()
        if batch is not None:
            with job.running(exact_call, job.size):
                sample.compare_with(batch)
        return batch is not None

    with exact_call.borrowed():
        # If memory runs out, `try_once` gives `None`, and smaller batches are made below.
        if job.size.try_once(compare_in_cached_batch):
            return
        job.call.cache.last_batch.clear()  # This frees the cached batch, for the new ones.
        _compare_in_new_batches(job, exact_call, sample)


def _compare_in_new_batches(job: SweepJob, exact_call: Call, sample: CellSample) -> None:
    """Fills in a sample's errors from new, exact batches of just its examples."""
    # The metric on the `source` prompts is not needed. But KL compares with the run of `clean`,
    # which may be those prompts.
    sweep = replace(job.sweep, source=None) if job.sweep.clean is None else job.sweep
    groups = by_example([seq for seq in job.seqs if seq.example in sample.examples])
    job.compiled_for(exact_call)  # This tells the new call which mean activations are needed.
    # These limit a batch's size. `kept` is the further bytes that a baseline holds for each token.
    limits = job.limits(exact_call, kept=0)

    def compare(indices: list[int]) -> list[None]:
        seqs = sequences_in(groups, indices)
        batch = VariantBatch(exact_call.context, sweep, job.metric, seqs, job.strategy, limits)
        sample.compare_with(batch)
        return []

    with job.running(exact_call, limits):
        # `in_batches` is lazy, and retries in halves if memory runs out.
        list(in_batches(groups, limits, exact_call.may_pad, compare))


@torch.no_grad()
def _floor_by_perturbation(job: SweepJob) -> float:
    """Returns a floor from baselines that round another way. The model must be borrowed."""
    call = job.call
    sweep = job.sweep
    groups = by_example(job.seqs)
    draws = int(np.clip(len(sweep.variants) // 8, 2, 4))  # A short sweep pays for fewer.

    def floor_of_batch(indices: list[int]) -> list[float]:
        seqs = sequences_in(groups, indices)
        # The `held` edits are those that the baseline shares with every variant.
        batch = Batch(call.context, seqs, len(sweep.prompts), job.metric, sweep.held)
        batch.compare_with(sweep.clean)  # This gives a KL metric its reference run.

        def run_baseline() -> Array:
            values = to_numpy(batch.values(batch.logits()))
            # KL is flat where the runs agree, and its root is the change in log-probabilities.
            return np.sqrt(2 * abs(values)) if job.metric.needs_reference else values

        # This repeats the run `draws` times, with the embeddings off by their last bit.
        return [moved_by_rounding(call, run_baseline, draws)]

    return max(in_batches(groups, job.size, call.may_pad, floor_of_batch))
