"""The smallest circuit that can be found at a wanted faithfulness."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
import torch

from causal.circuits.circuit import Circuit
from causal.circuits.evaluation import faithfulness_of, require_gap
from causal.circuits.graph import EdgeGraph
from causal.circuits.ranking import EdgeScores, best
from causal.circuits.runner import CircuitBatch, CircuitRunner
from causal.circuits.scoring import EDGE_METHODS, edge_scores
from causal.data.prompts import Pairs, require_pairs
from causal.data.sequences import Array
from causal.data.splits import hold_out
from causal.engine.call import Call
from causal.engine.checkpoints.identity import digest
from causal.engine.hard_concrete import BudgetedGates
from causal.engine.options import EngineName, Resources
from causal.engine.training import Figures, TrainingState, fewest, shrinking, train
from causal.errors import CausalError, check_choice, check_count, warn
from causal.metrics import MetricLike
from causal.model import Model
from causal.progress import progress_bar
from causal.verbs import verb

_USED_BY = {"threshold": ("acdc",), "candidates": ("acdc", "mask"), "steps": ("mask",)}


@verb
def find_circuit(
    model: Model,
    pairs: Pairs,
    faithfulness: float = 0.9,
    *,
    method: Literal["eap", "eap-ig", "exact", "acdc", "mask"] = "eap-ig",
    held_out: float | Pairs = 0.25,
    threshold: float | None = None,
    candidates: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    metric: MetricLike = None,
    engine: EngineName = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Circuit:
    """Search for few edges that keep the behaviour.

    Args:
        faithfulness: The share of the gap between clean and corrupt that they must keep.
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
        **resources: See `Resources`. The search itself runs here, and a checkpoint keeps the
            edges' scores and a mask's training.

    Returns:
        A circuit whose `info["faithfulness"]` is on pairs that the search never saw.

    Examples:
        >>> causal.find_circuit(model, pair, 0.5, held_out=pair).info["faithfulness"] >= 0.5
        True
    """
    check_choice("method", method, (*EDGE_METHODS, "acdc", "mask"))
    if not 0 < faithfulness <= 1:
        raise CausalError(f"faithfulness is a share such as 0.9, not {faithfulness}.")
    _check_options(method, threshold=threshold, candidates=candidates, steps=steps)
    call = Call(model, progress, engine=engine, **resources)
    if len(set(require_pairs(pairs, "find_circuit").clean._keys)) == 1 and np.isscalar(held_out):
        warn("One prompt leaves none to hold out, so faithfulness is measured on it. Add pairs.")
        fitted = unseen = pairs
    else:
        fitted, unseen = hold_out(pairs, held_out, seed)
    scores = edge_scores(call, fitted, method if method in EDGE_METHODS else "eap-ig", metric)
    values, known = scores.dataset["score"].to_numpy(), dict[bytes, float]()
    runner = CircuitRunner(call.locally(), fitted, metric, keep=True)
    with call.borrowed(), progress_bar(0, progress, "search", "circuit") as bar:

        def measured(kept: Array) -> float:
            if (key := np.packbits(kept).tobytes()) not in known:
                known[key] = float(faithfulness_of(runner, [kept]).mean())
                bar.update()
            return known[key]

        def sufficient(top: Callable[[int], Array]) -> int:
            return fewest(lambda n: measured(top(n)) >= faithfulness, len(values))

        top = partial(best, runner.graph, abs(values))
        kept = top(enough := sufficient(top))
        if candidates and measured(top(candidates)) < faithfulness:
            raise CausalError(
                f"The top {candidates} candidates fall short of a faithfulness of {faithfulness}, "
                f"which {enough} reach. Change candidates=."
            )
        if method == "acdc":
            start = top(candidates or 2 * enough)
            start = start if candidates or measured(start) >= faithfulness else kept
            kept = _acdc(runner.graph, start, measured, faithfulness, threshold)
        elif method == "mask":
            start = top(candidates or 5 * enough)
            priority = _learned(call, runner, start, scores, faithfulness, steps or 150, seed)
            top = partial(best, runner.graph, priority)
            if (learned := top(sufficient(top))).sum() >= kept.sum():
                warn("The mask did not beat EAP-IG's own ranking, which is used. Raise steps=.")
                method, learned = "eap-ig", kept
            kept = learned
        fit = measured(kept)
    runner.batches.clear()
    found = float(
        faithfulness_of(CircuitRunner(call.replace(checkpoint=None), unseen, metric), [kept]).mean()
    )
    if threshold is None and found < faithfulness - 0.1:
        warn(
            f"Faithfulness is {fit:.2f} on the {len(fitted)} pairs searched but {found:.2f} on the "
            f"{len(unseen)} held out. Use more pairs."
        )
    info = {"method": method, "seed": seed, "wanted": faithfulness, "fitted_faithfulness": fit}
    info |= {"held_out": 0 if unseen is fitted else len(unseen), "faithfulness": found}
    return Circuit(kept, values, scores.info | info)


def _check_options(method: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and method not in _USED_BY[name]:
            owners = " or ".join(map(repr, _USED_BY[name]))
            raise CausalError(f"{name}= belongs to method={owners}. Drop it, or use that method.")
        if value is not None and name != "threshold":
            check_count(name, value)


def _acdc(
    graph: EdgeGraph,
    kept: Array,
    measured: Callable[[Array], float],
    wanted: float,
    threshold: float | None,
) -> Array:
    allowed = 1 - wanted
    for limit in (allowed / 50, allowed / 10) if threshold is None else (threshold,):
        for edge in np.flatnonzero(kept)[::-1]:
            if kept[edge]:
                fewer = graph.pruned(kept & (np.arange(len(kept)) != edge))
                rise = abs(1 - measured(fewer)) - abs(1 - measured(kept))
                if rise < limit and (threshold is not None or measured(fewer) >= wanted):
                    kept = fewer
    return kept


def _learned(
    call: Call,
    runner: CircuitRunner,
    start: Array,
    scores: EdgeScores,
    wanted: float,
    steps: int,
    seed: int,
) -> Array:
    """Each edge's gate logit, after lowering their number for as long as faithfulness allows."""
    gap = require_gap(scores.info["clean"], scores.info["corrupt"])
    gates, size = BudgetedGates((int(start.sum()),), seed), shrinking(int(start.sum()), 2 * steps)
    # The scores' order is a better start than none.
    values = scores.dataset["score"].to_numpy()[start]
    gates.logits.data += torch.from_numpy(np.log(abs(values) + 1e-12)).float()
    optimiser = torch.optim.Adam([gates.logits], 40 / steps, (0.9, 0.99))
    where = tuple(torch.from_numpy(ends[start]) for ends in runner.graph.ends)

    @torch.enable_grad()
    def step(number: int, batch: CircuitBatch) -> Figures:
        cut = torch.ones(runner.graph.exists.shape).index_put(where, 1 - gates.sample(size.value))
        lost = (torch.from_numpy(batch.clean) - batch.partly(cut).cpu()) / gap
        optimiser.zero_grad()
        lost.clamp_min(0).mean().backward()
        optimiser.step()
        # Sampled gates are noisier than the final choice, so they are allowed to lose more.
        size.update(lost.mean().item() / (0.05 + 2 * (1 - wanted)) - 1)
        return {"edges": size.value, "faithfulness": 1 - lost.mean().item()}

    batches = runner.batches.part(tokens=8 * max(seq.lengths[0] for seq in runner.seqs))
    state = TrainingState([gates.logits], optimiser, gates.generator, [size])
    # One folder of scores serves any number of searches.
    key: list[object] = [start, wanted, steps, seed]
    options = call.stage(f"mask-{digest(key)[:12]}")
    train(options, state, batches, step, steps, seed, runner.identity(key))
    priority = np.full(len(start), -np.inf)
    priority[start] = gates.logits.detach().numpy()
    return priority
