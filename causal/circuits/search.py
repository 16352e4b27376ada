"""The smallest circuit that can be found at a wanted faithfulness."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
import torch

from causal.circuits.circuit import Circuit
from causal.circuits.evaluation import bench_for, faithfulness_of, require_gap
from causal.circuits.ranking import best
from causal.circuits.scoring import METHODS, score_edges
from causal.data.lines import Array
from causal.data.prompts import Pairs, require_pairs
from causal.engine.edges import Bench
from causal.engine.options import Resources
from causal.engine.training import Rationed, endlessly, fewest, hold_out, shrinking, train
from causal.errors import CausalError, check_choice, check_count, warn
from causal.model import Model
from causal.progress import progress_bar

_USED_BY = {"threshold": ("acdc",), "candidates": ("acdc", "mask"), "steps": ("mask",)}


def find_circuit(
    model: Model,
    pairs: Pairs,
    faithfulness: float = 0.9,
    *,
    method: str = "eap-ig",
    held_out: float | Pairs = 0.25,
    threshold: float | None = None,
    candidates: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    metric: Any = None,
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Circuit:
    """Search for few edges that keep this share of the gap between clean and corrupt.

        circuit = causal.find_circuit(model, causal.tasks.ioi(100))
        circuit.info["faithfulness"]    # on pairs that the search never saw

    Args:
        method: `"eap"`, `"eap-ig"` or `"exact"` keeps the fewest top-scoring edges that suffice.
            `"acdc"` removes edges one by one, from the logits down (Conmy et al. 2023).
            `"mask"` learns a gate for each edge, and tends to find the smallest circuits.
        held_out: The share of the pairs kept for the final measurement, or other pairs.
        threshold: For ACDC, one pass that removes an edge if |1 - faithfulness| rises by less
            than this, whatever is left. By default, passes with a rising threshold stop at
            the wanted faithfulness.
        candidates: ACDC and masks start from this many of EAP-IG's top edges: by default twice
            and five times as many as suffice. As published, they start from all edges.
        steps: Of training a mask, 150 by default.
        **resources: As in `patch`. All but `memory` apply to the scoring of edges.
    """
    check_choice("method", method, (*METHODS, "acdc", "mask"))
    if not 0 < faithfulness <= 1:
        raise CausalError(f"faithfulness is a share such as 0.9, not {faithfulness}.")
    _check_options(method, threshold=threshold, candidates=candidates, steps=steps)
    if len(set(require_pairs(pairs, "find_circuit").clean._keys)) == 1 and np.isscalar(held_out):
        warn("One prompt leaves none to hold out, so faithfulness is measured on it. Add pairs.")
        fitted = unseen = pairs
    else:
        fitted, unseen = hold_out(pairs, held_out, seed)
    ranker = method if method in METHODS else "eap-ig"
    scores = score_edges(
        model, fitted, ranker, metric, engine=engine, progress=progress, **resources
    )
    if resources.get("dry_run"):
        return scores  # type: ignore[return-value]
    values = scores.dataset["score"].to_numpy()
    options: dict[str, Any] = {"engine": engine, "memory": resources.get("memory")}
    with (
        bench_for(model, fitted, metric, **options) as bench,
        progress_bar(0, progress, "search", "circuit") as bar,
    ):
        known: dict[bytes, float] = {}

        def measured(kept: Array) -> float:
            key = np.packbits(kept).tobytes()
            if key not in known:
                known[key] = float(faithfulness_of(bench, [kept], keep=True).mean())
                bar.update()
            return known[key]

        def sufficient(priority: Array) -> int:
            return fewest(
                lambda n: measured(best(bench.graph, priority, n)) >= faithfulness, len(values)
            )

        enough = sufficient(abs(values))
        kept = best(bench.graph, abs(values), enough)
        if candidates and measured(best(bench.graph, abs(values), candidates)) < faithfulness:
            raise CausalError(
                f"The top {candidates} candidates fall short of a faithfulness of {faithfulness}, "
                f"which {enough} reach. Change candidates=."
            )
        if method == "acdc":
            start = best(bench.graph, abs(values), candidates or 2 * enough)
            start = start if candidates or measured(start) >= faithfulness else kept
            kept = _acdc(bench, start, measured, faithfulness, threshold)
        elif method == "mask":
            start = best(bench.graph, abs(values), candidates or 5 * enough)
            gap = require_gap(scores.info["clean"], scores.info["corrupt"])
            priority = _learned(
                bench, start, values, gap, faithfulness, steps or 150, seed, progress
            )
            learned = best(bench.graph, priority, sufficient(priority))
            if learned.sum() >= kept.sum():
                warn("The mask did not beat EAP-IG's own ranking, which is used. Raise steps=.")
                method, learned = "eap-ig", kept
            kept = learned
        own = {
            "method": method,
            "seed": seed,
            "wanted": faithfulness,
            "fitted_faithfulness": measured(kept),
        }
    own["held_out"] = 0 if unseen is fitted else len(unseen)
    circuit = Circuit(kept, values, scores.info | own)
    circuit.info["faithfulness"] = found = circuit.faithfulness(
        model, unseen, metric, progress=progress, **options
    )
    if threshold is None and found < faithfulness - 0.1:
        warn(
            f"Faithfulness is {own['fitted_faithfulness']:.2f} on the {len(fitted)} pairs searched "
            f"but {found:.2f} on the {len(unseen)} held out. Use more pairs."
        )
    return circuit


def _check_options(method: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and method not in _USED_BY[name]:
            owners = " or ".join(map(repr, _USED_BY[name]))
            raise CausalError(f"{name}= belongs to method={owners}. Drop it, or use that method.")
        if value is not None and name != "threshold":
            check_count(name, value)


def _acdc(
    bench: Bench,
    kept: Array,
    measured: Callable[[Array], float],
    wanted: float,
    threshold: float | None,
) -> Array:
    allowed = 1 - wanted
    for limit in (allowed / 50, allowed / 10) if threshold is None else (threshold,):
        for edge in np.flatnonzero(kept)[::-1]:
            if kept[edge]:
                fewer = bench.graph.pruned(kept & (np.arange(len(kept)) != edge))
                rise = abs(1 - measured(fewer)) - abs(1 - measured(kept))
                if rise < limit and (threshold is not None or measured(fewer) >= wanted):
                    kept = fewer
    return kept


def _learned(
    bench: Bench,
    start: Array,
    scores: Array,
    gap: float,
    wanted: float,
    steps: int,
    seed: int,
    progress: bool | None,
) -> Array:
    """Each edge's gate logit, after lowering their number for as long as faithfulness allows."""
    gates, size = Rationed((int(start.sum()),), seed), shrinking(int(start.sum()), 2 * steps)
    # The scores' own order is a better start than none.
    gates.logits.data += torch.from_numpy(np.log(abs(scores[start]) + 1e-12)).float()
    optimiser = torch.optim.Adam([gates.logits], 40 / steps, (0.9, 0.99))
    where = tuple(torch.from_numpy(own[start]) for own in bench.graph.ends)
    batches = endlessly(bench.chunks(tokens=8 * max(line.lengths[0] for line in bench.lines)), seed)

    @torch.enable_grad()
    def step(number: int) -> dict[str, float]:
        trial = bench.kept(next(batches))
        cut = torch.ones(bench.graph.exists.shape).index_put(where, 1 - gates.sample(size.value))
        lost = (torch.from_numpy(trial.clean) - trial.partly(cut).cpu()) / gap
        optimiser.zero_grad()
        lost.clamp_min(0).mean().backward()
        optimiser.step()
        # Sampled gates are noisier than the final choice, so they are allowed to lose more.
        size.update(lost.mean().item() / (0.05 + 2 * (1 - wanted)) - 1)
        return {"edges": size.value, "faithfulness": 1 - lost.mean().item()}

    train(steps, step, progress)
    priority = np.full(len(start), -np.inf)
    priority[start] = gates.logits.detach().numpy()
    return priority
