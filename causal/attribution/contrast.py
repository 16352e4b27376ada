"""Choosing a foil, and the part of a classifier's representation that bears on it."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from causal.data.prompts import Prompts, as_prompts
from causal.engine.passes import fetched, passes
from causal.errors import CausalError, check_count
from causal.hooks.terms import final_layer
from causal.model import Model, require_model
from causal.results.readings import Projection
from causal.subjects import likeliest, target_names


def likely_foils(model: Model, prompts: Any, k: int = 5) -> pd.DataFrame:
    """The `k` likeliest tokens or classes other than the answer, or than the prediction."""
    check_count("k", k)
    prompts = as_prompts(prompts)
    rows = []
    for line, chances, ids in zip(
        require_model(model).encoder.examples(prompts),
        *likeliest(model, prompts, k + 1),
        strict=True,
    ):
        others = np.flatnonzero(ids != (line.answer or ids)[0])[:k]
        rows += [
            (line.example, target_names(model, [int(ids[i])]), ids[i], chances[i]) for i in others
        ]
    return pd.DataFrame(rows, columns=["example", "foil", "id", "probability"])


def runners_up(model: Model, prompts: Prompts) -> Prompts:
    """The prompts with their likeliest foils, and the predictions where they have no answers."""
    if prompts.answer is None:
        prompts = prompts.replace(answer=likeliest(model, prompts, 1)[1][:, 0])
    return prompts.replace(foil=likely_foils(model, prompts, 1)["id"].tolist())


def contrastive_projection(
    model: Model, prompts: Any, *, progress: bool | None = None
) -> Projection:
    """Keep only what tells a classifier's answer from the foil (Jacovi et al. 2021).

    The last layer's input is projected onto the difference of the two classes' weights, which
    leaves their logit difference as it was. By default they are the two likeliest classes. For
    the authors' effect of an input, use `attribute(..., metric="prob_share")`.
    """
    if require_model(model).encoder.task != "classifier":
        raise CausalError(
            "The projection needs a classifier's last layer. For a language model, use attribute."
        )
    prompts, seen, rows = as_prompts(prompts), list[torch.Tensor](), dict[int, Any]()
    prompts = runners_up(model, prompts) if prompts.foil is None else prompts
    with passes(model, prompts) as runs, final_layer(runs.network, seen) as last, torch.no_grad():
        for batch in runs.batches(progress):
            batch.logits()
            reads, hidden = batch.scorer.reads, seen.pop()
            hidden = hidden[reads.line, reads.position] if hidden.ndim == 3 else hidden
            contrast = last.weight[reads.answer] - last.weight[reads.foil]
            hidden = hidden.to(contrast.device)
            share = (hidden * contrast).sum(1) / contrast.square().sum(1).clamp_min(1e-30)
            projected = contrast * share[:, None]
            found = map(fetched, (hidden, projected, last.forward(hidden), last.forward(projected)))
            rows.update(zip(batch.examples, zip(*found, strict=True), strict=True))
        info = runs.info(title="Contrastive projection", method="contrastive_projection")
    columns = map(np.stack, zip(*(rows[example] for example in range(len(rows))), strict=True))
    axes = {"hidden": "unit", "projected": "unit", "logits": "label", "projected_logits": "label"}
    variables = {
        name: (("example", axis), own)
        for (name, axis), own in zip(axes.items(), columns, strict=True)
    }
    labels = [model.encoder.labels[index] for index in sorted(model.encoder.labels)]
    return Projection(
        xr.Dataset(variables, {"example": np.arange(len(rows)), "label": labels}), info
    )
