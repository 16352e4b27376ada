"""The edge graph of a model: who writes to the stream, who reads it, and which pairs exist."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from causal.circuits.positions import Slots
from causal.data.sequences import Array, Ints
from causal.errors import CausalError

# A sender's name, or a head's `(layer, head)`.
Node: TypeAlias = str | tuple[int, int]
_PREFIXES = {None: "", "encoder": "enc.", "decoder": "dec.", "cross": "dec."}


class Input(NamedTuple):
    """One receiver of a component: what it feeds of which heads. With no role, it feeds all."""

    role: str = ""
    heads: tuple[int, ...] = ()


@dataclass(frozen=True)
class Component:
    """The embedding, one branch of a block, or the logits.

    Attributes:
        kind: `embed`, `attn`, `mlp`, `logits`, or `side` for a further branch, such as an
            adapter or a layer's own embedding. That may read the tokens, so paths can start there.
        heads: How many senders it has apart; 0 if it sends as a whole.
        beside: Whether it runs in parallel with the component before it.
        attends: Whether its attention can be cut key by key.
        lends: Whether later blocks use its work other than through the stream.
    """

    kind: str
    stack: str | None = None
    layer: int = -1
    heads: int = 0
    inputs: tuple[Input, ...] = (Input(),)
    beside: bool = False
    attends: bool = False
    lends: bool = False

    @property
    def name(self) -> str:
        letter = {"attn": "x" if self.stack == "cross" else "a", "mlp": "m", "side": "s"}.get(
            self.kind
        )
        prefix = _PREFIXES[self.stack] * (self.kind != "logits")
        return f"{prefix}{letter}{self.layer}" if letter else prefix + self.kind

    @property
    def senders(self) -> list[str]:
        heads = [f"{self.name}.{head}" for head in range(self.heads)]
        return [] if self.kind == "logits" else heads or [self.name]

    @property
    def receivers(self) -> list[str]:
        groups = sorted({own.heads for own in self.inputs if own.role in ("k", "v", "kv")})

        def owner(own: Input) -> str:
            if len(own.heads) == 1:
                return str(own.heads[0])
            shared = own.role in ("k", "v", "kv")
            return f"kv{groups.index(own.heads)}" if shared else f"{own.heads[0]}-{own.heads[-1]}"

        return [f"{self.name}.{owner(i)}.{i.role}" if i.role else self.name for i in self.inputs]

    @property
    def stream(self) -> int:
        """0, or 1 in an encoder-decoder's decoder."""
        return int(self.stack in ("decoder", "cross"))

    def reads(self, own: Input) -> int:
        return 0 if self.stack == "cross" and own.role in ("k", "v", "kv") else self.stream


def standard(n_layers: int, n_heads: int, n_kv_heads: int, parallel: bool) -> tuple[Component, ...]:
    """A stack of like blocks, each with attention and an MLP."""
    groups = [tuple(own.tolist()) for own in np.split(np.arange(n_heads), n_kv_heads)]
    inputs = (
        *(Input("q", (head,)) for head in range(n_heads)),
        *(Input(role, group) for role in "kv" for group in groups),
    )
    blocks = (
        (Component("attn", None, i, n_heads, inputs), Component("mlp", None, i, beside=parallel))
        for i in range(n_layers)
    )
    first, last = Component("embed", inputs=()), Component("logits", layer=n_layers)
    return (first, *itertools.chain(*blocks), last)


class Hearing(NamedTuple):
    """The edges from one stream into a component: `[input, slot, sender]`, from the edge `first`.

    `inputs` are numbers within the component, and the senders are the stream's first ones.
    """

    stream: int
    inputs: list[int]
    first: int
    shape: tuple[int, ...]


class Attending(NamedTuple):
    """A component's attention edges: `[key or value, head, pair]`, from the edge `first`.

    `pairs[query slot, key slot]` numbers the pairs that can meet, and is -1 for the others.
    """

    first: int
    shape: tuple[int, int, int]
    pairs: Ints


class Place(NamedTuple):
    """Whose a sender or receiver is: the component's number, its heads, its role and its slot."""

    component: int
    heads: tuple[int, ...]
    role: str
    slot: int


