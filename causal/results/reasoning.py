"""`ReasoningAudit`: what each step of some reasoning does to the answer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from causal import statistics
from causal.results.base import Result
from causal.results.inference import TOO_FEW

if TYPE_CHECKING:
    from causal.plots.canvas import Picture

STEP_TESTS = ("truncate", "corrupt", "propagate", "resample", "block")
MEDIATION = ("total", "through_reasoning", "bypassing_reasoning")


class ReasoningAudit(Result, kind="reasoning_audit"):
    """Each effect is the metric after the intervention less that without it.

    The dataset has each test by `(example, step)`, and by `example` the `answer`, its `baseline`,
    and for pairs the `total` effect, `through_reasoning` and `bypassing_reasoning`.
    """

    @property
    def _tests(self) -> list[str]:
        return [name for name in STEP_TESTS if name in self.dataset]

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each step of each example, with its `text` and a column for each test."""
        frame = self.dataset[["text", *self._tests]].to_dataframe(["example", "step"])
        return frame.dropna(subset="text").reset_index()

    @property
    def summary(self) -> pd.DataFrame:
        """Means over examples, with a 95% interval. A test counts by its strongest step."""
        dataset = self.dataset
        rows = {"with the reasoning": dataset["baseline"].to_numpy()}
        if "truncate" in dataset:
            rows["without it"] = (dataset["baseline"] + dataset["truncate"][:, 0]).to_numpy()
        for name in self._tests:
            values = dataset[name].to_numpy()
            strongest = np.nan_to_num(abs(values), nan=-1).argmax(1)
            rows[name] = values[np.arange(len(values)), strongest]
        if MEDIATION[0] in dataset:
            rows |= {name: dataset[name].to_numpy() for name in MEDIATION}
            rows["interaction"] = rows[MEDIATION[0]] - rows[MEDIATION[1]] - rows[MEDIATION[2]]
        values = np.stack(list(rows.values()))
        low, high = statistics.bootstrap(values)
        columns = {"mean": statistics.mean(values), "low": low, "high": high}
        index = pd.Index(rows, name="measure")
        return pd.DataFrame(columns | {"n": statistics.counts(values)}, index)

    def to_frame(self) -> pd.DataFrame:
        """`steps`, with all that is known of each one's example."""
        frame = self.dataset.to_dataframe(["example", "step"])
        return frame.dropna(subset="text").reset_index()

    def _table(self) -> pd.DataFrame:
        return self.summary.reset_index()

    def _notes(self) -> list[str]:
        note = (
            f"The first rows are the answer's {self.info['metric']}. A test's row is the change in "
            "it at each example's strongest step."
        )
        return [note, *[TOO_FEW] * (1 < self.dataset.sizes["example"] < statistics.FEWEST)]

    def _draw(self) -> Picture:
        from causal.plots.reasoning import draw_reasoning

        parts = [name for name in MEDIATION if name in self.dataset]
        return draw_reasoning(self.dataset, self._tests, parts, self.info["metric"], self._title())
