"""What every result has: a dataset, a record of how it was made, a picture and a file."""

from __future__ import annotations

import base64
import html
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd
import xarray as xr

from causal.errors import CausalError
from causal.hooks.interventions.grid import Grid
from causal.storage import PathLike, atomic, read_netcdf, saved_as_table, write_netcdf

if TYPE_CHECKING:
    from causal.plots.canvas import Picture

# What makes each kind of saved result from its dataset and info.
READERS: dict[str, Callable[[xr.Dataset, dict[str, Any]], Any]] = {}


class Shown:
    """Anything that has a picture and a table, and shows both in a notebook."""

    def to_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def _draw(self) -> Picture:
        raise NotImplementedError

    def _table(self) -> pd.DataFrame:
        return self.to_frame().head(10)

    def _title(self) -> str:
        return type(self).__name__

    def _notes(self) -> list[str]:
        return []

    def plot(self, path: PathLike | None = None) -> Picture:
        """A matplotlib figure, also written to `path` if one is given."""
        return written(self._draw(), path)

    def __repr__(self) -> str:
        table = self._table().to_string(index=False, float_format="{:.4g}".format)
        return "\n".join([self._title(), table, *self._notes()])

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self._draw()._repr_png_()).decode()
        table = self._table().to_html(index=False, border=0, float_format="{:.4g}".format)
        notes = notes_html(self._notes())
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><div style="display:flex;flex-wrap:wrap;'
            f'gap:1.5em;align-items:center"><img alt="{html.escape(self._title())}" '
            'style="max-width:100%" '
            f'src="data:image/png;base64,{picture}">{table}</div>{notes}</div>'
        )


def notes_html(notes: list[str]) -> str:
    return "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def written(picture: Picture, path: PathLike | None) -> Picture:
    if path is not None:
        content = picture.render(str(path).rpartition(".")[2])
        with atomic(path) as temporary:
            temporary.write_bytes(content)
    return picture


class Result(Shown):
    """Attributes:
    dataset: Every number, as an `xarray.Dataset`.
    info: How it was made: model, revision, dtype, special tokens, edits, metric, versions.
    """

    # Its name in saved files, which must never change.
    kind: ClassVar[str]
    # The grid of the sweep that made it, which still holds any autoencoder.
    _grid: Grid | None = None

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind, READERS[kind] = kind, cls

    def __init__(self, dataset: xr.Dataset, info: dict[str, Any]) -> None:
        self.dataset, self.info = dataset, info

    @property
    def precision(self) -> str:
        """`"full"` or `"mixed"`."""
        return str(self.info.get("precision", "full"))

    @property
    def noise_floor(self) -> float:
        """The error from half precision: 0 if none was used, and NaN if it was not measured."""
        in_half = self.info.get("dtype") in ("bfloat16", "float16")
        floor = self.info.get("noise_floor", self.info.get("noise", None if in_half else 0))
        return math.nan if floor is None else float(floor)

    def _marked(self, table: pd.DataFrame, column: str = "effect") -> pd.DataFrame:
        floor = self.noise_floor
        return table.assign(below_noise=table[column].abs() < floor) if floor > 0 else table

    def _noise(self) -> str:
        source = "mixed precision" if self.precision == "mixed" else self.info["dtype"]
        return f"the rounding noise of {source}, about {self.noise_floor:.2g}"

    def _noise_notes(self) -> list[str]:
        return [f"Trust no effect below {self._noise()}."] if self.noise_floor > 0 else []

    def _title(self) -> str:
        n = self.dataset.sizes.get("example", self.info.get("examples"))
        return f"{self.info['title']}\n{self.info['model']}, {n} example{'s' * (n != 1)}"

    def to_frame(self) -> pd.DataFrame:
        """Every number, in long form."""
        return self.dataset.to_dataframe().reset_index()

    def save(self, path: PathLike) -> None:
        """Write a netCDF file, whole or not at all, that `load_result` reads.

        A name that ends in `.csv` or `.tsv` gets the table of `to_frame` instead.
        """
        if not saved_as_table(path, self.to_frame, ".nc"):
            write_netcdf(path, self.kind, self.dataset, self.info)


def load_result(path: PathLike) -> Any:
    """Read back a result that was written with `.save(path)`.

    Args:
        path: The netCDF file.

    Returns:
        A result of the class that was saved.

    Examples:
        >>> causal.patch(model, pair, Site("head", 9)).save("heads.nc")
        >>> causal.load_result("heads.nc").sites(1)
        [Site('head', 9, head=9)]
    """
    kind, dataset, info = read_netcdf(path)
    if kind not in READERS:
        raise CausalError(f"{path} holds a {kind!r} result, which this causal lacks. Upgrade.")
    return READERS[kind](dataset, info)