@dataclass(frozen=True)
class EdgeGraph:
    """Edges are numbered receiver by receiver, in the order of a pass.

    With slots, each sender and receiver exists once for each, and an edge along the stream stays
    within its slot. Attention edges join them: from a head's key or value at one slot, which is
    a sender too, to the head at another.
    """

    components: tuple[Component, ...]
    slots: Slots = Slots()
    # Whether no token of the prompt sees a later one. It matters only by token.
    causal: bool = False

    @classmethod
    def from_json(cls, shape: Mapping[str, Any]) -> EdgeGraph:
        if "components" not in shape:
            return cls(standard(**shape))
        components = (
            Component(**own | {"inputs": tuple(Input(r, tuple(h)) for r, h in own["inputs"])})
            for own in shape["components"]
        )
        return cls(tuple(components), Slots.from_json(shape.get("slots")), shape["causal"])

    def to_json(self) -> dict[str, Any]:
        first, mlp = self.components[1:3]
        keys, layers = sum(own.role == "k" for own in first.inputs), self.components[-1].layer
        sizes = {"n_layers": layers, "n_heads": first.heads, "n_kv_heads": keys}
        if keys and first.heads % keys == 0:
            if self == EdgeGraph(standard(**sizes, parallel=mlp.beside)):
                return sizes | {"parallel": mlp.beside}
        shape: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return shape

    def by(self, slots: Slots) -> EdgeGraph:
        """The same graph with other slots. Without any, it says nothing of attention."""
        if slots.by is not None:
            return replace(self, slots=slots)
        return EdgeGraph(tuple(replace(own, attends=False) for own in self.components))

    def slots_of(self, stream: int) -> Slots:
        return self.slots.of_decoder() if stream else self.slots

    @cached_property
    def parts(self) -> Parts:
        return Parts(self)

    def __len__(self) -> int:
        return len(self.parts.sender)

    def pruned(self, kept: Array) -> Array:
        """Only the edges that lie on a path from an embedding to the logits."""
        parts, edges, before = self.parts, np.flatnonzero(kept), -1
        while len(edges) != before:
            before = len(edges)
            fed, heard = parts.reached(edges)
            edges = edges[fed[parts.sender[edges]] & heard[parts.receiver[edges]]]
        pruned = np.zeros(len(self), bool)
        pruned[edges] = True
        return pruned

    def without(self, nodes: Iterable[Node]) -> Array:
        """The edges that none of these sends along."""
        senders = np.concatenate([np.arange(0), *map(self.node, nodes)])
        return ~np.isin(self.parts.sender, senders)

    def node(self, name: Node) -> Ints:
        """The senders of that name, or of a head's `(layer, head)`; without `@`, at every slot."""
        if not isinstance(name, str):
            if np.shape(name) != (2,):
                raise CausalError(f"{name!r} is no node. Give a list such as [(9, 6), 'a10.0'].")
            name = f"a{name[0]}.{name[1]}"
        senders = self.parts.senders
        found = [i for i, own in enumerate(senders) if name in (own, own.partition("@")[0])]
        if not found:
            raise CausalError(f"There is no sender {name!r}. Names are like {_some(senders)}.")
        return np.array(found)

    def edge(self, sender: str, receiver: str) -> int:
        parts = self.parts
        for side, name in (("sender", sender), ("receiver", receiver)):
            if name not in parts.numbers[side]:
                known = _some(list(parts.numbers[side]))
                raise CausalError(f"There is no {side} {name!r}. Names are like {known}.")
        edges = parts.into(parts.numbers["receiver"][receiver])
        found = edges[parts.sender[edges] == parts.numbers["sender"][sender]]
        if not len(found):
            where = " at its position" * bool(self.slots.by)
            raise CausalError(
                f"{sender} does not come before {receiver}{where}, so no edge joins them."
            )
        return int(found[0])


def _some(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names[i] for i in np.linspace(0, len(names) - 1, 6).astype(int)))


