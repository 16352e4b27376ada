"""Several pictures in one figure, on one scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from causal.plots.canvas import Options, Picture, canvas, drawing


def draw_panels(
    draws: Sequence[Callable[[], Picture]],
    titles: Sequence[str | None],
    columns: int,
    options: Options,
) -> Picture:
    """Each is first drawn alone, which shows its size and the range of its values."""
    trial = replace(options, ax=None, ranges=[])
    with drawing(trial):
        sizes = [draw().get_size_inches() for draw in draws]
    lows, highs = zip(*trial.ranges or [(0, 1)], strict=True)
    shared = replace(options, vmin=min(lows), vmax=max(highs), scales=[])
    rows, (width, height) = math.ceil(len(draws) / columns), map(max, zip(*sizes, strict=True))
    with drawing(options), canvas(0.7 * width * columns + 1, height * rows) as sheet:
        panels = sheet.panels(rows, columns)
        for axes, draw, title in zip(panels, draws, titles, strict=False):
            with drawing(replace(shared, ax=axes, title=title)):
                draw()
        for axes in panels[len(draws) :]:
            axes.set_visible(False)
        if shared.scales:
            texts = dict.fromkeys(text for _, text in shared.scales)
            sheet.colour_bar(shared.scales[0][0], panels, "\n".join(texts))
        sheet.title("")
    return sheet.figure
