"""Several pictures in one figure, with one scale for each quantity."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from causal.plots.canvas import Options, Picture, canvas, drawing


class Panel(NamedTuple):
    """`units` tell what its numbers are, and are equal for panels that may share a scale."""

    draw: Callable[[], Picture]
    title: str | None
    units: Hashable


@dataclass
class _Scale:
    """The panels that share it, by their places, and the ends of each one's values."""

    places: list[int] = field(default_factory=list)
    ranges: list[tuple[float, float]] = field(default_factory=list)


def draw_panels(panels: Sequence[Panel], columns: int, options: Options) -> Picture:
    """Each is first drawn alone, which shows its size, its quantity and the range of its values."""
    scales: dict[Hashable, _Scale] = {}
    sizes = []
    for place, panel in enumerate(panels):
        trial = replace(options, ax=None, ranges=[], scales=[])
        with drawing(trial):
            sizes.append(panel.draw().get_size_inches())
        # The first line of a colour bar's label names its quantity.
        quantities = tuple(text.partition("\n")[0] for _, text in trial.scales or ())
        scale = scales.setdefault((panel.units, quantities), _Scale())
        scale.places.append(place)
        scale.ranges += trial.ranges
    rows = math.ceil(len(panels) / columns)
    width, height = map(max, zip(*sizes, strict=True))
    bars = 1 if len(scales) == 1 else columns
    with drawing(options), canvas(0.7 * width * columns + bars, height * rows) as sheet:
        grid = sheet.panels(rows, columns)
        for axes in grid[len(panels) :]:
            axes.set_visible(False)
        for scale in scales.values():
            shared = _draw_on_one_scale(scale, panels, grid, options)
            if not shared:
                continue
            lines = dict.fromkeys(line for _, text in shared for line in text.split("\n"))
            for beside in _neighbours(scale.places, columns) if len(scales) > 1 else [None]:
                served = grid if beside is None else [grid[place] for place in beside]
                sheet.colour_bar(shared[0][0], served, "\n".join(lines))
        sheet.title("")
    return sheet.figure


def _draw_on_one_scale(
    scale: _Scale, panels: Sequence[Panel], grid: Sequence[Any], options: Options
) -> list[tuple[Any, str]]:
    """Returns the colour scales that were drawn, with their labels."""
    drawn: list[tuple[Any, str]] = []
    shared = replace(options, scales=drawn)
    if scale.ranges:
        lows, highs = zip(*scale.ranges, strict=True)
        shared = replace(shared, vmin=min(lows), vmax=max(highs))
    for place in scale.places:
        with drawing(replace(shared, ax=grid[place], title=panels[place].title)):
            panels[place].draw()
    return drawn


def _neighbours(places: Sequence[int], columns: int) -> list[list[int]]:
    """Runs of panels that follow one another in a row. One colour bar can stand beside each."""
    runs: list[list[int]] = []
    for place in places:
        if runs and runs[-1][-1] == place - 1 and place % columns:
            runs[-1].append(place)
        else:
            runs.append([place])
    return runs
