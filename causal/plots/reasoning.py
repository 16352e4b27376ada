"""The steps of some reasoning, each beside its effects on the answer."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np
import xarray as xr

from causal.plots.canvas import Picture, canvas, colour_map, label, limits
from causal.plots.lens import write_in_cells

_MOST_EXAMPLES = 3


def draw_reasoning(
    dataset: xr.Dataset, tests: Sequence[str], parts: Sequence[str], metric: str, title: str
) -> Picture:
    """A panel for each of the first examples. `parts` are those of a prompt change's effect."""
    examples = [dataset.isel(example=i) for i in range(dataset.sizes["example"])][:_MOST_EXAMPLES]
    counts = [int(own["text"].notnull().sum()) for own in examples]
    title += f" (the first {len(examples)})" * (len(examples) < dataset.sizes["example"])
    low, high = limits([own[name] for own in examples for name in tests] or 1)
    with canvas(
        5.6 + 0.85 * max(2, len(tests)), 0.36 * sum(counts) + 0.95 * len(counts) + 0.7
    ) as sheet:
        panels = sheet.panels(grid=sheet.grid(len(counts), height_ratios=counts))
        for axes, own, count in zip(panels, examples, counts, strict=True):
            values = np.column_stack(
                [own[name].to_numpy()[:count] for name in tests] or [np.full(count, np.nan)]
            )
            image = axes.imshow(values, colour_map(), vmin=low, vmax=high, aspect="auto")
            numbers = [
                ["" if np.isnan(v) else f"{round(v, 2) + 0:.2f}" for v in row] for row in values
            ]
            write_in_cells(axes, image, values, np.array(numbers), "small")
            texts = (label(text.strip(), 110) for text in own["text"].to_numpy()[:count])
            axes.set_yticks(
                range(count), [textwrap.fill(t, 60, max_lines=2) for t in texts], size="small"
            )
            axes.set_xticks(range(len(tests)), tests)
            axes.tick_params(length=0)
            heading = f"example {own['example'].item()}: {label(repr(own['answer'].item()), 24)}"
            axes.set_title(f"{heading} has {metric} {own['baseline'].item():.2f}", size="medium")
            split = (f"{name.partition('_')[0]} {own[name].item():+.2f}" for name in parts)
            axes.set_xlabel("changing the prompt: " * bool(parts) + ", ".join(split), size="small")
        sheet.colour_bar(image, panels, f"change in {metric}")
        sheet.title(title)
    return sheet.figure
