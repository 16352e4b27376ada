"""The report card: each test's means and intervals, over the perturbation curves."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from causal.plots.canvas import NEUTRAL, SERIES, Picture, canvas, label
from causal.plots.charts import plot_lines


def draw_audit(
    intervals: pd.DataFrame, better: Mapping[str, str], curves: xr.DataArray | None, title: str
) -> Picture:
    methods = intervals.index.unique("method").tolist()
    heights = [0.24 * len(methods) + 1, *([] if curves is None else [3.2])]
    with canvas(max(8, 1.6 * len(better) + 1.6), sum(heights) + 0.6) as figure:
        parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).ravel()
        row = parts[0].subplots(1, max(1, len(better)), sharey=True, squeeze=False).ravel()
        for axes, (test, direction) in zip(row, better.items(), strict=False):
            rows, places = intervals.loc[test], np.arange(len(methods))
            axes.hlines(places, rows["low"], rows["high"], color=SERIES[0])
            axes.plot(rows["mean"], places, "o", color=SERIES[0], markersize=4)
            axes.axvline(rows["mean"]["random"], color=NEUTRAL, linestyle="--", linewidth=0.8)
            axes.set_title(f"{test}\n({direction} is better)", size=8)
        row[0].set_yticks(range(len(methods)), [label(method) for method in methods])
        row[0].set_ylim(len(methods) - 0.5, -0.5)
        if curves is not None:
            panels = curves.mean("example").stack(panel=("measure", "removal"))
            below = parts[1].subplots(1, panels.sizes["panel"], squeeze=False).ravel()
            for axes, name in zip(below, panels["panel"].to_numpy(), strict=True):
                series = {method: panels.sel(panel=name, explainer=method) for method in methods}
                plot_lines(
                    axes,
                    series,
                    ("share of tokens", "fall in confidence" * (axes is below[0])),
                    log=True,
                )
                axes.set_title(", ".join(name), size=9)
                axes.get_legend().remove()
            parts[1].legend(
                below[0].lines, map(label, methods), loc="outside lower center", ncols=6, fontsize=8
            )
        figure.suptitle(title)
    return figure
