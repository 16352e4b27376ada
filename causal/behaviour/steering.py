"""Dose and response: what adding a direction does to the text, and what it costs.

One sweep generates under every direction and every strength but zero. A strength of zero is the
unsteered run, which the engine makes once and all directions share. Random directions of the same
length are the control: they show what any push of that size does.

The direction is added at a *site*, which names an activation and any layers and positions. A
*sweep* runs the prompts under each *variant*, a list of edits, which here adds one direction at one
strength. *Held* edits are the user's, and are in force in every run. The *call* holds the model,
its tokeniser (`encoder`) and the options for running, and `site._narrow` copies a site with some
fields changed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from causal.behaviour.steering_vectors import DirectionLike, steering_vectors
from causal.data.chat.conversations import Chat
from causal.data.prompts import Prompts, PromptsLike, as_chat
from causal.engine.batch import Batch, to_numpy
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Record
from causal.engine.options import EngineAndGenerateOptions, other_options
from causal.engine.passes.whole_passes import Passes
from causal.engine.sweeps.generated import continuations
from causal.engine.sweeps.variants import Listed, Sweep
from causal.engine.verbs import verb
from causal.hooks.edits import Add, Edit, EditsLike, as_edits
from causal.hooks.sites import Site, one_site
from causal.metrics import Metric
from causal.metrics.judging import Judge, check_judge, judged, name_of, try_judge
from causal.model import Model, start_call
from causal.results.columns import with_columns
from causal.results.steering import STEERED, Steering
from causal.support.arrays import Array
from causal.support.errors import CausalError, check_count


@verb
def steer(
    model: Model,
    prompts: PromptsLike,
    site: Site | str,
    direction: DirectionLike,
    strengths: Iterable[float],
    *,
    judge: Judge | None = None,
    controls: int = 1,
    fluency: bool = True,
    relative: bool = False,
    n: int = 1,
    seed: int = 0,
    chat: Chat = False,
    edits: EditsLike = (),
    **generate_options: Unpack[EngineAndGenerateOptions],
) -> Steering:
    """Generate with `strength * direction` added at a site, beside random directions as long.

    Args:
        site: Where it is added: at every token, unless the site names positions.
        direction: A vector, or anything fitted with one direction, as `concepts.direction` gives.
            Or one for each layer: a dict from layer to vector, or a table `[layer, unit]` with a
            row for each of the site's layers or of the model's. At `resid_pre` and `resid_post`,
            the table may start with a row for the embeddings, as `hidden_states` does.
        strengths: Its multiples.
        judge: `(texts, data) -> [n]`: a score for each text.
        controls: How many random directions.
        fluency: Measure the KL divergence of the steered model from the unsteered one, per token
            of the steered text. It takes a second pass over each token.
        relative: A strength of 1 is then as long as the site's median vector in the prompts.
            With a vector for each layer, that holds in each layer.
        n: Samples of each prompt. More than one needs `do_sample=True`.
        edits: Held in every run, and in the model that counts as unsteered.
        engine: `"plain"` shares no work between the strengths.
        **generate_options: As for `Model.sample`, but greedy unless they say otherwise. With
            `compile=True`, one compiled step serves all strengths and directions.

    Returns:
        The `text`, `score` and `kl` by direction, strength and example, and their `summary`.

    Examples:
        >>> paris = model.weights("unembed")[:, 6342]
        >>> steered = causal.steer(
        ...     model, "We flew to", Site("resid_pre", 8), paris, [0, 1], relative=True,
        ...     judge=lambda texts, data: ["Paris" in text for text in texts], max_new_tokens=2,
        ... )
        >>> steered.summary["score"].tolist()
        [0.0, 1.0, 0.0, 0.0]
    """
    check_count("controls", controls, least=0)
    check_count("seed", seed, least=0)
    call = start_call(model, **generate_options)
    prompts = as_chat(prompts, chat)
    held_edits = as_edits(edits)
    strengths = _sorted_strengths(strengths)
    # The site's own directions would confine the random ones to them.
    requested_site = one_site(site, layers=True)._narrow(directions=None)
    # The vector is `[unit]` or `[layer, unit]`, and the site keeps only the layers that have one.
    site, vector = steering_vectors(direction, requested_site, call.model.arch)
    if judge is not None:
        check_judge(judge)
        # The judge is tried on made-up texts, so that a faulty one fails before any generating.
        try_judge(judge, prompts, call.model.encoder.tokenizer is not None)
    vector_and_controls = [vector, *_random_like(vector, controls, seed)]

    # With a vector for each layer, the norms and the scale have an entry for each layer too.
    norms = _activation_norms(call, prompts, site, held_edits)
    medians = _median(norms) if vector.ndim == 1 else [_median(layer) for layer in norms.T]
    activation_norm = vector.new_tensor(medians)
    vector_norm = vector.norm(dim=-1)
    scale = activation_norm / vector_norm if relative else torch.ones_like(vector_norm)

    nonzero_strengths = [strength for strength in strengths if strength != 0]
    variants = [
        _additions(site, strength * scale[..., None] * added)
        for added in vector_and_controls
        for strength in nonzero_strengths
    ]
    checkpoint_key = [site, vector, nonzero_strengths, controls, relative]
    sweep = Sweep(prompts, Listed(variants, checkpoint_key), held=held_edits)
    # The outcomes are `[variant, example, sample]`. With `fluency`, one is the KL divergence.
    # `other_options` picks out the keywords that are meant for `generate`.
    generated = continuations(
        call.stage("texts"), sweep, other_options(generate_options), n, seed, fluency
    )

    outcomes = {"text": generated.text, "finished": generated.finished}
    if fluency:
        outcomes["kl"] = generated.divergence
    if judge is not None:
        outcomes["score"] = _judge_texts(judge, generated.text, prompts)
    dataset = _to_dataset(outcomes, strengths, controls)
    # A strength's size is the length of what it adds, as a share of the site's median vector.
    size_of_strength_one = float((scale * vector_norm / activation_norm).mean())
    dataset.coords["size"] = ("strength", np.multiply(strengths, size_of_strength_one))

    title = f"Steering at {requested_site}"
    # A direction that was fitted to classes is a site that remembers them.
    if isinstance(direction, Site) and direction.classes:
        title += f", toward {direction.classes[-1]!r}"
    info = {
        "title": title,
        "method": "steer",
        "site": repr(site),
        "norm": medians,
        "length": vector_norm.tolist(),
        "relative": relative,
        "metric": None if judge is None else name_of(judge),
    }
    return Steering(with_columns(dataset, prompts), generated.info | info)


def _sorted_strengths(strengths: Iterable[float]) -> list[float]:
    """Returns the distinct strengths in ascending order, and refuses all but finite numbers."""
    try:
        values = np.array(list(strengths) if np.iterable(strengths) else [strengths], float)
    except (TypeError, ValueError):
        values = np.array([])
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise CausalError(
            f"strengths is a list of numbers, such as [0, 2, 4], not {strengths!r:.60}."
        )
    return list(np.unique(values).tolist())


def _random_like(vectors: Tensor, count: int, seed: int) -> Tensor:
    """Returns `[count, (layer,) unit]`: random vectors, each as long as its layer's vector."""
    if count and vectors.shape[-1] < 2:
        raise CausalError("One unit has no random direction to compare with. Pass controls=0.")
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal((count, *vectors.shape)))
    return torch.nn.functional.normalize(noise, dim=-1) * vectors.norm(dim=-1, keepdim=True)


