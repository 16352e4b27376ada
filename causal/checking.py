"""`causal check`: runs both engines at every kind of site that a model has."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch

from causal.data.prompts import Prompts
from causal.errors import CausalWarning
from causal.hooks.architecture.config import probe_tokens
from causal.hooks.sites import Site
from causal.model import Model
from causal.patching import ablate


def check_engines(model: Model) -> pd.DataFrame:
    """For each kind: how its sweep ran, how far that is from the plain engine, and the verdict."""
    prompts, rows = _prompts(model), []
    for site in _sites(model):
        options: dict[str, Any] = {"by": () if site.kind == "embed" else "layer", "metric": "logit"}
        with warnings.catch_warnings(action="ignore", category=CausalWarning):
            auto, plain = (
                ablate(model, prompts, site, engine=engine, progress=False, **options)
                for engine in ("auto", "plain")
            )
        difference = float(abs(auto.edited - plain.edited).max())
        size = max(1.0, float(abs(plain.edited).max()))
        agree = difference <= size * max(2e-3, 32 * torch.finfo(model.hf.dtype).eps)
        name = site.kind if site.stack is None else f"{site.stack} {site.kind}"
        rows.append((name, auto.info["runner"], float(abs(plain.effect).max()), difference, agree))
    return pd.DataFrame(rows, columns=["site", "runner", "largest effect", "difference", "agree"])


def _sites(model: Model) -> Iterator[Site]:
    for name, layers in model.describe()["layers"].items():
        stack, kind = name if isinstance(name, tuple) else (None, name)
        if layers:
            yield Site(str(kind), None if kind == "embed" else layers, stack=stack)


def _prompts(model: Model) -> Prompts:
    """Two lengths, so that one is padded."""
    encoder = model.encoder
    answer: Any = (
        [(0, 1)] * 2 if encoder.task == "extractor" else 0 if encoder.labels else encoder.blank
    )
    if encoder.medium is not None:
        media = [encoder.processing.probe(encoder.medium, seed) for seed in (0, 1)]
        name = "images" if encoder.medium == "image" else "audio"
        return Prompts(answer=answer, **dict[str, Any]({name: media}))
    texts = [list(probe_tokens(encoder, min(n, encoder.context or n), n)) for n in (12, 7)]
    if encoder.task == "masked" and model.tokenizer is not None:
        texts = [[*ids[:-2], model.tokenizer.mask_token_id, ids[-1]] for ids in texts]
    prefix = texts[1][:2] if encoder.task == "seq2seq" else None
    readout = -2 if encoder.task == "tagger" else None
    return Prompts(texts, answer, prefix=prefix, readout=readout)
