"""Searches of a corpus by its activations. Only the best examples so far are kept."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.concepts.probes import plain_site
from causal.concepts.samples import Samples, one_site
from causal.data.prompts import as_prompts
from causal.engine.passes import fetched
from causal.engine.removal import special
from causal.errors import CausalError, check_count
from causal.model import Model
from causal.results.attribution import Attribution
from causal.subjects import Labels


def top_examples(
    model: Model,
    prompts: Any,
    site: Any,
    k: int = 10,
    *,
    memory: Any = None,
    progress: bool | None = None,
) -> Attribution:
    """The `k` prompts that most excite one neuron, feature or direction, as coloured text.

        causal.concepts.top_examples(model, corpus, Site("neuron", 5, unit=131))

    Scores are activations, or lengths along the direction. The `example` coordinate is the
    place in `prompts`.
    """
    own = one_site(site)
    along = (
        None
        if own.directions is None
        else torch.nn.functional.normalize(torch.atleast_2d(own.directions).cpu().float())
    )

    def activation(vectors: Tensor) -> Tensor:
        values = vectors if along is None else vectors.float() @ along.T
        if values.shape[1] != 1:
            raise CausalError(
                f"{own} has {values.shape[1]} values at each token. Give one unit or one direction."
            )
        return values[:, 0]

    return _search(
        Samples(model, prompts, own, None, (), memory, progress),
        activation,
        k,
        f"Examples that most excite {own}",
    )


def nearest(
    model: Model,
    prompts: Any,
    site: Any,
    query: Any,
    k: int = 10,
    *,
    position: Any = None,
    memory: Any = None,
    progress: bool | None = None,
) -> Attribution:
    """The `k` prompts with a token most like the query's token at `position`, by cosine.

    By default that is its last ordinary token. The site's own `position` limits where in
    `prompts` to look.
    """
    own = plain_site(site)
    if position is None:
        track = model.encoder.examples(as_prompts(query), read=False)[0].tracks[0]
        position = -1 - int(special(model, track)[::-1].argmin())
    wanted = (
        Samples(model, query, own.replace(position=position), None).gathered().vectors[0].mean(0)
    )
    samples = Samples(model, prompts, own, None, (), memory, progress)
    return _search(
        samples,
        lambda vectors: torch.cosine_similarity(vectors, wanted[None]),
        k,
        f"Nearest examples in {own}",
    )


def _search(samples: Samples, value: Callable[[Tensor], Tensor], k: int, title: str) -> Attribution:
    check_count("k", k)
    if samples.track != 0 and len(samples.lines[0].tracks) == 2:
        raise CausalError("The text is the encoder's. Use a site with stack='encoder'.")
    best: list[tuple[float, int, np.ndarray]] = []
    for rows in samples.batches():
        values = fetched(value(rows.vectors[0]))
        for example in np.unique(rows.example).tolist():
            row, mine = np.full(len(samples.table[example]), np.nan), rows.example == example
            row[rows.position[mine]] = values[mine]
            best.append((float(values[mine].max()), -example, row))
        best = heapq.nlargest(k, best, key=lambda found: found[:2])
    chosen = [-example for _, example, _ in best]
    labels = Labels(samples.model, samples.prompts[chosen].replace(answer=None, foil=None))
    result = labels.attribution(
        [row for *_, row in best], "search", title=title, site=repr(samples.site), untargeted=True
    )
    result.dataset = result.dataset.assign_coords(example=chosen)
    return result
