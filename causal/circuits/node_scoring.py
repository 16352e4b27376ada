"""Scores for every neuron, expert or feature of some sites, from gradients."""

from functools import partial
from typing import Literal

import numpy as np
import xarray as xr

from causal.circuits.ablation import To
from causal.circuits.node_circuit import Origin
from causal.circuits.nodes.node_set import NodeSet
from causal.circuits.nodes.runner import NodeBatch, NodeRunner
from causal.circuits.positions import By
from causal.circuits.ranking import NodeScores
from causal.circuits.scoring import require_a_slope, require_finite
from causal.data.prompts import Pairs, PromptsLike, require_pairs
from causal.engine.advice import warn_if_partly_read
from causal.engine.call import Call
from causal.engine.fingerprint import fingerprint
from causal.engine.options import ExecutorLike, Folder, Memory
from causal.engine.precision import Precision
from causal.errors import check_choice, check_count
from causal.hooks.interventions.resolver import SiteResolver
from causal.hooks.sites import SiteLike, as_sites
from causal.metrics import MetricLike
from causal.model import Model
from causal.verbs import verb


@verb
def score_nodes(
    model: Model,
    pairs: Pairs,
    sites: SiteLike = "neuron",
    method: Literal["relp", "ig", "gradient"] = "relp",
    metric: MetricLike = None,
    *,
    positions: By = "span",
    to: To = "resample",
    over: PromptsLike | None = None,
    steps: int = 10,
    precision: Precision = "auto",
    memory: Memory = None,
    checkpoint: Folder = None,
    executor: ExecutorLike = None,
    progress: bool | None = None,
) -> NodeScores:
    """Estimate how much the metric changes when each node alone is ablated.

    Args:
        sites: Their neurons, heads, experts or features are the nodes, and otherwise their whole
            vectors. An autoencoder adds a node for its error. Give a transcoder as the
            `features` of its layer's `mlp_out`.
        method: `"gradient"` is attribution patching. `"relp"` holds norms, activation functions
            and attention linear in its backward pass. Both take one. `"ig"` integrates the
            gradient, one site and layer at a time (Marks et al. 2024).
        positions: `"span"` or `"token"` for a node at each, or `None` for one at all positions.
        to: What an ablated node becomes: its value on the corrupt twin, its `"mean"` or `"zero"`.
        over: The prompts of that mean; by default the corrupt ones.
        steps: The backward passes of `"ig"`, for each site and layer.

    Returns:
        A score for each node; its `top` is a `Circuit` with the edges among its nodes.

    Examples:
        >>> len(causal.score_nodes(model, pair, "neuron").top(20))
        20
    """
    check_choice("method", method, ("relp", "ig", "gradient"))
    check_count("steps", steps)
    call = Call(model, progress, memory, checkpoint, executor, precision=precision)
    seqs = call.encoder.sequences(require_pairs(pairs, "A circuit").clean, advise=False)
    with call.borrowed():
        nodes = NodeSet.of(SiteResolver(call.arch, seqs), as_sites(sites), positions)
    runner = NodeRunner(call, pairs, metric, to, over, nodes)
    warn_if_partly_read(runner.metric, runner.seqs)
    if method != "ig":
        require_a_slope(runner.metric, method, "ig")
    estimate = partial(NodeBatch.attributions, method=method, steps=steps)
    scores = require_finite(runner.mean_of(estimate, ["nodes", method, steps * (method == "ig")]))
    info = call.info(pairs.clean, seqs) | runner.info() | fingerprint(model.hf)
    info |= {"title": f"Node scores by {method}", "method": method, "scored_by": method}
    result = NodeScores(
        xr.Dataset({"score": ("node", np.asarray(scores))}), info | {"nodes": nodes.to_json()}
    )
    result._whole, result._origin = nodes, Origin(call, pairs, metric, to, over, method == "relp")
    return result
