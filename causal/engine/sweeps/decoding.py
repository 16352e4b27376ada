"""`DecodingJob`: continues a sweep's prompts under each of its variants.

A *variant* is one list of edits, the *baseline* is the run with none of them, and *held* edits are
in both. The *source* is a second set of prompts, which are continued unedited. The variants'
*cover* is a few edits that between them touch all that any variant does. A job yields *records*,
which are dicts of arrays. A model is *borrowed* while a call has it locked and in eval mode.

A `Decoder` generates text for a batch. It compiles edits into *actions*, or hook functions, through
`run`, which has room for the new tokens, and `prompt_run`, which has the prompts alone. A `Freeze`
edit pins an activation to the baseline's, and a `Relay` takes its values from an extra run.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from causal.data.sequences import TokenSequence
from causal.engine.budget import Limits, decoding_limits
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Identity, Record
from causal.engine.checkpoints.migrations import pairing_mark
from causal.engine.jobs.job import Job
from causal.engine.sweeps.self_check import choose_strategy
from causal.engine.sweeps.variant_batch import (
    PLAIN,
    CompiledVariant,
    Strategy,
    compile_variant,
    recorders_for_freezing,
)
from causal.engine.sweeps.variants import Sweep, flattened
from causal.hooks.decoding.decoder import Decoder
from causal.hooks.decoding.decoding_loop import Decoded
from causal.hooks.decoding.options import DecodingOptions
from causal.metrics import Metric
from causal.support.arrays import Ints

# A batch of examples leaves room for so many of their variants to be decoded together.
_VARIANTS_TOGETHER = 32


class DecodingJob(Job):
    """A job whose steps are the variants, then the baseline, and then the source if there is one.

    Make it while the model is borrowed. Its records hold the fields of `Decoded` as
    `[step, example, sample, ...]`, and a mask `present` of where a step's edits select anything.

    Attributes:
        compares: Whether to measure each variant's KL divergence from the baseline's model.
        source_seqs: The sweep's source prompts, ready to be continued.
    """

    def __init__(
        self, call: Call, sweep: Sweep, options: DecodingOptions, compares: bool = False
    ) -> None:
        self.call = call
        self.sweep = sweep
        self.options = options
        self.compares = compares
        self.baseline_step = len(sweep.variants)
        self.steps = self.baseline_step + 1
        self.seqs = options.prompts(call.hooked, sweep.prompts)
        # Bad sites and spans are refused now, whichever batch they are in.
        decoder = Decoder(
            call.context, self.seqs, len(sweep.prompts), options, sweep.held, lenient=False
        )
        cover_actions = decoder.compile(flattened(sweep.variants.cover))
        if options.compile and call.options.executor is not None:
            decoder.can_compile([cover_actions])  # A worker's warning might not reach the user.
        self.source_seqs: list[TokenSequence] = []
        if sweep.source is not None:
            self.steps += 1
            source_run = decoder.prompt_run.source_run(sweep.source, sweep.source_model)
            # This adds any start tokens of a decoder, and refuses a source that is too long.
            # With `unrun=0`, even the last new token must fit in the context.
            self.source_seqs = options.started(call.hooked, source_run.seqs, unrun=0)

    @cached_property
    def _decoding_limits(self) -> Limits:
        """The limits on one call of the decoder, whose `rows` are whole sequences."""
        # A blank token stands in for each token that may be generated.
        full_seqs = self.options.at_full_length(self.seqs, self.call.model.encoder.blank)
        return decoding_limits(self.call.hooked, full_seqs, self.call.budget)

    @property
    def _rows_per_variant(self) -> int:
        """The sequences that one variant of one example takes.

        There is one for each of its `options.n` samples, and KL adds an unedited copy of each.
        """
        return 2 * self.options.n if self.compares else self.options.n

    @cached_property
    def size(self) -> Limits:
        """A batch of examples leaves room for all their variants, or a fair number of them."""
        rows_per_example = min(self.steps, _VARIANTS_TOGETHER) * self._rows_per_variant
        n_examples = max(1, self._decoding_limits.rows // rows_per_example)
        return replace(self._decoding_limits, tokens=n_examples * self._longest_prompt)

    @property
    def _longest_prompt(self) -> int:
        return max(sum(seq.lengths) for seq in self.seqs)

    @cached_property
    def strategy(self) -> Strategy:
        """The quickest runner and kernels that agree with plain forward passes on this model.

        The *self-check* chooses them. Decoding uses only the kernels, which whole passes confirm.
        """
        sweep = self.sweep
        # A compiled step has kernels of its own, and must read the weights and not copies of them.
        if not len(sweep.variants) or self.options.compile:
            return PLAIN
        strategy = choose_strategy(
            self.call,
            sweep.prompts,
            self.seqs,
            Metric("kl"),
            varied=sweep.variants.cover,
            held=sweep.held,
        )
        # The chunks of recurrent layers are fitted to the prompts only in whole passes.
        return replace(strategy, fits_chunks=False)

    @property
    def _shares_rows(self) -> bool:
        """Whether the decoder may run a token just once where several texts have it alike."""
        return self.call.options.engine != "plain"

    def prepare(self) -> None:
        _ = self.size, self.strategy

    def steps_of(self, record: Record) -> Ints:
        return record["steps"]

    def run(self, seqs: Sequence[TokenSequence], steps: Ints) -> Iterator[Record]:
        """Decodes one batch: first its source, and then as many variants together as fit."""
        examples = np.array([seq.example for seq in seqs])
        # The steps are in order, so the source's is the last if it is among them.
        if steps[-1] > self.baseline_step:
            decoded = self._decode_source(examples)
            present = np.ones((1, len(seqs)), bool)
            yield {"steps": steps[-1:], "examples": examples, "present": present, **vars(decoded)}
            steps = steps[:-1]
            if not len(steps):
                return

        sweep = self.sweep
        limits = self._decoding_limits
        decoder = Decoder(self.call.context, seqs, len(sweep.prompts), self.options, sweep.held)
        self._record_sources_and_baseline(decoder)
        steps_together = max(1, limits.rows // (len(seqs) * self._rows_per_variant))
        for part in np.array_split(steps, math.ceil(len(steps) / steps_together)):
            with torch.no_grad(), self.strategy.applied(self.call, limits):
                variants = [self._prepare_variant(decoder, step) for step in part.tolist()]
                actions = [variant.actions for variant in variants]
                decoded = decoder.decode(actions, limits, self.compares, self._shares_rows)
            present = np.stack([variant.present for variant in variants])
            yield {"steps": part, "examples": examples, "present": present, **vars(decoded)}

    @torch.no_grad()
    def _record_sources_and_baseline(self, decoder: Decoder) -> None:
        """Runs each source once for all variants, and the baseline once if a `Freeze` needs it."""
        cover = list(flattened(self.sweep.variants.cover))
        decoder.run.expect(cover)  # This notes the activations that patches will take.
        decoder.run.prefetch()  # This makes the runs that record them.
        recorders = recorders_for_freezing(decoder.prompt_run.resolver, cover)
        decoder.prompt_run.baseline = recorders
        if recorders:
            decoder.hooked.run(decoder.seqs, [*decoder.held, *recorders.values()])

    def _prepare_variant(self, decoder: Decoder, step: int) -> CompiledVariant:
        """Compiles a step's edits, and makes the run that any `Relay` takes its values from."""
        edits = self.sweep.variants[step] if step < self.baseline_step else ()
        variant = compile_variant(decoder.compile, edits, len(decoder.seqs))
        if variant.relay_run:
            decoder.run.prefetch()
            decoder.hooked.run(decoder.seqs, [*decoder.held, *variant.relay_run])
        return replace(variant, relay_run=())  # Its actions need not outlive it.

    def _decode_source(self, examples: Ints) -> Decoded:
        """Continues these examples' source prompts, unedited, on the model that they are for."""
        context = self.call.context
        other_model = self.sweep.source_model
        borrowed = (
            nullcontext(context) if other_model is None else context.borrowing(other_model._hooked)
        )
        with torch.no_grad(), borrowed as source_context:
            seqs = [self.source_seqs[example] for example in examples.tolist()]
            decoder = Decoder(source_context, seqs, len(self.sweep.prompts), self.options)
            # This refuses a source that lacks a named span which a `model.edit` block edits.
            decoder.prompt_run.require_spans()
            return decoder.decode([()], self._decoding_limits, shares=self._shares_rows)

    def seconds(self) -> float:
        """Estimates the time for the whole job, from some variants on its first batch."""
        seqs = self.seqs[: max(1, self.size.tokens // self._longest_prompt)]
        steps = np.unique(np.linspace(0, self.baseline_step, _VARIANTS_TOGETHER).astype(np.int64))
        _ = self.strategy  # The self-check is paid only once, so it is not timed.
        if self.options.compile:  # Nor is compiling.
            list(self.run(seqs, steps))
        start = time.perf_counter()
        list(self.run(seqs, steps))
        seconds_per_text = (time.perf_counter() - start) / (len(steps) * len(seqs))
        return seconds_per_text * self.steps * len(self.seqs)


def identity_of(jobs: Sequence[DecodingJob]) -> Identity:
    """Returns all that decides the texts. The *judge*, which scores them, is left out."""
    aspects: dict[str, object] = {
        "data set": [(job.seqs, job.sweep.source, job.sweep.source_model) for job in jobs],
        "site or edit": [(job.sweep.held, job.sweep.variants.identity) for job in jobs],
        "option of generation": [(job.options.identity, job.compares) for job in jobs],
    }
    first = jobs[0]
    # `pairing_mark` keeps out checkpoints of releases that paired these prompts' tokens wrongly.
    return Identity(first.call, aspects | pairing_mark(first.call, first.seqs, first.sweep.source))
