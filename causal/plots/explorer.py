"""The circuit explorer: one HTML page that holds its own data, style and script."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import networkx as nx
import numpy as np

from causal.plots.canvas import label
from causal.storage import PathLike, atomic


@dataclass(frozen=True)
class Page:
    """A web page that shows itself in a notebook."""

    html: str = field(repr=False)

    def save(self, path: PathLike) -> None:
        """Write it as one file that opens offline."""
        with atomic(path) as temporary:
            temporary.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return (
            '<div><iframe title="Circuit explorer" sandbox="allow-scripts" style="width:100%;'
            f'height:760px;border:1px solid #ccc" srcdoc="{html.escape(self.html)}"></iframe></div>'
        )


def explorer(
    graph: nx.MultiDiGraph,
    title: str,
    legend: list[str],
    tokens: Sequence[str],
    patterns: Mapping[str, np.ndarray],
) -> Page:
    edges = [{"from": a, "to": b, **data} for a, b, data in graph.edges(data=True)]
    data = {
        "title": title.replace("\n", "; "),
        "legend": legend,
        "nodes": dict(graph.nodes(data=True)),
        "edges": sorted(edges, key=lambda edge: -abs(edge.get("score", 0))),
        "tokens": [label(token) for token in tokens],
        "patterns": {
            name: np.rint(100 * weights).astype(int).tolist() for name, weights in patterns.items()
        },
    }
    # With no "<" in it, no text can end the script element.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = files(__package__).joinpath("explorer.html").read_text(encoding="utf-8")
    return Page(template.replace("DATA_GOES_HERE", encoded))
