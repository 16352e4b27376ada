"""`attribute`, and the table of its methods."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from causal.attribution import attention, gradients, interventions
from causal.attribution.contrast import runners_up
from causal.data.lines import Array
from causal.data.prompts import Prompts, as_prompts, part_of
from causal.engine.removal import Removal
from causal.errors import CausalError, check_choice, warn
from causal.hooks.edits import Mean, Noise, Patch
from causal.masking.per_example import diffmask
from causal.model import Model, require_model
from causal.results.attribution import Attribution
from causal.subjects import Subject, subject_of

Method = Callable[..., Sequence[Array]]

METHODS: dict[str, Method] = {
    method.__name__: method
    for method in (
        gradients.gradient_norm, gradients.gradient_x_input, gradients.integrated_gradients,
        gradients.smoothgrad, gradients.lrp, gradients.deeplift,
        interventions.erasure, interventions.shapley, interventions.kernel_shap, interventions.lime,
        attention.attention, attention.rollout, attention.flow, attention.norm, attention.alti,
        attention.value_zeroing, diffmask,
    )
}  # fmt: skip
REMOVAL_OPTIONS = ("removal", *(field.name for field in fields(Removal)[2:-1]))


def attribute(
    model: Model,
    prompts: Any,
    method: str = "erasure",
    *,
    contrast: bool = False,
    per_token: bool = False,
    words: bool = False,
    normalize: bool = False,
    metric: Any = None,
    memory: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Attribution:
    """Score each input token for the answer, and against the foil if there is one.

        causal.attribute(model, Prompts("Can you stop the dog from", " barking", " crying"))

    Without an answer, the model's own prediction is explained. Scores are raw.

    Args:
        method: By gradients: `"gradient_norm"`, `"gradient_x_input"`, `"integrated_gradients"`,
            `"smoothgrad"`, `"lrp"`, `"deeplift"`. By removing tokens: `"erasure"`, `"shapley"`,
            `"kernel_shap"`, `"lime"`, `"diffmask"`. From attention, whatever the answer:
            `"attention"`, `"rollout"`, `"flow"`, `"norm"`, `"alti"`, `"value_zeroing"`.
        contrast: Without a foil, take the likeliest other token or class as one.
        per_token: Explain each token of an answer on its own row, given the ones before it.
        words: Sum sub-tokens into words.
        normalize: Divide each example's scores by the sum of their magnitudes.
        metric: By default probabilities for erasure, and logits for the rest.
        **options: The method's own; the manual's page on attribution lists them.
    """
    check_choice("method", method, METHODS)
    require_model(model)
    prompts, source = as_prompts(prompts), None
    if per_token:
        prompts, source = _each_token(model, prompts)
    if contrast and prompts.foil is None:
        prompts = runners_up(model, prompts)
    with subject_of(model, prompts, metric, memory, progress) as subject:
        rows = run_method(subject, method, options)
    plain = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
    result = subject.attribution(rows, method, options=plain, **subject.notes)
    for name, values in (subject.extras | ({} if source is None else {"source": source})).items():
        result.dataset[name] = ("example", values)
    result = result.words() if words else result
    return result.normalized() if normalize else result


def run_method(subject: Subject, method: str, options: Mapping[str, Any]) -> Sequence[Array]:
    """One row of scores per example."""
    function, options = METHODS[method], dict(options)
    own = list(inspect.signature(function).parameters)[1:]
    if "seed" not in own and "removal" not in own:
        options.pop("seed", None)  # It draws nothing, so every seed gives the same.
    for name in options:
        check_choice(
            f"option of {method}",
            name,
            dict.fromkeys([*own, *REMOVAL_OPTIONS * ("removal" in own)]),
        )
    if "removal" in own:
        given = {name: options.pop(name) for name in REMOVAL_OPTIONS[1:] if name in options}
        options["removal"] = Removal(subject.model, options.get("removal", "mask"), **given)
    subject.notes, subject.extras, subject.cost = {}, {}, 0
    rows = function(subject, **options)
    if subject.given_metric is not None and "metric" not in subject.notes:
        warn(f"{method} does not depend on a metric, so metric= changes nothing.")
    rows = [np.asarray(row)[:length] for row, length in zip(rows, subject.lengths, strict=True)]
    if faulty := [index for index, row in enumerate(rows) if not np.isfinite(row).all()]:
        warn(f"{method} is not finite for example {faulty[0]}. Load the model in float32.")
    return rows


def _each_token(model: Model, prompts: Prompts) -> tuple[Prompts, Array]:
    """One example for each token of each answer, and the example that it came from."""
    encoder = model.encoder
    if not encoder.generates or prompts.answer is None or prompts.foil is not None:
        raise CausalError(
            "per_token=True needs a generating model, and answers without foils. For a foil at "
            "each token, pass contrast=True."
        )
    for edit in (edit for frame in model._network.loan.frames for edit in frame):
        placed = any(site.position is not None or site.key is not None for site in edit.sites)
        if placed or isinstance(edit, Patch | Mean | Noise):
            raise CausalError(
                f"per_token=True lengthens the prompt, which would move {edit}. Explain the whole "
                "answer, or leave the model.edit block."
            )
    steps = [(line, step) for line in encoder.examples(prompts) for step in range(len(line.answer))]
    source = np.array([line.example for line, _ in steps])
    grown = [line.tracks[-1].ids + line.answer[:step] for line, step in steps]
    answers, repeated = [line.answer[step] for line, step in steps], part_of(prompts, source)
    if encoder.task == "seq2seq":
        prefixes = [ids[len(encoder.decoder_start) :] for ids in grown]
        return repeated.replace(prefix=prefixes, answer=answers), source
    as_ids: dict[str, Any] = {"spans": {}, "bos": None, "chat": False, "text_pair": None}
    return repeated.replace(text=grown, answer=answers, **as_ids), source
