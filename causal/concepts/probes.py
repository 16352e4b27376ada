"""Linear probes, and directions that stand for a concept."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
import xarray as xr

from causal.concepts.samples import Samples, one_site
from causal.data.lines import Array, Ints
from causal.data.prompts import Pairs
from causal.engine.training import held_apart
from causal.errors import CausalError, check_choice, check_count
from causal.hooks.sites import Site, require_one_vector, site_to_json
from causal.model import Model
from causal.progress import progress_bar
from causal.results.concepts import Probes


def fit_linear(
    vectors: Array, labels: Ints, strength: float = 1.0, standardise: bool = True
) -> tuple[Any, Array]:
    """A logistic regression on standardised vectors, and its weights for the raw ones."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    fitted = make_pipeline(
        StandardScaler(with_std=standardise),
        LogisticRegression(C=1 / strength, max_iter=200, tol=1e-3),
    )
    # Separable classes have no finite optimum, and the accuracy settles long before.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted.fit(vectors, labels)
    return fitted, fitted[-1].coef_ / (fitted[0].scale_ if standardise else 1)


def probe(
    model: Model,
    prompts: Any,
    site: Any,
    labels: Any,
    *,
    held_out: float = 0.25,
    strength: float = 10.0,
    seed: int = 0,
    edits: Any = (),
    memory: Any = None,
    progress: bool | None = None,
) -> Probes:
    """How well a linear classifier reads the labels from each layer, on held-out examples.

        causal.concepts.probe(model, sentences, Site("resid_post", position=-1), labels)

    The control task gives each kind of token a random label for good (Hewitt and Liang 2019),
    or with labels per example, shuffles those. Selectivity is the accuracy less the control's.
    `strength` is that of the L2 penalty.
    """
    if not strength > 0:
        raise CausalError(f"strength is that of a penalty, above 0, not {strength}.")
    samples = Samples(
        model, prompts, plain_site(site, layers=True), labels, edits, memory, progress
    )
    rows, generator = samples.gathered(), np.random.default_rng(seed)
    held = np.isin(rows.example, held_apart(samples.prompts._keys, held_out, seed)[1])
    samples.check_counts(np.bincount(rows.label[~held]), rows.vectors.shape[-1])
    if samples.by_word:
        kinds = np.unique(rows.token, return_inverse=True)[1]
        control = generator.choice(rows.label, kinds.max() + 1)[kinds]
    else:
        control = generator.permutation([own[0] for own in samples.table])[rows.example]
    right = np.full((2, len(samples.points)), np.nan)
    weights = np.zeros(
        (
            len(samples.points),
            1 if len(samples.classes) == 2 else len(samples.classes),
            rows.vectors.shape[-1],
        )
    )
    with progress_bar(len(samples.points), progress, "probes", "layer") as bar:
        for layer, vectors in enumerate(rows.vectors.numpy()):
            fitted, own = fit_linear(vectors[~held], rows.label[~held], strength)
            weights[layer, fitted.classes_[-len(own) :] * (weights.shape[1] > 1)] = own
            right[0, layer] = fitted.score(vectors[held], rows.label[held])
            if len(set(control[~held])) > 1:
                right[1, layer] = fit_linear(vectors[~held], control[~held], strength)[0].score(
                    vectors[held], control[held]
                )
            bar.update()
    variables = {
        "accuracy": ("layer", right[0]),
        "control": ("layer", right[1]),
        "weights": (("layer", "row", "unit"), weights),
    }
    layers = [point.layer if isinstance(point.layer, int) else 0 for point in samples.points]
    majority = float(np.mean(rows.label[held] == np.bincount(rows.label[~held]).argmax()))
    own_info = {"title": f"Linear probes of {samples.site.kind}", "method": "probe", "seed": seed}
    return Probes(
        xr.Dataset(variables, {"layer": layers}),
        samples.info(**own_info, majority=majority, where=site_to_json(samples.site)),
    )


def plain_site(site: Any, layers: bool = False) -> Site:
    own = one_site(site, layers)
    if own.directions is not None:
        raise CausalError(f"{own} is confined to directions already. Give the whole site.")
    return own


def site_for_directions(site: Any) -> Site:
    own = plain_site(site)
    return require_one_vector(own)


