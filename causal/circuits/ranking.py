"""`EdgeScores`, and the faithfulness curve that judges them."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from causal.circuits.circuit import Circuit, model_info
from causal.circuits.evaluation import (
    EvaluationOptions,
    evaluator,
    faithfulness_of,
    noise_in_faithfulness,
)
from causal.circuits.graph import EdgeGraph
from causal.data.prompts import Pairs
from causal.data.sequences import Array
from causal.engine.fingerprint import require_same_model
from causal.errors import check_count
from causal.metrics import MetricLike
from causal.model import Model
from causal.results.base import Result
from causal.results.columns import with_columns
from causal.verbs import verb

if TYPE_CHECKING:
    from causal.plots.canvas import Picture

# The shares of all edges at which Mueller et al. (2025) measure.
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def best(graph: EdgeGraph, priority: Array, n: int) -> Array:
    """The `n` edges of highest priority, pruned."""
    kept = np.zeros(len(graph), bool)
    kept[np.argsort(-priority, kind="stable")[:n]] = True
    return graph.pruned(kept)


class EdgeScores(Result, kind="edge_scores"):
    """For each edge, the mean change in the metric when it alone carries its corrupt value."""

    @cached_property
    def _graph(self) -> EdgeGraph:
        return EdgeGraph(**self.info["shape"])

    @property
    def scores(self) -> xr.DataArray:
        """Over `edge`, with the coordinates `sender` and `receiver`."""
        receiver, sender = self._graph.ends
        return self.dataset["score"].assign_coords(
            sender=("edge", np.array(self._graph.senders)[sender]),
            receiver=("edge", np.array(self._graph.receivers)[receiver]),
        )

    def __len__(self) -> int:
        return len(self._graph)

    def top(self, k: int = 10) -> Circuit:
        """The `k` edges of largest magnitude, less those on no path from embedding to logits."""
        check_count("k", k, least=0)
        scores = self.dataset["score"].to_numpy()
        return Circuit(best(self._graph, abs(scores), k), scores, dict(self.info))

    def to_frame(self) -> pd.DataFrame:
        """`sender`, `receiver` and `score` of each edge, strongest first.

        If there is a `noise_floor`, `below_noise` marks the scores beneath it.
        """
        scores = self.dataset["score"].to_numpy()
        frame = Circuit(np.ones(len(self), bool), scores, self.info).to_frame()
        return self._marked(frame, "score")

    @verb
    def curve(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike = None,
        *,
        seed: int = 0,
        progress: bool | None = None,
        **options: Unpack[EvaluationOptions],
    ) -> Curve:
        """Faithfulness against size, beside edges ranked at random.

        Args:
            pairs: Other pairs than those that were scored.
            **options: Those of `Circuit.faithfulness`.

        Returns:
            Faithfulness over `("ranking", "share")`, and the areas under it.
        """
        require_same_model(self.info, model_info(model), "set of edge scores")
        scores = self.dataset["score"].to_numpy()
        rankings = {
            "by magnitude": abs(scores),
            "most helpful first": scores * np.sign(self.info["corrupt"] - self.info["clean"]),
            "random": np.random.default_rng(seed).random(len(scores)),
        }
        sizes = [int(share * len(scores)) for share in SHARES]
        circuits = np.array(
            [best(self._graph, ranked, n) for ranked in rankings.values() for n in sizes]
        )
        distinct = {circuit.tobytes(): circuit for circuit in circuits}
        which = np.array([list(distinct).index(circuit.tobytes()) for circuit in circuits])
        runner = evaluator(model, pairs, metric, progress=progress, **options)
        shape = (len(rankings), -1)
        values = faithfulness_of(runner, list(distinct.values()))[which.reshape(shape)]
        variables = {"faithfulness": (("ranking", "share", "example"), values)}
        edges = {"edges": (("ranking", "share"), circuits.sum(1).reshape(shape))}
        dataset = xr.Dataset(variables | edges, {"ranking": list(rankings), "share": list(SHARES)})
        title = f"Faithfulness of edges ranked by {self.info['method']}"
        floor = noise_in_faithfulness(runner, list(circuits[: len(sizes) : 3]))
        dataset = with_columns(dataset.assign_coords(example=np.arange(len(pairs))), pairs.clean)
        return Curve(dataset, self.info | runner.info() | {"title": title, "noise_floor": floor})

    def _draw(self) -> Picture:
        return self.top(100)._draw()


class Curve(Result, kind="curve"):
    """Faithfulness at ten sizes. Large circuits carry most of both areas, so look at the curve."""

    _pools_examples = True

    @property
    def faithfulness(self) -> xr.DataArray:
        """Over `(ranking, share)`."""
        return self.dataset["faithfulness"].mean("example")

    @property
    def cmd(self) -> float:
        """The area under |1 - faithfulness|, ranking by magnitude. Lower is better."""
        return self._areas("by magnitude")[0]

    @property
    def cpr(self) -> float:
        """The area under faithfulness, the most helpful edges first. It rewards overshooting."""
        return self._areas("most helpful first")[1]

    def _areas(self, ranking: str) -> tuple[float, float]:
        curve = self.faithfulness.sel(ranking=ranking)
        return float(abs(1 - curve).integrate("share")), float(curve.integrate("share"))

    def _table(self) -> pd.DataFrame:
        return self.faithfulness.to_dataframe()["faithfulness"].unstack("ranking").reset_index()

    def _notes(self) -> list[str]:
        cmd, cpr = self._areas("random")
        return [f"CMD {self.cmd:.3f} (random: {cmd:.3f}). CPR {self.cpr:.3f} (random: {cpr:.3f})."]

    def _draw(self) -> Picture:
        from causal.plots.charts import draw_lines

        series = {str(curve["ranking"].item()): curve for curve in self.dataset["faithfulness"]}
        labels = ("share of all edges, before pruning", f"faithfulness in {self.info['metric']}")
        return draw_lines(series, labels, self._title(), {"whole model": 1}, log=True)
