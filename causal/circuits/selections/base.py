"""`Selection`: some of a model's edges or nodes, with their scores and their order.

Those edges or nodes are called *parts*. They are numbered, so a set of them is a boolean mask.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd

from causal.circuits.ablation import CircuitEdit
from causal.circuits.edges.graph import Node
from causal.circuits.figures.diagram import Diagram
from causal.circuits.selections.top_parts import AllParts, best_parts, in_rank_order, random_parts
from causal.engine.fingerprint import require_same_model
from causal.hooks.sites import Site
from causal.model import Model
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError

# The entries of a circuit's `info` that identify its model and the parts that it chooses among.
# "signature" tells weights apart, "shape" is an edge graph as JSON, and "nodes" a set of nodes.
MODEL_KEYS = ("model", "signature", "shape", "nodes")
# Makes one mask of kept parts out of two.
MaskOperation: TypeAlias = Callable[[Array, Array], Array]


class Selection(ABC):
    """The parts that a circuit keeps. Its methods return new selections, and change none.

    The three arrays have an entry for each of `all_parts`.

    Attributes:
        all_parts: The edge graph or the set of nodes that it chooses among.
        kept: A mask of the chosen parts.
        scores: Each kept part's score. It is NaN for other parts, and where there is none.
        priority: Parts rank by this, highest first. It is the score's magnitude unless it was
            learned or read from a file.
        model_info: The entries `MODEL_KEYS` of the circuit's `info`.
    """

    # "edges" or "nodes".
    unit: ClassVar[str]
    # The edit that ablates all parts but the kept ones.
    edit_class: ClassVar[type[CircuitEdit]]

    def __init__(
        self,
        all_parts: AllParts,
        kept: Array,
        info: Mapping[str, Any],
        scores: Array | None = None,
        priority: Array | None = None,
    ) -> None:
        self.all_parts = all_parts
        self.model_info = {key: value for key, value in info.items() if key in MODEL_KEYS}
        self._choose(kept, scores, priority)

    def _choose(self, kept: Array, scores: Array | None, priority: Array | None) -> None:
        self.kept = kept
        self.scores = np.where(kept, np.nan if scores is None else scores, np.nan)
        self.priority = abs(self.scores) if priority is None else priority

    def with_parts(
        self, kept: Array, scores: Array | None = None, priority: Array | None = None
    ) -> Self:
        """Returns another selection among the same parts, by default without scores."""
        selection = copy.copy(self)
        selection._choose(kept, scores, priority)
        return selection

    def __len__(self) -> int:
        return int(self.kept.sum())

    def __eq__(self, other: object) -> bool:
        """Selections are equal if they keep the same parts, whatever their scores."""
        if not isinstance(other, Selection) or self.all_parts != other.all_parts:
            return False
        return np.array_equal(self.kept, other.kept)

    def includes(self, kept: Array) -> bool:
        """Returns whether it keeps every part in this mask."""
        return not (kept & ~self.kept).any()

    @property
    def is_scored(self) -> bool:
        return not np.isnan(self.scores).all()

    def ranked(self) -> Ints:
        """Returns the numbers of the kept parts, first in rank first."""
        numbers = np.flatnonzero(self.kept)
        return numbers[in_rank_order(self.priority[numbers])]

    def top(self, k: int) -> Self:
        """Returns its best `k` parts at most. Edges must lie on a path from embedding to logits."""
        if len(self) and not self.is_scored:
            raise CausalError("This circuit has no scores, so it has no top. Use score_edges.")
        kept = best_parts(self.all_parts, self.ranked(), k)
        return self.with_parts(kept, self.scores, self.priority)

    def pruned(self) -> Self:
        """Returns it without the edges that lie on no path. Nodes all stay."""
        return self.with_parts(self.all_parts.pruned(self.kept), self.scores, self.priority)

    def random(self, rng: np.random.Generator) -> Self:
        """Returns as many parts, drawn at random from all that there are."""
        return self.with_parts(random_parts(self.all_parts, len(self), rng))

    def complement(self) -> Self:
        return self.with_parts(~self.kept)

    def combined(self, other: Selection, operation: MaskOperation) -> Self:
        """Returns the parts `operation(self.kept, other.kept)`. This one's scores come first."""
        # Graphs of one model may differ in their shape, and the next error explains that better.
        no_shape = {"shape": None}
        require_same_model(self.model_info | no_shape, other.model_info | no_shape, "circuit")
        if self.all_parts != other.all_parts:
            raise CausalError("These circuits differ in their positions or sites. Find both alike.")
        kept = operation(self.kept, other.kept)
        scores = np.where(np.isnan(self.scores), other.scores, self.scores)
        return self.with_parts(kept, scores, _shared_priority([self, other], kept))

    @abstractmethod
    def on_model(self, model: Model, edges: Iterable[tuple[str, str]] | None) -> Selection:
        """Returns an unscored selection in another model, of these `edges` or of the same parts."""

    @abstractmethod
    def require_model(self, model: Model) -> None:
        """Refuses any model but the one that the parts belong to."""

    @abstractmethod
    def ablated_sites(self) -> Sequence[Site]:
        """Returns the sites that a run of the circuit may ablate."""

    @abstractmethod
    def full_names(self, model: Model, nodes: Iterable[Node | Site]) -> list[str]:
        """Returns the names, as in `node_names`, of nodes that a user gave in any form."""

    @abstractmethod
    def all_parts_without(self, model: Model, nodes: Iterable[Node | Site]) -> Array:
        """Returns a mask of all parts, kept or not, that remain with these nodes knocked out."""

    @abstractmethod
    def table(self) -> pd.DataFrame:
        """Returns a row for each kept part, first in rank first."""

    @abstractmethod
    def node_names(self) -> list[str]:
        """Returns what `Circuit.nodes` gives."""

    def find_edges(self) -> None:  # noqa: B027 (A selection of edges has them already.)
        """Computes its edges if they are not yet known. All ranks must call it together."""

    @abstractmethod
    def edge_names(self) -> list[tuple[str, str]]:
        """Returns what `Circuit.edges` gives."""

    @abstractmethod
    def sites(self) -> list[Site]:
        """Returns what `Circuit.sites` gives."""

    @abstractmethod
    def diagram(self) -> Diagram:
        """Returns its nodes and all the links among them."""

    @abstractmethod
    def describe_size(self) -> str:
        """Returns its size in words, for a title."""


def _shared_priority(selections: Sequence[Selection], kept: Array) -> Array | None:
    """Returns the priority that still holds for a combination that keeps `kept`, if any does.

    A learned order holds within the selection that it came with, and across selections that share
    it. Otherwise the combination ranks by its scores.
    """
    scored = [selection for selection in selections if selection.is_scored]
    if not scored:
        return None
    # There are at most two selections, so these are all the scored ones.
    first, last = scored[0], scored[-1]
    if first.includes(kept) or np.array_equal(first.priority, last.priority):
        return first.priority
    return None
