"""A circuit as a layered figure, from the embedding at the bottom to the logits at the top."""

from __future__ import annotations

from typing import Any

import networkx as nx
import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from causal.plots.canvas import NEUTRAL, Picture, canvas, limits, sign_colours

_MOST_EDGES = 600
_FILLS = {"head": "#fdf1d0", "mlp": "#dfe9df"}
_STYLES = {"q": (0, (4, 2)), "k": (0, (1, 1.5))}


def places(graph: nx.MultiDiGraph) -> dict[str, tuple[float, int]]:
    """A row for each layer's heads and one for its MLP, with neighbours drawn together."""
    depth = {
        name: 2 * node["layer"] + (node["kind"] == "mlp") for name, node in graph.nodes(data=True)
    }
    rows = [sorted(n for n in graph if depth[n] == level) for level in sorted(set(depth.values()))]
    x = dict.fromkeys(graph, 0.0)
    for _ in range(4):
        for number, row in enumerate(rows):
            row.sort(
                key=lambda name: np.mean([x[other] for other in nx.all_neighbors(graph, name)])
            )
            # Rows are staggered, so that an edge seldom passes under a node that it does not touch.
            shift = 0.0 if number in (0, len(rows) - 1) else 0.9 * np.sin(2.4 * number)
            x |= {name: place - (len(row) - 1) / 2 + shift for place, name in enumerate(row)}
    return {name: (x[name], number) for number, row in enumerate(rows) for name in row}


def draw_circuit(graph: nx.MultiDiGraph, title: str, legend: list[str]) -> Picture:
    edges = sorted(graph.edges(keys=True, data=True), key=lambda e: -abs(e[3].get("score", 0)))
    if len(edges) > _MOST_EDGES:
        title, edges = f"{title} ({_MOST_EDGES} edges drawn)", edges[:_MOST_EDGES]
    at = places(graph.edge_subgraph(edge[:3] for edge in edges))
    xs, height = [x for x, _ in at.values()] or [0], max((y for _, y in at.values()), default=1)
    (negative, positive), largest = (
        sign_colours(),
        limits([d.get("score", 0) for *_, d in edges])[1],
    )
    with canvas(max(6.4, 0.75 * np.ptp(xs) + 1.5), 0.36 * height + 2) as sheet:
        axes = sheet.panels()[0]
        for sender, receiver, _, data in reversed(edges):
            score, bend = data.get("score"), {"q": 0.18, "k": -0.18}.get(data.get("input"), 0.06)
            weight = 0.2 if score is None else min(1, abs(score) / largest) ** 0.5
            arrow = FancyArrowPatch(
                at[sender], at[receiver], arrowstyle="-", connectionstyle=f"arc3,rad={bend}",
                color=NEUTRAL if score is None else positive if score > 0 else negative,
                linewidth=0.4 + 3 * weight, alpha=0.3 + 0.6 * weight,
                linestyle=_STYLES.get(data.get("input"), "-"),
            )  # fmt: skip
            axes.add_artist(arrow)
        for name, place in at.items():
            box = {
                "boxstyle": "round",
                "fc": _FILLS.get(graph.nodes[name]["kind"], "white"),
                "lw": 0.6,
            }
            axes.text(*place, name, ha="center", va="center", size="small", color="black", bbox=box)
        axes.set(xlim=(min(xs) - 1, max(xs) + 1), ylim=(-0.6, height + 0.6))
        axes.axis("off")
        keys: dict[str, Any] = {legend[0]: (negative, "-"), legend[1]: (positive, "-")}
        keys |= {"into a query": (NEUTRAL, _STYLES["q"]), "into a key": (NEUTRAL, _STYLES["k"])}
        lines = [Line2D([], [], color=colour, linestyle=style) for colour, style in keys.values()]
        sheet.legend(lines, list(keys), 2)
        sheet.title(title)
    return sheet.figure
