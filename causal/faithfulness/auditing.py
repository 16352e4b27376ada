"""`audit`: every method through the same tests."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr

from causal.attribution.methods import REMOVAL_OPTIONS
from causal.data.lines import Array
from causal.data.prompts import Prompts, as_prompts
from causal.engine.jobs import Job, Listed
from causal.engine.measure import measure
from causal.engine.removal import Removal
from causal.errors import CausalError, CausalWarning, check_choice, warn
from causal.faithfulness import perturbation
from causal.faithfulness.entrants import Entrant, entrants
from causal.faithfulness.perturbation import SHARES, Scores, rank_correlation, ranks
from causal.faithfulness.shortcuts import RULES, planted
from causal.hooks.made import randomised
from causal.metrics import require_distribution
from causal.model import Model, load, require_model
from causal.progress import progress_bar
from causal.results.audit import FEWEST, Audit
from causal.results.storage import objects
from causal.subjects import Subject, subject_of

TESTS = ("perturbation", "polarity", "predictive_power", "randomization", "shortcuts")
_RANDOMISED_EXAMPLES = 20


def audit(
    model: Model,
    prompts: Any,
    methods: Sequence[Any] | Mapping[str, Any] = ("erasure", "gradient_x_input", "lrp"),
    *,
    tests: Sequence[str] = TESTS,
    removals: Sequence[Any] = ("delete", "mask"),
    rationales: Any = None,
    seed: int = 0,
    memory: Any = None,
    progress: bool | None = None,
) -> Audit:
    """Test which attribution methods describe this model on these prompts.

        causal.audit(model, sentences, ["erasure", "lrp", "rollout"])

    The model's own prediction is explained; with a foil, whichever of the two it prefers.

    Args:
        methods: A list, or `{name: method}`. A method is a name from `attribute`, a tuple
            `(name, options)`, a function `(model, prompts) -> scores`, a trained `DiffMask`, an
            `Attribution`, or scores `[example][token]`.
        tests: Which to run. Completeness, agreement and cost are always reported.
        removals: Ways of removing a token: names, or dicts of erasure's options. Polarity and
            predictive power use the first.
        rationales: People's choice of tokens, as a span's name or 0/1 `[example][token]`. It
            adds `plausibility`, which says nothing about the model.
    """
    tests = [tests] if isinstance(tests, str) else tests
    for test in tests:
        check_choice("test", test, TESTS)
    require_distribution(require_model(model).encoder, "audit")
    field, ways = entrants(methods, prompts), _removals(model, removals, seed)
    prompts = _as_predicted(model, as_prompts(prompts), memory)
    if len(prompts) < FEWEST:
        warn(
            f"{len(prompts)} examples are too few for a verdict. Use at least {FEWEST}, and "
            "better 100."
        )
    columns: dict[str, Array] = {}
    dataset, notes = xr.Dataset(), list[str]()
    with subject_of(model, prompts, None, memory, progress) as subject:
        if bare := [i for i, own in enumerate(subject.special) if own.all()]:
            raise CausalError(f"Example {bare[0]} has only special tokens. Remove it.")
        truth = None if rationales is None else _rationales(subject, rationales)
        scores, errors, costs = zip(
            *(_entered(entrant, subject, seed) for entrant in field), strict=True
        )
        first = next(iter(ways.values()))
        if "perturbation" in tests:
            curves = np.stack(
                [perturbation.curves(subject, way, scores, seed) for way in ways.values()], 1
            )
            dataset["curves"] = (("measure", "removal", "explainer", "share", "example"), curves)
            dataset = dataset.assign_coords(
                measure=["comprehensiveness", "sufficiency"], removal=list(ways), share=list(SHARES)
            )
            for name, own in zip(("comprehensiveness", "sufficiency"), curves.mean(3), strict=True):
                columns |= {name: own.mean(0)} | {
                    f"{name}_{way}": one for way, one in zip(ways, own, strict=True)
                }
        if "polarity" in tests:
            columns["polarity"], control = perturbation.polarity(subject, first, scores, seed)
            dataset["polarity_control"] = (("explainer", "example"), control)
        if "predictive_power" in tests:
            columns["predictive_power"] = perturbation.predictive_power(
                subject, first, scores, seed
            )
        columns["completeness_error"] = np.array(errors)
        info, explained = subject.runs.info(), subject.prompts
    if "randomization" in tests:
        columns["randomization"] = _randomisation(
            model, explained, field, scores, seed, memory, progress, notes
        )
    if "shortcuts" in tests:
        found = _shortcuts(field, seed, progress, notes)
        dataset["shortcuts"] = (("explainer", "rule", "planted"), found)
        dataset = dataset.assign_coords(rule=list(RULES))
    if truth is not None:
        from sklearn.metrics import average_precision_score as precision

        columns["plausibility"] = np.array(
            [
                [
                    precision(t, row) if t.any() else np.nan
                    for row, t in zip(own, truth, strict=True)
                ]
                for own in scores
            ]
        )
    agreement = [[list(map(rank_correlation, one, other)) for other in scores] for one in scores]
    dataset["agreement"] = xr.DataArray(agreement, dims=("explainer", "other", "example")).mean(
        "example"
    )
    dataset["values"] = (("test", "explainer", "example"), np.stack(list(columns.values())))
    dataset["passes"] = ("explainer", list(costs))
    names = objects([entrant.name for entrant in field])
    own = {"title": "Audit of attribution methods", "method": "audit", "seed": seed, "notes": notes}
    own |= {"kinds": {entrant.name: entrant.method for entrant in field}}
    return Audit(
        dataset.assign_coords(test=list(columns), explainer=names, other=names), info | own
    )


def _removals(model: Model, removals: Sequence[Any], seed: int) -> dict[str, Removal]:
    ways: dict[str, Removal] = {}
    for own in [removals] if isinstance(removals, str) else removals:
        options: dict[str, Any] = {"seed": seed} | (
            {"removal": own} if isinstance(own, str) else dict(own)
        )
        for name in options:
            check_choice("option of a removal", name, REMOVAL_OPTIONS)
        way = Removal(model, options.pop("removal", "mask"), **options)
        ways[way.way if way.way not in ways else f"{way.way}{len(ways)}"] = way
    if not ways:
        raise CausalError("removals= is empty. Name a way, such as 'mask'.")
    return ways


def _as_predicted(model: Model, prompts: Prompts, memory: Any) -> Prompts:
    if prompts.answer is None or prompts.foil is None:
        return prompts.replace(answer=None)
    job = Job(prompts, Listed([]), "logit_diff")
    wins = measure(model, [job], "plain", False, memory=memory)[0].baseline >= 0
    ordered = [
        (a, f) if won else (f, a)
        for a, f, won in zip(prompts.answer, prompts.foil, wins, strict=True)
    ]
    return prompts.replace(answer=[own[0] for own in ordered], foil=[own[1] for own in ordered])


def _entered(entrant: Entrant, subject: Subject, seed: int) -> tuple[list[Array], Array, float]:
    """Its scores, their relative completeness errors, and its passes per example."""
    subject.reruns.asked.clear()
    rows = entrant.scores(subject, seed)
    errors = subject.extras.get("completeness_error", np.full(len(rows), np.nan))
    sizes = np.array([max(abs(row).sum(), 1e-30) for row in rows])
    return rows, abs(errors) / sizes, (subject.cost + len(subject.reruns.asked)) / len(rows)


def _rationales(subject: Subject, given: Any) -> list[Array]:
    if isinstance(given, str):
        check_choice("span", given, subject.prompts.spans)
        spans = (line.tracks[0].spans.get(given, (0, 0)) for line in subject.examples)
        given = [
            np.isin(np.arange(n), range(*span))
            for n, span in zip(subject.lengths, spans, strict=True)
        ]
    return [row > 0 for row in Entrant("rationales", given).scores(subject, 0)]


@contextmanager
def _elsewhere(entrant: Entrant, test: str, notes: list[str]) -> Iterator[None]:
    """A method may be tied to the user's model or prompts, and its warnings here are not theirs."""
    try:
        with warnings.catch_warnings(action="ignore", category=CausalWarning):
            yield
    except (ValueError, LookupError, RuntimeError, TypeError, AttributeError) as error:
        note = f"{entrant.name} has no {test} figure, as it failed on that test's model: {error}"
        notes += [] if any(own.startswith(note.partition(",")[0]) for own in notes) else [note]


