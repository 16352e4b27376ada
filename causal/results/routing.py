"""`Routing`: which tokens went to which experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from causal.errors import CausalError
from causal.results.base import Result, written
from causal.storage import PathLike

if TYPE_CHECKING:
    from causal.plots.canvas import Picture


class Routing(Result, kind="routing"):
    """The route of every token through each mixture of experts."""

    @property
    def share(self) -> xr.DataArray:
        """The length of each share, `(layer, expert, position, example)`; 0 if not chosen."""
        return self.dataset["share"]

    @property
    def chosen(self) -> xr.DataArray:
        """Whether the token was sent to the expert."""
        return (self.share > 0).rename("chosen")

    @property
    def load(self) -> xr.DataArray:
        """The share of all tokens that each expert got, `(layer, expert)`."""
        return self.chosen.where(self.share.notnull()).mean(["position", "example"]).rename("load")

    def to_frame(self) -> pd.DataFrame:
        """One row for each token and each expert that it was sent to."""
        order = ["example", "layer", "position", "expert"]
        frame = self.dataset.rename(tokens="token").to_dataframe(order).reset_index()
        return frame[frame["share"] > 0].reset_index(drop=True)

    def plot(self, path: PathLike | None = None, *, example: int = 0) -> Picture:
        """One example's routes, also written to `path` if one is given."""
        if example not in range(self.dataset.sizes["example"]):
            raise CausalError(f"example={example!r}: use 0 to {self.dataset.sizes['example'] - 1}.")
        return written(self._draw(example), path)

    def _table(self) -> pd.DataFrame:
        return self.load.to_dataframe().reset_index().nlargest(8, "load")

    def _draw(self, example: int = 0) -> Picture:
        from causal.plots.routing import draw_routing

        own = self.dataset.isel(example=example).dropna("position", how="all", subset=["share"])
        title = f"{self.info['title']}\n{self.info['model']}, example {example}"
        return draw_routing(own["share"], own["tokens"].to_numpy().tolist(), title)
