"""A model's edge layout, once it has been shown to give the model's own outputs."""

from __future__ import annotations

import torch

from causal.circuits.ablation import Ablation
from causal.circuits.edges.graph import EdgeGraph
from causal.circuits.edges.layout import EdgeLayout, LayoutFinder, refusal
from causal.circuits.edges.rerouting import Rerouting
from causal.circuits.edges.weights import Weights
from causal.circuits.positions import Slots
from causal.data.sequences import Reads
from causal.engine.call import Call
from causal.errors import CausalError, attempt
from causal.hooks.architecture.config import PROBE_LENGTH, refuse_nan_weights
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.edits import Set
from causal.hooks.interventions.actions import Recorder
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.model_checks import in_float32_if_able
from causal.hooks.runtime.prepared_run import CallContext


def edge_layout(hooked: HookedModel) -> EdgeLayout:
    with hooked.borrowed():
        if "edge layout" not in hooked.verified:
            try:
                with hooked.unhooked():
                    layout = LayoutFinder(hooked).find()
                    with in_float32_if_able(hooked):
                        _confirm(hooked, layout)
            except CausalError:
                refuse_nan_weights(hooked.hf)
                raise
            hooked.verified["edge layout"] = layout
    found: EdgeLayout = hooked.verified["edge layout"]
    return found


def edge_graph(call: Call) -> EdgeGraph:
    return edge_layout(call.hooked).graph


def allowed_stray(hooked: HookedModel) -> float:
    return 2e-3 + 32 * torch.finfo(hooked.dtype).eps


def _confirm(hooked: HookedModel, layout: EdgeLayout) -> None:
    """All edges must give the clean run, and none the run of other tokens, at every node."""
    mine, other = (
        CallContext(hooked, ()).prepare([hooked.probe_sequence(PROBE_LENGTH, shift)], 1)
        for shift in (0, 1)
    )
    reads = Reads(mine.resolver.seqs, only_first=True)
    recorders = [Recorder(other.resolver.region(p.site, p)) for p in layout.ablated]
    wanted = [mine.execute((), reads), other.execute(recorders, reads)]
    values = (r.values if r.point.kind == "head" else r.values[:, :, 0] for r in recorders)
    edits = [Set(r.point.site, own) for r, own in zip(recorders, values, strict=True)]
    graph = layout.graph.by(Slots())
    rerouting = Rerouting(layout, graph, Weights(hooked, layout), Ablation(mine, *edits))

    def error() -> float:
        cuts = (torch.full((len(graph),), share) for share in (0.0, 1.0))
        found = (mine.execute(rerouting.circuit(cut), reads) for cut in cuts)
        errors = map(relative_error, found, wanted)
        return max(*errors, rerouting.stray(lambda actions: mine.execute(actions, reads)))

    if isinstance(found := attempt(error), Exception) or not found <= allowed_stray(hooked):
        raise refusal(hooked.arch, "running it edge by edge does not give its own outputs")
