"""What the sweeping methods share: cells as variants, and measurements as `Effects`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from causal.data.lines import Line
from causal.data.prompts import Prompts
from causal.engine.jobs import Measured
from causal.hooks.cells import Grid
from causal.hooks.edits import Edit
from causal.hooks.scope import Scope
from causal.hooks.sites import SiteLike, as_sites
from causal.model import Model, require_model
from causal.results.effects import Effects, grid_to_json
from causal.results.storage import objects


@dataclass
class Cells:
    """One edit, moved to each cell of a grid in turn, or to the cells `only`."""

    grid: Grid
    edit: Edit
    only: Sequence[int] | None = None

    @property
    def cover(self) -> Sequence[Edit]:
        # One site each: sites that are never edited together need no common basis.
        return [self.edit._at((site,)) for site in self.grid.cover]

    @property
    def identity(self) -> Any:
        return self.grid.sites, self.grid.by, self.grid.parts, self.edit, self.only

    def __len__(self) -> int:
        return len(self.grid if self.only is None else self.only)

    def __getitem__(self, index: int) -> Sequence[Edit] | None:
        sites = self.grid.cell(index if self.only is None else int(self.only[index]))
        return [self.edit._at(sites)] if sites else None


class Layout:
    """A grid over some prompts, and the labels of its results."""

    def __init__(self, model: Model, prompts: Prompts, site: SiteLike, by: Any) -> None:
        with require_model(model)._network.borrowed():
            self.scope = Scope(model._network.anatomy, model.encoder.lines(prompts, advise=False))
        self.model, self.grid = model, Grid.of(self.scope, as_sites(site), by)
        self.sites = self.grid.sites

    @property
    def name(self) -> str:
        """The sites, briefly, for a title."""
        kinds = ", ".join(dict.fromkeys(site.kind for site in self.sites))
        only = repr(self.sites[0])
        return (
            only
            if len(self.sites) == 1 and self.sites[0]._selectors() and len(only) < 45
            else kinds
        )

    def coords(self) -> dict[str, Any]:
        coords: dict[str, Any] = dict(self.grid.coords)
        if "position" in coords:
            track = self.scope.anatomy.points(self.sites[0])[0].track
            tokens = [self._tokens(part, track) for part in self.grid.parts["position"]]
            alike = all(len(set(own)) == 1 for own in tokens)
            shown = self.model.encoder.show([own[0] for own in tokens])
            title = "token (position)" if alike else "token of the first example (position)"
            coords["token"] = ("position", objects(shown), {"title": title})
        return coords

    def _tokens(self, part: Any, track: int) -> list[int]:
        positions = self.scope.positions(part, track, lenient=True).table[:, 0]
        lines: Sequence[Line] = self.scope.lines
        return [
            line.tracks[track].ids[p] for line, p in zip(lines, positions, strict=True) if p >= 0
        ]

    def effects(self, measured: Measured, cls: Any = Effects, **info: Any) -> Any:
        info |= {"site": [repr(site) for site in self.sites], "grid": grid_to_json(self.grid)}
        result = cls(to_dataset(measured, self.grid.by, self.coords()), measured.info | info)
        result._grid = self.grid
        return result


def to_dataset(measured: Measured, by: Sequence[str], coords: dict[str, Any]) -> xr.Dataset:
    shape = [*(len(coords[axis]) for axis in by), -1]
    variables = {
        "edited": ((*by, "example"), measured.edited.reshape(shape)),
        "baseline": ("example", measured.baseline),
    }
    if measured.source is not None:
        variables["source"] = ("example", measured.source)
    return xr.Dataset(variables, coords | {"example": np.arange(len(measured.baseline))})
