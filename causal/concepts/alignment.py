"""Distributed alignment search (Geiger et al. 2023)."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from causal.concepts.probes import site_for_directions
from causal.data.prompts import Pairs, require_pairs
from causal.engine.budget import chunks
from causal.engine.jobs import Job, Listed
from causal.engine.measure import measure
from causal.engine.passes import Batch, passes
from causal.engine.training import endlessly, hold_out, train
from causal.errors import CausalError, check_count, warn
from causal.hooks import lens
from causal.hooks.edits import Patch
from causal.hooks.sites import Site, site_to_json
from causal.model import Model, require_model
from causal.patching import sweep
from causal.results.concepts import Alignment
from causal.results.storage import objects
from causal.sweeps import to_dataset


def align(
    model: Model,
    pairs: Pairs,
    site: Any,
    rank: int = 1,
    *,
    held_out: float | Pairs = 0.25,
    steps: int = 100,
    batch_size: int = 16,
    seed: int = 0,
    memory: Any = None,
    progress: bool | None = None,
) -> Alignment:
    """Learn the subspace whose corrupt value makes the clean prompt give the foil.

        causal.concepts.align(model, pairs, Site("resid_pre", 4, position="subject")).site

    The foil is the counterfactual label. The held-out interchange accuracy stands beside no
    edit, a random subspace, the whole site, and a search for arbitrary labels, which shows how
    much such a search can force.
    """
    own, network = site_for_directions(site), require_model(model)._network
    if require_pairs(pairs, "align").foil is None:
        raise CausalError("align needs each pair's counterfactual label. Give it as foil=.")
    width = network.anatomy.taps[network.anatomy.points(own)[0]].width
    for name, count in (("rank", rank), ("steps", steps), ("batch_size", batch_size)):
        check_count(name, count)
    if rank > width:
        raise CausalError(f"rank={rank}, but {own} has {width} dimensions. Lower it.")
    fitted, unseen = hold_out(pairs, held_out, seed)
    if any(line.answer == line.foil for line in model.encoder.examples(pairs.clean, advise=False)):
        warn(
            "In some pairs the foil is the answer, so doing nothing is right. They inflate the "
            "accuracy."
        )
    options = (own, width, rank, steps, batch_size, seed, memory, progress)
    learned, history = _search(model, fitted, *options)
    forced, _ = _search(model, _arbitrary(model, fitted, seed), *options)
    sites = {
        "learned": learned,
        "random": lens.learned_subspace(width, rank, seed + 1).basis.T.detach(),
        "whole site": None,
    }
    variants = {
        name: Patch(own.replace(directions=rows), unseen.corrupt) for name, rows in sites.items()
    }
    real = sweep(
        model,
        unseen.clean,
        variants | {"no edit": ()},
        metric="logit_diff",
        memory=memory,
        progress=progress,
    )
    control = _arbitrary(model, unseen, seed)
    edit = Patch(own.replace(directions=forced), control.corrupt)
    # A control may well do nothing, which needs no warning.
    job = Job(control.clean, Listed([[edit]]), "logit_diff", advise=False)
    (measured,) = measure(model, [job], progress=progress, memory=memory)
    fake = to_dataset(measured, ["variant"], {"variant": objects(["arbitrary labels"])})
    dataset = xr.Dataset(
        {
            "edited": xr.concat([real.edited, fake["edited"]], "variant").rename(
                variant="condition"
            ),
            "directions": (("row", "unit"), learned.numpy()),
            "loss": ("step", history["loss"]),
        }
    )
    title = f"Interchange in {rank} learned dimension{'s' * (rank > 1)} of {own}"
    return Alignment(
        dataset,
        real.info
        | {
            "title": title,
            "method": "das",
            "seed": seed,
            "where": site_to_json(own),
            "variants": [],
        },
    )


def _search(
    model: Model,
    pairs: Pairs,
    site: Site,
    width: int,
    rank: int,
    steps: int,
    batch_size: int,
    seed: int,
    memory: Any,
    progress: bool | None,
) -> tuple[Tensor, pd.DataFrame]:
    with passes(
        model, pairs.clean.replace(answer=pairs.foil, foil=None), "logprob", memory=memory
    ) as runs:
        runs.check([Patch(site, pairs.corrupt)])
        longest = max(sum(line.lengths) for line in runs.lines)
        groups = chunks(runs.lines, min(runs.tokens, batch_size * longest), runs.network.may_pad)
        subspace, order = (
            lens.learned_subspace(width, rank, seed),
            endlessly(range(len(groups)), seed),
        )
        optimiser = torch.optim.Adam(subspace.parameters(), 0.5 / width**0.5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)

        @functools.lru_cache(64)
        def batch_of(number: int) -> Batch:
            return runs.batch(groups[number])

        def step(number: int) -> dict[str, float]:
            batch = batch_of(next(order))
            actions = batch.run.bind(
                [Patch(site._narrow(directions=subspace.basis.T), pairs.corrupt)]
            )
            loss = -batch.values(batch.logits(actions)).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            return {"loss": loss.item()}

        history = train(steps, step, progress)
    return subspace.basis.T.detach().clone(), history


def _arbitrary(model: Model, pairs: Pairs, seed: int) -> Pairs:
    """Each token stands for an unrelated one; a classifier's two labels are swapped at random."""
    lines = model.encoder.examples(pairs.clean, advise=False)
    if model.encoder.task == "classifier":
        generator = np.random.default_rng([seed, len(pairs)])
        targets = [generator.permutation([line.answer[0], line.foil[0]]).tolist() for line in lines]
    else:
        other = np.random.default_rng(seed).permutation(model.encoder.vocabulary).tolist()
        targets = [[other[line.answer[0]], other[line.foil[0]]] for line in lines]
    return Pairs(pairs.clean, pairs.corrupt, *map(list, zip(*targets, strict=True)))
