"""A sweep's grid as plain data, so that a saved result can give its cells as sites."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from causal.hooks.interventions.grid import Grid
from causal.hooks.sites import SpanToken, SparseAutoencoder, site_from_json, site_to_json


def grid_to_json(grid: Grid) -> dict[str, Any]:
    def stored(parts: Iterable[object]) -> list[object]:
        return [asdict(part) if isinstance(part, SpanToken) else part for part in parts]

    return {
        "sites": [site_to_json(site) for site in grid.sites],
        "parts": {axis: stored(parts) for axis, parts in grid.parts.items()},
        # Listed only where a site covers less than the whole axis.
        "has": [
            {
                a: stored(sorted(has[a], key=str))
                for a, n in zip(grid.by, grid.shape, strict=True)
                if len(has[a]) < n
            }
            for has in grid.has
        ],
    }


def grid_from_json(stored: dict[str, Any], features: SparseAutoencoder | None) -> Grid:
    def parts(axes: dict[str, Any]) -> dict[str, list[Any]]:
        return {
            axis: [SpanToken(**part) if isinstance(part, dict) else part for part in values]
            for axis, values in axes.items()
        }

    whole = parts(stored["parts"])
    sites = [site_from_json(site, features) for site in stored["sites"]]
    return Grid(sites, whole, [whole | parts(has) for has in stored["has"]])