def direction(
    model: Model,
    prompts: Any,
    site: Any,
    labels: Any = None,
    method: str = "mean",
    *,
    rank: int = 1,
    toward: Any = None,
    edits: Any = (),
    memory: Any = None,
    progress: bool | None = None,
) -> Site:
    """The site, confined to directions `[k, d]` that stand for a concept.

        number = causal.concepts.direction(model, pairs, Site("resid_pre", 4, position="subject"))

    Args:
        labels: Without them, `prompts` must be `Pairs`, and directions point to the clean side.
        method: `"mean"`: each class's mean less the first's, at its real length. `"probe"`: a
            probe's weights. `"pca"`: the `rank` main axes, uncentred, of the pairs' differences.
        toward: The class that one direction points to, from all the rest; for `Pairs`, `"clean"`
            or `"corrupt"`. By default labels are sorted, so the sign hangs on their spelling.

    The result's `classes` are the class that it points from, then one for each direction.
    """
    check_choice("method", method, ("mean", "probe", "pca"))
    check_count("rank", rank)
    if rank != 1 and method != "pca":
        raise CausalError("rank= belongs to method='pca'. Drop it, or use that method.")
    own, options = site_for_directions(site), (edits, memory, progress)
    if labels is None and not isinstance(prompts, Pairs) or labels is not None and method == "pca":
        raise CausalError("Give prompts with labels=, or Pairs without; 'pca' needs the Pairs.")
    if labels is not None:
        found, classes = _between_classes(
            Samples(model, prompts, own, labels, *options), method, toward
        )
    else:
        check_choice("toward=", toward, (None, "clean", "corrupt"))
        classes = ["clean", "corrupt"] if toward == "corrupt" else ["corrupt", "clean"]
        sides = (Samples(model, getattr(prompts, side), own, None, *options) for side in classes)
        start, end = map(_example_means, sides)
        found = _between_twins(start, end, method, rank)
    return own.replace(directions=found)._narrow(classes=tuple(classes))


def _between_classes(samples: Samples, method: str, toward: Any) -> tuple[torch.Tensor, list[Any]]:
    if toward is not None:
        check_choice("class", toward, samples.classes)
        wanted, rest = samples.classes.index(toward), [c for c in samples.classes if c != toward]
        samples.table = [np.where(own < 0, own, own == wanted) for own in samples.table]
        samples.classes = [rest[0] if len(rest) == 1 else "the rest", toward]
    if method == "mean":
        means, present = class_means(samples)
        return (means[0, 1:] - means[0, 0]).float(), [samples.classes[i] for i in present]
    rows = samples.gathered()
    samples.check_counts(np.bincount(rows.label), rows.vectors.shape[-1])
    classes = [samples.classes[index] for index in np.unique(rows.label)]
    return _weights(rows.vectors[0], rows.label), ["the rest"] * (len(classes) > 2) + classes


def _between_twins(start: torch.Tensor, end: torch.Tensor, method: str, rank: int) -> torch.Tensor:
    if method == "probe":
        return _weights(torch.cat([start, end]), np.arange(2).repeat(len(end)))
    if method == "mean":
        return (end - start).mean(0, keepdim=True)
    if rank > (most := int(torch.linalg.matrix_rank(end - start))):
        raise CausalError(f"The differences span {most} dimension(s). Lower rank=, or add pairs.")
    axes: torch.Tensor = torch.linalg.svd(end - start, full_matrices=False).Vh[:rank]
    return axes * torch.where(axes @ (end - start).mean(0) < 0, -1, 1)[:, None]


def _weights(vectors: torch.Tensor, labels: Ints) -> torch.Tensor:
    """Scaled as a whole: unit by unit, the direction would lean on units that hardly vary."""
    found = fit_linear((vectors / vectors.std()).numpy(), labels, standardise=False)[1]
    return torch.from_numpy(found).float()


def class_means(samples: Samples) -> tuple[torch.Tensor, Ints]:
    """`[layer, class, unit]` of the classes that occur, and their numbers."""
    sums, counts = torch.zeros(()).double(), np.zeros(len(samples.classes))
    for rows in samples.batches():
        members = np.arange(len(counts))[:, None] == rows.label
        sums, counts = (
            sums + torch.from_numpy(members).double() @ rows.vectors.double(),
            counts + members.sum(1),
        )
    samples.check_counts(counts, 0)
    present = np.flatnonzero(counts)
    return sums[:, torch.from_numpy(present)] / torch.from_numpy(counts[present, None]), present


def _example_means(samples: Samples) -> torch.Tensor:
    rows = samples.gathered()
    example = torch.from_numpy(rows.example)
    means = rows.vectors.new_zeros(len(samples.lines), rows.vectors.shape[-1]).index_add(
        0, example, rows.vectors[0]
    )
    return means / example.bincount()[:, None]
