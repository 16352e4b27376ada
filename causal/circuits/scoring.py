"""Scores for every edge: attribution patching, its integrated form, and exact patching."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal, Unpack

import numpy as np
import xarray as xr

from causal.circuits.circuit import model_info
from causal.circuits.ranking import EdgeScores
from causal.circuits.runner import CircuitJob, CircuitRunner
from causal.data.prompts import Pairs
from causal.data.sequences import Ints, TokenSequence
from causal.engine.advice import warn_if_partly_read
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Identity, Record
from causal.engine.noise_floor import cells_to_rerun
from causal.engine.options import EngineName, Estimate, Resources
from causal.engine.runner import run_jobs
from causal.errors import CausalError, check_choice, check_count
from causal.metrics import MetricLike
from causal.model import Model
from causal.verbs import DryRun, verb

EDGE_METHODS = ("eap", "eap-ig", "exact")


class _Scoring(CircuitJob):
    """With no inputs to take gradients `towards`, each edge is patched, as a step of its own."""

    def __init__(self, runner: CircuitRunner, towards: Sequence[float]) -> None:
        super().__init__(runner, 1 if towards else len(runner.graph))
        self.towards = towards

    def steps_of(self, record: Record) -> Ints:
        return np.arange(1) if self.towards else record["start"] + np.arange(len(record["sums"]))

    def run(self, seqs: Sequence[TokenSequence], steps: Ints) -> Iterator[Record]:
        batch = self.runner.batches.prepared(seqs)
        shared = {"examples": batch.examples, "unedited": np.stack([batch.clean, batch.ablated])}
        if self.towards:
            with self.runner.call.differentiating():
                sums = batch.attributions(self.towards)
        for start, part in [(0, sums)] if self.towards else batch.effects(steps):
            yield shared | {"start": np.array(start), "sums": part}

    def estimate(self) -> Estimate:
        """From one batch: one gradient, or some edges from the middle."""
        runner, edges, began = self.runner, len(self.runner.graph), time.perf_counter()
        batch = runner.batches.prepared(seqs := runner.batches.cut()[0])
        ready, repeats = time.perf_counter(), float(len(self.towards))
        if self.towards:
            batch.attributions([0.5])
        else:
            repeats = edges / len(next(batch.effects(np.arange(edges // 2, edges)))[1])
        seconds = (
            (ready - began + (time.perf_counter() - ready) * repeats) * len(self.seqs) / len(seqs)
        )
        return Estimate(
            edges, len(runner.pairs), runner.peak(batch), 8 * edges, seconds, runner.strategy.engine
        )


@verb
def score_edges(
    model: Model,
    pairs: Pairs,
    method: Literal["eap", "eap-ig", "exact"] = "eap-ig",
    metric: MetricLike = None,
    *,
    steps: int = 5,
    engine: EngineName = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> EdgeScores:
    """How much the metric changes when each edge alone carries its corrupt value.

    Args:
        method: `"eap"` estimates it from the clean run's gradient (Syed et al. 2023). `"eap-ig"`
            averages the gradient over inputs between corrupt and clean (Hanna et al. 2024).
            `"exact"` patches every edge, which takes one partial run each.
        steps: The inputs that `"eap-ig"` averages over.

    Returns:
        A score for each edge; its `top` is a `Circuit`.

    Examples:
        >>> edges = causal.score_edges(model, pair, "eap").to_frame()
        >>> edges.loc[0, ["sender", "receiver"]].tolist()
        ['a9.9', 'logits']
    """
    check_choice("method", method, EDGE_METHODS)
    check_count("steps", steps)
    return edge_scores(
        Call(model, progress, engine=engine, **resources), pairs, method, metric, steps
    )


def edge_scores(
    call: Call, pairs: Pairs, method: str, metric: MetricLike, steps: int = 5
) -> EdgeScores:
    exact = method == "exact"
    runner = CircuitRunner(call, pairs, metric, variants=1024 if exact else 1, differences=exact)
    warn_if_partly_read(runner.metric, runner.seqs)
    if method == "eap" and runner.metric.needs_reference:
        raise CausalError(
            "KL is at its minimum on the clean run, so plain EAP has no gradient and would "
            "return rounding noise. Use method='eap-ig', or a metric such as 'logit_diff'."
        )
    # The authors' grid: from the corrupt input to a step short of the clean one.
    towards = {"exact": [], "eap": [0.0], "eap-ig": [1 - k / steps for k in range(steps)]}
    job = _Scoring(runner, towards[method])
    if call.dry_run:
        with call.borrowed():
            raise DryRun(job.estimate())
    sums, unedited = np.zeros(len(runner.graph)), np.zeros((2, len(pairs)))

    def add(record: Record) -> None:
        sums[record["start"] :][: len(record["sums"])] += record["sums"]
        unedited[:, record["examples"]] = record["unedited"]

    old: dict[str, object] = {
        "data set": [runner.seqs, pairs],  # Version 1 had the data columns in the pairs.
        "metric": [runner.metric.function or runner.metric.name],
        "site or edit": ["edges", method, steps * (method == "eap-ig")],
    }
    aspects = old | {"data set": [runner.seqs, pairs, runner.metric.data]}
    identity = Identity(call, aspects, runner.confirms, lambda: (old, call.edit_stack))
    run_jobs(call, [job], add, identity, method)
    if not np.isfinite(sums).all():
        raise CausalError(
            "Some scores are not finite. Check the metric, or load the model in float32."
        )
    info = call.info(pairs.clean, runner.seqs) | runner.info() | model_info(call.model)
    info |= {"title": f"Edge scores by {method}", "method": method, "steps": steps}
    info["clean"], info["corrupt"] = unedited.mean(1).tolist()
    if exact:
        edges = cells_to_rerun(np.argsort(-abs(sums)))
        info["noise_floor"] = runner.noise_floor(
            lambda batch: np.concatenate([part for _, part in batch.effects(edges)])
        )
    return EdgeScores(xr.Dataset({"score": ("edge", sums / len(pairs))}), info)
