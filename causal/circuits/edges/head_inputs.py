"""Finds, by gradients, which columns of a mixer's projections feed which of its heads, and how.

A column that moves the last token's scores is a query's if only that token's value of it does, and
otherwise a key's. One that moves the head's output under fixed weights is likewise a gate's or a
value's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from causal.circuits.edges.components import Input
from causal.data.sequences import Ints, TokenSequence
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.gradients.backward_rules import Linearised
from causal.hooks.interventions.actions import Action, Activation
from causal.hooks.interventions.batch_actions import Transform
from causal.hooks.runtime.hooked_model import HookedModel

_ROLES = "qkvg"
# Each projection's columns, by the input that owns them.
Columns = dict[HookPoint, dict[Input, list[int]]]


class _EvenWeights(Action):
    """Keeps the scores, and attends evenly, so that no weight is too small to show a value."""

    scores: Tensor | None = None

    def __init__(self, point: HookPoint) -> None:
        self.point = point

    def apply(self, activation: Activation, mine: Ints) -> None:
        self.scores = activation.rows.scores
        activation.values = torch.full_like(activation.values, 0.1)


def head_inputs(
    hooked: HookedModel, seq: TokenSequence, projections: dict[HookPoint, list[HookPoint]]
) -> dict[HookPoint, Columns]:
    """For each `head` point, given its projections' outputs. It is left out if they do not tell."""
    generator, seen = torch.Generator().manual_seed(0), dict[HookPoint, Tensor]()

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    def drawn(point: HookPoint) -> Action:
        # Small, so that no clipping hides a column.
        return Transform(
            point, lambda old: seen.setdefault(point, (0.03 * noise(old)).requires_grad_())
        )

    def kept(point: HookPoint) -> Action:
        return Transform(point, lambda old: seen.setdefault(point, old).detach())

    def reach(outputs: Tensor, points: Sequence[HookPoint]) -> np.ndarray:
        """`[this token or others, head, column]`, for `outputs[head]` of the last token."""
        found = np.zeros((2, len(outputs), sum(seen[p].shape[-1] for p in points)), bool)
        for head, output in enumerate(outputs if outputs.requires_grad else ()):
            slopes = torch.autograd.grad(
                output, [seen[p] for p in points], noise(output), True, materialize_grads=True
            )
            moves = [slope[0, :, 0].ne(0).cpu().numpy() for slope in slopes]
            found[0, head] = np.concatenate([own[-1] for own in moves])
            found[1, head] = np.concatenate([own[:-1].any(0) for own in moves])
        return found

    weights = {head: _EvenWeights(head._replace(kind="pattern")) for head in projections}
    actions = [*map(drawn, (p for own in projections.values() for p in own)), *weights.values()]
    found = {}
    with torch.enable_grad():
        # A norm across heads would link all their columns, unless its scale is held.
        with Linearised():
            hooked.run([seq], [*actions, *map(kept, projections)]) if projections else None
        for head, points in projections.items():
            scores = weights[head].scores
            assert scores is not None
            (query, key), (gate, value) = (
                reach(last, points) for last in (scores[-1], seen[head][0, -1])
            )
            roles = np.stack([query & ~key, key, value, gate & ~value])
            if roles[:3].any(2).all() and roles.any((0, 1)).all():
                found[head] = _owners(roles, {point: seen[point].shape[-1] for point in points})
    return found


def _owners(roles: np.ndarray, widths: dict[HookPoint, int]) -> Columns:
    """`roles` is `[role, head, column]`, with the projections' columns side by side."""
    owners: Columns = {point: defaultdict(list) for point in widths}
    places = [(point, column) for point, width in widths.items() for column in range(width)]
    kinds, which = np.unique(roles.reshape(-1, len(places)).T, axis=0, return_inverse=True)
    inputs = [
        Input(
            "".join(np.array(list(_ROLES))[own.any(1)]), tuple(np.flatnonzero(own.any(0)).tolist())
        )
        for own in kinds.reshape(-1, *roles.shape[:2])
    ]
    for (point, column), kind in zip(places, which.ravel(), strict=True):
        owners[point][inputs[kind]].append(column)
    return owners


def in_order(columns: Columns) -> list[Input]:
    """Queries first, then keys and values, each head by head."""
    inputs = {own for owners in columns.values() for own in owners}
    return sorted(inputs, key=lambda own: ([_ROLES.index(r) for r in own.role], own.heads))
