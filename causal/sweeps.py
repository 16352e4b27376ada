"""What the sweeping methods share: cells as variants, and measurements as `Effects`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from causal.data.prompts import Prompts
from causal.engine.jobs import Measured
from causal.errors import warn
from causal.hooks.cells import Grid
from causal.hooks.edits import Edit
from causal.hooks.scope import Scope
from causal.hooks.sites import SiteLike, as_sites
from causal.model import Model, require_model
from causal.results.effects import Effects, grid_to_json
from causal.results.storage import objects

_VARIES = "(varies)"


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

    @property
    def prompt_only(self) -> bool:
        on_answers = (s for s in self.sites if self.scope.anatomy.points(s)[0].track == -1)
        return "position" in self.grid.by and any(site.position is None for site in on_answers)

    def effects(self, measured: Measured, cls: Any = Effects, **info: Any) -> Any:
        info |= {"site": [repr(site) for site in self.sites], "grid": grid_to_json(self.grid)}
        dataset = to_dataset(measured, self.grid.by, dict(self.grid.coords))
        if "position" in self.grid.by:
            dataset = self._with_tokens(dataset, aligns=info.get("method") != "trace")
        result = cls(dataset, measured.info | info)
        result._grid = self.grid
        return result

    def _with_tokens(self, dataset: xr.Dataset, aligns: bool) -> xr.Dataset:
        """Each example's own `tokens`, and as the coordinate `token` what they all share."""
        track = self.scope.anatomy.points(self.sites[0])[0].track
        parts, encoder = self.grid.parts["position"], self.model.encoder
        places = np.array([self.scope.positions(p, track, lenient=True).table[:, 0] for p in parts])
        lines = [(row, line) for row, line in enumerate(self.scope.lines) if not line.spare]
        tokens = np.full((len(parts), len(lines)), "", object)
        for row, line in lines:
            shown = [*encoder.show(line.tracks[track].ids, target=track == -1), ""]
            tokens[:, line.example] = objects([shown[place] for place in places[:, row]])
        present = places[:, [row for row, _ in lines]] >= 0
        distinct = [list(dict.fromkeys(own[has])) for own, has in zip(tokens, present, strict=True)]
        labels = objects([_VARIES if len(own) > 1 else "".join(own) for own in distinct])
        tracks = [line.tracks[track] for _, line in lines]
        shifted = len({(own.prompt, *own.spans.values()) for own in tracks}) > 1
        counted = [isinstance(part, int) and part >= 0 for part in parts]
        if aligns and shifted and (mixed := np.flatnonzero((labels == _VARIES) & counted)).size:
            warn(
                f"The examples do not line up: position {parts[mixed[0]]} holds "
                f"{distinct[mixed[0]][:3]}, so its mean mixes them. Name spans and sweep "
                "by='span', or count from the end with position=[-3, -2, -1]."
            )
        dataset = dataset.assign(tokens=(("position", "example"), tokens))
        return dataset.assign_coords(token=("position", labels, {"title": "token (position)"}))


def to_dataset(measured: Measured, by: Sequence[str], coords: dict[str, Any]) -> xr.Dataset:
    shape = [*(len(coords[axis]) for axis in by), -1]
    variables = {
        "edited": ((*by, "example"), measured.edited.reshape(shape)),
        "baseline": ("example", measured.baseline),
    }
    if measured.source is not None:
        variables["source"] = ("example", measured.source)
    return xr.Dataset(variables, coords | {"example": np.arange(len(measured.baseline))})