class Parts:
    """A graph's senders, receivers and edges, spelled out.

    Attributes:
        sender, receiver: Of each edge.
        feeder, fed: Pairs of a receiver and a sender that it is an input of.
        first_sender: For each component, its first sender's place in its stream.
    """

    def __init__(self, graph: EdgeGraph) -> None:
        self.graph, self.senders, self.receivers = graph, list[str](), list[str]()
        self.sending, self.receiving = list[Place](), list[Place]()
        self.hearing: list[list[Hearing]] = []
        self.attending: dict[int, Attending] = {}
        self.first_sender: list[int] = []
        self._ends, self._feeds, self._count = list[Ints](), list[tuple[int, int]](), 0
        # For each stream, `[sender in it, slot]`.
        self._sent = [np.zeros((0, len(graph.slots_of(stream))), np.int64) for stream in (0, 1)]
        for number, component in enumerate(graph.components):
            self._add(number, component)
        for index, place in enumerate(self.receiving):
            if graph.components[place.component].lends:
                later = (i for i, own in enumerate(self.sending) if own.component > place.component)
                self._feeds += [(index, sender) for sender in later]
        self.receiver, self.sender = np.concatenate(self._ends, 1)
        self.feeder, self.fed = np.array(self._feeds).T
        kinds = [own.kind for own in graph.components]
        self.sources = np.array(
            [kinds[place.component] in ("embed", "side") for place in self.sending]
        )
        last = graph.slots_of(graph.components[-1].stream)
        self.sinks = np.array(
            [kinds[c] == "logits" and last.names[at] in last.read for c, *_, at in self.receiving]
        )

    def _named(self, side: str, name: str, stream: int, *whose: Any) -> Ints:
        names, places = {
            "sender": (self.senders, self.sending), "receiver": (self.receivers, self.receiving)
        }[side]  # fmt: skip
        slots = self.graph.slots_of(stream)
        names += [slots.label(name, slot) for slot in range(len(slots))]
        places += [Place(*whose, slot) for slot in range(len(slots))]  # type: ignore[call-arg]
        return np.arange(len(names) - len(slots), len(names))

    def _join(self, receivers: Ints, senders: Ints) -> int:
        """Edges between arrays that broadcast. Returns the first one's number."""
        self._ends.append(np.stack(np.broadcast_arrays(receivers, senders)).reshape(2, -1))
        first, self._count = self._count, self._count + self._ends[-1].shape[1]
        return first

    def _add(self, number: int, own: Component) -> None:
        receivers: dict[int, Ints] = {}
        self.hearing.append([])
        for stream in dict.fromkeys(map(own.reads, own.inputs)):
            inputs = [i for i, one in enumerate(own.inputs) if own.reads(one) == stream]
            names = own.receivers
            for i in inputs:
                role, heads = own.inputs[i]
                receivers[i] = self._named("receiver", names[i], stream, number, heads, role)
            heard = self._sent[stream][: self.first_sender[-1] if own.beside else None].T
            first = self._join(np.stack([receivers[i] for i in inputs])[..., None], heard)
            self.hearing[-1].append(Hearing(stream, inputs, first, (len(inputs), *heard.shape)))
        self.first_sender.append(len(self._sent[own.stream]))
        sent = [
            self._named("sender", name, own.stream, number, (head,) * bool(own.heads), "")
            for head, name in enumerate(own.senders)
        ]
        if sent:
            self._sent[own.stream] = np.concatenate([self._sent[own.stream], sent])
        keys = self._attention(number, own, sent) if own.attends and self.graph.slots.by else {}
        for i, (role, heads) in enumerate(own.inputs):
            for head in heads or range(len(sent)):
                self._feeds += self._fed(own, role, receivers[i], sent[head], keys.get(head))

    def _pairs(self, own: Component) -> Array:
        """`[query slot, key slot]`: which can meet."""
        graph = self.graph
        shape = [len(graph.slots_of(stream)) for stream in (own.stream, own.reads(Input("k")))]
        pairs = np.ones(shape, bool)
        return np.tril(pairs) if graph.causal and graph.slots.by == "token" else pairs

    def _fed(
        self, own: Component, role: str, receiver: Ints, sender: Ints, keys: dict[str, Ints] | None
    ) -> Iterator[tuple[int, int]]:
        if own.kind != "attn" or role in ("q", "g", "qg"):
            yield from zip(receiver, sender, strict=True)
        elif keys is None:
            query, key = np.nonzero(self._pairs(own))
            yield from zip(receiver[key], sender[query], strict=True)
        else:
            for letter in role:
                yield from zip(receiver, keys[letter], strict=True)

    def _attention(
        self, number: int, own: Component, sent: list[Ints]
    ) -> dict[int, dict[str, Ints]]:
        """Returns each head's senders of keys and of values."""
        meet, keys = self._pairs(own), dict[int, dict[str, Ints]]()
        query, key = np.nonzero(meet)
        heads = []
        for head, name in enumerate(own.senders):
            heads.append(self._named("receiver", name, own.stream, number, (head,), "attention"))
            self._feeds += zip(heads[-1], sent[head], strict=True)
            keys[head] = {
                role: self._named(
                    "sender", f"{name}.{role}", own.reads(Input(role)), number, (head,), role
                )
                for role in "kv"
            }
        senders = np.array([[keys[head][role][key] for head in keys] for role in "kv"])
        first = self._join(np.stack(heads)[:, query], senders)
        pairs = np.where(meet, meet.cumsum().reshape(meet.shape) - 1, -1)
        self.attending[number] = Attending(first, (2, len(heads), len(key)), pairs)
        return keys

    @cached_property
    def numbers(self) -> dict[str, dict[str, int]]:
        sides = {"sender": self.senders, "receiver": self.receivers}
        return {side: {name: i for i, name in enumerate(names)} for side, names in sides.items()}

    @cached_property
    def _by_receiver(self) -> tuple[Ints, Ints]:
        order = self.receiver.argsort(kind="stable")
        return order, np.searchsorted(self.receiver[order], np.arange(len(self.receivers) + 1))

    def into(self, receiver: int) -> Ints:
        """Its edges."""
        order, starts = self._by_receiver
        return order[starts[receiver] : starts[receiver + 1]]

    def reached(self, edges: Ints) -> tuple[Array, Array]:
        """With these edges, which senders have an input, and which receivers an output."""
        hears = np.bincount(self.receiver[edges], minlength=len(self.receivers)) > 0
        sends = np.bincount(self.sender[edges], minlength=len(self.senders)) > 0
        fed, heard = self.sources.copy(), self.sinks.copy()
        fed[self.fed[hears[self.feeder]]] = heard[self.feeder[sends[self.fed]]] = True
        return fed, heard
