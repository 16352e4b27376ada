"""What probing, amnesic probing and alignment search return."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd
import torch
import xarray as xr

from causal.errors import check_choice
from causal.hooks.kinds import KINDS
from causal.hooks.sites import Site, require_one_vector, site_from_json
from causal.results.base import Result
from causal.results.effects import Effects

if TYPE_CHECKING:
    from causal.plots.canvas import Picture


class Probes(Result, kind="probes"):
    """One linear probe for each layer. `info["majority"]` is the accuracy of always guessing."""

    _selectable = ("layer",)

    @property
    def accuracy(self) -> xr.DataArray:
        """On the held-out examples."""
        return self.dataset["accuracy"]

    @property
    def selectivity(self) -> xr.DataArray:
        """The accuracy less that on the control task."""
        return (self.accuracy - self.dataset["control"]).rename("selectivity")

    def site(self, layer: int) -> Site:
        """That layer's site, confined to its probe's weights."""
        check_choice("layer", layer, self.dataset["layer"].to_numpy().tolist())
        site = require_one_vector(site_from_json(self.info["where"]))
        weights = torch.tensor(self.dataset["weights"].sel(layer=layer).to_numpy())
        return site.replace(
            layer=layer if KINDS[site.kind].layers else None,
            directions=weights[weights.any(1)].float(),
        )

    def to_frame(self) -> pd.DataFrame:
        """One row per layer."""
        return (
            self.dataset[["accuracy", "control"]]
            .assign(selectivity=self.selectivity)
            .to_dataframe()
            .reset_index()
        )

    def _table(self) -> pd.DataFrame:
        return self.to_frame()

    def _draw(self) -> Picture:
        from causal.plots.charts import draw_lines

        series = {"probe": self.accuracy, "control task": self.dataset["control"]}
        return draw_lines(
            series,
            ("layer", "held-out accuracy"),
            self._title(),
            {"majority class": self.info["majority"]},
            log=False,
        )


class Amnesia(Effects, kind="amnesia"):
    """Effects over `(layer, condition, example)`. The coordinate `rank` counts what was removed."""

    _drops_axes = False

    def _table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.edited.mean("example").to_pandas()).rename_axis(columns=None)
        return table.assign(
            intact=float(self.baseline.mean()), rank=self.dataset["rank"].to_numpy()
        ).reset_index()

    def _draw(self) -> Picture:
        from causal.plots.charts import draw_lines

        series = {
            name: self.edited.sel(condition=name)
            for name in self.dataset["condition"].to_numpy().tolist()
        }
        labels = ("layer that is edited", self.info["metric"])
        return draw_lines(
            series, labels, self._title(), {"intact": float(self.baseline.mean())}, log=False
        )


class Alignment(Result, kind="alignment"):
    """A learned subspace, with the held-out logit difference under it and under each control."""

    @property
    def site(self) -> Site:
        """The site, confined to the subspace's orthonormal directions."""
        return site_from_json(self.info["where"]).replace(
            directions=torch.tensor(self.dataset["directions"].to_numpy())
        )

    @property
    def accuracy(self) -> xr.DataArray:
        """For each `condition`, the share of pairs in which the foil beats the answer."""
        return (self.dataset["edited"] < 0).mean("example").rename("accuracy")

    def to_frame(self) -> pd.DataFrame:
        """One row per condition."""
        both = xr.Dataset(
            {"accuracy": self.accuracy, "logit_diff": self.dataset["edited"].mean("example")}
        )
        return both.to_dataframe().reset_index()

    def _draw(self) -> Picture:
        from causal.plots.effects import draw_effects

        return draw_effects(
            (self.dataset["edited"] < 0).astype(float),
            self._title(),
            "held-out interchange accuracy",
        )
