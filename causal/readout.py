"""Reading the stream through the unembedding: the logit lens and direct logit attribution."""

from __future__ import annotations

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from causal.data.prompts import PromptsLike, as_prompts, require_one_answer
from causal.engine.attribution_patching import closed_gates, existing
from causal.engine.batch import Batch, to_numpy
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Record
from causal.engine.options import ExecutorLike, Folder, Memory
from causal.engine.passes import Passes
from causal.engine.precision import Precision
from causal.engine.variants import Measured
from causal.errors import CausalError
from causal.explained import probabilities
from causal.hooks.architecture.branch_starts import branch_starts
from causal.hooks.edits import EditsLike, Zero
from causal.hooks.gradients.backward_rules import Linearised
from causal.hooks.gradients.gates import gated
from causal.hooks.interventions.batch_actions import Capture, Transform
from causal.hooks.interventions.grid import Axes
from causal.hooks.kinds import KINDS
from causal.hooks.sites import Site, SiteLike, as_sites
from causal.metrics import MetricLike
from causal.model import Model
from causal.results.readings import Contributions, Lens
from causal.storage import objects
from causal.sweeps import Layout
from causal.verbs import verb

_ENDS = ("attn_out", "mlp_out")


@verb
def logit_lens(
    model: Model,
    prompts: PromptsLike,
    *,
    metric: MetricLike = None,
    edits: EditsLike = (),
    precision: Precision = "auto",
    memory: Memory = None,
    checkpoint: Folder = None,
    executor: ExecutorLike = None,
    progress: bool | None = None,
) -> Lens:
    """What the model would say if it stopped after each block.

    Each block's output goes through the model's own final norm, head and softcap, so the last
    layer gives the model's real output.

    Returns:
        The metric after each layer, and the likeliest token at each position.

    Examples:
        >>> causal.logit_lens(model, pair).prediction.values[-3:, -1, 0]
        array([' them', ' Mary', ' Mary'], dtype=object)
    """
    call = Call(model, progress, memory, checkpoint, executor, precision=precision)
    passes, encoder = Passes(call, as_prompts(prompts), metric, edits), call.encoder
    if not call.can_unembed:
        raise CausalError(
            f"{call.arch.name}'s logits do not follow from one row of its last block's output, "
            "so no layer can be read that way. Use patch on 'resid_post'."
        )
    points = call.arch.points(Site("resid_post", stack=call.arch.stacks[-1].name))

    def read(batch: Batch) -> Record:
        batch.compare_with()
        captures, reads = [Capture(point) for point in points], batch.scorer.reads
        batch.visit(captures)
        shape = (len(batch.examples), len(points), max(seq.inputs[-1].prompt for seq in batch.seqs))
        scores, best, chance = np.zeros(shape[:2]), np.zeros(shape, int), np.full(shape, np.nan)
        for layer, stream in enumerate(capture.value[:, :, 0] for capture in captures):
            logits = call.unembed(stream[reads.seq, reads.position], batch.scorer.outputs)
            scores[:, layer] = to_numpy(batch.values(logits)[0])
            for example, seq, rows in zip(batch.example, batch.seqs, stream, strict=True):
                logits = call.unembed(rows[: seq.inputs[-1].prompt])
                best[example, layer, : len(logits)] = to_numpy(logits.argmax(-1))
                chance[example, layer, : len(logits)] = to_numpy(
                    probabilities(call.encoder, logits).amax(-1)
                )
        return {"scores": scores, "best": best, "chance": chance}

    found = {k: np.moveaxis(v, 0, -1) for k, v in passes.map(read, "logit_lens").items()}
    best = np.full(found["best"].shape, "", object)
    tokens, dims = best[0].copy(), ("layer", "position", "example")
    for seq in passes.seqs:
        n = seq.inputs[-1].prompt
        tokens[:n, seq.example] = objects(encoder.show(seq.inputs[-1].ids[:n], True))
        for layer, ids in enumerate(found["best"][:, :n, seq.example].tolist()):
            labels = [encoder.labels.get(i, str(i)) for i in ids]
            best[layer, :n, seq.example] = (
                labels if encoder.labels else encoder.show(ids, True, alone=True)
            )
    variables = {"scores": (dims[::2], found["scores"]), "prediction": (dims, best)}
    variables |= {"probability": (dims, found["chance"]), "tokens": (dims[1:], tokens)}
    dataset = xr.Dataset(variables, dict(zip(dims, map(np.arange, best.shape), strict=True)))
    return Lens(dataset, passes.info(title="Logit lens", method="logit_lens"))


