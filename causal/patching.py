"""Scores, sweeps, activation patching and ablation."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any, Unpack

import numpy as np
import xarray as xr

from causal.data.prompts import Pairs, Prompts, as_prompts, require_pairs
from causal.engine.jobs import Job, Listed
from causal.engine.measure import measure
from causal.engine.options import Resources, may_dry_run
from causal.errors import CausalError, check_choice
from causal.hooks.edits import Edit, Mean, Patch, Zero, as_edits
from causal.hooks.sites import SiteLike
from causal.model import Model, require_model
from causal.results.effects import Effects
from causal.results.storage import objects
from causal.sweeps import Cells, Layout, to_dataset

DIRECTIONS = {
    "denoise": "clean {} patched into the corrupt run",
    "noise": "corrupt {} patched into the clean run",
}


def score(model: Model, prompts: Any, edits: Any = (), *, metric: Any = None) -> xr.DataArray:
    """The metric of each example under some edits.

    causal.score(model, pairs, Zero(Site("head", 9, head=9)))
    """
    job = Job(as_prompts(prompts), Listed([]), metric, as_edits(edits))
    (measured,) = measure(require_model(model), [job], "plain", None)
    coords = {"example": np.arange(len(job.prompts))}
    return xr.DataArray(measured.baseline, coords, name=measured.info["metric"])


@may_dry_run
def sweep(
    model: Model,
    prompts: Any,
    variants: Mapping[Any, Any],
    *,
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Effects:
    """Run any variants, given as `{label: edits}`. The dims are `("variant", "example")`.

        causal.sweep(model, prompts, {s: Add(site, s * vector) for s in (0, 2, 4)})

    The other arguments are those of `patch`.
    """
    if not isinstance(variants, Mapping) or not variants:
        raise CausalError("sweep takes a non-empty dict of variants: {label: edits, ...}.")
    listed = Listed([as_edits(own) for own in variants.values()])
    source = prompts.corrupt if isinstance(prompts, Pairs) else None
    job = Job(as_prompts(prompts), listed, metric, as_edits(edits), source)
    (measured,) = measure(require_model(model), [job], engine, progress, **resources)
    labels = list(variants)
    numeric = all(isinstance(label, Real) and not isinstance(label, bool) for label in labels)
    dataset = to_dataset(measured, ["variant"], {"variant": labels if numeric else objects(labels)})
    described = [[repr(edit) for edit in own] for own in listed.variants]
    return Effects(dataset, measured.info | {"title": "Edited variants", "variants": described})


@may_dry_run
def patch(
    model: Model,
    pairs: Pairs,
    site: SiteLike,
    *,
    by: Any = None,
    mode: str = "denoise",
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Effects:
    """Activation patching: copy each cell of a site from one prompt's run into its twin's.

        causal.patch(model, pairs, "head").top(5)

    Args:
        model: From `causal.load`.
        pairs: The clean and corrupt prompts.
        site: What is patched.
        by: The axes swept, from `layer`, `head`, `unit`, `position`, `span`, `direction` and
            `site`. The rest of the site is patched jointly, so `by=()` is one edit. By default
            `("layer", "head")`, `("layer", "unit")` for neurons, else `("layer", "position")`.
        mode: `"denoise"` runs the corrupt prompt with clean activations written in, which asks
            what suffices. `"noise"` is the reverse, and asks what is needed.
        metric: A name from `causal.metrics`, or a function `(logits, data) -> [n]`.
        edits: Held in the baseline and every variant, but not in source runs.
        engine: `"plain"`, `"fast"`, or `"auto"` for the fast one where it checks out.
        progress: Show a bar. By default, once the work has taken two seconds.
        **resources: `memory`, `checkpoint`, `executor` and `dry_run`, for big sweeps.
    """
    layout, job = patching_job(model, require_pairs(pairs, "patch"), site, by, mode, metric, edits)
    (measured,) = measure(model, [job], engine, progress, **resources)
    title = "Activation patching: " + DIRECTIONS[mode].format(layout.name)
    effects: Effects = layout.effects(measured, title=title, method="patch", mode=mode)
    return effects


def patching_job(
    model: Model, pairs: Pairs, site: SiteLike, by: Any, mode: str, metric: Any, edits: Any
) -> tuple[Layout, Job]:
    check_choice("mode", mode, DIRECTIONS)
    run, source = (
        (pairs.corrupt, pairs.clean) if mode == "denoise" else (pairs.clean, pairs.corrupt)
    )
    layout = Layout(model, run, site, by)
    variants = Cells(layout.grid, Patch(layout.sites, source))
    clean = source if mode == "denoise" else None
    return layout, Job(
        run, variants, metric, as_edits(edits), source, clean, prompt_only=layout.prompt_only
    )


@may_dry_run
def ablate(
    model: Model,
    prompts: Any,
    site: SiteLike,
    *,
    by: Any = None,
    to: str = "zero",
    over: Any = None,
    seed: int = 0,
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Effects:
    """Knock out each cell of a site in turn.

        causal.ablate(model, pairs, "head", to="mean")

    Args:
        to: `"zero"`, `"mean"` (position by position), or `"resample"`.
        over: The prompts that the mean or the resampled values come from; by default a pair's
            corrupt prompts. To resample, each example takes its own prompt of `over` if there
            is one for each and it differs; otherwise another, drawn by `seed`.

    The other arguments are those of `patch`.
    """
    check_choice("to=", to, ("zero", "mean", "resample"))
    run, corrupt = as_prompts(prompts), prompts.corrupt if isinstance(prompts, Pairs) else None
    layout = Layout(model, run, site, by)
    edit: Edit = Zero(layout.sites)
    if to == "zero" and over is not None:
        raise CausalError("over= has no use with to='zero'. Pass to='mean' or to='resample'.")
    if to != "zero":
        if over is None and corrupt is None:
            raise CausalError(f"to={to!r} needs prompts to take values from. Pass over=, or Pairs.")
        pool = corrupt if over is None else as_prompts(over)
        assert pool is not None
        if to == "mean":
            edit = Mean(layout.sites, pool)
        else:
            edit = Patch(layout.sites, pool if pool is corrupt else _draw(model, run, pool, seed))
    job = Job(
        run,
        Cells(layout.grid, edit),
        metric,
        as_edits(edits),
        corrupt,
        prompt_only=layout.prompt_only,
    )
    (measured,) = measure(model, [job], engine, progress, **resources)
    title = f"{to.capitalize()} ablation of {layout.name}"
    own = {"to": to, "seed": seed, "over": None if to == "zero" else repr(pool)}
    effects: Effects = layout.effects(measured, title=title, method="ablate", **own)
    return effects


def _draw(model: Model, prompts: Prompts, pool: Prompts, seed: int) -> Prompts:
    """Another prompt for each example, of the same length where there is one."""
    if len(pool) == len(prompts) and all(
        a != b for a, b in zip(prompts._keys, pool._keys, strict=True)
    ):
        return pool
    mine, theirs = (model.encoder.examples(own, read=False) for own in (prompts, pool))
    chosen = []
    for line in mine:
        others = [other for other in theirs if other.tracks[0].ids != line.tracks[0].ids]
        if not others:
            raise CausalError(f"over= has only example {line.example}'s own prompt. Add others.")
        others = [other for other in others if other.lengths == line.lengths] or others
        generator = np.random.default_rng([seed, line.repeat, *line.tracks[0].ids])
        chosen.append(others[generator.integers(len(others))].example)
    return pool[chosen]
