"""The logit lens: the first example's likeliest tokens, beside the mean metric by layer."""

import numpy as np
import xarray as xr

from causal.plots.canvas import SERIES, Picture, canvas, label

_MOST_POSITIONS = 12


def draw_lens(dataset: xr.Dataset, title: str, metric: str) -> Picture:
    first = dataset.isel(example=0).dropna("position", subset=["probability"])
    first = first.isel(position=slice(-_MOST_POSITIONS, None))
    chance = first["probability"].to_numpy()
    layers, columns = chance.shape
    with canvas(0.8 * columns + 4, 0.24 * layers + 1.8) as figure:
        grid, line = figure.subplots(1, 2, sharey=True, width_ratios=[0.8 * columns, 2])
        image = grid.imshow(chance, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (layer, column), token in np.ndenumerate(first["prediction"].to_numpy()):
            colour = "white" if chance[layer, column] > 0.55 else "black"
            grid.text(column, layer, label(token, 11), ha="center", va="center", size=7, c=colour)
        names = [label(token, 12) for token in first["tokens"].to_numpy()]
        grid.set_xticks(range(columns), names, rotation=30, ha="right")
        grid.set(
            yticks=range(layers), ylabel="after layer", xlabel="input token of the first example"
        )
        figure.colorbar(image, ax=grid, label="probability of the likeliest token")
        line.plot(dataset["scores"].mean("example"), range(layers), "o-", color=SERIES[0])
        line.set_xlabel(f"mean {metric}")
        figure.suptitle(title)
    return figure
