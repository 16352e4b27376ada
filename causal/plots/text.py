"""Text coloured by score, as HTML and as a figure."""

from __future__ import annotations

import html
import itertools
import math
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_hex
from matplotlib.font_manager import FontProperties

from causal.plots.canvas import Picture, canvas, colour_map, label, limits

_WIDTH, _LINE = 8.0, 0.27
_SIDE = "text-align:left;color:#555;background:#fff"
_TEXT = "text-align:start;white-space:pre-wrap;color:#000;background:#fff;line-height:1.7"
_SCORE = "font-size:9px;color:#555;padding:0 2px;user-select:none"


def _colours(scores: np.ndarray, limit: float | None) -> list[str]:
    """Pale enough for black text."""
    low, high = limits(scores if limit is None else limit)
    shares = (np.nan_to_num(scores).clip(low, high) - low) / (high - low)
    return [to_hex(colour) for colour in colour_map()(0.17 + 0.66 * shares)]


def _scored_text(pieces: Sequence[str], scores: np.ndarray, colours: Sequence[str]) -> str:
    """Each score under its piece. That would part right-to-left text, whose scores follow it."""
    spans = [
        f'<span title="{score:.4g}" style="background:{colour};padding:2px 0">'
        f"{html.escape(piece)}</span>"
        for piece, score, colour in zip(pieces, scores, colours, strict=True)
    ]
    if not any(map(_is_right_to_left, pieces)):
        return "".join(
            f'<ruby style="ruby-position:under">{span}<rt style="{_SCORE}">{score:.2g}</rt></ruby>'
            for span, score in zip(spans, scores, strict=True)
        )
    listed = (
        f'<bdi>{html.escape(piece.strip())}</bdi> <bdi dir="ltr">{score:.2g}</bdi>'
        for piece, score in zip(pieces, scores, strict=True)
    )
    return f'{"".join(spans)}<div style="{_SCORE}">{" · ".join(listed)}</div>'


def _is_right_to_left(text: str) -> bool:
    return any(unicodedata.bidirectional(c) in ("R", "AL") for c in text)


def coloured_html(
    rows: Sequence[Any], title: str, notes: Sequence[str], limit: float | None
) -> str:
    def cell(text: str) -> str:
        return f'<td style="{_SIDE}"><bdi>{html.escape(text)}</bdi></td>'

    lines = []
    for name, pieces, scores, note in rows:
        spans = _scored_text(pieces, scores, _colours(scores, limit))
        lines.append(
            f'<tr>{cell(name)}<td dir="auto" style="{_TEXT}">{spans}</td>{cell(note)}</tr>'
        )
    heading = html.escape(title.replace("\n", "; "))
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{heading}</b><table '
        'style="border-spacing:8px 3px">'
        f"{''.join(lines)}</table><small>{html.escape(' '.join(notes))}</small></div>"
    )


def _in_reading_order(pieces: Sequence[str]) -> list[int]:
    """Runs of right-to-left pieces are turned round, as a browser would."""
    runs = itertools.groupby(range(len(pieces)), lambda index: _is_right_to_left(pieces[index]))
    return [index for turned, run in runs for index in sorted(run, reverse=turned)]


def draw_rows(
    rows: Sequence[Any], title: str, notes: Sequence[str], limit: float | None
) -> Picture:
    with canvas(_WIDTH, 1) as sheet:
        axes, renderer, font = sheet.panels()[0], RendererAgg(1, 1, 72), FontProperties(size=10)

        def width(text: str) -> float:
            return float(renderer.get_text_width_height_descent(text, font, False)[0]) / 72

        room = (
            _WIDTH
            if sheet.host is None
            else axes.get_position().width * sheet.figure.get_figwidth()
        )
        left, y, last_note = max(width(label(row.name, 48)) for row in rows) + 0.1, 0, None
        for name, pieces, scores, note in rows:
            if note and (note != last_note or name == rows[0].name):
                axes.text(
                    left, y, f"for {label(note, 90)}", va="center", size="small", color="#555555"
                )
                y += 1
            axes.text(left - 0.1, y, label(name, 48), ha="right", va="center", color="#555555")
            x, last_note, colours = left, note, _colours(scores, limit)
            for index in _in_reading_order(pieces):
                text = label(pieces[index].strip(" "), 60)
                size, gap = width(text) + 0.04, 0.05 * pieces[index].startswith(" ")
                if x + gap + size > room - 0.2:
                    x, y = left, y + 1
                axes.barh(y, size, 0.85, x + gap, color=colours[index])
                axes.text(
                    x + gap + size / 2, y, text, ha="center", va="center", size=10, color="black"
                )
                x += gap + size
            y += 1
        if sheet.host is None:
            sheet.figure.set_size_inches(_WIDTH, _LINE * y + 0.9)
            sheet.figure.supxlabel(" ".join(notes) * (sheet.options.cmap is None), size="small")
        else:
            y = max(y, round(axes.get_position().height * sheet.figure.get_figheight() / _LINE))
        axes.set(xlim=(0, room - 0.1), ylim=(y - 0.4, -0.6))
        axes.axis("off")
        sheet.title(title)
    return sheet.figure


def draw_layers(dataset: xr.Dataset, title: str) -> Picture:
    """Token by layer, one panel for each example."""
    lengths, depth = dataset["length"].to_numpy(), dataset.sizes["layer"]
    low, high = limits(1, 0)
    layers = ["embed" if layer < 0 else str(layer) for layer in dataset["layer"].to_numpy()]
    with canvas(
        min(14, max(6.2, 0.3 * lengths.max() + 2)), len(lengths) * (0.14 * depth + 1.1) + 0.6
    ) as sheet:
        grid = sheet.panels(len(lengths))
        for example, (axes, length) in enumerate(zip(grid, lengths, strict=True)):
            row = dataset.isel(example=example, position=slice(length))
            step = math.ceil(length / 60)
            image = axes.imshow(
                row["by_layer"],
                colour_map("Blues"),
                vmin=low,
                vmax=high,
                aspect="auto",
                origin="lower",
            )
            names = [label(text.strip(), 14) for text in row["text"].to_numpy()[::step]]
            axes.set_xticks(
                range(0, length, step), names, rotation=50, ha="right", rotation_mode="anchor"
            )
            axes.set_yticks(range(0, depth, 1 + depth // 9), layers[:: 1 + depth // 9])
            axes.set_ylabel("layers passed")
        sheet.colour_bar(image, grid, "probability that the token is kept")
        sheet.title(title)
    return sheet.figure
