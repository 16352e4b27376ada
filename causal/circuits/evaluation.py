"""The metric of many circuits on the same pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from causal.data.lines import Array
from causal.data.prompts import Pairs, require_pairs
from causal.engine.edges import Bench, Trial
from causal.errors import CausalError
from causal.interrupts import guarded
from causal.model import Model, require_model
from causal.progress import progress_bar


@guarded
def bench_for(model: Model, pairs: Pairs, metric: Any, **options: Any) -> Iterator[Bench]:
    with require_model(model)._network.borrowed(), torch.inference_mode(False):
        yield Bench(model._sources(), require_pairs(pairs, "A circuit"), metric, **options)


def require_gap(clean: float, ablated: float) -> float:
    if not abs(clean - ablated) > 1e-5 * max(abs(clean), abs(ablated)):
        raise CausalError(
            f"The metric is {clean:.4g} with all edges and {ablated:.4g} with none, so there is no "
            "gap for a circuit to explain. Use a corruption that changes the metric."
        )
    return clean - ablated


def faithfulness_of(
    bench: Bench, circuits: Sequence[Array], progress: bool | None = False, keep: bool = False
) -> Array:
    """`[circuit, example]`, scaled so that the mean over examples is the ratio of means."""
    values, left = np.zeros((len(circuits) + 2, len(bench.pairs))), set(range(len(bench.pairs)))
    with progress_bar(len(circuits) * len(bench.pairs), progress, "circuits") as bar:
        while left:
            with bench.halving():
                lines = bench.chunks(sorted(left))[0]
                trial = bench.kept(lines) if keep else Trial(bench, lines)
                values[-2:, trial.examples] = trial.clean, trial.ablated
                for row, kept in zip(values, circuits, strict=False):
                    row[trial.examples] = trial.run(kept)
                    bar.update(len(trial.examples))
                left -= set(trial.examples)
                del trial
    return (values[:-2] - values[-1]) / require_gap(*values[-2:].mean(1))
