"""`Circuit`: the user's handle on a set of edges or nodes.

A circuit holds a `Selection` of parts, its `info`, and the setting that it was found in. Its
methods document the interface, and leave each job to a module:

- `selections/` has the set of parts and its algebra, and `circuit_info.py` what a result inherits;
- `validation.py` tests faithfulness, completeness and minimality;
- `showing.py` and `exploring.py` make the figure and the interactive page;
- `files.py` reads and writes files.

A circuit's *parts* are its edges or its nodes. Its *setting* is the ablation, the metric and the
`model.edit` blocks that its faithfulness is measured under. A selection's `model_info` is the
part of `info` that identifies the model and all of its edges or nodes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import networkx as nx
import numpy as np
import pandas as pd

from causal.circuits.ablation import ablation_for
from causal.circuits.circuit_info import (
    combined_info,
    edit_info,
    inherited_info,
    provenance,
    with_setting,
)
from causal.circuits.edges.eap_ig import Grouped
from causal.circuits.edges.graph import EdgeGraph, Node
from causal.circuits.evaluation import EvaluationOptions, Faithfulness
from causal.circuits.exploring import ExplorerInputs, explorer_page
from causal.circuits.files import Features, read_circuit, write_circuit
from causal.circuits.positions import Slots
from causal.circuits.selections.base import MaskOperation, Selection
from causal.circuits.selections.edges import EdgeSelection
from causal.circuits.selections.top_parts import AllParts
from causal.circuits.setting import Setting, combined_setting
from causal.circuits.showing import circuit_picture, circuit_statistics, circuit_title
from causal.circuits.validation import CircuitTest
from causal.data.prompts import Pairs, PromptsLike
from causal.engine.options import EngineOptions, ProgressOption, run_options, takes_running_options
from causal.engine.verbs import verb
from causal.hooks.edits import Edit
from causal.hooks.sites import Site
from causal.metrics import MetricLike
from causal.model import Model
from causal.patching.ablations import To
from causal.results.ranking import Ranked
from causal.results.shown import Shown
from causal.support.arrays import Array
from causal.support.errors import CausalError, check_count
from causal.support.storage import PathLike, atomic, saved_as_table

if TYPE_CHECKING:
    from causal.plots.canvas import Picture
    from causal.plots.explorer import Page

# Each subclass enters itself here, so that `load` can return a `NodeCircuit` without importing it.
_SUBCLASSES: dict[type[Selection], type[Circuit]] = {}


class Circuit(Shown, Ranked["Circuit"]):
    """Edges of one model. `|`, `&` and `-` combine two circuits, and `~` gives all other edges.

    Senders are `"embed"`, heads such as `"a5.8"` and MLPs such as `"m5"`. Receivers are
    `"a5.8.q"`, `"a5.8.k"`, `"a5.8.v"`, `"m5"` and `"logits"`; keys and values that heads share
    are `"a5.kv2.k"` and `"a5.kv2.v"`. With positions, each name ends as in `"m5@subject"`.

    A circuit remembers the ablation, metric and `model.edit` blocks that it was found with, and is
    evaluated with those unless others are given. Where two combined circuits differ in one of
    them, the combination asks for it.

    `top(k)` keeps its best `k` parts at most, which are chosen as by the `top` of scores.

    Attributes:
        info: How it was made. `find_circuit` adds the held-out `"faithfulness"` and its
            `"interval"`.
    """

    _selection_class: ClassVar[type[Selection]] = EdgeSelection
    _smallest_k = 0  # `top(0)` is allowed, and gives the empty circuit.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _SUBCLASSES.setdefault(cls._selection_class, cls)

    def __init__(
        self,
        kept: Array,
        scores: Array | None,
        info: dict[str, Any],
        priority: Array | None = None,
        whole: AllParts | None = None,
        setting: Setting | None = None,
    ) -> None:
        """To build a circuit by hand, use `from_edges` or `from_heads` rather than these arrays.

        Args:
            kept: A mask over all edges or nodes.
            scores: The score of each of those, if they have any.
            info: How it was made. This must already record the `setting`.
            priority: What the parts rank by, by default the magnitude of their scores.
            whole: All edges or nodes, by default the edge graph that `info` records.
            setting: The ablation, metric and edits. A circuit that is built by hand has none.
        """
        all_parts = EdgeGraph.from_json(info["shape"]) if whole is None else whole
        self._selection = self._selection_class(all_parts, kept, info, scores, priority)
        self._found_in = setting
        self.info = info

    @classmethod
    def _of(cls, selection: Selection, info: dict[str, Any], setting: Setting | None) -> Self:
        """Returns a circuit around a selection that exists already."""
        circuit = object.__new__(cls)
        circuit._selection = selection
        circuit._found_in = setting
        circuit.info = info
        return circuit

    def _with(self, selection: Selection) -> Self:
        """Returns a circuit of other parts, with the same model and setting."""
        return self._of(selection, inherited_info(self.info), self._found_in)

    @property
    def _setting(self) -> Setting:
        """The setting that it is evaluated in, which is the default one if it was built by hand."""
        return self._found_in or Setting()

    # Building a circuit by hand

    @classmethod
    def from_edges(
        cls,
        model: Model,
        edges: Iterable[tuple[str, str]] | None = None,
        *,
        like: Circuit | None = None,
    ) -> Circuit:
        """Builds a circuit from `(sender, receiver)` names, such as `("a9.9", "logits")`.

        Nothing is pruned.

        Args:
            edges: By default all those of `like`, which tries that circuit on this model.
            like: A circuit whose positions, ablation, metric and edits the new one takes. If it
                is a circuit of nodes, so is the new one, which has the nodes that the edges join.
        """
        if like is not None:
            selection = like._selection.on_model(model, edges)
            info = with_setting(selection.model_info, like._found_in)
            return like._of(selection, info, like._found_in)
        if edges is None:
            raise CausalError("from_edges needs edges, or a circuit as like=. Give either.")
        # The default `Slots` does not tell positions apart, so an edge covers every token.
        selection = EdgeSelection.from_names(model, edges, Slots())
        return Circuit._of(selection, dict(selection.model_info), None)

    @classmethod
    def from_heads(
        cls,
        model: Model,
        heads: Site | str | Iterable[Node | Site],
        mlps: Iterable[int] | None = None,
    ) -> Circuit:
        """Builds a circuit of all edges among the embedding, some heads and MLPs, and the logits.

        Args:
            heads: `(layer, head)` tuples, names or sites. Mixers without heads are always kept.
            mlps: The layers of the MLPs, by default all.
        """
        if isinstance(heads, Site | str):
            heads = [heads]
        selection = EdgeSelection.from_heads(model, heads, mlps)
        return Circuit._of(selection, dict(selection.model_info), None)

    # The set of parts. `_derive` notes an operation in its result's `info`, so that `rerun` can
    # repeat it, and returns that result.

    def __len__(self) -> int:
        return len(self._selection)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Circuit) and self._selection == other._selection

    def __or__(self, other: Circuit) -> Self:
        return self._combined(other, np.logical_or, "__or__")

    def __and__(self, other: Circuit) -> Self:
        return self._combined(other, np.logical_and, "__and__")

    def __sub__(self, other: Circuit) -> Self:
        return self._combined(other, _and_not, "__sub__")

    def __invert__(self) -> Self:
        return self._derive(self._with(self._selection.complement()), "__invert__")

    def _combined(self, other: Circuit, operation: MaskOperation, method: str) -> Self:
        """Applies `operation` to the two circuits' masks, and records that as the step `method`."""
        selection = self._selection.combined(other._selection, operation)
        # The result names a metric or method of scoring only if the scored circuits agree on it.
        scored = [circuit.info for circuit in (self, other) if circuit._selection.is_scored]
        settings = [circuit._found_in for circuit in (self, other) if circuit._found_in is not None]
        new_setting = None
        # The left circuit's setting stays, unless the right circuit brings another.
        if any(setting is not self._found_in for setting in settings):
            # A field in which the settings differ becomes unknown, and the user must give it.
            new_setting = combined_setting(settings)
        info = combined_info(self.info, scored, new_setting)
        circuit = self._of(selection, info, new_setting or self._found_in)
        # The step's argument is the record from which `rerun` makes the other circuit again.
        return self._derive(circuit, method, provenance(other.info))

    def _top(self, k: int) -> Self:
        return self._derive(self._with(self._selection.top(k)), "top", int(k))

    def pruned(self) -> Self:
        """Returns the circuit without the edges that lie on no path from embedding to logits."""
        return self._derive(self._with(self._selection.pruned()), "pruned")

    def random(self, seed: int = 0) -> Self:
        """Returns a control of the same size. Each of its edges lies on a path to the logits."""
        check_count("seed", seed, least=0)
        control = self._selection.random(np.random.default_rng(seed))
        return self._derive(self._with(control), "random", int(seed))

    # The parts in other terms

    def to_frame(self) -> pd.DataFrame:
        """Returns the `sender`, `receiver` and `score` of each edge, first in rank first.

        A circuit of nodes has a row for each node, with what and where it is and its `score`.
        """
        return self._selection.table()

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The `(sender, receiver)` names, first in rank first. `graph` has their scores.

        A circuit of nodes computes its edges when they are first needed, with a backward pass for
        each node on the pairs that were scored. The strongest come first.
        """
        return self._selection.edge_names()

    @property
    def nodes(self) -> list[str]:
        """The names of the heads, MLPs and other mixers that send along an edge.

        For a circuit of nodes, they are the names of those, first in rank first.
        """
        return self._selection.node_names()

    @property
    def heads(self) -> list[tuple[Any, ...]]:
        """The `(layer, head)` of each head in `nodes`; in an encoder-decoder, after its stack."""
        heads = [
            (site.layer, site.head) if site.stack is None else (site.stack, site.layer, site.head)
            for site in self.sites()
            if site.kind == "head"
        ]
        return list(dict.fromkeys(heads))

    def sites(self) -> list[Site]:
        """Returns the heads as sites.

        A circuit of nodes gives all its nodes, but for errors and a transcoder's features, which
        have no site.
        """
        return self._selection.sites()

    @property
    def graph(self) -> nx.MultiDiGraph:
        """The circuit as a networkx graph, with heads and MLPs as nodes.

        An edge's key is its receiver, and its `input` is q, k or v. An edge to keys or values that
        heads share goes to the first of them in the circuit, and its `heads` lists them all.
        """
        self._selection.find_edges()
        return self._selection.diagram().as_networkx()

    def as_edit(
        self, pairs: Pairs | None = None, *, to: To | None = None, over: PromptsLike | None = None
    ) -> Edit:
        """Returns an edit under which the model computes with this circuit alone.

        Args:
            pairs: The pairs whose clean prompts it will run on. Only resampling needs them, and
                a mean that was given no prompts.
            to: As for `faithfulness`, and so is `over`.
        """
        selection = self._selection
        sites = selection.ablated_sites()
        ablation = ablation_for(sites, pairs, *self._setting.ablation(to, over))
        # The edit keeps the `kept` parts, and gives all others the values of the `ablation`.
        return selection.edit_class(
            sites, ablation, selection.kept, edit_info(self.info, self._setting)
        )

    # Tests of the circuit

    @verb
    def faithfulness(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike = None,
        *,
        to: To | None = None,
        over: PromptsLike | None = None,
        **options: Unpack[EngineOptions],
    ) -> Faithfulness:
        """Measures how much of the gap between the clean and the corrupt run the circuit keeps.

        Args:
            metric: By default the one that it was found with.
            to: What everything outside it carries: `"resample"` for its value on the corrupt
                prompt, its `"mean"` as `Mean` takes it, or `"zero"`. By default the ablation that
                it was found with; a circuit that was built by hand resamples.
            over: The prompts of that mean. By default those that it was found with, and else
                the corrupt ones.

        Returns:
            (circuit - nothing) / (everything - nothing), each a mean over the pairs. It is a
            float that also has `.interval()` and `.per_example`.
        """
        test = CircuitTest.of(
            self._selection, self._setting, model, pairs, metric, to=to, over=over, **options
        )
        return test.measure([self._selection.kept])[0]

    @verb
    def completeness(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike = None,
        *,
        subsets: int | Mapping[str, Iterable[Node | Site]] = 10,
        seed: int = 0,
        **options: Unpack[EvaluationOptions],
    ) -> pd.DataFrame:
        """Knocks the same nodes out of the circuit and of the model, and compares (Wang et al.).

        Args:
            metric: As for `faithfulness`.
            subsets: A number of random subsets of its nodes, or `{label: nodes}`.
            **options: Those of `faithfulness`.

        Returns:
            A row per subset. A large `incompleteness`, in units of faithfulness, means that the
            model has a backup which the circuit lacks.
        """
        test = CircuitTest.of(self._selection, self._setting, model, pairs, metric, **options)
        return test.completeness(subsets, seed)

    @verb
    def minimality(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike = None,
        *,
        groups: Iterable[Iterable[Node]] = (),
        **options: Unpack[EvaluationOptions],
    ) -> pd.DataFrame:
        """Measures how much faithfulness moves when each head or MLP is knocked out of the circuit.

        Args:
            metric: As for `faithfulness`.
            groups: A node in one of these is also tried with the rest of its group gone, which
                exposes a backup, and the larger change counts.
            **options: Those of `faithfulness`.

        Returns:
            The columns `node` and `minimality`, largest first.
        """
        test = CircuitTest.of(self._selection, self._setting, model, pairs, metric, **options)
        return test.minimality(groups)

    # Files

    def save(self, path: PathLike) -> None:
        """Writes JSON, which `Circuit.load` reads. A name that ends in `.csv` gets the table."""
        if not saved_as_table(path, self.to_frame, ".json"):
            write_circuit(path, self._selection, self.info)

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: Model | None = None,
        *,
        features: Features = None,
        grouped: Grouped = None,
    ) -> Circuit:
        """Reads a saved circuit. It is an error if `model` is not the one that it was made on.

        A circuit of features needs their autoencoders in order to run, as `features`, layer by
        layer.

        This also reads what EAP-IG's `Graph.to_json` writes, given the `model`. That library has
        a separate key and value for each head. Where heads that share those disagree on an
        edge, `grouped="any"` keeps the edge for all of them, and `"all"` cuts it.
        """
        selection, info, setting = read_circuit(path, model, features, grouped)
        if model is not None:
            selection.require_model(model)
        circuit_class = (
            Circuit if isinstance(selection, EdgeSelection) else _SUBCLASSES[type(selection)]
        )
        return circuit_class._of(selection, info, setting)

    def to_graphml(self, path: PathLike) -> None:
        """Exports `graph` for Gephi, Cytoscape and the like."""
        with atomic(path) as temporary:
            nx.write_graphml(self._selection.diagram().as_networkx(), temporary)

    # Showing it. `Shown` calls the private methods, for `plot`, `repr` and `methods`.

    @takes_running_options
    def explore(
        self,
        model: Model | None = None,
        prompts: PromptsLike | None = None,
        *,
        metric: MetricLike = None,
        to: To | None = None,
        over: PromptsLike | None = None,
        corpus: PromptsLike | None = None,
        **options: Unpack[ProgressOption],
    ) -> Page:
        """Returns an interactive page that works offline, for a notebook or for `.save(path)`.

        Args:
            prompts: With the model, nodes show their attention or activations on the first few.
                If they are `Pairs`, each size is measured on them, and in a notebook so is the
                circuit with any node switched off.
            metric: For those measurements. It, `to` and `over` are as for `faithfulness`.
            corpus: Where neurons and features find their top examples; by default the prompts.
        """
        if (model is None) != (prompts is None):
            raise CausalError("Running the circuit needs both a model and prompts. Give both.")
        inputs = None
        if model is not None and prompts is not None:
            self._selection.require_model(model)
            progress = run_options(**options).progress
            inputs = ExplorerInputs(model, prompts, corpus, metric, to, over, progress)
        return explorer_page(self._selection, self.info, self._setting, inputs)

    def _title(self) -> str:
        return circuit_title(self._selection, self.info)

    def _statistics(self) -> list[str]:
        return circuit_statistics(self._selection, self.info)

    def _draw(self) -> Picture:
        return circuit_picture(self._selection, self.info)


def _and_not(kept: Array, removed: Array) -> Array:
    return kept & ~removed
