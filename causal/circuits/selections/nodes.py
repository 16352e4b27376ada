"""`NodeSelection`: the neurons, experts or features that a circuit keeps, and the edges among them.

Those edges only describe the circuit, and play no part in running it. They cost a backward pass
for each node, so they are computed when they are first needed. Until then the selection holds on
to its `Origin`, the model and pairs that its nodes were scored on.

`all_parts` is the set of all nodes, and `kept` is a mask over it. The *setting* is the ablation,
metric and `model.edit` blocks of the scoring. `base.py` documents the methods that have no
docstring here. A `fingerprint` is a model's name and a sample of its weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from causal.circuits.edges.graph import Node
from causal.circuits.figures.diagram import Diagram, Link, NodeAttributes
from causal.circuits.nodes.gates import KeepNodes
from causal.circuits.nodes.node_set import LOGITS, NodeSet
from causal.circuits.nodes.runner import NodeRunner
from causal.circuits.selections.base import MaskOperation, Selection
from causal.circuits.setting import Setting, require_known
from causal.data.prompts import Pairs
from causal.engine.call import Call
from causal.engine.fingerprint import fingerprint, require_same_model
from causal.engine.lockstep import in_lockstep
from causal.hooks.lowlevel.torch_modes import restores_torch_modes
from causal.hooks.sites import Site
from causal.model import Model, require_model
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError, warn
from causal.support.ranks import current_ranks

# Edges are computed among at most this many nodes, and a diagram shows no more.
MOST_NODES = 1000


class ScoredEdge(NamedTuple):
    sender: str
    receiver: str
    score: float


@dataclass
class Origin:
    """What nodes were scored on, and so what the edges among some of them are computed on.

    Attributes:
        relp: Whether the scores were by relevance patching, which the edges then use too.
    """

    call: Call
    pairs: Pairs
    setting: Setting
    relp: bool

    @restores_torch_modes
    @in_lockstep
    def edge_scores(self, all_nodes: NodeSet, chosen: Ints) -> Array:
        """Returns `[receiver, sender]` among the chosen nodes. The last receiver is the logits."""
        # The call runs under the setting's `model.edit` blocks, and without the scores' checkpoint.
        call = self.setting.held_by(self.call.with_options(checkpoint=None))
        # This refuses a metric that a file could not hold, such as a user's function.
        metric = require_known("metric", self.setting.metric)
        to, over = self.setting.ablation()
        runner = NodeRunner(call, self.pairs, metric, to, over, all_nodes)
        return runner.edges(chosen, self.relp)


class NodeSelection(Selection):
    """Nodes among some sites.

    Attributes:
        origin: What its edges can be computed on. A loaded selection has none.
        known_edges: The edges among its nodes, strongest first, once they are known.
    """

    unit = "nodes"
    edit_class = KeepNodes
    all_parts: NodeSet
    origin: Origin | None = None
    known_edges: list[ScoredEdge] | None = None

    def with_parts(
        self, kept: Array, scores: Array | None = None, priority: Array | None = None
    ) -> Self:
        """A subset of its nodes takes the known edges among them. Others must compute theirs."""
        selection = super().with_parts(kept, scores, priority)
        selection.known_edges = None
        if self.known_edges is not None and self.includes(kept):
            names = {*selection.node_names(), LOGITS}
            selection.known_edges = [
                edge for edge in self.known_edges if edge.sender in names and edge.receiver in names
            ]
        return selection

    def combined(self, other: Selection, operation: MaskOperation) -> Self:
        """Nodes that come from two different scorings have no origin to compute edges on."""
        selection = super().combined(other, operation)
        same_origin = isinstance(other, NodeSelection) and other.origin is self.origin
        if other.is_scored and not same_origin and not self.includes(selection.kept):
            selection.origin = None
        return selection

    def on_model(self, model: Model, edges: Iterable[tuple[str, str]] | None) -> NodeSelection:
        """Returns an unscored selection in another model, of the nodes that the edges join.

        If the edges are all of its known ones, it also keeps its nodes that have no edge.
        """
        # The entry "nodes" is `all_parts` as JSON.
        info = {"nodes": self.model_info["nodes"]} | fingerprint(require_model(model).hf)
        known = None
        if self.known_edges is not None:
            known = [(edge.sender, edge.receiver) for edge in self.known_edges]
        wanted = known if edges is None else [(sender, receiver) for sender, receiver in edges]
        # No edges were given and none are known, so the same nodes are kept.
        if wanted is None:
            return NodeSelection(self.all_parts, self.kept, info)
        if known is not None and set(wanted) == set(known):
            kept = self.kept
        else:
            names = {name for edge in wanted for name in edge} - {LOGITS}
            kept = self._mask_of(sorted(names))
        selection = NodeSelection(self.all_parts, kept, info)
        selection.known_edges = [
            ScoredEdge(sender, receiver, np.nan) for sender, receiver in wanted
        ]
        return selection

    def require_model(self, model: Model) -> None:
        require_same_model(self.model_info, fingerprint(require_model(model).hf), "circuit")

    def ablated_sites(self) -> Sequence[Site]:
        return self.all_parts.sites

    def _name(self, node: int) -> str:
        name: str = self.all_parts.describe(node)["node"]
        return name

    def _numbers_of(self, names: Iterable[Node | Site]) -> list[int]:
        """Returns the kept nodes with these names. A name without `@` matches at every position."""
        full_names = {node: self._name(node) for node in self.ranked().tolist()}
        numbers = []
        for name in names:
            matches = [
                node
                for node, full_name in full_names.items()
                if name in (full_name, full_name.partition("@")[0])
            ]
            if not matches:
                raise CausalError(f"The circuit has no node {name!r}. Give names from its nodes.")
            numbers += matches
        return numbers

    def _mask_of(self, names: Iterable[Node | Site]) -> Array:
        return np.isin(np.arange(len(self.kept)), self._numbers_of(names))

    def full_names(self, model: Model, nodes: Iterable[Node | Site]) -> list[str]:
        return [self._name(node) for node in self._numbers_of(nodes)]

    def all_parts_without(self, model: Model, nodes: Iterable[Node | Site]) -> Array:
        return ~self._mask_of(nodes)

    def table(self, n_rows: int | None = None) -> pd.DataFrame:
        """Returns what and where each node is, and its score. `n_rows` keeps only the first."""
        nodes = self.ranked()[:n_rows]
        rows = [self.all_parts.describe(node) | {"score": self.scores[node]} for node in nodes]
        table = pd.DataFrame(rows, columns=None if rows else ["node", "score"])
        # Not every node has each of these, and a plain integer column cannot have gaps.
        integer_columns = table.columns.intersection(["layer", "head", "expert", "unit"])
        table = table.astype(dict.fromkeys(integer_columns, "Int64"))
        return table[[*table.columns.drop("score"), "score"]]

    def node_names(self) -> list[str]:
        return [self._name(node) for node in self.ranked()]

    def sites(self) -> list[Site]:
        sites = [self.all_parts.site_of(node) for node in self.ranked()]
        return [site for site in sites if site is not None]

    def find_edges(self) -> None:
        if self.origin is not None and self._lacks_edges():
            self.known_edges = self._compute_edges(self.origin)

    def _lacks_edges(self) -> bool:
        return self.known_edges is None and len(self) <= MOST_NODES

    def scored_edges(self) -> list[ScoredEdge] | None:
        """Returns the edges for a file or a figure, or `None` if they cannot be computed.

        One rank may save or draw by itself, and then it cannot run a distributed model.
        """
        is_distributed = self.origin is not None and self.origin.call.hooked.ranks is not None
        if not is_distributed or not current_ranks().is_alone:
            self.find_edges()
        elif self._lacks_edges():
            warn(
                "The edges among this circuit's nodes are left out, as it takes all ranks to "
                "compute them. To include them, first read circuit.edges on every rank."
            )
        return self.known_edges

    def _compute_edges(self, origin: Origin) -> list[ScoredEdge]:
        """Returns every edge whose score is not zero, strongest first."""
        # The weights may have changed since the nodes were scored.
        require_same_model(self.model_info, fingerprint(origin.call.hooked.hf), "circuit")
        scores = origin.edge_scores(self.all_parts, self.ranked())
        names = [*self.node_names(), LOGITS]
        edges = [
            ScoredEdge(names[sender], names[receiver], float(scores[receiver, sender]))
            for receiver, sender in np.argwhere(scores)
        ]
        return sorted(edges, key=lambda edge: -abs(edge.score))

    def edge_names(self) -> list[tuple[str, str]]:
        self.find_edges()
        edges = self.known_edges
        if edges is None:
            raise CausalError(
                f"Edges are found among at most {MOST_NODES:,} nodes, on the pairs of one "
                "scoring. Use a smaller top(k), and on loaded scores top(k, model, pairs)."
            )
        return [(edge.sender, edge.receiver) for edge in edges]

    def diagram(self) -> Diagram:
        """Each *group*, the nodes of one site and layer, has a row, and the logits have the last.

        A node's `depth` is its row. A link's `input` is empty, as only heads in a graph of edges
        have separate queries, keys and values.
        """
        groups = self.all_parts.groups
        nodes: dict[str, NodeAttributes] = {}
        for node in self.ranked()[:MOST_NODES]:
            description = self.all_parts.describe(node)
            attributes = {key: value for key, value in description.items() if value is not None}
            group = self.all_parts.place(node).group
            attributes["depth"] = group
            if stack := groups[group].site.get("stack"):
                attributes["stack"] = stack
            attributes["score"] = float(self.scores[node])
            nodes[description["node"]] = attributes
        nodes[LOGITS] = {"kind": LOGITS, "depth": len(groups)}
        links = [
            Link(sender, receiver, targets=[receiver], input="", score=score)
            for sender, receiver, score in self.scored_edges() or []
        ]
        return Diagram(nodes, links)

    def describe_size(self) -> str:
        return f"{len(self):,} of {len(self.kept):,} nodes"
