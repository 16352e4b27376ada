"""Tokens along the bottom, layers going up, and a line for each edge."""

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection

from causal.plots.canvas import NEUTRAL, Picture, canvas, label, limits, sign_colours

_MOST_EDGES = 3000


def draw_token_graph(graph: nx.DiGraph, title: str) -> Picture:
    tokens, depth = graph.graph["tokens"], graph.graph["depth"]
    edges = sorted(graph.edges(data="weight"), key=lambda edge: edge[2])[-_MOST_EDGES:]
    low, high = limits(1, 0)
    weights = ((np.array([weight for *_, weight in edges]) - low) / (high - low)).clip(0, 1)
    lines = LineCollection(
        [(a[::-1], b[::-1]) for a, b, _ in edges],
        colors=[NEUTRAL if a[1] == b[1] else sign_colours()[1] for a, b, _ in edges],
        linewidths=0.3 + 3.5 * weights,
        alpha=np.sqrt(weights).clip(0.05, 0.9) if edges else None,
    )
    step = 1 + len(tokens) // 60
    with canvas(min(14, max(6.2, 0.4 * len(tokens) + 1)), 0.3 * depth + 2.2) as sheet:
        axes = sheet.panels()[0]
        axes.add_collection(lines)
        sizes = [8 + 90 * data.get("mlp", 0) for _, data in graph.nodes(data=True)]
        axes.scatter(
            [n[1] for n in graph],
            [n[0] for n in graph],
            sizes,
            "white",
            edgecolors="black",
            zorder=3,
            linewidths=0.6,
        )
        names = [label(token, 14) for token in tokens[::step]]
        axes.set_xticks(
            range(0, len(tokens), step), names, rotation=60, ha="right", rotation_mode="anchor"
        )
        axes.set(
            xlim=(-0.7, len(tokens) - 0.3),
            yticks=range(0, depth + 1, 1 + depth // 25),
            ylabel="layers passed",
        )
        routes = ", and a node's size its MLP's share" * any(size > 8 for size in sizes)
        axes.set_xlabel(f"A line's width is its weight{routes}.")
        sheet.title(title)
    return sheet.figure
