"""A causal trace as Meng et al. (2022) draw it: tokens down the side, layers along the bottom."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr

from causal.plots.canvas import Picture, canvas, colour_map, label, limits

_COLOURS = {"mlp_out": "Greens", "attn_out": "Reds"}
_MOST_ROWS = 60


def draw_trace(
    restored: xr.DataArray,
    names: Sequence[str],
    noised: Sequence[bool],
    start: float,
    kind: str,
    window: int,
    title: str,
    quantity: str,
) -> Picture:
    """`restored` is `[layer, row]`. Its colours begin at `start`, the value with none restored."""
    values, layers = restored.transpose(..., "layer").to_numpy(), restored["layer"].to_numpy()
    if np.nanmax(values) - start < start - np.nanmin(values):  # Restoring lowers a loss.
        (high, low), colours = (start, np.nanmin(values)), _COLOURS.get(kind, "Purples") + "_r"
        low, high = limits(high, low)
    else:
        (low, high), colours = limits(values, start), _COLOURS.get(kind, "Purples")
    with canvas(6.4, min(0.24 * len(names), 12) + 2) as sheet:
        (axes,) = sheet.panels()
        image = axes.imshow(values, colour_map(colours), vmin=low, vmax=high, aspect="auto")
        rows = slice(None, None, 1 + len(names) // _MOST_ROWS)
        marked = [label(name, 28) + "*" * mark for name, mark in zip(names, noised, strict=True)]
        axes.set_yticks(range(len(names))[rows], marked[rows])
        columns = slice(None, None, 1 + len(layers) // 16)
        axes.set_xticks(range(len(layers))[columns], layers[columns])
        where = "restored layer" if window == 1 else f"centre of {window} restored layers"
        axes.set_xlabel(f"{where} (* noised)")
        axes.grid(False)
        beyond = (np.nanmin(values) < low) + 2 * (np.nanmax(values) > high)
        sheet.colour_bar(image, [axes], quantity, extend=("neither", "min", "max", "both")[beyond])
        sheet.title(title)
    return sheet.figure
