"""A circuit of edges, as an edit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from causal.circuits.ablation import Ablation, CircuitEdit
from causal.circuits.edges.attention import key_points
from causal.circuits.edges.checks import edge_layout
from causal.circuits.edges.graph import EdgeGraph
from causal.circuits.edges.layout import EdgeLayout
from causal.circuits.edges.rerouting import Rerouting
from causal.circuits.edges.weights import Weights
from causal.engine.fingerprint import fingerprint, require_same_model
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.prepared_run import PreparedRun


@dataclass(frozen=True, eq=False, repr=False)
class KeepEdges(CircuitEdit, stored_as="keep edges"):
    @cached_property
    def _graph(self) -> EdgeGraph:
        return EdgeGraph.from_json(self.info["shape"])

    def _layout(self, hooked: HookedModel) -> EdgeLayout:
        layout = edge_layout(hooked)
        shape: dict[str, Any] = {"shape": layout.graph.by(self._graph.slots).to_json()}
        require_same_model(self.info, fingerprint(hooked.hf) | shape, "circuit")
        return layout

    def _points(self, hooked: HookedModel) -> set[HookPoint]:
        layout = self._layout(hooked)
        readers = (reader.point for wiring in layout.wirings for reader in wiring.readers)
        queries = (point._replace(kind="q") for point in key_points(self._graph))
        return {*layout.followed, *readers, *queries}

    def _actions(self, run: PreparedRun) -> list[Action]:
        layout = self._layout(run.hooked)
        ablation = Ablation(run, self.ablation._at(layout.sites), alone=False)
        rerouting = Rerouting(layout, self._graph, Weights(run.hooked, layout), ablation)
        return rerouting.circuit(torch.from_numpy(~self.kept), guarded=True)
