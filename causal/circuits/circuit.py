"""`Circuit`: a set of edges."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

import networkx as nx
import numpy as np
import pandas as pd

from causal.circuits.evaluation import EvaluationOptions, evaluator, faithfulness_of
from causal.circuits.graph import EdgeGraph, Node
from causal.circuits.layout import edge_graph
from causal.data.prompts import Pairs, PromptsLike, as_prompts
from causal.data.sequences import Array
from causal.data.tables import read_json
from causal.engine.call import Call
from causal.engine.fingerprint import fingerprint, require_same_model
from causal.engine.options import EngineName, ExecutorLike, Folder, Memory
from causal.engine.precision import Precision
from causal.errors import CausalError, check_count
from causal.hooks.sites import Site
from causal.metrics import MetricLike
from causal.model import Model, require_model
from causal.results.shown import Shown
from causal.storage import PathLike, atomic, check_version, saved_as_table, to_json
from causal.verbs import verb

if TYPE_CHECKING:
    from causal.plots.canvas import Picture
    from causal.plots.explorer import Page

VERSION = 1


def model_info(model: Model) -> dict[str, Any]:
    return fingerprint(require_model(model).hf) | {"shape": asdict(edge_graph(Call(model).arch))}


class Circuit(Shown):
    """Edges of one model. `|`, `&` and `-` give unions, intersections and differences.

    Senders are `"embed"`, heads such as `"a5.8"` and MLPs such as `"m5"`. Receivers are
    `"a5.8.q"`, `"a5.8.k"`, `"a5.8.v"`, `"m5"` and `"logits"`; keys and values that heads share
    are `"a5.kv2.k"` and `"a5.kv2.v"`.

    Attributes:
        info: How it was made. `find_circuit` adds the held-out `"faithfulness"`.
    """

    def __init__(self, kept: Array, scores: Array | None, info: dict[str, Any]) -> None:
        self._graph, self._kept, self.info = EdgeGraph(**info["shape"]), kept, info
        self._scores = np.where(kept, np.nan if scores is None else scores, np.nan)

    @classmethod
    def from_edges(cls, model: Model, edges: Iterable[tuple[str, str]]) -> Circuit:
        """From `(sender, receiver)` names, such as `("a9.9", "logits")`. Nothing is pruned."""
        info = model_info(model)
        graph = EdgeGraph(**info["shape"])
        kept = np.zeros(len(graph), bool)
        kept[[graph.edge(*edge) for edge in edges]] = True
        return cls(kept, None, info)

    @classmethod
    def from_heads(
        cls,
        model: Model,
        heads: Site | str | Iterable[Node | Site],
        mlps: Iterable[int] | None = None,
    ) -> Circuit:
        """Every edge among the embedding, these heads, these MLPs (by default all) and the logits.

        Heads are `(layer, head)` tuples, names or sites.
        """
        info = model_info(model)
        graph = EdgeGraph(**info["shape"])
        names = list(_heads(model, [heads] if isinstance(heads, Site | str) else heads))
        if others := [n for n in names if not graph.senders[graph.node(n)].startswith("a")]:
            raise CausalError(f"{others[0]!r} is no head. Give MLPs by their layers, as mlps=.")
        names += [f"m{layer}" for layer in (range(graph.n_layers) if mlps is None else mlps)]
        nodes = np.isin(np.arange(len(graph.senders)), [0, *map(graph.node, names)])
        hears: Any = graph.feeds[:, nodes].any(1)
        hears[-1] = True
        return cls((hears[:, None] & nodes)[graph.exists], None, info)

    def __len__(self) -> int:
        return int(self._kept.sum())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Circuit) or self._graph != other._graph:
            return False
        return np.array_equal(self._kept, other._kept)

    def __or__(self, other: Circuit) -> Circuit:
        return self._combined(other, np.logical_or)

    def __and__(self, other: Circuit) -> Circuit:
        return self._combined(other, np.logical_and)

    def __sub__(self, other: Circuit) -> Circuit:
        return self._combined(other, np.greater)

    def _combined(self, other: Circuit, operation: np.ufunc) -> Circuit:
        require_same_model(self.info, other.info, "circuit")
        scores = np.where(np.isnan(self._scores), other._scores, self._scores)
        return self._with(operation(self._kept, other._kept), scores)

    def _with(self, kept: Array, scores: Array) -> Circuit:
        # Figures measured on these edges say nothing about others.
        return Circuit(kept, scores, {k: self.info[k] for k in ("model", "signature", "shape")})

    def pruned(self) -> Circuit:
        """Without the edges that lie on no path from the embedding to the logits."""
        return self._with(self._graph.pruned(self._kept), self._scores)

    def to_frame(self) -> pd.DataFrame:
        """`sender`, `receiver` and `score` of each edge, strongest first."""
        edges = np.flatnonzero(self._kept)
        edges = edges[np.argsort(-abs(self._scores[edges]), kind="stable")]
        receiver, sender = (ends[edges] for ends in self._graph.ends)
        names = {
            "sender": np.array(self._graph.senders)[sender],
            "receiver": np.array(self._graph.receivers)[receiver],
        }
        return pd.DataFrame(names | {"score": self._scores[edges]})

    @property
    def edges(self) -> list[tuple[str, str]]:
        """`(sender, receiver)` names, strongest first."""
        frame = self.to_frame()
        return list(zip(frame["sender"], frame["receiver"], strict=True))

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The `(layer, head)` of each head that sends along an edge."""
        places = (divmod(sender - 1, self._graph.n_heads + 1) for sender in self._nodes())
        return [place for place in places if place[1] < self._graph.n_heads]

    def sites(self) -> list[Site]:
        """The heads as sites."""
        return [Site("head", layer, head=head) for layer, head in self.heads]

    def _nodes(self) -> list[int]:
        return [int(s) for s in np.unique(self._graph.ends[1][self._kept]) if s]

    @property
    def graph(self) -> nx.MultiDiGraph:
        """Heads and MLPs as nodes. An edge's key is its receiver, and `input` is q, k or v.

        An edge to keys or values that heads share goes to the first of them in the circuit, and
        its `heads` lists them all.
        """
        shape, graph, sending = self._graph, nx.MultiDiGraph(), set(self._nodes())
        rows = {name: row for row, name in enumerate(shape.receivers)}
        for sender, receiver, score in self.to_frame().itertuples(index=False):
            fed = np.flatnonzero(shape.feeds[rows[receiver]]).tolist()
            fed = [node for node in fed if node in sending] or fed
            names = [shape.senders[node] for node in fed] or ["logits"]
            data: dict[str, Any] = {} if np.isnan(score) else {"score": float(score)}
            if receiver.startswith("a"):
                data |= {"input": receiver[-1], "heads": " ".join(names)}
            graph.add_edge(sender, names[0], receiver, **data)
        for name, data in graph.nodes(data=True):
            kind = {"a": "head", "m": "mlp"}.get(name[0], name)
            layer = {"embed": -1, "logits": shape.n_layers}.get(name)
            data.update(
                kind=kind, layer=int(name[1:].partition(".")[0]) if layer is None else layer
            )
        return graph

    @verb
    def faithfulness(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike = None,
        *,
        to: Literal["resample", "mean"] = "resample",
        over: PromptsLike | None = None,
        engine: EngineName = "auto",
        precision: Precision = "auto",
        memory: Memory = None,
        checkpoint: Folder = None,
        executor: ExecutorLike = None,
        progress: bool | None = None,
    ) -> float:
        """How much of the gap between the twins these edges keep.

        Args:
            to: What other edges carry: their sender's output on the corrupt twin, or its
                `"mean"`, position by position.
            over: The prompts of that mean; by default the corrupt ones.

        Returns:
            (circuit - no edges) / (all edges - no edges), each a mean over the pairs.
        """
        options = {"to": to, "over": over, "engine": engine, "progress": progress}
        resources = {
            "memory": memory,
            "checkpoint": checkpoint,
            "executor": executor,
            "precision": precision,
        }
        return float(self._measured(model, pairs, metric, [self._kept], **options, **resources)[0])

    @verb
    def completeness(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike = None,
        *,
        subsets: int | Mapping[str, Iterable[Node | Site]] = 10,
        seed: int = 0,
        progress: bool | None = None,
        **options: Unpack[EvaluationOptions],
    ) -> pd.DataFrame:
        """Knock the same nodes out of the circuit and of the model, and compare (Wang et al.).

        Args:
            subsets: A number of random ones, or `{label: nodes}`.
            **options: Those of `faithfulness`.

        Returns:
            A row per subset. A large `incompleteness`, in units of faithfulness, means that the
            model has a backup which the circuit lacks.
        """
        if not isinstance(subsets, Mapping):
            check_count("subsets", subsets)
            draw, names = np.random.default_rng(seed), self._names()
            drawn = ([name for name in names if draw.random() < 0.2] for _ in range(subsets))
            subsets = {" ".join(nodes) or "none": nodes for nodes in drawn}
        rests = [self._without(_heads(model, nodes)) for nodes in subsets.values()]
        circuits = [*(self._kept & rest for rest in rests), *rests]
        mine, whole = self._measured(
            model, pairs, metric, circuits, progress=progress, **options
        ).reshape(2, -1)
        columns = {"removed": list(subsets), "circuit": mine, "model": whole}
        return pd.DataFrame(columns).assign(incompleteness=abs(mine - whole))

    @verb
    def minimality(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike = None,
        *,
        groups: Iterable[Iterable[Node]] = (),
        progress: bool | None = None,
        **options: Unpack[EvaluationOptions],
    ) -> pd.DataFrame:
        """How much faithfulness moves when each head or MLP is knocked out of the circuit.

        Args:
            groups: A node in one of these is also tried with the rest of its group gone, which
                exposes a backup, and the larger change counts.
            **options: Those of `faithfulness`.

        Returns:
            The columns `node` and `minimality`, largest first.
        """
        graph, names = self._graph, self._names()
        sets = [frozenset(graph.senders[graph.node(node)] for node in group) for group in groups]
        contexts = {n: [frozenset[str](), *(s - {n} for s in sets if n in s)] for n in names}
        removed = list(dict.fromkeys(k for n in names for c in contexts[n] for k in (c, c | {n})))
        circuits = [self._kept & self._without(nodes) for nodes in removed]
        f = dict(
            zip(
                removed,
                self._measured(model, pairs, metric, circuits, progress=progress, **options),
                strict=True,
            )
        )
        scores = [max(abs(f[c | {name}] - f[c]) for c in contexts[name]) for name in names]
        frame = pd.DataFrame({"node": names, "minimality": scores})
        return frame.sort_values("minimality", ascending=False, ignore_index=True)

    def _names(self) -> list[str]:
        return [self._graph.senders[node] for node in self._nodes()]

    def _without(self, nodes: Iterable[Node]) -> Array:
        return ~np.isin(self._graph.ends[1], [self._graph.node(node) for node in nodes])

    def _measured(
        self, model: Model, pairs: Pairs, metric: MetricLike, circuits: list[Array], **options: Any
    ) -> Array:
        require_same_model(self.info, model_info(model), "circuit")
        return faithfulness_of(evaluator(model, pairs, metric, **options), circuits).mean(1)

    def save(self, path: PathLike) -> None:
        """Write JSON, which `Circuit.load` reads, or to a `.csv` the table."""
        if saved_as_table(path, self.to_frame, ".json"):
            return
        edges = [
            [s, r, None if np.isnan(x) else x]
            for s, r, x in self.to_frame().itertuples(index=False)
        ]
        content = {"format_version": VERSION, "kind": "circuit", "info": self.info, "edges": edges}
        with atomic(path) as temporary:
            temporary.write_text(to_json(content), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike, model: Model | None = None) -> Circuit:
        """Read a saved circuit. It is an error if `model` is not the one that it was made on."""
        content = read_json(path, dict)
        check_version(path, content.get("format_version"), VERSION)
        try:
            graph = EdgeGraph(**content["info"]["shape"])
            kept, scores = np.zeros(len(graph), bool), np.full(len(graph), np.nan)
            for sender, receiver, score in content["edges"]:
                edge = graph.edge(sender, receiver)
                kept[edge], scores[edge] = True, score
        except (KeyError, TypeError, ValueError) as error:
            raise CausalError(
                f"{path} is not a whole circuit ({error}). Give a file written by .save()."
            ) from None
        if model is not None:
            require_same_model(content["info"], model_info(model), "circuit")
        return cls(kept, scores, content["info"])

    def to_graphml(self, path: PathLike) -> None:
        """Export `graph` for Gephi, Cytoscape and the like."""
        with atomic(path) as temporary:
            nx.write_graphml(self.graph, temporary)

    def explore(self, model: Model | None = None, prompts: PromptsLike | None = None) -> Page:
        """An interactive page that needs no network: show it in a notebook, or `.save(path)`.

        With a model and prompts, a head also shows its attention on the first prompt.
        """
        from causal.plots.explorer import explorer

        graph, tokens, patterns = self.graph, [], {}
        if (model is None) != (prompts is None):
            raise CausalError(
                "Attention patterns need both the model and prompts. Give both or neither."
            )
        if model is not None and prompts is not None:
            require_same_model(self.info, model_info(model), "circuit")
            first = as_prompts(prompts)[0].replace(answer=None, foil=None)
            heads = [name for name, kind in graph.nodes(data="kind") if kind == "head"]
            places = {name: tuple(map(int, name[1:].split("."))) for name in heads}
            sites = {
                name: Site("pattern", layer, head=head) for name, (layer, head) in places.items()
            }
            run, tokens = (
                model.run(first, record=list(sites.values())),
                cast("list[str]", model.tokens(first)),
            )
            patterns = {name: run[site][0].float().cpu().numpy() for name, site in sites.items()}
        return explorer(graph, self._title(), self._legend(), tokens, patterns)

    def _title(self) -> str:
        title = f"Circuit in {self.info['model']}: {len(self):,} edges, {len(self.heads)} heads"
        if "faithfulness" in self.info:
            held = self.info["held_out"]
            pairs = f"{held} held-out pairs" if held else "the pairs searched"
            title += f"\nfaithfulness {self.info['faithfulness']:.2f} on {pairs}"
        return title

    def _legend(self) -> list[str]:
        metric = self.info.get("metric", "the metric")
        return [f"ablating it {verb} {metric}" for verb in ("lowers", "raises")]

    def _draw(self) -> Picture:
        from causal.plots.circuits import draw_circuit

        return draw_circuit(self.graph, self._title(), self._legend())


def _heads(model: Model, nodes: Iterable[Node | Site]) -> Iterator[Node]:
    for node in nodes:
        if not isinstance(node, Site):
            yield node
            continue
        if node.kind != "head" or set(node._selectors()) - {"layer", "head"}:
            raise CausalError(f"A circuit holds whole heads at all positions, not {node}.")
        chosen = range(model.n_heads) if node.head is None else np.atleast_1d(node.head).tolist()
        layers = [cast("int", point.layer) for point in Call(model).arch.points(node)]
        yield from itertools.product(layers, chosen)
