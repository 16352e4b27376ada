"""Which tokens went to which experts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr

from causal.plots.canvas import Picture
from causal.plots.effects import heat_maps

_MOST_LAYERS = 16


def draw_routing(share: xr.DataArray, tokens: Sequence[str], title: str) -> Picture:
    """Experts by tokens for each layer. Layers differ in scale, so a token's shares add to 1."""
    share = (share / share.sum("expert")).fillna(0).assign_coords(token=("position", tokens))
    shown = np.unique(np.linspace(0, share.sizes["layer"] - 1, _MOST_LAYERS).round().astype(int))
    if len(shown) < share.sizes["layer"]:
        title += f" ({len(shown)} of {share.sizes['layer']} layers)"
    panels = {f"layer {share['layer'].item(i)}": share.isel(layer=i) for i in shown}
    return heat_maps(panels, title, "the expert's part of the token's routed output", signed=False)
