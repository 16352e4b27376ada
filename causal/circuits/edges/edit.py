"""A circuit of edges, as an edit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from causal.circuits.ablation import Ablation, CircuitEdit
from causal.circuits.edges.attention import key_points
from causal.circuits.edges.checks import edge_layout, require_model_of
from causal.circuits.edges.graph import EdgeGraph
from causal.circuits.edges.layout import EdgeLayout
from causal.circuits.edges.rerouting import Rerouting
from causal.circuits.edges.weights import Weights
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.prepared_run import PreparedRun


@dataclass(frozen=True, eq=False, repr=False)
class KeepEdges(CircuitEdit, stored_as="keep edges"):
    @cached_property
    def _graph(self) -> EdgeGraph:
        return EdgeGraph.from_json(self.info["shape"])

    def _layout(self, hooked: HookedModel) -> tuple[EdgeLayout, EdgeGraph]:
        """The model's layout, and its graph with the circuit's slots."""
        require_model_of(self._graph, self.info, hooked)
        layout = edge_layout(hooked)
        graph = layout.graph.by(self._graph.slots)
        # An equal graph of our own has its edges spelled out already.
        return layout, self._graph if graph == self._graph else graph

    def _points(self, hooked: HookedModel) -> set[HookPoint]:
        layout, graph = self._layout(hooked)
        readers = (reader.point for wiring in layout.wirings for reader in wiring.readers)
        queries = (point._replace(kind="q") for point in key_points(graph))
        return {*layout.followed, *readers, *queries}

    def _actions(self, run: PreparedRun) -> list[Action]:
        self._require_its_edits(run)
        layout, graph = self._layout(run.hooked)
        ablation = Ablation(run, self.ablation._at(layout.sites), alone=False)
        rerouting = Rerouting(layout, graph, Weights(run.hooked, layout), ablation)
        kept = graph.adopted(self.kept, self._graph)
        return rerouting.circuit(torch.from_numpy(~kept), guarded=True)
