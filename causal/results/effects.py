"""`Effects`: what a sweep returns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from causal import statistics
from causal.data.sequences import Array, Ints
from causal.errors import CausalError, check_count, warn
from causal.hooks.interventions.grid import Grid
from causal.hooks.sites import Site, SpanToken, SparseAutoencoder, site_from_json, site_to_json
from causal.results.base import Result, written
from causal.results.images import PICTURED, on_image
from causal.storage import PathLike

if TYPE_CHECKING:
    from causal.plots.canvas import Picture

FEWEST = 5
_TOO_NARROW = f"An interval from fewer than {FEWEST} examples is far too narrow: add examples."


class Effects(Result, kind="effects"):
    """A metric for every cell of a sweep and every example."""

    @property
    def edited(self) -> xr.DataArray:
        """The edited run's metric, `(*by, "example")`. NaN where a cell does not exist."""
        return self.dataset["edited"]

    @property
    def baseline(self) -> xr.DataArray:
        """The metric of each example without the swept edit."""
        return self.dataset["baseline"]

    @property
    def effect(self) -> xr.DataArray:
        """`edited - baseline`, for each example."""
        if "effect" in self.dataset:
            return self.dataset["effect"]
        return (self.edited - self.baseline).rename("effect")

    @property
    def by(self) -> tuple[str, ...]:
        return tuple(map(str, self.edited.dims[:-1]))

    @property
    def recovery(self) -> xr.DataArray:
        """Mean effect over mean (source run - baseline): 1 is the whole gap between the pair."""
        if "source" not in self.dataset:
            raise CausalError("recovery compares the two prompts of a pair. Sweep over Pairs.")
        gap = (self.dataset["source"] - self.baseline).where(self.edited.notnull()).mean("example")
        flat = abs(gap) <= 1e-5 * float(abs(self.baseline).mean())
        if flat.any():
            warn(
                "Clean and corrupt score the same, so there is no gap to recover: recovery is NaN."
            )
        return ((self.edited - self.baseline).mean("example") / gap.where(~flat)).rename("recovery")

    def interval(self, level: float = 0.95, *, samples: int = 2000, seed: int = 0) -> xr.Dataset:
        """The mean `effect` of each cell, with `low` and `high` from a bootstrap over examples."""
        values = self._values()
        counts = statistics.counts(values)
        if values.shape[1] < 2:
            warn("An interval over examples needs at least two of them, so it is NaN.")
        elif (fewest := counts[counts > 0].min(initial=FEWEST)) < FEWEST:
            warn(f"Some intervals rest on {fewest} example(s). {_TOO_NARROW}")
        low, high = statistics.bootstrap(values, level, samples, seed)
        columns = {"effect": statistics.mean(values), "low": low, "high": high}
        return xr.Dataset({name: self._per_cell(column) for name, column in columns.items()})

    def p_values(self, *, correct: bool = True, samples: int = 2000, seed: int = 0) -> xr.DataArray:
        """Permutation p-values for "the mean effect is zero", corrected for the number of cells."""
        p = statistics.sign_flip_p(self._values(), correct, samples, seed)
        return self._per_cell(p).rename("p")

    def top(self, k: int = 10) -> pd.DataFrame:
        """The `k` cells of largest mean effect, by magnitude: a column per axis, and `effect`.

        If some examples lack some cells, `n` is the number of examples in each mean. If there is
        a `noise_floor`, `below_noise` marks the effects beneath it.
        """
        top = self._marked(self._top(k))
        if "below_noise" in top and (faint := int(top["below_noise"].sum())):
            warn(f"{faint} of these {len(top)} effects are below {self._noise()}.")
        return top

    def _notes(self) -> list[str]:
        return self._noise_notes() + [_TOO_NARROW] * (1 < self.dataset.sizes["example"] < FEWEST)

    def _top(self, k: int) -> pd.DataFrame:
        cells = self._ranked(k)
        at = np.unravel_index(cells, self.edited.shape[:-1]) if self.by else ()
        columns = {
            axis: self.dataset[axis].to_numpy()[i] for axis, i in zip(self.by, at, strict=True)
        }
        values = self._values()
        counts, columns["effect"] = statistics.counts(values), statistics.mean(values[cells])
        uneven = (counts[counts > 0] < values.shape[1]).any()
        return pd.DataFrame(columns | ({"n": counts[cells]} if uneven else {}))

    def sites(self, k: int = 10, *, features: SparseAutoencoder | None = None) -> list[Site]:
        """The cells of `top(k)` as sites. A loaded result needs its autoencoder as `features`."""
        return self._sites_of(self._ranked(k), features)

    def to_frame(self) -> pd.DataFrame:
        """One row per cell and example, with `edited`, `baseline` and `effect`."""
        return long_form(self.dataset.assign(effect=self.effect), [*self.by, "example"])

    def _sites_of(self, cells: Ints, features: SparseAutoencoder | None = None) -> list[Site]:
        if "grid" not in self.info:
            raise CausalError("These variants are lists of edits, not sites. Use top() for labels.")
        grid = self._grid or grid_from_json(self.info["grid"], features)
        return [site for cell in cells.tolist() for site in grid.cell(cell, public=True)]

    def _values(self) -> Array:
        return self.effect.to_numpy().reshape(-1, self.dataset.sizes["example"])

    def _per_cell(self, values: Array) -> xr.DataArray:
        return self.edited.isel(example=0, drop=True).copy(
            data=values.reshape(self.edited.shape[:-1])
        )

    def _ranked(self, k: int) -> Ints:
        check_count("k", k)
        size = abs(statistics.mean(self._values()))
        order = np.argsort(-size, kind="stable")
        return order[~np.isnan(size[order])][:k]

    def _table(self) -> pd.DataFrame:
        table = self._top(self._shown_rows())
        if self.dataset.sizes["example"] > 1:
            table["95% low"], table["95% high"] = statistics.bootstrap(
                self._values()[self._ranked(len(table))]
            )
        return table

    def _shown_rows(self) -> int:
        return 8

    def _quantity(self) -> str:
        return str(self.info.get("quantity") or f"mean change in {self.info['metric']}")

    def on_image(self, example: int = 0, path: PathLike | None = None) -> Picture:
        """One example's effects over its image, also written to `path` if one is given."""
        images = self.info.get("images", [])
        if example not in range(len(images)) or images[example] is None:
            raise CausalError(
                f"Example {example} has no picture. The first {PICTURED} of a sweep by position "
                "have one, if the image's patches form one grid: turn off the processor's tiling."
            )
        title = f"{self.info['title']}\n{self.info['model']}, example {example}"
        effect, quantity = self.effect.isel(example=example), self._quantity().removeprefix("mean ")
        return written(on_image(effect, images[example], title, quantity), path)

    def _draw(self) -> Picture:
        from causal.plots.effects import draw_effects

        if self.info.get("images", [None])[0] is not None:
            return self.on_image()
        return draw_effects(self.effect, self._title(), self._quantity(), floor=self.noise_floor)


def long_form(dataset: xr.Dataset, dims: Sequence[Hashable]) -> pd.DataFrame:
    """Each row has its own example's token, not the label of its position."""
    if "tokens" in dataset:
        dataset = dataset.drop_vars("token").rename(tokens="token")
    return dataset.to_dataframe(dims).reset_index()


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