def _additions(site: Site, vectors: Tensor) -> list[Edit]:
    """Returns the edits that add a vector `[unit]`, or a row of `[layer, unit]` to each layer."""
    if vectors.ndim == 1:
        return [Add(site, vectors)]
    assert isinstance(site.layer, tuple)
    by_layer = zip(site.layer, vectors, strict=True)
    return [Add(site._narrow(layer=layer), vector) for layer, vector in by_layer]


def _activation_norms(
    call: Call, prompts: Prompts, site: Site, held_edits: tuple[Edit, ...]
) -> Array:
    """Returns the lengths of the site's vectors at all tokens of the prompts, `[..., layer]`.

    Padding is NaN. So is a first token, whose vector is far longer than the rest, unless it is
    the only token.
    """
    site = site._narrow(position=None)
    # With `read=False`, the prompts are tokenised without their answers.
    seqs = call.model.encoder.examples(prompts, read=False)

    def record_norms(batch: Batch) -> Record:
        # Each layer's recorder holds `[seq, position, head, unit]`, and `filled` is false for
        # padding.
        recorders = batch.record(site)
        by_layer = [to_numpy(recorder.values.float().norm(dim=-1)) for recorder in recorders]
        norms = np.stack(by_layer, -1)
        is_token = recorders[0].filled
        norms[~is_token] = np.nan
        has_several_tokens = is_token.sum(1) > 1
        norms[has_several_tokens, 0] = np.nan
        return {"norms": norms}

    # Nothing is scored, and KL is the metric that needs no answers. `records` says that the passes
    # only record this site, which allows larger batches.
    passes = Passes(call, prompts, Metric("kl"), held_edits, seqs=seqs, records=site)
    # The list identifies the work in a checkpoint, and a *stage* is a subfolder of that.
    return passes.map(record_norms, ["norms", site], stage="norms")["norms"]


def _median(norms: Array) -> float:
    """Returns the median of the positive norms, or 1 if there are none.

    Zeros are left out because features, and experts that a token was not sent to, are mostly zero.
    """
    positive_norms = norms[norms > 0]
    return float(np.median(positive_norms)) if positive_norms.size else 1.0


def _judge_texts(judge: Judge, texts: Array, prompts: Prompts) -> Array:
    """Returns the judge's score for each of the `texts[variant, example, sample]`."""
    _, examples, _ = np.indices(texts.shape)
    scores = judged(judge, list(texts.flat), prompts, examples.ravel().tolist())
    return scores.reshape(texts.shape)


def _to_dataset(outcomes: dict[str, Array], strengths: list[float], controls: int) -> xr.Dataset:
    """Lays out arrays `[variant, example, sample]` by direction and strength.

    The variants are each direction's nonzero strengths in turn, and last the unsteered run.
    """
    directions = [STEERED, *(f"random {number}" for number in range(controls))]
    n_variants, n_examples, n_samples = outcomes["text"].shape
    unsteered = n_variants - 1
    nonzero = np.flatnonzero(strengths)
    variant_of = np.full((len(directions), len(strengths)), unsteered)
    variant_of[:, nonzero] = np.arange(unsteered).reshape(len(directions), len(nonzero))
    coords = {
        "direction": directions,
        "strength": strengths,
        "example": range(n_examples),
        "sample": range(n_samples),
    }
    dims = tuple(coords)
    variables = {name: (dims, values[variant_of]) for name, values in outcomes.items()}
    return xr.Dataset(variables, coords)
