"""Checks a finished sweep against float32: its noise floor, and which variants to make again."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from causal import statistics
from causal.data.batches import by_example, in_batches, joined
from causal.data.sequences import Array, Ints
from causal.engine.batch import Batch, to_numpy
from causal.engine.call import Call
from causal.engine.noise_floor import Errors, cells_to_rerun, moved_by_rounding, noise_floor
from causal.engine.sweep_job import SweepJob
from causal.engine.variant_batch import VariantBatch
from causal.engine.variants import flattened

# A sample is from so many examples, those that are moved most.
_EXAMPLES = 4


class RoundingCheck(NamedTuple):
    """The `floor` holds once the variants that are `too_coarse` have been made in float32."""

    floor: float
    too_coarse: Ints


def check_rounding(job: SweepJob, effects: Array) -> RoundingCheck:
    call, too_coarse = job.call, np.arange(0)
    if not len(effects):
        return RoundingCheck(0.0, too_coarse)
    # A checkpoint may have been begun on a device that multiplies differences.
    resumed = call.precision == "mixed" and call.checkpoint is not None
    errors: Errors | None = Errors.none()
    if call.in_half or resumed or job.rounds:
        sample = _compared_with_float32(job, effects)
        errors = None if sample is None else sample.errors
        if sample is not None and call.half is not None:
            too_coarse = sample.too_coarse()
    rounded = effects if job.rounds else None
    if len(too_coarse) == len(effects):
        errors, rounded = Errors.none(), None
    floor = noise_floor(call, errors, rounded, partial(_own_rounding, job))
    return RoundingCheck(floor, too_coarse)


class CellSample:
    """A few of a sweep's `effects[variant, (target,) example]`, to be run again in float32."""

    def __init__(self, effects: Array) -> None:
        self._means = statistics.mean(effects)
        self._effects = effects = effects.reshape(len(effects), -1, effects.shape[-1])
        self._sizes = np.fmax.reduce(np.where(np.isfinite(effects), abs(effects), np.nan), 1)
        moved_most = np.argsort(-np.nansum(self._sizes, 0), kind="stable")[:_EXAMPLES]
        cells, weights = cells_to_rerun(self._sizes[:, moved_most].ravel())
        self.variants, self.examples = cells // len(moved_most), moved_most[cells % len(moved_most)]
        gaps = np.zeros((len(cells), effects.shape[1]))
        self.errors = Errors(gaps, weights) if len(cells) else Errors.none()

    def compare_with(self, batch: VariantBatch) -> None:
        """Fills in the `errors` of the cells of an exact batch's examples."""
        here = np.flatnonzero(np.isin(self.examples, batch.examples))
        variants, examples = self.variants[here], self.examples[here]
        only = examples[:, None] == batch.run.resolver.examples
        values = torch.cat([part.values for part in batch.variants(variants.tolist(), only)])
        found = to_numpy(values - batch.baseline).reshape(len(here), -1, len(batch.examples))
        for cell, variant, example, exact in zip(here, variants, examples, found, strict=True):
            stored = self._effects[variant, : len(exact), example]
            self.errors.gaps[cell, : len(exact)] = exact[:, batch.examples.index(example)] - stored

    def too_coarse(self) -> Ints:
        """The variants to make again in float32, so that the sweep keeps to the error bound.

        The strongest err most, so it is often enough to make some of those again.
        """
        strongest = np.argsort(-np.nansum(self._sizes**2, 1), kind="stable")
        for share in (0, 1 / 8, 1 / 4, 1 / 2):
            again = strongest[: math.ceil(share * len(strongest))]
            mended = np.isin(self.variants, again)
            if not len(mended) or not self.errors.exceed_bound(self._means, mended):
                return again
        return strongest


def _compared_with_float32(job: SweepJob, effects: Array) -> CellSample | None:
    """`None` if the model cannot run in that."""
    if (exact := job.call.in_float32()) is None:
        return None
    if not len((sample := CellSample(effects)).variants):
        return sample
    with job.call.borrowed():
        _ = job.strategy  # It is chosen in the call's own precision.
    with exact.borrowed():
        if (batch := job.exact_batch_at_hand()) is not None:
            with job.size.halving(), job.running(exact, job.size):
                sample.compare_with(batch)
                return sample
        del batch
        job.call.last_batch.clear()
        _compare_in_new_batches(job, exact, sample)
    return sample


def _compare_in_new_batches(job: SweepJob, exact: Call, sample: CellSample) -> None:
    sweep = replace(job.sweep, source=None) if job.sweep.clean is None else job.sweep
    groups = by_example([seq for seq in job.seqs if seq.example in sample.examples])
    # This names the means that variants will need.
    exact.context.prepare(job.seqs, len(sweep.prompts)).compile(flattened(sweep.variants.cover))
    size = job.limits(exact, 0)

    def compare(indices: list[int]) -> list[None]:
        seqs = joined(groups, indices)
        sample.compare_with(
            VariantBatch(exact.context, sweep, job.metric, seqs, job.strategy, size)
        )
        return []

    with job.running(exact, size):
        list(in_batches(groups, size, exact.may_pad, compare))


@torch.no_grad()
def _own_rounding(job: SweepJob) -> float:
    """The floor in the precision that the call computes in. Call it while the model is borrowed."""
    call, sweep, metric = job.call, job.sweep, job.metric
    groups, draws = by_example(job.seqs), int(np.clip(len(sweep.variants) // 8, 2, 4))

    def floor(indices: list[int]) -> list[float]:
        batch = Batch(call.context, joined(groups, indices), len(sweep.prompts), metric, sweep.held)
        batch.compare_with(sweep.clean)

        def values() -> Array:
            found = to_numpy(batch.values(batch.logits()))
            # KL is flat where the runs agree, and its root is the change in log-probabilities.
            return np.sqrt(2 * abs(found)) if metric.needs_reference else found

        return [moved_by_rounding(call, values, draws)]

    return max(in_batches(groups, job.size, call.may_pad, floor))
