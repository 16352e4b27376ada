"""The logit lens: the first example's likeliest tokens, beside the mean metric by layer."""

import numpy as np
import xarray as xr

from causal.plots.canvas import Picture, canvas, colour_map, label, limits, series_colours

_MOST_POSITIONS = 12
_LUMINANCE = (0.3, 0.59, 0.11, 0)


def draw_lens(dataset: xr.Dataset, title: str, metric: str) -> Picture:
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
        grid.grid(False)
        for (layer, column), token in np.ndenumerate(first["prediction"].to_numpy()):
            colour = (
                "white"
                if np.dot(image.to_rgba(chance[layer, column]), _LUMINANCE) < 0.5
                else "black"
            )
            grid.text(
                column, layer, label(token, 11), ha="center", va="center", size="x-small", c=colour
            )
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
