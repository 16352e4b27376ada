"""The layer-by-token graph of one prompt."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from causal.attribution.attention import alone, closeness, each_layers_terms, patterns, points
from causal.attribution.flows import with_residual
from causal.data.lines import Array
from causal.data.prompts import as_prompts
from causal.engine.passes import Batch, fetched
from causal.errors import CausalError, check_choice
from causal.hooks.terms import Terms
from causal.hooks.whole import Keep
from causal.model import Model
from causal.results.token_graph import TokenGraph
from causal.subjects import Subject, subject_of

_MOST_TOKENS = 512
# The least that a part of a sum can score, as in the authors' tool.
_FLOOR = 1e-5


def attention_graph(
    model: Model, text: Any, *, kind: str = "attention", threshold: float | None = None
) -> TokenGraph:
    """How information can move between tokens, layer by layer, as a networkx graph.

        graph = causal.attention_graph(model, text, kind="routes", threshold=0.04)

    Args:
        kind: `"attention"` weighs edges by mean attention, half and half with the skip
            connection. `"routes"` weighs them by each head's real contribution to the stream
            (Ferrando and Voita 2024), and gives each node its MLP's share.
        threshold: Keep only edges this heavy that lead to the readout; see `TokenGraph.pruned`.
    """
    check_choice("kind", kind, ("attention", "routes"))
    prompts = as_prompts(text)
    if len(prompts) != 1:
        raise CausalError(f"A graph shows one prompt, not {len(prompts)}. Pass prompts[i].")
    if (n := len(model.tokens(prompts))) > _MOST_TOKENS:
        raise CausalError(
            f"The prompt has {n} tokens, and a graph takes {_MOST_TOKENS}. Shorten it, or use "
            "attribute."
        )
    with subject_of(model, prompts, None, None, False) as subject, torch.no_grad():
        line, layers, weights = subject.examples[0], range(model.n_layers), list[Array]()
        batch, mlp = alone(subject, line), np.full((len(layers), n), np.nan)
        if kind == "attention":
            patterns(subject, batch, layers, lambda own: weights.append(with_residual(own)))
        else:
            each_layers_terms(subject, batch, layers, lambda terms: weights.append(_routes(terms)))
            mlp = _mlp_shares(subject, batch, layers)
    title = (
        "Attention with the skip connection" if kind == "attention" else "Information-flow routes"
    )
    info = model._describe(prompts, [line]) | {
        "title": title,
        "method": kind,
        "readout": line.tracks[0].readout[0],
    }
    graph = TokenGraph.of(
        np.stack(weights), mlp, subject.dataset()["text"][0].to_numpy().tolist(), info
    )
    return graph if threshold is None else graph.pruned(threshold)


def _routes(terms: Terms) -> Array:
    blocks = []
    for rows, own in terms.blocks(by_head=True):
        seen = terms.weights[rows].transpose(1, 2) > 0
        shares = (
            closeness(terms.total[rows], terms.after(rows, own)).clamp_min(_FLOOR) * seen
        ).sum(-1)
        skip = closeness(terms.total[rows], terms.after(rows, terms.stream[rows])).clamp_min(_FLOOR)
        shares.diagonal(rows.start).add_(skip)
        blocks.append(shares / shares.sum(1, keepdim=True))
    return fetched(torch.cat(blocks))


def _mlp_shares(subject: Subject, batch: Batch, layers: range) -> Array:
    """Of the sum of the MLP's output and the stream that it is added to."""
    sequential = not subject.network.anatomy.layers[0].parallel
    kinds = ("mlp_out", *(("resid_mid",) if sequential else ("resid_pre", "attn_out")))
    kept = [[Keep(point) for point in points(subject, kind, layers)] for kind in kinds]
    batch.visit([keep for own in kept for keep in own])
    mlp, *rest = (torch.cat([keep.value[0, :, 0] for keep in own]) for own in kept)
    stream = torch.stack(rest).sum(0)
    shares = closeness(stream + mlp, torch.stack([mlp, stream], dim=1)).clamp_min(_FLOOR)
    return fetched(shares[:, 0] / shares.sum(1)).reshape(len(layers), -1)
