"""Finds the runs in which the rounding of differences may have sent a token to another expert.

A route is a choice, so the slightest error can change it, and the effect then errs by far more than
any rounding. Those runs are made again in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from causal.data.sequences import Array, Ints
from causal.hooks.architecture.hook_points import Architecture, HookPoint
from causal.hooks.interventions.actions import Action, Activation
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import at

# A router's logits err by about 0.4% of their change from the baseline. This is ten times that.
_TOO_CLOSE = 0.04


def routers(arch: Architecture) -> list[HookPoint]:
    """Of every block that has experts, whether or not its router could be confirmed."""
    points = (*arch.locations, *arch.missing)
    found = (point for point in points if point.kind == "router" and point not in arch.absent)
    return list(dict.fromkeys(found))


class NearTies:
    """For one batch of sequences.

    Attributes:
        actions: They must be in the baseline's pass, and in every pass that rounds.
        can_be_seen: Whether every router chose its largest logits in the baseline, so that a near
            tie shows in them. Where it would not, nothing may be rounded.
    """

    def __init__(self, arch: Architecture, points: Sequence[HookPoint], n_seqs: int) -> None:
        self.arch, self.n_seqs = arch, n_seqs
        found = [p for p in points if arch.has(p) and self._experts_of(p) is not None]
        self.actions = [_Router(point, self) for point in found]
        self._all_found = len(found) == len(points) and not arch.selects_keys
        self.found: list[tuple[Ints | None, Ints]] = []

    @property
    def can_be_seen(self) -> bool:
        return self._all_found and all(router.choices for router in self.actions)

    def _experts_of(self, router: HookPoint) -> Any:
        location = self.arch.locations.get(router._replace(kind="expert"))
        return location.module if location and location.side == "experts" else None

    def watch_baseline(self, changes: Changes) -> None:
        def compare(router: _Router, module: Any, args: Any, kwargs: Any) -> None:
            router.compare_with([*args, *kwargs.values()][1])

        for router in self.actions:
            changes.before(self._experts_of(router.point), partial(compare, router))

    def take(self, n_variants: int) -> Array:
        """`[variant, seq]`: the runs that have had a near tie since this was last called."""
        doubtful = np.zeros((n_variants, self.n_seqs), bool)
        for owners, seqs in self.found:
            doubtful[slice(None) if owners is None else owners, seqs] = True
        self.found = []
        return doubtful


class _Router(Action):
    """Keeps the baseline's logits on its first visit, and looks for near ties on later ones."""

    triggers, is_last = False, True
    baseline: Tensor | None = None
    choices = 0

    def __init__(self, point: HookPoint, ties: NearTies) -> None:
        self.point, self.n_seqs, self.ties = point, ties.n_seqs, ties

    def compare_with(self, chosen: Tensor) -> None:
        if self.baseline is None or len(chosen) != self.baseline.shape[:2].numel():
            return
        logits = self.baseline.flatten(0, 1)
        weakest = logits.gather(1, chosen.clamp(max=logits.shape[1] - 1)).amin(1, keepdim=True)
        if bool(((logits > weakest).sum(1) < chosen.shape[1]).all()):
            self.choices = chosen.shape[1]

    def apply(self, activation: Activation, mine: Ints) -> None:
        logits, rows = activation.values[:, 0].detach(), activation.rows
        if self.baseline is None:
            self.baseline = logits.unflatten(0, (self.n_seqs, -1)).clone()
        elif 0 < self.choices < logits.shape[1]:
            change = (logits - at(self.baseline, rows.seq, rows.position)).std(1)
            best = logits.topk(self.choices + 1).values
            close = (best[:, -2] - best[:, -1] < _TOO_CLOSE * change).cpu().numpy()
            tied = rows[close & (rows.position >= 0)]
            self.ties.found.append((tied.owner, tied.seq))