def _randomisation(
    model: Model,
    prompts: Prompts,
    field: list[Entrant],
    scores: Scores,
    seed: int,
    memory: Any,
    progress: bool | None,
    notes: list[str],
) -> Array:
    twin = load(randomised(model._network, seed), tokenizer=model.tokenizer)
    found = np.full((len(field), len(prompts)), np.nan)
    for row, entrant, before in zip(found, field, scores, strict=True):
        if entrant.reruns:
            # A user's function may count on being given all the prompts.
            own = prompts if callable(entrant.source) else prompts[:_RANDOMISED_EXAMPLES]
            with (
                _elsewhere(entrant, "randomization", notes),
                subject_of(twin, own, None, memory, progress) as subject,
            ):
                row[: len(own)] = list(
                    map(rank_correlation, before, entrant.scores(subject, seed + 1))
                )
    return found


def _shortcuts(field: list[Entrant], seed: int, progress: bool | None, notes: list[str]) -> Array:
    """Precision at k, `[method, rule, example]`, where k tokens were planted."""
    found = []
    with progress_bar(len(RULES), progress, "shortcuts", "rule") as bar:
        for toy in map(planted, RULES):
            found.append(np.full((len(field), len(toy.texts)), np.nan))
            with subject_of(toy.model, toy.texts, None, None, False) as subject:
                for row, entrant in zip(found[-1], field, strict=True):
                    with _elsewhere(entrant, "shortcuts", notes):
                        rows = entrant.scores(subject, seed) if entrant.reruns else []
                        row[: len(rows)] = [
                            t[ranks(own, seed) < t.sum()].mean()
                            for own, t in zip(rows, toy.truth, strict=False)
                        ]
            bar.update()
    return np.stack(found, axis=1)
