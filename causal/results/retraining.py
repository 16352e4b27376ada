"""What `Influence.verify` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from causal.results.base import Result

if TYPE_CHECKING:
    from causal.plots.canvas import Picture


class Retraining(Result, kind="retraining"):
    """The change in a test example's metric when some training examples are left out."""

    def to_frame(self) -> pd.DataFrame:
        """One row per trial: what was `removed`, the metric `before`, and both changes."""
        return self.dataset.to_dataframe().reset_index(drop=True)

    def _table(self) -> pd.DataFrame:
        return self.to_frame()[["condition", "test", "predicted", "true"]].head(12)

    def _notes(self) -> list[str]:
        note = "TracIn's prediction is to scale only if its snapshots cover the training run."
        return [note] * (self.info["method"] == "tracin")

    def _draw(self) -> Picture:
        from causal.plots.charts import draw_against

        table, metric = self.to_frame(), self.info["metric"]
        names = [f"{r.condition} {r.test}" * (r.condition == "top") for r in table.itertuples()]
        labels = (f"predicted change in {metric}", "true change, after retraining")
        title = f"{self._title()}\nunnamed points leave out random examples"
        return draw_against(table["predicted"], table["true"], names, labels, title, len(names))
