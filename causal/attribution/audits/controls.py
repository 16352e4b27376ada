"""The tests that run each method on another model, where the right outcome is known.

`explained` holds the prompts, and its *call* holds the model, the user's edits and the options for
running. A method `can_rerun` unless it is scores made earlier, and the `rows` of its result are
each example's scores. A `Shortcut` is a small model whose class is decided by *planted* tokens,
under one of `RULES`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from causal.attribution.audits.audited_methods import AuditedMethod
from causal.attribution.audits.control_models import randomised, randomised_in_place
from causal.attribution.audits.ranks import Scores, rank_correlation, ranks
from causal.attribution.audits.shortcuts import RULES, Shortcut, train_shortcut
from causal.attribution.explained import ExplainedPrompts
from causal.data.prompts import part_of
from causal.engine.call import Call
from causal.hooks.lowlevel.sharding.refusals import has_shards
from causal.model import Model, load, start_call
from causal.support.arrays import Array
from causal.support.errors import CausalWarning
from causal.support.interrupts import guarded
from causal.support.progress import progress_bar

_RANDOMISED_EXAMPLES = 20


def randomisation(
    explained: ExplainedPrompts,
    methods: Sequence[AuditedMethod],
    scores: Scores,
    seed: int,
    notes: list[str],
) -> Array:
    """Returns `[method, example]`: how alike the scores rank once the weights are drawn anew.

    A method that describes the model should then rank otherwise. What was not tried is NaN, and a
    method's failure is added to `notes`.
    """
    call = explained.call
    prompts = explained.prompts
    # The random model is run as the real one was: with its options, its precision and its edits.
    options = {
        "progress": call.options.progress,
        "memory": call.options.memory,
        "precision": call.precision.name,
    }
    correlations = np.full((len(methods), len(prompts)), np.nan)
    with _random_model(call, seed) as random_model:
        random_call = start_call(random_model, **options).with_exact_products()
        random_call = random_call.with_edit_stack(()).under(call.edits)

        for row, method, real_scores in zip(correlations, methods, scores, strict=True):
            if not method.can_rerun:
                continue
            # A callable `source` is a user's function, which may count on getting all the prompts.
            tried = (
                prompts
                if callable(method.source)
                else part_of(prompts, slice(_RANDOMISED_EXAMPLES))
            )
            with _noting_failure(method, "randomization", notes):
                on_random_model = ExplainedPrompts(random_call, tried, explained.user_metric)
                # The seed differs, or the method that gives random scores would repeat them.
                random_scores = method.run(random_model, on_random_model, seed + 1).rows
                row[: len(tried)] = list(map(rank_correlation, real_scores, random_scores))
    return correlations


@guarded
def _random_model(call: Call, seed: int) -> Iterator[Model]:
    """Yields the call's model with its weights drawn anew."""
    hf = call.model.hf
    if has_shards(list(hf.modules())):
        with call.borrowed():  # This makes FSDP2 free any whole weights that it has kept.
            pass
        with randomised_in_place(hf, seed):
            yield load(hf, tokenizer=call.model.tokenizer)
        return
    # Quantised layers can be unpacked only while the model is borrowed, or set up for a call. In
    # "full" precision it keeps its own dtype, so the copy gets none of the changes that make a
    # half-precision model compute in float32.
    with call.with_precision(replace(call.precision, name="full")).borrowed():
        random_model = load(randomised(hf, seed), tokenizer=call.model.tokenizer)
    yield random_model


def shortcut_precisions(
    methods: Sequence[AuditedMethod], seed: int, progress: bool | None, notes: list[str]
) -> Array:
    """Returns `[method, rule, example]`: the share of a method's top k tokens that were planted.

    There are k planted tokens. What was not tried is NaN, and a failure is added to `notes`.
    """
    by_rule = []
    with progress_bar(len(RULES), progress, "shortcuts", "rule") as bar:
        for rule in RULES:
            by_rule.append(_precisions_on(train_shortcut(rule), methods, seed, notes))
            bar.update()
    return np.stack(by_rule, axis=1)


def _precisions_on(
    shortcut: Shortcut, methods: Sequence[AuditedMethod], seed: int, notes: list[str]
) -> Array:
    """Returns `[method, example]` of `shortcut_precisions` for one rule."""
    explained = ExplainedPrompts(start_call(shortcut.model, progress=False), shortcut.texts)
    precisions = np.full((len(methods), len(shortcut.texts)), np.nan)
    for row, method in zip(precisions, methods, strict=True):
        if not method.can_rerun:
            continue
        with _noting_failure(method, "shortcuts", notes):
            scores = method.run(shortcut.model, explained, seed).rows
            # Rank 0 is the highest score, and the seed breaks ties.
            row[:] = [
                is_planted[ranks(of_text, seed) < is_planted.sum()].mean()
                for of_text, is_planted in zip(scores, shortcut.is_planted, strict=True)
            ]
    return precisions


@contextmanager
def _noting_failure(method: AuditedMethod, test: str, notes: list[str]) -> Iterator[None]:
    """Turns a method's error into a note, once for each test, and silences its warnings.

    A method may be tied to the user's model or prompts, and its warnings here are not about those.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=CausalWarning):
            yield
    except (ValueError, LookupError, RuntimeError, TypeError, AttributeError) as error:
        subject = f"{method.name} has no {test} figure"
        if not any(note.startswith(subject) for note in notes):
            notes.append(f"{subject}, as it failed on that test's model: {error}")
