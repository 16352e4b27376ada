"""Cuts sites into the cells of a sweep."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from causal.errors import CausalError, check_choice
from causal.hooks.anatomy import indices
from causal.hooks.autoencoders import joins_heads
from causal.hooks.scope import Scope
from causal.hooks.sites import KINDS_WITH_HEADS, KINDS_WITHOUT_LAYERS, Cell, Site, SpanToken

AXES = ("layer", "head", "unit", "position", "span", "direction", "site")


def default_axes(sites: Sequence[Site]) -> tuple[str, ...]:
    def of(site: Site) -> tuple[str, ...]:
        kind = "neuron" if joins_heads(site) else site.kind
        if kind in KINDS_WITHOUT_LAYERS:
            return ("position",)
        return (
            "layer",
            "head" if kind in KINDS_WITH_HEADS else "unit" if kind == "neuron" else "position",
        )

    defaults = {of(site) for site in sites}
    return defaults.pop() if len(defaults) == 1 else ("site",)


class Grid:
    """The cells of some sites along the axes `by`, in row-major order.

    Attributes:
        parts: For each axis, what each of its coordinates selects.
        has: For each site and axis, the parts that the site covers.
    """

    def __init__(
        self, sites: Sequence[Site], parts: dict[str, list[Any]], has: Sequence[Mapping[str, Any]]
    ) -> None:
        self.sites, self.parts, self.by = tuple(sites), parts, tuple(parts)
        self.has = [{axis: set(own[axis]) for axis in parts} for own in has]
        self.shape = tuple(len(own) for own in parts.values())
        self._rows = [
            None if s.directions is None else list(torch.atleast_2d(s.directions)) for s in sites
        ]

    @classmethod
    def of(cls, scope: Scope, sites: Sequence[Site], by: Any) -> Grid:
        by = default_axes(sites) if by is None else by
        by = tuple(by) if np.iterable(by) and not isinstance(by, str) else (by,)
        for axis in by:
            check_choice("axis in by=", axis, AXES)
        if len(set(by)) < len(by) or {"span", "position"} <= set(by):
            raise CausalError(f"by={by} sweeps the same axis twice. Drop one.")
        has = [{axis: _parts(scope, site, axis, i) for axis in by} for i, site in enumerate(sites)]
        parts = {axis: list(dict.fromkeys(p for own in has for p in own[axis])) for axis in by}
        for axis, own in parts.items():
            if len(sites) > 1 and all(isinstance(part, int) for part in own):
                parts[axis] = sorted(own)
        return cls(sites, parts, has)

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def coords(self) -> dict[str, list[Any]]:
        coords = dict(self.parts)
        if "site" in coords:
            names = [repr(site) for site in self.sites]
            coords["site"] = [
                n if names.count(n) == 1 else f"{n} #{i}" for i, n in enumerate(names)
            ]
        if any(isinstance(part, SpanToken) for part in coords.get("position", ())):
            coords["position"] = [repr(part) for part in coords["position"]]
        return coords

    @property
    def cover(self) -> tuple[Site, ...]:
        """Sites that between them hold every cell, and name every position selector in use."""
        if "span" in self.by:
            pairs = zip(self.sites, self.has, strict=True)
            return tuple(site._narrow(position=n) for site, own in pairs for n in own["span"])
        if "position" in self.by:
            return tuple(site._narrow(position=_whole(site)) for site in self.sites)
        return self.sites

    def cell(self, index: int, public: bool = False) -> tuple[Site, ...]:
        """The sites of one cell; none if it does not exist. `public` ones are for the user."""
        at = {}
        for axis, size in zip(self.by[::-1], self.shape[::-1], strict=True):
            index, step = divmod(index, size)
            at[axis] = self.parts[axis][step]
        found = []
        for number in (at["site"],) if "site" in at else range(len(self.sites)):
            site, rows = self.sites[number], self._rows[number]
            if not all(part in self.has[number][axis] for axis, part in at.items()):
                continue
            selectors: dict[str, Any] = {
                axis: at[axis] for axis in ("layer", "head", "unit") if axis in at
            }
            if "position" in at:
                part = at["position"]
                selectors["position"] = part if public else Cell(_whole(site), part)
            if "span" in at:
                selectors["position"] = at["span"]
            if "direction" in at and rows is not None:
                selectors["directions"] = rows[at["direction"]]
            found.append(site._narrow(**selectors))
        return tuple(found)


def _whole(site: Site) -> Any:
    """A sweep by position covers the prompt, unless the site says otherwise."""
    return "prompt" if site.position is None else site.position


def _parts(scope: Scope, site: Site, axis: str, number: int) -> list[Any]:
    points = scope.anatomy.points(site)
    lacks = {
        "layer": site.kind in KINDS_WITHOUT_LAYERS,
        "head": site.kind not in KINDS_WITH_HEADS or joins_heads(site),
        "unit": site.kind == "pattern" or site.directions is not None,
        "direction": site.directions is None,
    }
    if lacks.get(axis):
        raise CausalError(f"{site} has no {axis} axis to sweep. Drop {axis!r} from by=.")
    if axis == "site":
        return [number]
    if axis == "layer":
        return [point.layer for point in points]
    if axis == "direction":
        return list(range(len(torch.atleast_2d(site.directions))))
    regions = [scope.region(site, point) for point in points]
    if axis in ("head", "unit"):
        sizes = {region.n_heads if axis == "head" else region.n_units for region in regions}
        if len(sizes) > 1:
            raise CausalError(f"{site}: its layers differ in their {axis}s. List a site for each.")
        return indices(site, axis, max(sizes)) or list(range(max(sizes)))
    selector, track = _whole(site), points[0].track
    items = selector if isinstance(selector, tuple) else (selector,)
    if axis == "span":
        spans = [line.tracks[track].spans for line in scope.lines]
        shared = [name for name in spans[0] if all(name in own for own in spans)]
        names = shared if site.position is None else list(items)
        if not names or not all(isinstance(name, str) for name in names):
            raise CausalError(
                f"by='span' needs named spans that every example has, and {site} selects none. "
                "Name some with spans=, and give position= only span names."
            )
        return names
    parts: list[Any] = []
    for item in items:
        table = scope.positions(item, track).table
        parts += (
            [item] if isinstance(item, int | SpanToken) else np.unique(table[table >= 0]).tolist()
        )
    return list(dict.fromkeys(parts))
