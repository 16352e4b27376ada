"""Grids of what hidden states decode to: by the logit lens, or by a patchscope."""

import itertools
from typing import Any

import numpy as np
import xarray as xr

from causal.plots.canvas import Picture, canvas, colour_map, label, limits, series_colours

_MOST_POSITIONS = 12
_LUMINANCE = (0.3, 0.59, 0.11, 0)


def write_in_cells(axes: Any, image: Any, values: np.ndarray, texts: np.ndarray, size: str) -> None:
    axes.grid(False)
    for (row, column), text in np.ndenumerate(texts):
        dark = np.dot(image.to_rgba(values[row, column]), _LUMINANCE) < 0.5
        axes.text(
            column, row, text, ha="center", va="center", size=size, c=("black", "white")[int(dark)]
        )


def draw_decoded(first: xr.Dataset, title: str) -> Picture:
    """One example's texts: the last axis runs along the bottom, and any others down the side."""
    if "position" in first.dims:
        first = first.isel(
            position=first["text"].notnull().any(set(first["text"].dims) - {"position"})
        )
    cells = first["text"].dims
    across = cells[-1] if len(cells) > 1 else None
    first = first if across is None else first.isel({across: slice(-_MOST_POSITIONS, None)})
    down = [dim for dim in cells if dim != across]
    columns = 1 if across is None else first.sizes[across]
    chance, texts = (
        first[name].to_numpy().reshape(-1, columns) for name in ("probability", "text")
    )
    letters = int(min(60, max(11, 130 // columns), 2 + max(len(str(t)) for t in texts.flat)))

    def names(dim: Any) -> list[str]:
        return [label(own, 14) for own in first["tokens" if dim == "position" else dim].to_numpy()]

    with canvas(max(6, 0.062 * letters * columns + 2), 0.24 * len(texts) + 1.8) as sheet:
        axes, (low, high) = sheet.panels()[0], limits(1, 0)
        image = axes.imshow(chance, colour_map("Blues"), vmin=low, vmax=high, aspect="auto")
        shown = np.vectorize(lambda text: "" if text is None else label(text, letters), [str])
        write_in_cells(axes, image, chance, shown(texts.astype(object)), "x-small")
        rows = [", ".join(own) for own in itertools.product(*map(names, down))]
        axes.set_yticks(range(len(rows)), rows)
        axes.set_xticks(range(columns), names(across) if across else [""], rotation=30, ha="right")
        where = f"{'token' if across == 'position' else across} of " * (across is not None)
        axes.set(
            ylabel=", ".join(map(str, down)), xlabel=f"{where}example {first['example'].item()}"
        )
        sheet.colour_bar(image, [axes], "probability of the first token")
        sheet.title(title)
    return sheet.figure


def draw_lens(dataset: xr.Dataset, title: str, metric: str) -> Picture:
    """The first example's likeliest tokens, beside the mean metric by layer."""
    first = dataset.isel(example=0).dropna("position", subset=["probability"])
    first = first.isel(position=slice(-_MOST_POSITIONS, None))
    chance = first["probability"].to_numpy()
    layers, columns = chance.shape
    with canvas(0.8 * columns + 4, 0.24 * layers + 1.8) as sheet:
        grid, line = sheet.panels(
            grid=sheet.grid(1, 2, width_ratios=[0.8 * columns, 2]), sharey=True
        )
        low, high = limits(1, 0)
        image = grid.imshow(chance, colour_map("Blues"), vmin=low, vmax=high, aspect="auto")
        tokens = np.vectorize(label)(first["prediction"].to_numpy(), 11)
        write_in_cells(grid, image, chance, tokens, "x-small")
        names = [label(token, 12) for token in first["tokens"].to_numpy()]
        grid.set_xticks(range(columns), names, rotation=30, ha="right")
        grid.set_yticks(range(layers), dataset["layer"].to_numpy())
        grid.set(ylabel="after layer", xlabel=f"input token of example {first['example'].item()}")
        sheet.colour_bar(image, [grid], "probability of the likeliest token")
        line.plot(
            dataset["scores"].mean("example"), range(layers), "o-", color=series_colours(1)[0]
        )
        line.set_xlabel(f"mean {metric}")
        sheet.title(title)
    return sheet.figure
