"""Sweeps whose outcome is text: runs their jobs, and gathers the texts or a judge's scores.

Workers and checkpoints deal only in tokens. The judge runs in the caller's process, as records
arrive, so another judge can score the texts of the same checkpoint.

A *sweep* continues some prompts under each *variant*, or list of edits. A job's *steps* are its
variants, then the *baseline* with none of them, and then any *source* prompts. A *record* is a dict
of arrays with the outcome of some steps on some examples. A sweep's `held` edits apply in every
variant and in the baseline, and its `advise` says whether the edits are the user's own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from causal.data.prompts import Prompts
from causal.data.sequences import TokenSequence
from causal.engine.budget import require_memory
from causal.engine.call import Call
from causal.engine.call_info import call_info
from causal.engine.checkpoints.folder import Record
from causal.engine.jobs.runner import run_jobs
from causal.engine.options import Estimate
from causal.engine.sweeps.decoding import DecodingJob, identity_of
from causal.engine.sweeps.variants import Measured, Sweep
from causal.engine.verbs import DryRun
from causal.hooks.decoding.decoding_loop import Decoded
from causal.hooks.decoding.options import DecodingOptions
from causal.hooks.runtime.generation_options import LENGTH
from causal.metrics import Generated
from causal.metrics.judging import judged, name_of, try_judge
from causal.results.continuations import texts_of
from causal.results.provenance.json_types import Info
from causal.support import statistics
from causal.support.arrays import Array
from causal.support.errors import CausalError, warn


@dataclass
class Texts(Decoded):
    """A sweep's texts. Its arrays are `[variant, example, sample, ...]`, with the baseline last.

    Attributes:
        present: A mask `[variant, example]` of where a variant selects anything.
    """

    text: Array
    present: Array
    info: Info


def continuations(
    call: Call,
    sweep: Sweep,
    options: Mapping[str, object],
    n: int = 1,
    seed: int = 0,
    compares: bool = False,
    length: int = LENGTH,
) -> Texts:
    """Continues each prompt under each variant. The sweep's metric and source are not used.

    Args:
        options: Those of transformers' `generate`.
        n: The samples of each prompt.
        compares: Whether to measure each variant's KL divergence from the unedited model.
        length: The number of new tokens, if the options give none.
    """
    with call.borrowed():
        decoding = DecodingOptions(call.hooked, options, n, seed, length)
        job = DecodingJob(call, sweep, decoding, compares)
    shape = (job.steps, len(job.seqs), n)
    width = max(map(job.options.new_tokens, job.seqs))  # The most tokens in any text.
    # Each token has two numbers: its id and its log-probability.
    require_memory(2 * width * int(np.prod(shape)), "these texts", "Take fewer cells or examples.")
    texts = Texts.empty(
        shape,
        width,
        text=np.empty(shape, object),
        present=np.zeros((job.steps, len(job.seqs)), bool),
        info=_info(job),
    )

    def keep(record: Record) -> None:
        columns = {**record, "text": _detokenised(job, record)}
        for name in ("ids", "logprobs", "finished", "divergence", "text", "present"):
            # A record's texts may have fewer tokens than `width`, so they fill only the start.
            other_axes = map(np.arange, columns[name].shape[2:])
            place = np.ix_(record["steps"], record["examples"], *other_axes)
            getattr(texts, name)[place] = columns[name]

    _run(call, [job], keep)
    return texts


def measure_generated(call: Call, sweeps: Sequence[Sweep], metric: Generated) -> list[Measured]:
    """Does what `measure` does, for a metric on text. Each value is a mean over the samples."""
    first = sweeps[0]
    if first.per_token:
        raise CausalError("A judge scores a whole text. Drop per_token.")
    try_judge(metric.judge, first.prompts, call.model.encoder.tokenizer is not None)
    with call.borrowed():
        options = DecodingOptions(call.hooked, metric.options, metric.n, metric.seed)
        jobs = [DecodingJob(call, sweep, options) for sweep in sweeps]
    n_texts = sum(job.steps * len(job.seqs) for job in jobs)
    require_memory(
        2 * n_texts, f"{n_texts:,} texts", "Sweep fewer axes with by=, or fewer examples."
    )

    tables = [_ScoreTable(job, metric) for job in jobs]
    _run(call, jobs, lambda record: tables[int(record["job"])].fill(record))
    # `cover` is empty if there are no edits.
    if first.advise and first.variants.cover and not tables[0].any_text_changed:
        warn("No edit changed any text. Make the edits larger, or sample with do_sample=True.")
    return [table.measured() for table in tables]


class _ScoreTable:
    """Collects a judge's scores `[step, example]` for the records of one `DecodingJob`."""

    def __init__(self, job: DecodingJob, metric: Generated) -> None:
        self.job = job
        self.metric = metric
        self.scores = np.full((job.steps, len(job.seqs)), np.nan)
        self.any_text_changed = False
        self._first_text_hashes: dict[int, int] = {}

    def fill(self, record: Record) -> None:
        """Judges a record's texts, wherever the variant selects anything."""
        present = record["present"]
        if not present.any():
            return
        rows, columns = np.nonzero(present)
        steps = record["steps"][rows]
        examples = record["examples"][columns]
        texts = _detokenised(self.job, record)[present]  # [pair of step and example, sample]
        prompts = self.job.sweep.prompts
        scores = judged(self.metric.judge, [*texts.flat], prompts, examples.repeat(self.metric.n))
        self.scores[steps, examples] = statistics.mean(scores.reshape(texts.shape))

        # An edit changed a text if any two runs of one example differ. The source does not count.
        for step, example, samples in zip(steps, examples.tolist(), texts, strict=True):
            if step <= self.job.baseline_step and not self.any_text_changed:
                text_hash = hash(str(samples.tolist()))
                first_hash = self._first_text_hashes.setdefault(example, text_hash)
                self.any_text_changed = text_hash != first_hash

    def measured(self) -> Measured:
        job = self.job
        return Measured(
            edited=self.scores[: job.baseline_step],
            baseline=self.scores[job.baseline_step],
            source=None if job.sweep.source is None else self.scores[-1],
            info=_info(job) | {"metric": name_of(self.metric.judge)},
        )


