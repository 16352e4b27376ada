"""Gives out a model's edge layout, once that has been shown to reproduce the model's outputs.

The layout is read from a single trace, so it could be wrong for an unusual model. Before its first
use, one pass confirms it at both extremes: keeping every edge must give the clean run, and ablating
every edge must give the run on other tokens.

The *layout* is the model's edge graph, with the hook points where each head and MLP reads and
writes. *Slots* are the positions that a circuit tells apart. `hooked` wraps the Hugging Face model:
`hooked.borrowed()` holds it in eval mode, and `hooked.verified` remembers what has been checked on
it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causal.circuits.ablation import Ablation
from causal.circuits.edges.graph import EdgeGraph
from causal.circuits.edges.layout import EdgeLayout, LayoutFinder, refusal
from causal.circuits.edges.rerouting import Rerouting
from causal.circuits.edges.weights import Weights
from causal.circuits.positions import Slots
from causal.data.sequences import Reads, TokenSequence
from causal.engine.call import Call
from causal.engine.fingerprint import fingerprint, require_same_model
from causal.hooks.architecture.config import PROBE_LENGTH, refuse_nan_weights
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action, Program
from causal.hooks.interventions.batch_actions import Capture
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.tensors import at, to_device
from causal.hooks.runtime.checks.comparison import in_float32_if_able
from causal.hooks.runtime.hooked_model import HookedModel
from causal.results.provenance.json_types import Info
from causal.support.errors import CausalError
from causal.support.ranks import attempt_together

# The four sequences of the pass that confirms a layout. The first two have the clean tokens, with
# all edges kept or all ablated. The last two are not edited, and give the expected logits.
_ALL_KEPT, _ALL_ABLATED, _CLEAN, _CORRUPT = range(4)


def edge_layout(hooked: HookedModel) -> EdgeLayout:
    """Returns the model's layout, which is found and confirmed on the first use."""
    with hooked.borrowed():
        if "edge layout" not in hooked.verified:
            hooked.verified["edge layout"] = _confirmed_layout(hooked)
    layout: EdgeLayout = hooked.verified["edge layout"]
    return layout


def _confirmed_layout(hooked: HookedModel) -> EdgeLayout:
    """Finds and confirms the layout, without the user's hooks and if possible in float32."""
    try:
        with hooked.unhooked(), in_float32_if_able(hooked):
            layout = LayoutFinder(hooked).find()
            _confirm(hooked, layout)
    except CausalError:
        # Weights that are NaN fail every comparison, and would be the better explanation.
        refuse_nan_weights(hooked.hf)
        raise
    return layout


def edge_graph(call: Call) -> EdgeGraph:
    return edge_layout(call.hooked).graph


def graph_info(call: Call, slots: Slots) -> Info:
    """Returns the entries of `info` that identify the model and its edge graph with these slots."""
    graph = edge_graph(call).by(slots)
    return fingerprint(call.hooked.hf) | {"shape": graph.to_json()}


def require_model_of(graph: EdgeGraph, info: Mapping[str, object], hooked: HookedModel) -> None:
    """Refuses any model but the one of the circuit that has this graph and this `info`."""
    model_graph = edge_layout(hooked).graph.by(graph.slots)
    # A file of an earlier version may hold a coarser graph of the same model. The model's graph
    # then `covers` it, and the stored shape is accepted as the model's.
    shape = info["shape"] if model_graph.covers(graph) else model_graph.to_json()
    # A fingerprint is the model's name and a sample of its weights. The shapes must match too.
    require_same_model(info, fingerprint(hooked.hf) | {"shape": shape}, "circuit")


def allowed_error(hooked: HookedModel) -> float:
    """Returns the relative error by which a pass edge by edge may miss the model's outputs."""
    return 2e-3 + 32 * torch.finfo(hooked.dtype).eps


class _TrialAblation(Ablation):
    """Ablates the sequence `_ALL_ABLATED` to the values that `_CORRUPT` has in the same pass.

    The sequence `_ALL_KEPT` is ablated to the values that it has, which equals keeping every edge.
    """

    def __init__(self, seqs: Sequence[TokenSequence], points: Sequence[HookPoint]) -> None:
        self.seqs = seqs
        self.captures = {point: Capture(point) for point in points}
        self.start = np.zeros(len(seqs), np.int64)
        # An ablation that starts past the last token leaves the sequence alone.
        self.start[[_CLEAN, _CORRUPT]] = max(seqs[0].lengths)

    def ablated(self, point: HookPoint, values: Tensor, rows: Rows) -> Tensor:
        # A capture is `[seq, position, head, unit]`, and `values` is `[row, head, unit]`, with a
        # row for each token.
        corrupt = at(self.captures[point].value[_CORRUPT], rows.position)
        is_ablated = to_device(rows.seq == _ALL_ABLATED, values.device)
        return torch.where(is_ablated[:, None, None], corrupt, values)


def _confirm(hooked: HookedModel, layout: EdgeLayout) -> None:
    """Refuses a layout unless all edges give the clean run, and none give the corrupt run.

    The corrupt run must be matched at every head and MLP, and not only at the logits.
    """
    # A probe sequence is made-up tokens, and the second argument chooses which.
    clean = hooked.probe_sequence(PROBE_LENGTH, 0)
    corrupt = hooked.probe_sequence(PROBE_LENGTH, 1)
    seqs = [replace(seq, example=i) for i, seq in enumerate([clean, clean, clean, corrupt])]
    # `layout.ablated` has the hook points whose ablated values give those of all heads and MLPs.
    ablation = _TrialAblation(seqs, layout.ablated)
    # `reads` lists the sequences and positions whose logits are compared, one for each sequence.
    reads = Reads(seqs, only_first=True)
    # A `Rerouting` makes the actions that ablate edges. `Slots()` is one slot for all tokens.
    rerouting = Rerouting(layout, layout.graph.by(Slots()), Weights(hooked, layout), ablation)
    logit_errors = []

    def run_and_compare_logits(actions: list[Action]) -> None:
        program = Program([*ablation.captures.values(), *actions])
        logits = hooked.forward(seqs, np.arange(len(seqs)), program, (reads.seq, reads.position))
        for rerouted, unedited in ((_ALL_KEPT, _CLEAN), (_ALL_ABLATED, _CORRUPT)):
            actual = at(logits, np.flatnonzero(reads.seq == rerouted))
            expected = at(logits, np.flatnonzero(reads.seq == unedited))
            logit_errors.append(relative_error(actual, expected))

    # `attempt` returns an exception instead of raising it, and any exception means a refusal.
    # `residual_error` has the callback run a pass with every edge cut, and returns how far the
    # heads and MLPs of that sequence are from their ablated outputs.
    sender_error = attempt_together(
        lambda: rerouting.residual_error(run_and_compare_logits, _ALL_ABLATED)
    )
    if not isinstance(sender_error, Exception):
        # An error that is NaN fails this comparison too.
        if np.max([sender_error, *logit_errors]) <= allowed_error(hooked):
            return
    raise refusal(hooked.arch, "running it edge by edge does not give its own outputs")
