"""Distributed alignment search (Geiger et al. 2023)."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from causal.concepts.samples import vector_site
from causal.data.prompts import Pairs, require_one_answer, require_pairs
from causal.data.splits import hold_out
from causal.engine.batch import Batch
from causal.engine.call import Call
from causal.engine.options import EngineName, Folder, Memory
from causal.engine.passes import Passes
from causal.engine.precision import Precision
from causal.engine.sweep import measure
from causal.engine.training import Figures, TrainingState, train
from causal.engine.variants import Listed, Measured, Sweep
from causal.errors import CausalError, check_count, warn
from causal.hooks import transformerlens
from causal.hooks.edits import EditsLike, Patch, as_edits
from causal.hooks.sites import SiteLike, site_to_json
from causal.model import Model
from causal.results.columns import with_columns
from causal.results.concepts import Alignment
from causal.storage import objects
from causal.verbs import verb


@verb
def align(
    model: Model,
    pairs: Pairs,
    site: SiteLike,
    rank: int = 1,
    *,
    held_out: float | Pairs = 0.25,
    steps: int = 100,
    batch_size: int = 16,
    seed: int = 0,
    edits: EditsLike = (),
    engine: EngineName = "auto",
    precision: Precision = "auto",
    memory: Memory = None,
    checkpoint: Folder = None,
    progress: bool | None = None,
) -> Alignment:
    """Learn the subspace whose corrupt value makes the clean prompt give the foil.

    Args:
        pairs: Their foil is the counterfactual label.
        rank: The subspace's dimensions.
        held_out: The share of the pairs on which it is measured, or other pairs.

    Returns:
        The subspace as `site`. Its interchange accuracy stands beside no edit, a random subspace,
        the whole site, and a search for arbitrary labels, which shows what a search can force.

    Examples:
        >>> causal.concepts.align(model, pairs, Site("resid_pre", 11, position=-1), steps=2).site
        Site('resid_pre', 11, position=-1, directions=<1 x 768>)
    """
    call = Call(model, progress, memory, checkpoint, engine=engine, precision=precision)
    site = vector_site(call, site)
    if require_pairs(pairs, "align").foil is None:
        raise CausalError("align needs each pair's counterfactual label. Give it as foil=.")
    require_one_answer(pairs.clean, "align")
    width, held = call.arch.locations[call.arch.points(site)[0]].width, as_edits(edits)
    for name, count in (("rank", rank), ("steps", steps), ("batch_size", batch_size)):
        check_count(name, count)
    if rank > width:
        raise CausalError(f"rank={rank}, but {site} has {width} dimensions. Lower it.")
    fitted, unseen = hold_out(pairs, held_out, seed)
    if any(seq.answer == seq.foil for seq in call.encoder.examples(pairs.clean, advise=False)):
        warn(
            "In some pairs the foil is the answer, so doing nothing is right. They inflate the "
            "accuracy."
        )

    def search(stage: str, pairs: Pairs) -> tuple[Tensor, pd.DataFrame]:
        passes = Passes(call, pairs.clean.replace(answer=pairs.foil, foil=None), "logprob", held)
        passes.check([Patch(site, pairs.corrupt)])
        subspace = transformerlens.learned_subspace(width, rank, seed)
        optimiser = torch.optim.Adam(subspace.parameters(), 0.5 / width**0.5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)

        def step(number: int, batch: Batch) -> Figures:
            patch = Patch(site._narrow(directions=subspace.basis.T), pairs.corrupt)
            loss = -batch.values(batch.logits(batch.run.compile([patch]))).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            return {"loss": loss.item()}

        state = TrainingState(list(subspace.parameters()), optimiser, schedule=schedule)
        identity = passes.identity(["align", pairs.corrupt, site, rank, steps, batch_size, seed])
        with call.differentiating():
            batches = passes.minibatches(batch_size, passes.batch, [site])
            history = train(call.stage(stage), state, batches, step, steps, seed, identity)
        return subspace.basis.T.detach().clone(), history

    def interchange(pairs: Pairs, *bases: Tensor | None, real: bool) -> Measured:
        variants = [[Patch(site.replace(directions=basis), pairs.corrupt)] for basis in bases]
        # A control may well do nothing, which needs no warning.
        sweep = Sweep(pairs.clean, Listed(variants + [[]] * real), "logit_diff", held, advise=real)
        return measure(call.replace(checkpoint=None), sweep)[0]

    learned, history = search("learned", fitted)
    forced, _ = search("control", _arbitrary(model, fitted, seed))
    random = transformerlens.learned_subspace(width, rank, seed + 1).basis.T.detach()
    real = interchange(unseen, learned, random, None, real=True)
    fake = interchange(_arbitrary(model, unseen, seed), forced, real=False)
    conditions = objects(["learned", "random", "whole site", "no edit", "arbitrary labels"])
    edited = (("condition", "example"), np.concatenate([real.edited, fake.edited]))
    dataset = xr.Dataset(
        {"edited": edited}, {"condition": conditions, "example": np.arange(len(unseen))}
    )
    dataset = dataset.assign(
        directions=(("row", "unit"), learned.numpy()), loss=("step", history["loss"])
    )
    title = f"Interchange in {rank} learned dimension{'s' * (rank > 1)} of {site}"
    info = {"title": title, "method": "das", "seed": seed, "where": site_to_json(site)}
    return Alignment(with_columns(dataset, unseen.clean), real.info | info | {"variants": []})


def _arbitrary(model: Model, pairs: Pairs, seed: int) -> Pairs:
    """Each token stands for an unrelated one; a classifier's two labels are swapped at random."""
    seqs = model.encoder.examples(pairs.clean, advise=False)
    if model.encoder.labels:
        generator = np.random.default_rng([seed, len(pairs)])
        targets = [generator.permutation([seq.answer[0], seq.foil[0]]).tolist() for seq in seqs]
    else:
        other = np.random.default_rng(seed).permutation(model.encoder.vocabulary).tolist()
        targets = [[other[seq.answer[0]], other[seq.foil[0]]] for seq in seqs]
    return Pairs(pairs.clean, pairs.corrupt, *map(list, zip(*targets, strict=True)))