def at_full_length(call: Call, prompts: Prompts, metric: Generated) -> list[TokenSequence]:
    """Returns the prompts, with a stand-in for each token that may be generated."""
    options = DecodingOptions(call.hooked, metric.options, metric.n, metric.seed)
    return options.at_full_length(options.prompts(call.hooked, prompts), call.model.encoder.blank)


def _run(call: Call, jobs: Sequence[DecodingJob], consume: Callable[[Record], object]) -> None:
    """Runs the jobs, or on a dry run raises `DryRun` with an estimate."""
    if call.options.dry_run:
        with call.borrowed():
            seconds = sum(job.seconds() for job in jobs)
            peak = max(job.size.peak for job in jobs)  # It is the expected memory, in bytes.
        n_variants = sum(len(job.sweep.variants) for job in jobs)
        n_examples = len(jobs[0].seqs)
        result_bytes = 8 * n_variants * n_examples  # Each value is a float64.
        memory = peak + result_bytes
        raise DryRun(Estimate(n_variants, n_examples, memory, result_bytes, seconds, _engine(call)))
    run_jobs(call, jobs, consume, identity_of(jobs), unit="text")


def _detokenised(job: DecodingJob, record: Record) -> Array:
    """Returns a record's texts, `[step, example, sample]`."""
    ids = record["ids"]
    n_steps, n_examples, n_samples, _ = ids.shape
    # The source's step comes after the baseline's, and has a record to itself.
    is_source = record["steps"][0] > job.baseline_step
    seqs = job.source_seqs if is_source else job.seqs
    of_one_step = [seqs[example] for example in record["examples"].repeat(n_samples).tolist()]
    prompt_of_row = of_one_step * n_steps
    rows = ids.reshape(len(prompt_of_row), -1)
    texts = texts_of(job.call.model.encoder, prompt_of_row, rows, job.options.skip_special_tokens)
    return texts.reshape(n_steps, n_examples, n_samples)


def _engine(call: Call) -> str:
    return "plain" if call.options.engine == "plain" else "fast"


def _info(job: DecodingJob) -> Info:
    """Returns what a result records about the call, with the settings of generation."""
    options = job.options
    generation = options.settings | {"n": options.n, "seed": options.seed}
    if not options.skip_special_tokens:
        generation["skip_special_tokens"] = False
    if options.compile:
        generation["compile"] = True
    return call_info(job.call, job.sweep.prompts, job.seqs, job.sweep.held) | {
        "engine": _engine(job.call),
        "runner": "decoder",
        "generation": generation,
    }
