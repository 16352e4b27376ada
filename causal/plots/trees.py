"""A sentence's tree above its words, and a probe's below them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.lines import Line2D

from causal.plots.canvas import NEUTRAL, Picture, canvas, label, sign_colours
from causal.plots.charts import plot_lines


def draw_structure(
    series: Mapping[str, xr.DataArray], chain: float, *sentence: np.ndarray, name: str, title: str
) -> Picture:
    """Any figures by layer, and a sentence: its words, their true heads and the probe's."""
    words = [label(word, 14) for word in sentence[0]]
    with canvas(
        max(6.4, 0.085 * sum(len(word) + 2 for word in words)), 3.4 + 3 * bool(series)
    ) as sheet:
        panels = sheet.panels(1 + bool(series))
        if series:
            plot_lines(panels[0], series, ("layer", "held out"), {"UUAS of a chain": chain}, False)
        _plot_trees(panels[-1], words, *sentence[1:])
        panels[-1].set_title(name)
        wrong, right = sign_colours()
        lines = [
            Line2D([], [], color=NEUTRAL),
            Line2D([], [], color=right),
            Line2D([], [], color=wrong, linestyle="--"),
        ]
        sheet.legend(lines, ["treebank", "probe, right", "probe, wrong"], 3)
        sheet.title(title)
    return sheet.figure


def _plot_trees(axes: Any, words: list[str], heads: np.ndarray, parents: np.ndarray) -> None:
    widths = np.array([len(word) + 2 for word in words])
    places, (wrong, right) = widths.cumsum() - widths / 2, sign_colours()
    for place, word in zip(places, words, strict=True):
        axes.text(place, 0, word, ha="center", va="center")
    true, found = (
        {(min(a, b), max(a, b)) for a, b in enumerate(own.tolist()) if b >= 0}
        for own in (heads, parents)
    )
    angles = np.linspace(0, np.pi, 40)
    for side, edges in ((1, true), (-1, found)):
        for a, b in edges:
            x = (places[a] + places[b]) / 2 + (places[b] - places[a]) / 2 * np.cos(angles)
            y = side * (0.3 + np.sqrt(b - a) * np.sin(angles))
            colour = NEUTRAL if side > 0 else right if (a, b) in true else wrong
            axes.plot(x, y, "-" if (a, b) in true else "--", color=colour, linewidth=1.2)
    axes.set_xlim(0, widths.sum())
    axes.set_axis_off()
