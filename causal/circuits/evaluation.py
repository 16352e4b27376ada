"""The metric of many circuits on the same pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from causal.circuits.runner import CircuitBatch, CircuitJob, CircuitRunner
from causal.data.prompts import Pairs, PromptsLike
from causal.data.sequences import Array, Ints, TokenSequence
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Record
from causal.engine.options import EngineName, ExecutorLike, Folder, Memory
from causal.engine.precision import Precision
from causal.engine.runner import run_jobs
from causal.errors import CausalError
from causal.metrics import MetricLike
from causal.model import Model


def require_gap(clean: float, ablated: float) -> float:
    if not abs(clean - ablated) > 1e-5 * max(abs(clean), abs(ablated)):
        raise CausalError(
            f"The metric is {clean:.4g} with all edges and {ablated:.4g} with none, so there is no "
            "gap for a circuit to explain. Use a corruption that changes the metric."
        )
    return clean - ablated


class EvaluationOptions(TypedDict, total=False):
    """The keyword arguments of `Circuit.faithfulness`, less `progress`."""

    to: Literal["resample", "mean"]
    over: PromptsLike | None
    engine: EngineName
    precision: Precision
    memory: Memory
    checkpoint: Folder
    executor: ExecutorLike


class _Evaluation(CircuitJob):
    """Its steps are the circuits."""

    def __init__(self, runner: CircuitRunner, circuits: Sequence[Array]) -> None:
        super().__init__(runner, len(circuits))
        self.circuits = circuits

    def steps_of(self, record: Record) -> Ints:
        return record["circuit"]

    def run(self, seqs: Sequence[TokenSequence], steps: Ints) -> Iterator[Record]:
        batch = self.runner.batches.prepared(seqs)
        for step in steps:
            values = np.stack([batch.run(self.circuits[step]), batch.clean, batch.ablated])
            yield {"examples": batch.examples, "circuit": step[None], "values": values}


def faithfulness_of(runner: CircuitRunner, circuits: Sequence[Array]) -> Array:
    """`[circuit, example]`, scaled so that the mean over examples is the ratio of means."""
    values = np.zeros((len(circuits) + 2, len(runner.pairs)))

    def fill(record: Record) -> None:
        values[np.ix_(np.append(record["circuit"], [-2, -1]), record["examples"])] = record[
            "values"
        ]

    job, identity = _Evaluation(runner, circuits), runner.identity(["circuits", circuits])
    run_jobs(runner.call, [job], fill, identity, "circuits")
    runner.gap = require_gap(*values[-2:].mean(1))
    return (values[:-2] - values[-1]) / runner.gap


def noise_in_faithfulness(runner: CircuitRunner, circuits: Sequence[Array]) -> float | None:
    def faithfulness(batch: CircuitBatch) -> Array:
        values = np.stack([batch.run(circuit) for circuit in circuits]) - batch.ablated
        return values / runner.gap

    return runner.noise_floor(faithfulness)


def evaluator(
    model: Model,
    pairs: Pairs,
    metric: MetricLike,
    to: str = "resample",
    over: PromptsLike | None = None,
    **options: Any,
) -> CircuitRunner:
    """From the arguments of `Circuit.faithfulness`."""
    if "dry_run" in options:
        raise CausalError("Only sweeps and score_edges estimate their cost. Drop dry_run=.")
    return CircuitRunner(Call(model, **options), pairs, metric, to, over, differences=True)
