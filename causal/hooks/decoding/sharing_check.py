"""Finds how much work the rows of a decoding batch may share on this model, by trying it.

Sharing assumes that a block's arguments have the batch as their first axis, and that its cache can
be reordered. A small batch is decoded with and without sharing, and the results must agree.

A *row* is one text of the batch, and its *variant* is the set of edits that it runs under.
`Sharing()` shares nothing. With `rows`, equal rows go through a block once, and with `prompt` the
unedited start of a prompt does so too. `hooked.verified` remembers the outcome. `attempt` returns
the error that a function raises, in place of its result.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from causal.data.sequences import TokenSequence
from causal.hooks.decoding.decoding_loop import DecodingLoop, Sharing
from causal.hooks.decoding.options import DecodingOptions
from causal.hooks.edits import Apply
from causal.hooks.interventions.compiler import EditCompiler
from causal.hooks.interventions.resolver import SiteResolver
from causal.hooks.runtime.checks.comparison import in_float32_if_able, scramble
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.sites import Site
from causal.support.arrays import Array
from causal.support.ranks import agreed, attempt_together

_TRIAL_LENGTH = 9
_TRIAL_STEPS = 4


def possible_sharing(hooked: HookedModel, options: DecodingOptions, seq: TokenSequence) -> Sharing:
    """Returns the sharing that the model allows for prompts like `seq`. It is tried only once."""
    # The user's hooks, layers that round their inputs and images all expect the whole batch.
    needs_every_row = hooked.user_hooks or hooked.quantised.rounding or seq.media is not None
    uses_cache = options.settings.get("use_cache", True)
    if needs_every_row or not uses_cache or not hooked.arch.causal:
        return Sharing()
    # Only the residual stream is copied back to all rows, and not other state between blocks.
    if any(layer.shares_state for layer in hooked.arch.layers):
        return Sharing()
    if "sharing" not in hooked.verified:
        # Half precision's rounding would hide a fault.
        with hooked.unhooked(), in_float32_if_able(hooked):
            hooked.verified["sharing"] = _most_sharing_that_agrees(hooked)
    sharing: Sharing = hooked.verified["sharing"]
    return sharing


def _most_sharing_that_agrees(hooked: HookedModel) -> Sharing:
    """Returns the most sharing with which the trial gives the same results as without any."""
    expected = attempt_together(partial(_trial, hooked, Sharing()))
    if isinstance(expected, Exception):
        return Sharing()
    tolerance = 5 * torch.finfo(hooked.dtype).eps ** 0.5
    for sharing in (Sharing(rows=True, prompt=True), Sharing(rows=True, prompt=False)):
        actual = attempt_together(partial(_trial, hooked, sharing))
        if isinstance(actual, Exception) or actual.shape != expected.shape:
            continue
        if agreed(np.allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)):
            return sharing
    return Sharing()


def _trial(hooked: HookedModel, sharing: Sharing) -> Array:
    """Decodes two prompts under three variants, and returns the log-probabilities and divergences.

    Groups of rows split in every way: in the prompt, at a layer and by token. One row ends early.
    """
    blank = hooked.encoder.blank  # This is an arbitrary, ordinary token.
    # The prompts are made up, and each `shift` gives other tokens.
    seq = hooked.probe_sequence(_TRIAL_LENGTH, shift=_TRIAL_LENGTH)
    prompt_width = seq.lengths[0]

    def force_tokens(input_ids: Tensor, scores: Tensor) -> Tensor:
        """Gives all rows the same first token, and then different ones."""
        tokens = torch.full((len(scores),), blank, device=scores.device)
        if input_ids.shape[1] > prompt_width:
            tokens += torch.arange(len(scores), device=scores.device) % 3
        return torch.zeros_like(scores).scatter(1, tokens[:, None], 1)

    def end_second_row(input_ids: Tensor, scores: None) -> Tensor:
        return (torch.arange(len(input_ids)) == 1) & (input_ids.shape[1] > prompt_width + 1)

    options = DecodingOptions(
        hooked,
        {
            "max_new_tokens": _TRIAL_STEPS,
            "eos_token_id": None,
            "use_cache": True,
            "logits_processor": [force_tokens],
            "stopping_criteria": [end_second_row],
        },
    )
    seqs = [seq, hooked.probe_sequence(_TRIAL_LENGTH - 1, shift=_TRIAL_LENGTH - 1)]
    if not options.model_may_pad(hooked, seqs):
        seqs = [seq, hooked.probe_sequence(_TRIAL_LENGTH, shift=1)]
    # Edits are compiled for the prompts with a blank in place of each new token. The variants are
    # no edit, a drastic one in the prompt, and a drastic one in the new tokens.
    resolver = SiteResolver(hooked.arch, options.at_full_length(seqs, blank), lenient=True)
    compiler = EditCompiler(resolver, len(seqs))
    in_prompt = Site("resid_pre", len(hooked.arch.layers) // 2, position=-3)
    in_new_tokens = Site("resid_pre", 0, position="generated")
    variants = [
        [],
        compiler.compile([Apply(in_prompt, scramble)]),
        compiler.compile([Apply(in_new_tokens, scramble)]),
    ]
    # There is a row for each prompt and variant, which is the first sample of that prompt.
    prompt, variant = np.indices((len(seqs), len(variants))).reshape(2, -1)
    sample = np.zeros_like(prompt)
    # The `()` says that no edit applies to every row. `compares` measures each row's KL divergence
    # from the unedited model.
    decoded = DecodingLoop(
        hooked, options, seqs, (), variants, prompt, variant, sample, sharing, compares=True
    ).run()
    return np.column_stack([decoded.logprobs, decoded.divergence])
