"""Causal mediation analysis (Pearl 2001; Vig et al. 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from causal.data.alignment import align
from causal.data.lines import Array
from causal.data.prompts import Pairs, require_pairs
from causal.engine.jobs import Listed, Measured
from causal.engine.measure import measure
from causal.engine.options import Resources, may_dry_run, stage
from causal.errors import CausalError, check_choice, check_count
from causal.hooks.edits import Patch
from causal.hooks.sites import Cell, SiteLike
from causal.model import Model
from causal.patching import patching_job
from causal.results import statistics
from causal.results.effects import grid_to_json
from causal.results.mediation import Mediation, Selection, check_scale, scaled
from causal.results.storage import objects
from causal.sweeps import Cells, Layout, to_dataset


@may_dry_run
def mediate(
    model: Model,
    pairs: Pairs,
    site: SiteLike,
    *,
    by: Any = None,
    scale: str = "difference",
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Mediation:
    """Split the effect of changing clean (x) to corrupt (x') by each cell z of a site.

        causal.mediate(model, pairs, "head").indirect.top(5)

    total = m(x') - m(x); indirect = m(x, z := z(x')) - m(x); direct = m(x', z := z(x)) - m(x);
    interaction = total - direct - indirect. `scale="relative"` divides each by m(x), example by
    example. The other arguments are those of `patch`.
    """
    check_choice("scale", scale, ("difference", "relative"))
    require_pairs(pairs, "mediate")
    layout, there = patching_job(model, pairs, site, by, "noise", metric, edits)
    twin, back = patching_job(model, pairs, site, by, "denoise", metric, edits)
    matching = _matching_positions(layout, twin)
    indirect, direct = measure(
        model, [replace(there, source=None), back], engine, progress, **resources
    )
    check_scale(scale, indirect.baseline)
    title = f"Mediation through {layout.name}"
    result: Mediation = layout.effects(
        indirect, Mediation, title=title, method="mediate", scale=scale
    )
    held = direct.edited.reshape(*twin.grid.shape, -1)
    if matching is not None:
        axis = layout.grid.by.index("position")
        others = [dim for dim in range(held.ndim - 1) if dim != axis]
        index = np.expand_dims(matching, others)
        held = np.where(index >= 0, np.take_along_axis(held, index.clip(0), axis), direct.baseline)
    edited = result.dataset["edited"]
    result.dataset["held"] = edited.copy(data=held).where(edited.notnull())
    result.dataset["source"] = ("example", direct.baseline)
    return result


def _matching_positions(layout: Layout, twin: Layout) -> Array | None:
    """`[position, example]`: the corrupt sweep's index of each clean position, -1 if unpaired.

    Both effects must be of the same mediator, though the twins may number their tokens apart.
    """
    swept = "position" in layout.grid.by
    matching = np.full(
        (len(layout.grid.parts.get("position", ())), layout.scope.examples.max() + 1), -1
    )
    for site in layout.sites if swept else layout.grid.cover:
        track = layout.scope.anatomy.points(site)[0].track
        whole = "prompt" if site.position is None else site.position
        selectors = [
            [Cell(whole, part) for part in own.grid.parts["position"]] if swept else [site.position]
            for own in (layout, twin)
        ]
        mine, theirs = (
            [own.scope.positions(selector, track, lenient=True).table for selector in parts]
            for own, parts in zip((layout, twin), selectors, strict=True)
        )
        for row, (a, b) in enumerate(zip(layout.scope.lines, twin.scope.lines, strict=True)):
            partner = np.append(align(a.tracks[track], b.tracks[track]), -1)
            paired = set(partner.tolist()) - {-1}
            options = [set(table[row].tolist()) & paired for table in theirs]
            for index, table in enumerate(mine):
                wanted = set(partner[table[row]].tolist()) - {-1}
                if wanted not in options and (wanted or not swept):
                    raise CausalError(
                        f"Example {a.example}: {site} selects tokens in the clean prompt that do "
                        "not pair with those it selects in the corrupt one. Select by span, or "
                        "from the end; pairs.alignment(model) shows the pairing."
                    )
                if swept and wanted and not a.spare:
                    matching[index, a.example] = options.index(wanted)
    return matching if swept else None


@may_dry_run
def select_mediators(
    model: Model,
    pairs: Pairs,
    site: SiteLike,
    k: int | Sequence[int] = 10,
    *,
    method: str = "top",
    pool: int = 200,
    by: Any = None,
    scale: str = "difference",
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Selection:
    """Grow a set of mediators, and measure its joint indirect effect at each size.

        causal.select_mediators(model, pairs, "head", 10, method="greedy").sites(5)

    Args:
        k: The largest size, or a list of the sizes to measure.
        method: `"top"` adds cells in order of their own mean indirect effect. `"greedy"` adds
            whichever raises the joint effect most. Effects count in the direction of the total.
        pool: Greedy search tries only this many of the best single cells.

    The other arguments are those of `mediate`.
    """
    check_choice("method", method, ("top", "greedy"))
    check_choice("scale", scale, ("difference", "relative"))
    sizes = list(k) if isinstance(k, Sequence) else [k]
    for size in (*sizes, pool):
        check_count("k, like pool,", size)
    layout, job = patching_job(
        model, require_pairs(pairs, "select_mediators"), site, by, "noise", metric, edits
    )
    grid, patch = layout.grid, Patch(layout.sites, pairs.corrupt)

    def run(name: str, **changes: Any) -> Measured:
        return measure(
            model,
            [replace(job, advise=name == "singles", **changes)],
            engine,
            progress,
            **stage(resources, name),
        )[0]

    def joint(cells: Sequence[int]) -> Patch:
        return patch._at(tuple(site for cell in cells for site in grid.cell(cell)))

    singles = run("singles")
    base = singles.baseline
    # Held edits are on both sides of the total effect, as in `mediate`.
    source = run(
        "total", prompts=pairs.corrupt, variants=Listed([]), source=pairs.clean, clean=pairs.clean
    ).baseline
    check_scale(scale, base)
    sign = 1 if scaled(source, base, scale).mean() >= 0 else -1

    def gains(measured: Measured) -> Array:
        return np.nan_to_num(
            sign * statistics.mean(scaled(measured.edited, base, scale)), nan=-np.inf
        )

    ranked = np.argsort(-gains(singles), kind="stable")[
        : (~np.isnan(singles.edited)).any(1).sum()
    ].tolist()
    largest = min(max(sizes), len(ranked))
    order = ranked[: largest if method == "top" else 1]
    while len(order) < largest:
        rest = [cell for cell in ranked[: max(pool, largest)] if cell not in order]
        tried = run(
            f"step-{len(order)}", variants=Cells(grid, patch, rest), held=(*job.held, joint(order))
        )
        # A cell that an example lacks leaves it as the chosen ones do.
        tried.edited = np.where(np.isnan(tried.edited), tried.baseline, tried.edited)
        order.append(rest[int(gains(tried).argmax())])
    sizes = sorted(
        {min(size, largest) for size in sizes} if isinstance(k, Sequence) else range(1, largest + 1)
    )
    curve = run("curve", variants=Listed([[joint(order[:size])] for size in sizes]))
    added = objects(
        [", ".join(map(repr, grid.cell(order[size - 1], public=True))) for size in sizes]
    )
    dataset = to_dataset(
        replace(curve, source=source), ["size"], {"size": sizes, "added": ("size", added)}
    )
    title = f"Joint indirect effect of {layout.name}, {'top-k' if method == 'top' else 'greedy'}"
    own = {
        "title": title,
        "method": method,
        "scale": scale,
        "order": order,
        "grid": grid_to_json(grid),
    }
    result = Selection(dataset, curve.info | own)
    result._grid = grid
    return result
