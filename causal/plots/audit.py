"""The report card: each test's means and intervals, over the perturbation curves."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from causal.plots.canvas import NEUTRAL, Picture, canvas, label, series_colours
from causal.plots.charts import plot_lines


def draw_audit(
    intervals: pd.DataFrame, better: Mapping[str, str], curves: xr.DataArray | None, title: str
) -> Picture:
    methods = intervals.index.unique("method").tolist()
    heights = [0.24 * len(methods) + 1, *([] if curves is None else [3.2])]
    with canvas(max(8, 1.6 * len(better) + 1.6), sum(heights) + 0.6) as sheet:
        parts = sheet.grid(len(heights), height_ratios=heights)
        row = sheet.panels(grid=parts[0].subgridspec(1, max(1, len(better))), sharey=True)
        for axes, (test, direction) in zip(row, better.items(), strict=False):
            rows, places = intervals.loc[test], np.arange(len(methods))
            axes.hlines(places, rows["low"], rows["high"], color=series_colours(1)[0])
            axes.plot(rows["mean"], places, "o", color=series_colours(1)[0], markersize=4)
            if test != "polarity":  # There each method has a control of its own.
                axes.axvline(rows["mean"]["random"], color=NEUTRAL, linestyle="--", linewidth=0.8)
            axes.set_title(f"{test}\n({direction} is better)", size="small")
        row[0].set_yticks(range(len(methods)), [label(method) for method in methods])
        row[0].set_ylim(len(methods) - 0.5, -0.5)
        if curves is not None:
            panels = curves.mean("example").stack(panel=("measure", "removal"))
            below = sheet.panels(grid=parts[1].subgridspec(1, panels.sizes["panel"]))
            for axes, name in zip(below, panels["panel"].to_numpy(), strict=True):
                series = {method: panels.sel(panel=name, explainer=method) for method in methods}
                plot_lines(
                    axes,
                    series,
                    ("share of tokens", "fall in confidence" * (axes is below[0])),
                    log=True,
                )
                axes.set_title(", ".join(name), size="medium")
                axes.get_legend().remove()
            sheet.legend(below[0].lines, list(map(label, methods)), 6)
        sheet.title(title)
    return sheet.figure