@verb
def logit_attribution(
    model: Model,
    prompts: PromptsLike,
    site: SiteLike = "head",
    *,
    by: Axes = None,
    edits: EditsLike = (),
    precision: Precision = "auto",
    memory: Memory = None,
    checkpoint: Folder = None,
    executor: ExecutorLike = None,
    progress: bool | None = None,
) -> Contributions:
    """What each cell writes straight into the answer's logit, less the foil's if there is one.

    Norms keep the scale that they had in the run, and a softcap its ratio of output to input,
    so the embedding, all `attn_out` and all `mlp_out` add up to the real logit, but for position
    embeddings and later biases. Paths through later blocks do not count: `self_repair` compares
    the two.

    Returns:
        Each cell's share as `effect`, and as `remainder` what the cells leave out.

    Examples:
        >>> causal.logit_attribution(model, pair, "head").sites(2)
        [Site('head', 9, head=6), Site('head', 10, head=7)]
    """
    call = Call(model, progress, memory, checkpoint, executor, precision=precision)
    prompts = as_prompts(prompts)
    sites = as_sites(site)
    require_one_answer(prompts, "logit_attribution")
    if strangers := [one for one in sites if not KINDS[one.kind].writes]:
        writers = [name for name, kind in KINDS.items() if kind.writes]
        raise CausalError(f"{strangers[0]} does not write to the stream. Use one of {writers}.")
    if by is None and all(KINDS[one.kind].stream and KINDS[one.kind].layers for one in sites):
        by = ("layer",) if len(sites) == 1 else ("site", "layer")
    layout, arch = Layout(call, prompts, sites, by), call.arch
    passes = Passes(call, prompts, "logit_diff" if prompts.foil else "logit", edits)
    grid, sites = layout.grid, layout.sites
    if not all(layer.additive for layer in arch.stacks[-1].layers):
        raise CausalError(
            f"{arch.name} normalises its stream inside each block, so no part writes straight to "
            "the logits. Use path_patch."
        )
    if not call.can_unembed:
        raise CausalError(f"{arch.name} mixes tokens after its last block. Use path_patch.")
    if any(one.stack == "encoder" for one in sites) and len(arch.stacks) == 2:
        raise CausalError("The encoder has no direct path to the logits. Use the decoder's sites.")
    if long := [seq for seq in passes.seqs if max(len(seq.answer), len(seq.foil)) > 1]:
        raise CausalError(
            f"Example {long[0].example}: the answer or foil has several tokens, so it has no one "
            "logit. Give the token that you mean."
        )
    cuts = [
        Transform(point, Tensor.detach)
        for point in branch_starts(arch, _ENDS, sites, encoder=False)
    ]

    def slopes(batch: Batch) -> Record:
        gates = closed_gates(batch, grid)
        actions = [*cuts, *gated(batch.run, grid, Zero(sites), gates)]
        (logit,) = batch.values(batch.logits(actions, within=Linearised()))
        written = -to_numpy(torch.autograd.grad(logit.sum(), gates)[0]).reshape(len(gates), -1)
        return {
            "written": np.where(existing(batch, grid).T, written, np.nan),
            "logit": to_numpy(logit),
        }

    found = passes.map(slopes, ["logit_attribution", sites, grid.by], gradients=True)
    quantity = f"mean direct contribution to {passes.metric.name}"
    info = passes.info(quantity=quantity, method="logit_attribution")
    measured = Measured(found["logit"] - found["written"].T, found["logit"], None, info)
    return layout.result(
        Contributions, measured, title=f"Direct logit attribution of {layout.name}"
    )
