"""The figure class, colours and text handling that all plots share."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from causal.errors import unknown

# ColorBrewer's RdBu, and Okabe and Ito's palette: both hold up under colour blindness.
DIVERGING = "RdBu"
POSITIVE, NEGATIVE, NEUTRAL = "#2166ac", "#b2182b", "#777777"
SERIES = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

# Tried in turn for characters that DejaVu Sans lacks.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP", "Noto Sans CJK SC", "PingFang SC", "Hiragino Sans", "Microsoft YaHei",
    "Malgun Gothic", "Arial Unicode MS", "Noto Sans Arabic", "Noto Sans Hebrew",
    "Noto Sans Devanagari", "Noto Sans Thai", "Noto Emoji", "Symbola", "Segoe UI Emoji",
)  # fmt: skip


class Picture(Figure):
    """A figure that shows in a notebook without pyplot, which would keep it alive."""

    def render(self, suffix: str) -> bytes:
        formats = self.canvas.get_supported_filetypes()
        if suffix.lower() not in formats:
            raise unknown("picture format", suffix, formats)
        content = io.BytesIO()
        self.savefig(content, format=suffix.lower(), dpi=150)
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png", dpi=90, metadata={"Software": None})
        return content.getvalue()


@functools.cache
def _fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]


@contextmanager
def canvas(width: float, height: float) -> Iterator[Picture]:
    """A figure in which text is never read as mathematics."""
    style: Any = {
        "text.parse_math": False, "text.usetex": False, "font.family": _fonts(), "font.size": 9,
        "axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 10,
        "figure.titlesize": 10, "legend.frameon": False, "axes.formatter.use_mathtext": False,
    }  # fmt: skip
    with matplotlib.rc_context(style):
        yield Picture(figsize=(width, height), layout="constrained")


def label(value: object, longest: int = 40) -> str:
    """One line of text for an axis, with line breaks and control characters made visible."""
    text = "".join(c if c.isprintable() or c == "\u200d" else repr(c)[1:-1] for c in str(value))
    return text if len(text) <= longest else text[: longest - 1] + "…"
