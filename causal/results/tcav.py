"""What `tcav` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from causal.hooks.sites import Site
from causal.results.base import Result
from causal.results.concepts import site_in_layer

if TYPE_CHECKING:
    from causal.plots.canvas import Picture

MOVES = ("toward", "away", "random")


class ConceptSensitivity(Result, kind="tcav"):
    """How the metric changes along a concept's direction, beside those of random concepts."""

    _selectable = ("layer",)
    _pools_examples = True

    @property
    def score(self) -> xr.DataArray:
        """The share of the examples whose metric rises along the direction, as a mean over runs."""
        return self.dataset["scores"].sel(set="concept", drop=True).mean("run").rename("score")

    @property
    def p(self) -> xr.DataArray:
        """How often a random concept does as much to the metric, in any layer that was tested."""
        return self.dataset["p"]

    @property
    def p_of_t_test(self) -> xr.DataArray:
        """The paper's test, of the runs' scores against the random concepts'. It passes many
        concepts that the model does not use, as the runs share their examples.
        """
        from scipy.stats import ttest_ind_from_stats

        sets = self.dataset["scores"].transpose("set", "layer", "run").to_numpy()
        figures = [n for own in sets for n in (own.mean(1), own.std(1, ddof=1), own.shape[1])]
        p = ttest_ind_from_stats(*figures, equal_var=False).pvalue
        return self.score.copy(data=np.nan_to_num(p, nan=1)).rename("p_of_t_test")

    @property
    def effect(self) -> xr.DataArray:
        """The measured change, `(layer, move, example)`. Each move is as long as the concept's
        examples lie from the random ones: toward it, away, or along one random concept.
        """
        return self.dataset["effect"]

    def site(self, layer: int) -> Site:
        """That layer's site, confined to the concept's mean direction."""
        return site_in_layer(self, "direction", layer)

    def to_frame(self) -> pd.DataFrame:
        """One row per layer. `predicted` is the gradient's estimate of the effect `toward`."""
        columns = {"score": self.score, "p": self.p, "p_of_t_test": self.p_of_t_test}
        columns["accuracy"] = self.dataset["accuracy"].sel(set="concept", drop=True).mean("run")
        columns["predicted"] = self.dataset["predicted"].isel(move=0, drop=True).mean("example")
        columns |= {move: self.effect.sel(move=move, drop=True).mean("example") for move in MOVES}
        return xr.Dataset(columns).to_dataframe().reset_index()

    def _table(self) -> pd.DataFrame:
        return self.to_frame().drop(columns="p_of_t_test")

    def _notes(self) -> list[str]:
        return self._noise_notes()

    def _draw(self) -> Picture:
        from causal.plots.charts import Lines, draw_line_panels

        random = self.dataset["scores"].sel(set="random")
        scores = {"concept": self.score, "random concepts (middle 95%)": random.mean("run")}
        band = {list(scores)[1]: random.quantile([0.025, 0.975], "run").to_numpy()}
        moves = {move: self.effect.sel(move=move) for move in MOVES}
        panels = [
            Lines(scores, ("layer", "TCAV score"), bands=band),
            Lines(moves, ("layer", f"measured change in {self.info['metric']}")),
        ]
        return draw_line_panels(panels, self._title())
