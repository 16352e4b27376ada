"""What `Influence.verify` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from causal.results.base import Result

if TYPE_CHECKING:
    from causal.plots.canvas import Picture


def notes_on_scale(info: dict[str, Any]) -> list[str]:
    if info["method"] == "tracin":
        return ["TracIn's scores are to scale only if its snapshots cover the training run."]
    if info["method"] == "ekfac" and info["parameters"] > 10 * info["examples"]:
        return ["With so few examples for the parameters, the ranking is surer than the sizes."]
    return []


class Retraining(Result, kind="retraining"):
    """The change in a test example's metric when some training examples are left out."""

    def to_frame(self) -> pd.DataFrame:
        """One row per trial: what was `removed`, the metric `before`, and both changes."""
        return self.dataset.to_dataframe().reset_index(drop=True)

    def _table(self) -> pd.DataFrame:
        return self.to_frame()[["condition", "test", "predicted", "true"]].head(12)

    def _notes(self) -> list[str]:
        return notes_on_scale(self.info)

    def _draw(self) -> Picture:
        from causal.plots.charts import draw_against

        table, metric = self.to_frame(), self.info["metric"]
        names = [f"{r.condition} {r.test}" * (r.condition == "top") for r in table.itertuples()]
        labels = (f"predicted change in {metric}", "true change, after retraining")
        title = f"{self._title()}\nunnamed points leave out random examples"
        return draw_against(table["predicted"], table["true"], names, labels, title, len(names))
