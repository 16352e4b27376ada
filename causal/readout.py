"""Reading the stream through the unembedding: the logit lens and direct logit attribution."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from causal.data.prompts import as_prompts
from causal.engine.estimates import closed_gates, existing
from causal.engine.jobs import Measured
from causal.engine.passes import fetched, passes
from causal.errors import CausalError
from causal.hooks.anatomy import Anatomy, Point
from causal.hooks.backward import Linearised
from causal.hooks.edits import Zero
from causal.hooks.gates import gated
from causal.hooks.sites import Site, SiteLike, as_sites
from causal.hooks.whole import Keep, Whole
from causal.model import Model
from causal.results.readings import Contributions, Lens
from causal.results.storage import objects
from causal.subjects import probabilities
from causal.sweeps import Layout

_WRITERS = (
    "embed",
    "resid_pre",
    "resid_mid",
    "resid_post",
    "attn_out",
    "mlp_out",
    "head",
    "neuron",
)


def logit_lens(
    model: Model,
    prompts: Any,
    *,
    metric: Any = None,
    edits: Any = (),
    memory: Any = None,
    progress: bool | None = None,
) -> Lens:
    """What the model would say if it stopped after each block.

        causal.logit_lens(model, Prompts("The capital of France is", " Paris"))

    Each block's output goes through the model's own final norm, head and softcap, so the last
    layer gives the model's real output.
    """
    prompts = as_prompts(prompts)
    with passes(model, prompts, metric, edits, memory) as runs, torch.no_grad():
        network, anatomy = runs.network, runs.network.anatomy
        if not network.behaviour.reads:
            raise CausalError(
                f"{anatomy.name}'s logits do not follow from one row of its last block's output, "
                "so no layer can be read that way. Use patch on 'resid_post'."
            )
        points = anatomy.points(Site("resid_post", stack=anatomy.stacks[-1].name))
        longest = max(line.tracks[-1].prompt for line in runs.lines)
        scores = np.zeros((len(points), len(prompts)))
        best = np.full((len(points), longest, len(prompts)), "", dtype=object)
        chance, inputs = np.full(best.shape, np.nan), best[0].copy()
        labels = network.encoder.labels
        for batch in runs.batches(progress):
            batch.compare_with()
            kept, reads = [Keep(point) for point in points], batch.scorer.reads
            batch.visit(kept)
            for layer, keep in enumerate(kept):
                stream = keep.value[:, :, 0]
                logits = network.read(stream[reads.line, reads.position], batch.scorer.vocabulary)
                scores[layer, batch.examples] = fetched(batch.values(logits)[0])
                for row, line in enumerate(batch.lines):
                    n, track = line.tracks[-1].prompt, line.tracks[-1]
                    logits = network.read(stream[row, :n])
                    ids = logits.argmax(-1).tolist()
                    classes = network.encoder.task == "classifier"
                    shown = (
                        [labels.get(i, str(i)) for i in ids]
                        if classes
                        else model.encoder.show(ids, True, alone=True)
                    )
                    best[layer, :n, line.example] = shown
                    chance[layer, :n, line.example] = fetched(probabilities(model, logits).amax(-1))
                    inputs[:n, line.example] = objects(model.encoder.show(track.ids[:n], True))
        dims = ("layer", "position", "example")
        dataset = xr.Dataset(
            {
                "scores": (("layer", "example"), scores),
                "prediction": (dims, best),
                "probability": (dims, chance),
                "tokens": (dims[1:], inputs),
            },
            {dim: np.arange(size) for dim, size in zip(dims, best.shape, strict=True)},
        )
        return Lens(dataset, runs.info(title="Logit lens", method="logit_lens"))


def logit_attribution(
    model: Model,
    prompts: Any,
    site: SiteLike = "head",
    *,
    by: Any = None,
    edits: Any = (),
    memory: Any = None,
    progress: bool | None = None,
) -> Contributions:
    """What each cell writes straight into the answer's logit, less the foil's if there is one.

        causal.logit_attribution(model, pairs, "head").top(5)

    Norms keep the scale that they had in the run, and a softcap its ratio of output to input,
    so the embedding, all `attn_out` and all `mlp_out` add up to the real logit, but for position
    embeddings and later biases: `.remainder` has what the cells leave out. Paths through later
    blocks do not count: `self_repair` compares the two.
    """
    prompts, sites = as_prompts(prompts), as_sites(site)
    if strangers := [one for one in sites if one.kind not in _WRITERS]:
        raise CausalError(f"{strangers[0]} does not write to the stream. Use one of {_WRITERS}.")
    if by is None and {one.kind for one in sites} <= set(_WRITERS[1:6]):
        by = ("layer",) if len(sites) == 1 else ("site", "layer")
    layout = Layout(model, prompts, sites, by)
    with passes(model, prompts, "logit_diff" if prompts.foil else "logit", edits, memory) as runs:
        anatomy = runs.network.anatomy
        if not all(layer.additive for layer in anatomy.stacks[-1].layers):
            raise CausalError(
                f"{anatomy.name} normalises its stream inside each block, so no part writes "
                "straight to the logits. Use path_patch."
            )
        if not runs.network.behaviour.reads:
            raise CausalError(f"{anatomy.name} mixes tokens after its last block. Use path_patch.")
        if any(one.stack == "encoder" for one in sites) and len(anatomy.stacks) == 2:
            raise CausalError(
                "The encoder has no direct path to the logits. Use the decoder's sites."
            )
        if long := [line for line in runs.lines if max(len(line.answer), len(line.foil)) > 1]:
            raise CausalError(
                f"Example {long[0].example}: the answer or foil has several tokens, so it has no "
                "one "
                "logit. Give the token that you mean."
            )
        written, logit = np.zeros((len(layout.grid), len(prompts))), np.zeros(len(prompts))
        cuts = [Whole(point, Tensor.detach) for point in _branch_starts(anatomy)]
        for batch in runs.batches(progress):
            gates = closed_gates(batch, layout.grid)
            actions = [*cuts, *gated(batch.run, layout.grid, Zero(sites), gates)]
            values = batch.values(batch.logits(actions, around=lambda _: Linearised()))[0]
            (slope,) = torch.autograd.grad(values.sum(), gates)
            own = -fetched(slope).reshape(len(slope), -1).T
            written[:, batch.examples] = np.where(existing(batch, layout.grid), own, np.nan)
            logit[batch.examples] = fetched(values)
        quantity = f"mean direct contribution to {runs.metric.name}"
        info = runs.info(quantity=quantity, method="logit_attribution")
    measured = Measured(logit - written, logit, None, info)
    title = f"Direct logit attribution of {layout.name}"
    result: Contributions = layout.effects(measured, Contributions, title=title)
    return result


def _branch_starts(anatomy: Anatomy) -> list[Point]:
    """Where each branch stops being nonlinear; a mixture of experts only at its output."""
    return [
        point
        for point in anatomy.taps
        if point.kind in ("head", "neuron")
        or (point.kind == "mlp_out" and point._replace(kind="neuron") not in anatomy.taps)
    ]
