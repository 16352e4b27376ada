"""Effects drawn on the image whose patches they belong to."""

from __future__ import annotations

import math
from collections.abc import Mapping

import matplotlib
import numpy as np
from PIL import Image

from causal.plots.canvas import DIVERGING, Picture, canvas


def draw_on_image(
    picture: Image.Image, panels: Mapping[str, np.ndarray], title: str, quantity: str
) -> Picture:
    """The picture, then each `[row, column]` of values over it in grey, all on one scale."""
    columns = min(len(panels) + 1, 5)
    rows, side = math.ceil((len(panels) + 1) / columns), 3.2 if columns < 4 else 2.0
    values = np.concatenate([panel.ravel() for panel in panels.values()])
    limit = float(abs(values[np.isfinite(values)]).max(initial=0)) or 1
    extent, faded = (0, picture.width, picture.height, 0), np.asarray(picture.convert("L"))
    height = side * picture.height / picture.width + 0.3
    with canvas(max(columns * side + 1.2, 6.2), rows * height + 0.6) as figure:
        grid = figure.subplots(rows, columns, squeeze=False).ravel()
        for axes in grid:
            axes.set_axis_off()
        grid[0].imshow(np.asarray(picture), extent=extent)
        grid[0].set_title("as the model gets it")
        for axes, (name, panel) in zip(grid[1:], panels.items(), strict=False):
            axes.imshow(faded, cmap="gray", vmin=-60, vmax=255, extent=extent)
            opacity = 0.45 + 0.5 * np.nan_to_num(abs(panel) / limit).clip(0, 1)
            image = axes.imshow(
                panel, cmap=matplotlib.colormaps[DIVERGING], vmin=-limit, vmax=limit,
                extent=extent, interpolation="nearest", alpha=opacity,
            )  # fmt: skip
            axes.set_title(name)
        scale = matplotlib.cm.ScalarMappable(image.norm, image.cmap)
        figure.colorbar(scale, ax=list(grid), label=quantity, shrink=0.8)
        figure.suptitle(title)
    return figure
