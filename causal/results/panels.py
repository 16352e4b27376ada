"""`plot`: several results in one figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Unpack

from causal.errors import CausalError, check_count
from causal.results.shown import PlotOptions, Shown, drawn
from causal.storage import PathLike
from causal.verbs import documented

if TYPE_CHECKING:
    from causal.plots.canvas import Picture


@documented
def plot(
    results: Sequence[Shown] | Mapping[str, Shown],
    path: PathLike | None = None,
    *,
    ncols: int = 3,
    example: int | None = None,
    **options: Unpack[PlotOptions],
) -> Picture:
    """Draw results side by side, on one colour scale or one axis of values.

    Args:
        results: A list, or a dict by the panels' titles.
        path: A file to write it to as well.
        ncols: The most panels in a row.
        example: Draw this one of each alone.
        **options: The others of a result's own `plot`.

    Returns:
        A matplotlib figure.

    Examples:
        >>> heads = causal.patch(model, pair, Site("head", [8, 9]))
        >>> len(causal.plot([heads.sel(layer=8), heads.sel(layer=9)]).axes)
        2
    """
    from causal.plots.canvas import Options
    from causal.plots.panels import draw_panels

    check_count("ncols", ncols)
    named = isinstance(results, Mapping)
    shown = list(results.values()) if isinstance(results, Mapping) else results
    if not isinstance(shown, Sequence) or not shown or not all(isinstance(r, Shown) for r in shown):
        raise CausalError("plot takes a list or a dict of results. One alone has its own .plot().")
    titles = [str(name) if named else None for name in results]
    shown = shown if example is None else [result._alone(example) for result in shown]
    draws, ncols = [result._draw for result in shown], min(ncols, len(shown))
    return drawn(partial(draw_panels, draws, titles, ncols, Options(**options)), path, options)
