"""Chooses the fastest way of running that agrees with the plain one on this model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array, Line
from causal.engine.budget import Limits
from causal.engine.chunk import Chunk, Strategy, flattened
from causal.engine.jobs import Job, Listed
from causal.errors import CausalError, is_out_of_memory, warn
from causal.hooks import packing, suffix
from causal.hooks.anatomy import Point
from causal.hooks.behaviour import perturb_embeddings, rounding_in_float32
from causal.hooks.changes import Changes
from causal.hooks.edits import Apply, Edit, Where
from causal.hooks.network import Network
from causal.hooks.positions import NEVER
from causal.hooks.sources import Sources, whole_site
from causal.hooks.widening import in_float32
from causal.metrics import Metric

PLAIN = Strategy("plain")


def prepared(network: Network, strategy: Strategy, reorder: bool) -> AbstractContextManager[Any]:
    return packing.packed(network, reorder) if strategy.packed else nullcontext()


def points_of(network: Network, edits: Sequence[Edit]) -> set[Point]:
    sites = (site for edit in flattened(edits) for site in edit.sites)
    return {point for site in sites for point in network.anatomy.points(site)}


def choose(
    network: Network, job: Job, metric: Metric, lines: Sequence[Line], engine: str, rows: int = 0
) -> Strategy:
    """`rows` is the most that a batch of variants will hold."""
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
    rows = min(rows, len(job.variants) * sum(sum(line.lengths) for line in lines))
    while strategy != PLAIN and not _agrees_in_full_batches(
        network, job, metric, sample, strategy, rows
    ):
        rest = [own for own in candidates if own.runner != strategy.runner == "suffix"]
        trial = Job(job.prompts, Listed(_trials(network, swept)))
        strategy, _ = _first_to_agree(network, trial, metric, sample, rest)
        reason = f"in a batch of {rows} rows it differed from the plain engine"
        network.verified[key] = strategy, reason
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


def _agrees_in_full_batches(
    network: Network, job: Job, metric: Metric, lines: list[Line], strategy: Strategy, rows: int
) -> bool:
    """A block may read its row number, so one variant is repeated until it fills a real batch."""
    known = network.behaviour.batch_rows
    tried, failed = known.get(strategy.runner, (0, NEVER))
    if tried < rows < failed:
        # Rounded up a little, so that a slowly growing sweep is not checked each time.
        size = rows if tried == 0 else max(rows, min(tried * 3 // 2, failed - 1))
        copies = -(-size // sum(sum(line.lengths) for line in lines))
        taps = network.anatomy.taps
        first = min(
            (p for p in taps if p.kind not in ("embed", "module")), key=lambda p: taps[p].time
        )
        edits = [Apply(whole_site(first), _scramble)]
        one, many = (Job(job.prompts, Listed([edits] * count)) for count in (1, copies))
        fault = _comparer(network, one, metric, lines, _precisions(network)[-1])
        agrees = fault(many, strategy) is None
        tried, failed = (size, failed) if agrees else (tried, rows)
        known[strategy.runner] = (tried, failed)
    return bool(rows <= tried)


def _values(
    network: Network, job: Job, metric: Metric, lines: list[Line], strategy: Strategy
) -> Array:
    """The baseline, then each variant, all in one batch."""
    with prepared(network, strategy, reorder=False):
        chunk = Chunk(Sources(network, ()), job, metric, lines, strategy, Limits(NEVER, NEVER))
        edited = (piece.values for piece in chunk.pieces(range(len(job.variants))))
        return torch.cat([chunk.baseline[None], *edited]).cpu().numpy()


def _difference(got: Array, expected: Array, of_effect: float, of_scale: float) -> float | None:
    """`None` if it is within rounding. The last expected row serves for any further ones."""
    expected = expected[np.minimum(np.arange(len(got)), len(expected) - 1)]
    finite = np.nan_to_num(expected, posinf=0, neginf=0)
    slack = of_effect * abs(finite - finite[0]).max() + of_scale * max(1, abs(finite).max())
    if np.allclose(got, expected, rtol=0, atol=slack, equal_nan=True):
        return None
    return float(np.nan_to_num(abs(got - expected), nan=np.inf).max())


@dataclass
class _Precision:
    """A way to compute a trial, and its rounding as shares of the effect and of the metric.

    If it is `fine`, a far larger rounding would still leave a fault in sight.
    """

    context: Callable[[], AbstractContextManager[Any]]
    slack: tuple[float, float]
    fine: bool = True


def _precisions(network: Network) -> list[_Precision]:
    """The model's own, and then float32 if that is finer and the model runs in it."""
    eps, slack = torch.finfo(network.hf.dtype).eps, network.behaviour.slack
    if eps < 1e-6:
        return [_Precision(nullcontext, (slack, slack))]
    own = _Precision(nullcontext, (0.25, 16 * eps), fine=False)
    if (fine := rounding_in_float32(network)) is None:
        return [own]
    return [own, _Precision(partial(in_float32, network.hf), (fine, fine))]


def _first_to_agree(
    network: Network, job: Job, metric: Metric, lines: list[Line], candidates: Sequence[Strategy]
) -> tuple[Strategy, str]:
    checks = [_comparer(network, job, metric, lines, own) for own in _precisions(network)]
    reason = ""
    for strategy in candidates:
        if not (reason := next(filter(None, (check(job, strategy) for check in checks)), "")):
            return strategy, ""
    return PLAIN, reason


def _comparer(
    network: Network, job: Job, metric: Metric, lines: list[Line], precision: _Precision
) -> Callable[[Job, Strategy], str | None]:
    """A function that says how a run fails to match the plain engine's run of `job`, if it does."""
    with precision.context():
        expected = _values(network, job, metric, lines, PLAIN)

    @cache
    def rounding() -> float:
        """On these very prompts: some make a model, such as Pythia, far more sensitive."""
        with precision.context(), Changes() as changes:
            perturb_embeddings(changes, network)
            moved = _values(network, job, metric, lines, PLAIN) - expected
        return float(np.nan_to_num(abs(moved), posinf=0).max())

    def fault(tried: Job, strategy: Strategy) -> str | None:
        try:
            with precision.context():
                got = _values(network, tried, metric, lines, strategy)
        except Exception as error:  # Whatever a model's own code raises rules this way out.
            if is_out_of_memory(error):
                raise
            return f"its code raised {type(error).__name__}: {error}"
        if (difference := _difference(got, expected, *precision.slack)) is None:
            return None
        if precision.fine and difference <= 20 * rounding():
            return None
        return f"a trial differed from the plain engine by {difference:.2g}"

    return fault
