"""Chooses the fastest way of running that agrees with the plain one on this model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array, Line
from causal.engine.budget import Limits, is_out_of_memory
from causal.engine.chunk import Chunk, Strategy, flattened
from causal.engine.jobs import Job, Listed
from causal.errors import CausalError, warn
from causal.hooks import packing, suffix
from causal.hooks.anatomy import Point
from causal.hooks.edits import Apply, Edit, Where
from causal.hooks.network import Network
from causal.hooks.sources import Sources, whole_site
from causal.metrics import Metric

PLAIN = Strategy("plain")


def prepared(network: Network, strategy: Strategy, reorder: bool) -> AbstractContextManager[Any]:
    return packing.packed(network, reorder) if strategy.packed else nullcontext()


def points_of(network: Network, edits: Sequence[Edit]) -> set[Point]:
    sites = (site for edit in flattened(edits) for site in edit.sites)
    return {point for site in sites for point in network.anatomy.points(site)}


def choose(
    network: Network, job: Job, metric: Metric, lines: Sequence[Line], engine: str
) -> Strategy:
    if engine == "plain":
        return PLAIN
    swept = points_of(network, job.variants.cover)
    held = points_of(
        network, [*job.held, *(edit for frame in network.loan.frames for edit in frame)]
    )
    candidates = tuple(_candidates(network, swept | held))
    sample = _sample(lines, network.may_pad)
    if not metric.scores_tokens:
        metric = Metric("summary", _summary, {})
    elif metric.name == "foil_odds":
        metric = replace(metric, name="logit_diff")
    elif metric.name not in ("logit_diff", "logit"):
        metric = replace(metric, name="logprob")
    # Position-dependent code can hide in short prompts, so longer ones are checked anew.
    size = max(6, int(np.log2(max(sum(line.lengths) for line in sample))))
    kinds = frozenset(point if point.kind == "module" else point[:2] for point in swept)
    key = (candidates, kinds, metric.name, size, network.hf.dtype, network.device)
    if key not in network.verified or network.user_hooks:
        trial = Job(job.prompts, Listed(_trials(network, swept)))
        network.verified[key] = _first_to_agree(network, trial, metric, sample, candidates)
    strategy, reason = network.verified[key]
    if strategy == PLAIN:
        message = f"The fast engine cannot run {network.anatomy.name}: {reason}."
        if engine == "fast":
            raise CausalError(f"{message} Use engine='plain' or 'auto'.")
        warn(f"{message} Using the plain engine, which is slower.")
    return strategy


def _candidates(network: Network, points: set[Point]) -> Iterator[Strategy]:
    packs = packing.available(network) and not any(point.kind == "module" for point in points)
    for packed in (True, False) if packs else (False,):
        if suffix.supports(network, points):
            yield Strategy("suffix", packed)
        yield Strategy("replay", packed)


def _sample(lines: Sequence[Line], may_pad: bool) -> list[Line]:
    """The longest example, and the shortest other one that may share its batch."""
    ordered = sorted(lines, key=lambda line: sum(line.lengths))
    longest = ordered[-1]
    if not may_pad:
        others = [line for line in ordered[:-1] if line.lengths == longest.lengths]
        return [replace(line, spare=False) for line in (*others[:1], longest)]
    return [line for line in lines if line.example in (ordered[0].example, longest.example)]


def _summary(logits: Tensor, data: Mapping[str, Any]) -> Tensor:
    """One number that any logit moves."""
    weights = torch.arange(logits.shape[1], device=logits.device).mul(2.4).cos()
    summary: Tensor = logits.nan_to_num(neginf=0) @ weights.to(logits) / len(weights) ** 0.5
    return summary


def _scramble(rows: Tensor, where: Where) -> Tensor:
    return -2 * rows.flip(-1)


def _trials(network: Network, points: set[Point]) -> list[list[Edit]]:
    """A drastic edit of each kind of site in a middle layer, one in the last and one in the first.

    The first is the model's and not the sweep's: the verdict also serves sweeps of other layers.
    """
    by_kind: dict[Any, list[Point]] = {}
    for point in sorted(
        points, key=lambda p: (str(p[:2]), p.layer if isinstance(p.layer, int) else 0)
    ):
        by_kind.setdefault(point[:2], []).append(point)
    chosen = [own[(len(own) - 1) // 2] for own in by_kind.values()]
    chosen += [own[-1] for own in by_kind.values()][:1]
    taps = network.anatomy.taps
    alike = (point for point in taps if point.kind != "module" and point[:2] in by_kind)
    chosen += sorted(alike, key=lambda point: taps[point].time)[:1]
    sites = (whole_site(point).replace(position=[-3, -1]) for point in dict.fromkeys(chosen))
    return [[Apply(site, _scramble)] for site in sites]


def _first_to_agree(
    network: Network, job: Job, metric: Metric, lines: list[Line], candidates: Sequence[Strategy]
) -> tuple[Strategy, str]:
    limits = Limits(network.batch_tokens, network.batch_tokens)

    def values(strategy: Strategy) -> Array:
        with prepared(network, strategy, reorder=False):
            chunk = Chunk(Sources(network, ()), job, metric, lines, strategy, limits)
            edited = (piece.values for piece in chunk.pieces(range(len(job.variants))))
            return torch.cat([chunk.baseline[None], *edited]).cpu().numpy()

    expected = values(PLAIN)
    eps = torch.finfo(network.hf.dtype).eps
    effect, scale = np.nanmax(abs(expected - expected[0])), max(1, np.nanmax(abs(expected)))
    slack = 0.002 * effect + 1e-4 * scale if eps < 1e-6 else 0.25 * effect + 16 * eps * scale
    reason = ""
    for strategy in candidates:
        try:
            got = values(strategy)
        except Exception as error:  # Whatever a model's own code raises rules this way out.
            if is_out_of_memory(error):
                raise
            reason = f"its code raised {type(error).__name__}: {error}"
            continue
        if np.allclose(got, expected, rtol=0, atol=slack, equal_nan=True):
            return strategy, ""
        reason = f"a trial differed from the plain engine by {np.nanmax(abs(got - expected)):.2g}"
    return PLAIN, reason
