"""`measure`: checks some sweeps, runs them as jobs, and gathers their values."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from causal import statistics
from causal.data.batches import by_example, cut, in_batches, joined
from causal.data.prompts import Prompts
from causal.data.sequences import Array, Ints, TokenSequence, targets_of
from causal.engine.advice import warn_if_partly_read, warn_of_ineffective_edits
from causal.engine.batch import to_numpy
from causal.engine.budget import Limits, require_room, sweep_limits
from causal.engine.call import Call
from causal.engine.checkpoints import identity_v1
from causal.engine.checkpoints.folder import Identity, Record
from causal.engine.fast.differences import Differences, baseline_bytes
from causal.engine.generated import measure_generated
from causal.engine.jobs import Job
from causal.engine.noise_floor import (
    Errors,
    amplifies_rounding,
    errors_against,
    least_floor,
    own_rounding,
)
from causal.engine.options import Estimate
from causal.engine.precision import pays_for
from causal.engine.runner import run_jobs
from causal.engine.self_check import choose_strategy, points_of
from causal.engine.sweep_table import SweepTable
from causal.engine.variant_batch import (
    PLAIN,
    Strategy,
    VariantBatch,
    VariantValues,
    unembeds_in_slices,
)
from causal.engine.variants import Listed, Measured, Sweep, flattened
from causal.hooks.edits import EditsLike, as_edits
from causal.metrics import Generated, MetricLike, choose_metric
from causal.verbs import DryRun

# Values stay on the device this long, as fetching them makes the host wait for it.
_SECONDS_BETWEEN_FETCHES = 0.5


def measure(call: Call, *sweeps: Sweep) -> list[Measured]:
    first, variants = sweeps[0], sum(len(sweep.variants) for sweep in sweeps)
    if isinstance(first.metric, Generated):
        return measure_generated(call, sweeps, first.metric)
    call, examples = call.sharing_rows(), len(first.prompts)
    way_out = "Sweep fewer axes with by=, a part of the site, or a slice of the examples at a time."
    what = f"{variants:,} variants x {examples:,} examples"
    require_room(variants * examples, what, way_out)
    with call.borrowed():
        jobs = [SweepJob(call, sweep) for sweep in sweeps]
        numbers = variants * jobs[0].scored.size
        require_room(numbers, f"{what}, token by token,", way_out)
        ineffective = first.advise and jobs[0].advise()
        if call.dry_run:
            seconds, result = sum(job.seconds() for job in jobs), 8 * numbers
            peak = max(job.size.peak for job in jobs) + result
            raise DryRun(
                Estimate(variants, examples, peak, result, seconds, jobs[0].strategy.engine)
            )
    tables = [SweepTable(len(job.sweep.variants), job.scored) for job in jobs]
    run_jobs(call, jobs, lambda record: tables[int(record["job"])].fill(record), identity_of(jobs))
    effects = [table.edited - table.unedited["baseline"] for table in tables]
    errors = [job.errors(own) for job, own in zip(jobs, effects, strict=True)]
    if call.half is not None and any(map(_is_too_coarse, errors, effects)):
        exact = call.stage("float32").replace(half=None)
        return measure(exact, replace(first, advise=first.advise and not ineffective), *sweeps[1:])
    # In half precision a result warns of its rounding noise instead.
    if first.advise and first.variants.cover and not call.in_half and not ineffective:
        tables[0].warn_if_flat()
    results = [t.measured(job.sweep, job.info()) for t, job in zip(tables, jobs, strict=True)]
    # A method sets its sweeps' values against each other, so they share a floor.
    floor = max(map(SweepJob.noise_floor, jobs, errors, effects))
    for job, measured in zip(jobs, results, strict=True):
        measured.info["noise_floor"], measured.tokens = floor, job.target_tokens()
    return results


def _is_too_coarse(errors: Errors | None, effects: Array) -> bool:
    return errors is not None and errors.exceed_bound(statistics.mean(effects))


def baseline_of(
    call: Call,
    prompts: Prompts,
    metric: MetricLike,
    edits: EditsLike = (),
    advise: bool = True,
    per_token: bool = False,
) -> Measured:
    """Just the metric under some edits."""
    sweep = Sweep(prompts, Listed([]), metric, as_edits(edits), advise=advise, per_token=per_token)
    # With no variants there is nothing to skip, but the samples of a prompt share it.
    call = call if isinstance(metric, Generated) else call.sharing_rows().replace(engine="plain")
    return measure(call, sweep)[0]


class SweepJob(Job):
    """Its steps are the variants. Make it while the model is borrowed."""

    def __init__(self, call: Call, sweep: Sweep) -> None:
        self.call, self.sweep, self.steps = call, sweep, max(1, len(sweep.variants))
        self.metric = choose_metric(
            sweep.metric, sweep.prompts, call.encoder, sweep.per_token, True
        )
        self.seqs = self.metric.sequences(call.encoder, sweep.prompts, sweep.targets)
        if self.metric.on_text:
            for twins in dict.fromkeys(filter(None, (sweep.source, sweep.clean))):
                call.encoder.text_sequences(sweep.prompts, twins)  # They must be as long.
        self.tokens = sum(sum(seq.lengths) for seq in self.seqs)
        # Bad sites and spans are refused now, whichever batch they are in.
        edits = [*sweep.held, *flattened(sweep.variants.cover)]
        call.context.prepare(self.seqs, len(sweep.prompts)).compile([*edits, *self.metric.checks])

    @cached_property
    def scored(self) -> Array:
        """`[(target,) example]`: where the metric has a value."""
        whole = np.ones(len(self.sweep.prompts), bool)
        return targets_of(self.seqs) >= 0 if self.metric.per_token else whole

    def target_tokens(self) -> Array | None:
        """`[target, example]`, as text."""
        if not self.metric.per_token:
            return None
        encoder, tokens = self.call.encoder, np.full(self.scored.shape, "", object)
        for seq in (seq for seq in self.seqs if not seq.foil_only):
            ids = seq.inputs[0].ids[: seq.scores_text] + seq.answer
            if encoder.predicts_tokens:
                tokens[: len(ids), seq.example] = encoder.show(ids, target=True)
            else:
                tokens[: len(ids), seq.example] = encoder.outputs(ids)
        return tokens

    @cached_property
    def size(self) -> Limits:
        points = points_of(self.call.arch, [*self.sweep.held, *self.sweep.variants.cover])
        kept = baseline_bytes(self.call.hooked) * self._multiplies_differences
        sliced = unembeds_in_slices(self.call.context, self.sweep)
        return sweep_limits(self.call.hooked, self.seqs, points, self.call.budget, kept, sliced)

    @property
    def _multiplies_differences(self) -> bool:
        return self.call.half is not None and pays_for(len(self.sweep.variants))

    @cached_property
    def strategy(self) -> Strategy:
        strategy = choose_strategy(self.call, self.sweep, self.metric, self.seqs, self.size.rows)
        return replace(strategy, packed=False) if self._multiplies_differences else strategy

    def advise(self) -> bool:
        """Whether an edit can have no effect."""
        warn_if_partly_read(self.metric, self.seqs, self.sweep.prompt_only)
        run = self.call.context.prepare(self.seqs, len(self.sweep.prompts), lenient=True)
        return warn_of_ineffective_edits(run, self.sweep, self.metric)

    def steps_of(self, record: Record) -> Ints:
        return record["variants"] if len(self.sweep.variants) else np.arange(1)

    def run(self, seqs: Sequence[TokenSequence], steps: Ints) -> Iterator[Record]:
        call, left = self.call, steps[: len(self.sweep.variants)]
        with (
            torch.no_grad(),
            call.hooked.batching(self.size.rows),
            self.strategy.applied(call, self.size),
        ):
            differences, copies = None, call.half_weights if self.size.reorder else None
            if call.half is not None and self._multiplies_differences and len(left):
                differences = Differences(call.hooked, seqs, call.half, copies)
            arguments = (self.sweep, self.metric, seqs, self.strategy, self.size, differences)
            batch = VariantBatch(call.context, *arguments)
            parts, count, last = list[VariantValues](), 0, time.monotonic()
            for part in batch.variants(left.tolist()):
                parts.append(part)
                count += len(part.values)
                if count < len(left) and time.monotonic() - last > _SECONDS_BETWEEN_FETCHES:
                    yield self._record(batch, left[:count], parts)
                    left, parts, count, last = left[count:], [], 0, time.monotonic()
            yield self._record(batch, left, parts)

    def _record(self, batch: VariantBatch, variants: Ints, parts: list[VariantValues]) -> Record:
        nothing = np.empty((0, len(batch.examples)), bool)
        absent = np.full(batch.baseline.shape, np.nan)
        return {
            "variants": variants,
            "examples": np.array(batch.examples),
            "values": to_numpy(torch.cat([batch.baseline[None][:0], *(p.values for p in parts)])),
            "present": np.concatenate([nothing, *(part.present for part in parts)]),
            "baseline": to_numpy(batch.baseline),
            "source": absent if batch.source is None else to_numpy(batch.source),
            "noise": absent if batch.noise is None else to_numpy(batch.noise),
            "fast": np.array(self.strategy != PLAIN),
            "runner": np.array(self.strategy.runner),
        }

    def errors(self, effects: Array) -> Errors | None:
        """Of a few cells, against float32. `None` if the model cannot run in that."""
        call = self.call
        # A checkpoint may have been begun on a device that multiplies differences.
        resumed = call.precision == "mixed" and call.checkpoint is not None
        if not (len(effects) and (call.in_half or resumed or self._multiplies_differences)):
            return Errors()
        if (exact := call.in_float32()) is None:
            return None
        with call.borrowed():
            strategy = self.strategy
        return errors_against(exact, self.sweep, self.metric, self.seqs, strategy, effects)

    def noise_floor(self, errors: Errors | None, effects: Array) -> float:
        call, floor = self.call, 0.0 if errors is None else errors.floor
        if self._multiplies_differences:
            floor = max(floor, least_floor(call, effects))
        if len(self.sweep.variants) and (errors is None or amplifies_rounding(call)):
            with call.borrowed():
                floor = max(
                    floor, own_rounding(call, self.sweep, self.metric, self.seqs, self.size)
                )
        return floor

    def info(self) -> dict[str, Any]:
        return self.call.info(self.sweep.prompts, self.seqs, self.sweep.held) | {
            "metric": self.metric.name
        }

    @torch.no_grad()
    def confirms(self, records: Sequence[Record]) -> bool:
        """Whether the strongest cell of some stored records is what a run gives now."""
        changes = (np.nan_to_num(abs(r["values"] - r["baseline"])) for r in records)
        largest = (change.max(1) if change.ndim > 2 else change for change in changes)
        effects = [own * r["present"] for own, r in zip(largest, records, strict=True)]
        if not any(effect.size for effect in effects):
            return True
        record, effect = max(zip(records, effects, strict=True), key=lambda p: p[1].max(initial=-1))
        row, column = np.unravel_index(effect.argmax(), effect.shape)
        seqs = [seq for seq in self.seqs if seq.example == record["examples"][column]]
        batch = VariantBatch(self.call.context, self.sweep, self.metric, seqs, PLAIN, self.size)
        (edited,) = batch.variants([int(record["variants"][row])])
        now = to_numpy(torch.stack([batch.baseline, edited.values[0]]))[..., 0]
        stored = np.array([record["baseline"][..., column], record["values"][row, ..., column]])
        stored = stored[tuple(map(slice, now.shape))]
        rounding = 10 * self.call.hooked.capabilities.slack * max(1, np.nanmax(abs(stored)))
        return np.allclose(now, stored, rtol=0, atol=0.02 * effect.max() + rounding, equal_nan=True)

    def seconds(self) -> float:
        """The time for the whole job, scaled up from some variants of a typical batch."""
        groups, count = by_example(self.seqs), len(self.sweep.variants)
        small = cut(groups, min(self.size.tokens, 128), self.call.may_pad)
        groups, times = [groups[i] for i in small[len(small) // 2]], []
        sample = np.unique(np.linspace(0, count - 1, min(count, 40)).astype(np.int64))
        # The first run pays for the self-check and the packing; the second is the baseline alone.
        for steps in (sample[:1], sample[:0], sample):
            start = time.perf_counter()
            run = partial(lambda steps, batch: self.run(joined(groups, batch), steps), steps)
            list(in_batches(groups, self.size, self.call.may_pad, run))
            times.append(time.perf_counter() - start)
        per_batch = times[1] + max(0, times[2] - times[1]) * count / max(1, len(sample))
        return per_batch * self.tokens / sum(sum(seq.lengths) for g in groups for seq in g)


def identity_of(jobs: Sequence[SweepJob]) -> Identity:
    call, first = jobs[0].call, jobs[0]

    def aspects(held: Sequence[object]) -> dict[str, object]:
        return {
            "data set": [(j.seqs, j.sweep.source, j.sweep.clean, j.metric.data) for j in jobs],
            "metric": [job.metric.key for job in jobs],
            "site or edit": [
                (h, j.sweep.variants.identity) for h, j in zip(held, jobs, strict=True)
            ],
        }

    def confirm(records: list[Record]) -> bool:
        stored = [record for record in records if "values" in record]
        return all(job.confirms([r for r in stored if r["job"] == n]) for n, job in enumerate(jobs))

    def of_a_trace() -> tuple[dict[str, object], Sequence[object]]:
        stack = (first.sweep.held, *call.edit_stack)
        held, *outer = (identity_v1.for_each_draw(call.hooked, first.seqs, e) for e in stack)
        return aspects([held]), outer

    traces = first.seqs[0].origin is not None and len(jobs) == 1
    return Identity(
        call, aspects([j.sweep.held for j in jobs]), confirm, of_a_trace if traces else None
    )
