"""Finds the strongest of very many cells: estimate all, then patch the leaders exactly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from causal.data.lines import Ints
from causal.data.prompts import Pairs, require_pairs
from causal.engine.budget import require_room
from causal.engine.checkpoint import Checkpoint, Record
from causal.engine.estimates import estimate, existing
from causal.engine.jobs import Job, Measured
from causal.engine.measure import call_of, check_resources, measure
from causal.engine.options import Resources, may_dry_run, stage
from causal.engine.passes import Passes, fetched, passes
from causal.engine.work import Work
from causal.errors import CausalError, check_count, warn
from causal.hooks.sites import SiteLike
from causal.model import Model
from causal.patching import DIRECTIONS, patching_job
from causal.results import statistics
from causal.results.screening import Screen
from causal.sweeps import Cells


@may_dry_run
def screen(
    model: Model,
    pairs: Pairs,
    site: SiteLike,
    *,
    by: Any = None,
    mode: str = "denoise",
    top: int = 50,
    seed: int = 0,
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Screen:
    """`patch` for sites with too many cells to try them all.

        causal.screen(model, pairs, "neuron").top(20)

    Gradients estimate every cell (AtP*). The leaders are patched exactly, round by round, until
    a round leaves the best `top` as they were. Then `top` more, drawn by `seed`, are patched
    as a check. The other arguments are those of `patch`.
    """
    check_count("top", top)
    check_resources(resources)
    layout, job = patching_job(model, require_pairs(pairs, "screen"), site, by, mode, metric, edits)
    cells, grid, rounds = job.variants, layout.grid, list[Measured]()
    assert isinstance(cells, Cells)
    require_room(2 * len(grid) * len(pairs), f"{len(grid):,} cells", "Screen a part of the site.")
    effects, exact = np.zeros((len(grid), len(pairs))), np.zeros(len(grid), bool)

    def verify(chosen: Ints) -> None:
        chosen = np.unique(chosen)
        own = replace(job, variants=replace(cells, only=chosen.tolist()), advise=not rounds)
        rounds.extend(
            measure(model, [own], engine, progress, **stage(resources, f"round-{len(rounds)}"))
        )
        effects[chosen], exact[chosen] = rounds[-1].edited - rounds[-1].baseline, True

    if resources.get("dry_run"):
        verify(np.linspace(0, len(grid) - 1, 6 * top).astype(np.int64))
    scores = np.zeros(len(grid))
    shortest = min(line.lengths[0] for line in layout.scope.lines)
    # Each backward pass leaves a gradient for every cell and every pattern.
    extra = (model.n_layers + 1) * (model.n_layers + 4 * len(grid) // (shortest * model.d_model))
    with passes(model, job.prompts, metric, edits, resources.get("memory"), extra) as runs:
        if runs.metric.needs_reference and mode == "noise" and not runs.held:
            raise CausalError(
                "KL is at its minimum on the clean run, so its gradient there is only rounding "
                "noise. Use mode='denoise', or another metric."
            )
        runs.check(cells.cover)
        folder = stage(resources, "estimates").get("checkpoint")
        for record in _estimates(runs, job, cells, folder, progress):
            effects[:, record["examples"]] = record["effects"]
            scores += record["scores"] / len(pairs)
    estimates = statistics.mean(effects)
    real = ~np.isnan(estimates)
    rankings = [np.argsort(-np.nan_to_num(own), kind="stable") for own in (abs(estimates), scores)]

    def leaders() -> set[int]:
        known = np.flatnonzero(exact)
        return set(known[np.argsort(-abs(statistics.mean(effects[known])), kind="stable")[:top]])

    def settle() -> None:
        before = None
        while before != leaders() and (real & ~exact).any():
            before = leaders()
            verify(np.concatenate([order[(real & ~exact)[order]][:top] for order in rankings]))

    settle()
    checked = np.random.default_rng(seed).permutation(np.flatnonzero(real & ~exact))[:top]
    if len(checked):
        verify(checked)
    if missed := len(leaders() & set(checked)):
        warn(
            f"{missed} of {len(checked)} cells drawn at random belong in the top {top}, so the "
            "estimates miss strong cells here. Raise top=, or use patch."
        )
    errors = abs(statistics.mean(effects[checked]) - estimates[checked])
    check = {"cells": len(checked), "missed": missed, "largest_error": float(errors.max(initial=0))}
    measured = replace(rounds[0], edited=effects + rounds[0].baseline)
    title = "Screen: " + DIRECTIONS[mode].format(layout.name)
    own = {"method": "screen", "mode": mode, "top": top, "seed": seed, "check": check}
    result: Screen = layout.effects(measured, Screen, title=title, **own)
    for name, values in (("exact", exact), ("estimate", estimates), ("score", scores)):
        result.dataset[name] = (grid.by, values.reshape(grid.shape))
    return result


def _estimates(
    runs: Passes, job: Job, cells: Cells, folder: Any, progress: bool | None
) -> Iterator[Record]:
    """Each example once: from the checkpoint, or from a batch's gradients."""
    checkpoint, done = None, set[int]()
    if folder is not None:
        checkpoint = Checkpoint(folder, call_of([Work(runs.sources, job, "plain", None)]))
        for record in checkpoint.records():
            if done.isdisjoint(record["examples"].tolist()):
                done.update(record["examples"].tolist())
                yield record
    for batch in runs.batches(progress, "estimates", skip=done):
        batch.compare_with(job.clean)
        signed, unsigned = map(fetched, estimate(batch, cells.grid, cells.edit))
        effects = np.where(existing(batch, cells.grid), signed.T, np.nan)
        record = {
            "examples": np.array(batch.examples),
            "effects": effects,
            "scores": unsigned.sum(0),
        }
        if checkpoint is not None:
            checkpoint.add(record)
            checkpoint.flush()
        yield record
