"""The edge graph of a model: who writes to the stream, who reads it, and which pairs exist."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from causal.data.sequences import Array, Ints
from causal.errors import CausalError

# A sender's name, or a head's `(layer, head)`.
Node: TypeAlias = str | tuple[int, int]


@dataclass(frozen=True)
class EdgeGraph:
    """Senders are `embed`, heads such as `a5.8` and MLPs such as `m5`.

    Receivers are `a5.8.q`, `a5.8.k`, `a5.8.v`, `m5` and `logits`. Where heads share keys and
    values, those are `a5.kv2.k` and `a5.kv2.v`. Edges are numbered receiver by receiver.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    parallel: bool

    @property
    def n_qkv(self) -> int:
        """Query, key and value receivers in one layer."""
        return self.n_heads + 2 * self.n_kv_heads

    def first_sender(self, layer: int) -> int:
        return 1 + (self.n_heads + 1) * layer

    def first_receiver(self, layer: int) -> int:
        return (self.n_qkv + 1) * layer

    @cached_property
    def senders(self) -> list[str]:
        names = ["embed"]
        for layer in range(self.n_layers):
            names += [*(f"a{layer}.{head}" for head in range(self.n_heads)), f"m{layer}"]
        return names

    @cached_property
    def receivers(self) -> list[str]:
        names, group = [], "kv" * (self.n_kv_heads < self.n_heads)
        for layer in range(self.n_layers):
            names += [f"a{layer}.{head}.q" for head in range(self.n_heads)]
            names += [
                f"a{layer}.{group}{i}.{kind}" for kind in "kv" for i in range(self.n_kv_heads)
            ]
            names.append(f"m{layer}")
        return [*names, "logits"]

    @cached_property
    def reach(self) -> Ints:
        """How many senders come before each receiver."""
        counts = []
        for layer in range(self.n_layers):
            before = self.first_sender(layer)
            counts += [*[before] * self.n_qkv, before + self.n_heads * (not self.parallel)]
        return np.array([*counts, len(self.senders)])

    @cached_property
    def exists(self) -> Array:
        """`[receiver, sender]`."""
        return np.arange(len(self.senders)) < self.reach[:, None]

    @cached_property
    def ends(self) -> tuple[Ints, Ints]:
        """Each edge's receiver and sender."""
        receiver, sender = np.nonzero(self.exists)
        return receiver, sender

    @cached_property
    def feeds(self) -> Array:
        """`[receiver, sender]`: whether that receiver is an input of that head or MLP."""
        feeds, heads = np.zeros(self.exists.shape, bool), np.arange(self.n_heads)
        groups = heads // (self.n_heads // self.n_kv_heads)
        for layer in range(self.n_layers):
            receiver, sender = self.first_receiver(layer), self.first_sender(layer)
            for offset in (heads, self.n_heads + groups, self.n_heads + self.n_kv_heads + groups):
                feeds[receiver + offset, sender + heads] = True
            feeds[receiver + self.n_qkv, sender + self.n_heads] = True
        return feeds

    def __len__(self) -> int:
        return int(self.reach.sum())

    def matrix(self, values: Array) -> Array:
        """One value per edge, as `[receiver, sender]`."""
        matrix = np.zeros(self.exists.shape, values.dtype)
        matrix[self.exists] = values
        return matrix

    def pruned(self, kept: Array) -> Array:
        """Only the edges that lie on a path from the embedding to the logits."""
        matrix, before = self.matrix(kept), -1
        while matrix.sum() != before:
            before = matrix.sum()
            fed: Any = self.feeds[matrix.any(1)].any(0)
            heard: Any = self.feeds[:, matrix.any(0)].any(1)
            fed[0] = heard[-1] = True
            matrix &= heard[:, None] & fed
        return matrix[self.exists]

    def node(self, name: Node) -> int:
        """A sender's number, from its name or a head's `(layer, head)`."""
        if not isinstance(name, str):
            if np.shape(name) != (2,):
                raise CausalError(f"{name!r} is no node. Give a list such as [(9, 6), 'a10.0'].")
            name = f"a{name[0]}.{name[1]}"
        if name not in self._numbers[0]:
            raise CausalError(
                f"There is no sender {name!r}. Names are 'embed', 'a0.1' and 'm0' to "
                f"{self.senders[-1]!r}."
            )
        return self._numbers[0][name]

    def edge(self, sender: str, receiver: str) -> int:
        row, column = self._numbers[1].get(receiver), self.node(sender)
        if row is None:
            examples = self.receivers[: self.n_qkv + 1 : self.n_heads] + self.receivers[-2:]
            raise CausalError(f"There is no receiver {receiver!r}. Names are like {examples}.")
        if column >= self.reach[row]:
            raise CausalError(f"{sender} does not come before {receiver}, so no edge joins them.")
        return int(self.reach[:row].sum()) + column

    @cached_property
    def _numbers(self) -> list[dict[str, int]]:
        return [
            {name: i for i, name in enumerate(names)} for names in (self.senders, self.receivers)
        ]
