"""Effects drawn on the image whose patches they belong to."""

from __future__ import annotations

import math
from collections.abc import Mapping

import matplotlib
import numpy as np
from PIL import Image

from causal.plots.canvas import Picture, canvas, colour_map, limits


def draw_on_image(
    pictures: Mapping[str, Image.Image], panels: Mapping[str, np.ndarray], title: str, quantity: str
) -> Picture:
    """The pictures, then each `[row, column]` of values over the last in grey, on one scale."""
    picture, count = list(pictures.values())[-1], len(pictures) + len(panels)
    rows = math.ceil(count / 5)
    columns = math.ceil(count / rows)
    side = 3.2 if columns < 4 and rows == 1 else 2.2
    values = np.concatenate([panel.ravel() for panel in panels.values()])
    low, limit = limits(values)
    extent, faded = (0, picture.width, picture.height, 0), np.asarray(picture.convert("L"))
    height = side * picture.height / picture.width + 0.3
    with canvas(max(columns * side + 1.2, 6.2), rows * height + 0.6) as sheet:
        grid = sheet.panels(rows, columns)
        for axes in grid:
            axes.set_axis_off()
        for axes, (name, shown) in zip(grid, pictures.items(), strict=False):
            axes.imshow(np.asarray(shown), extent=extent)
            axes.set_title(name)
        for axes, (name, panel) in zip(grid[len(pictures) :], panels.items(), strict=False):
            axes.imshow(faded, cmap="gray", vmin=-60, vmax=255, extent=extent)
            opacity = 0.45 + 0.5 * np.nan_to_num(abs(panel) / limit).clip(0, 1)
            image = axes.imshow(
                panel, cmap=colour_map(), vmin=low, vmax=limit,
                extent=extent, interpolation="nearest", alpha=opacity,
            )  # fmt: skip
            axes.set_title(name)
        scale = matplotlib.cm.ScalarMappable(image.norm, image.cmap)
        sheet.colour_bar(scale, grid, quantity, shrink=0.8)
        sheet.title(title)
    return sheet.figure
