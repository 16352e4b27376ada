"""The components of a model that send and receive along edges, and their names."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from causal.circuits.positions import PREFIXES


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
        prefix = PREFIXES[self.stack] * (self.kind != "logits")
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
