"""The table of which sites a model has."""

from __future__ import annotations

from collections import defaultdict

import pandas as pd

from causal.hooks.anatomy import Anatomy, Point
from causal.hooks.sites import KINDS

_IN_CROSS_ATTENTION = ("q", "k", "v", "pattern", "head", "attn_out", "resid_mid")


def describe(anatomy: Anatomy) -> pd.DataFrame:
    stacks = [stack.name for stack in anatomy.stacks]
    rows = {}
    for stack in [*stacks, *["cross"] * (len(stacks) == 2)]:
        for kind in _IN_CROSS_ATTENTION if stack == "cross" else KINDS[:-1]:
            places = [None] if kind == "embed" else range(anatomy.depth(stack))
            points = [Point(stack, kind, layer) for layer in places]
            lacking = defaultdict(list)
            for point in (point for point in points if point not in anatomy.taps):
                lacking[anatomy.missing[point]].append(point.layer)
            reasons = [
                why + f" (layers {own})" * (len(lacking) > 1) for why, own in lacking.items()
            ]
            # The embedding is there for every layer or for none.
            have = [point.layer for point in points if point in anatomy.taps]
            have = list(range(anatomy.depth(stack))) if have == [None] else have
            rows[kind if stack is None else (stack, kind)] = (have, "; ".join(reasons))
    frame = pd.DataFrame(list(rows.values()), columns=["layers", "reason"])
    if len(stacks) == 2:
        return frame.set_axis(pd.MultiIndex.from_tuples(list(rows), names=["stack", "kind"]))
    return frame.set_axis(pd.Index(list(rows), name="kind"))
