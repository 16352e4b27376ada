"""What a model is made of: its stacks of blocks, and where each hook point is."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

from causal.errors import CausalError, unknown
from causal.hooks.kinds import KINDS
from causal.hooks.sites import Site, alias_of


class HookPoint(NamedTuple):
    """Names one tensor of a forward pass. `layer` is a module's path for the kind `module`."""

    stack: str | None
    kind: str
    layer: int | str | None

    @property
    def input_index(self) -> int:
        """Which of a sequence's `inputs` its rows belong to."""
        from_encoder = self.stack == "cross" and self.kind in ("k", "v")
        return 0 if self.stack == "encoder" or from_encoder else -1

    @property
    def key_input_index(self) -> int:
        return 0 if self.stack in ("encoder", "cross") else -1

    @property
    def site(self) -> Site:
        """The site that selects all of it."""
        if isinstance(self.layer, str):
            return Site(self.kind, path=self.layer, stack=self.stack)
        return Site(self.kind, self.layer, stack=self.stack)


@dataclass(frozen=True)
class Location:
    """Where a hook point is on the model, and its shape.

    Attributes:
        side: `input` and `output` are a module's. `shared` is an input that a skip connection
            also holds, so it is changed in place. `attention` is inside the registered
            attention function, and `softmax` inside a module that does not use one.
        time: Its place in the order of execution.
        scale: A multiplier that the block applies after the module.
        within: Set where the module serves two stacks: the one that is meant.
    """

    module: nn.Module
    side: Literal["input", "output", "shared", "attention", "softmax"]
    time: int
    width: int
    heads: int = 1
    scale: float = 1.0
    within: nn.Module | None = None


@dataclass(frozen=True)
class Projection:
    """A linear layer of a block, and the activation that directly follows it, if any."""

    module: nn.Module
    end: int
    reads_encoder: bool = False
    activation: nn.Module | None = None


@dataclass
class Layer:
    """One block. `attention` is set if it calls the registered attention function."""

    module: nn.Module
    start: int
    end: int
    returns_tuple: int
    projections: list[Projection] = field(default_factory=list)
    attention: nn.Module | None = None
    attention_time: int = 0
    parallel: bool = False
    # Whether the stream passes from block to block by addition alone.
    additive: bool = False
    # Whether it hands later blocks anything but the stream, or is handed it.
    shares_state: bool = False
    # Whether it does so through an argument, so that its output alone cannot stand for it.
    fills_table: bool = False
    # Whether it computes attention, in the open or not.
    attends: bool = False
    # Where `mlp_out` is not found, the output of the module that holds the neurons.
    mlp: Location | None = None


@dataclass
class Stack:
    """`owner` is the module that takes token ids and runs these layers."""

    name: str | None
    owner: nn.Module
    layers: list[Layer]


@dataclass
class Architecture:
    """Attributes:
    missing: Why a point does not exist.
    causal: Whether the model is one stack in which no token sees a later one.
    selects_keys: Whether attention is to a top k, whose ties padding would break another way.
    misnamed: For a point and one of its TransformerLens names, why that is another tensor.
    """

    name: str
    stacks: list[Stack] = field(default_factory=list)
    locations: dict[HookPoint, Location] = field(default_factory=dict)
    missing: dict[HookPoint, str] = field(default_factory=dict)
    causal: bool = False
    selects_keys: bool = False
    misnamed: dict[tuple[HookPoint, str], str] = field(default_factory=dict)

    @property
    def layers(self) -> list[Layer]:
        return [layer for stack in self.stacks for layer in stack.layers]

    def refuse(self, point: HookPoint, reason: str) -> None:
        self.locations.pop(point, None)
        self.missing[point] = reason

    def why_missing(self, point: HookPoint) -> str:
        place = "its blocks" if point.stack is None else f"the {point.stack!r} stack"
        return self.missing.get(point, f"no such part was found in {place}")

    def order(self, point: HookPoint) -> tuple[int, bool]:
        """Its place in a pass. A module's output comes before a named kind in the same place."""
        return self.locations[point].time, point.kind != "module"

    def depth(self, stack: str | None) -> int:
        return len(self.stacks[0 if stack == "encoder" else -1].layers)

    def stack_of(self, site: Site) -> str | None:
        if len(self.stacks) == 2:
            if site.stack is None:
                raise CausalError(
                    f"{self.name} is an encoder-decoder, so {site} needs stack='encoder', "
                    "'decoder' or 'cross'."
                )
            return site.stack
        if site.stack not in (None, "decoder" if self.causal else "encoder"):
            raise CausalError(f"{self.name} has no {site.stack!r} stack. Drop stack= from {site}.")
        return None

    @property
    def embedding(self) -> HookPoint:
        """Of the prompt's tokens."""
        return self.points(Site("embed", stack=self.stacks[0].name))[0]

    def points(self, site: Site) -> list[HookPoint]:
        """The tensors that a site selects, layer by layer."""
        stack = self.stack_of(site)
        if not KINDS[site.kind].layers:
            wanted = [HookPoint(stack, site.kind, site.path)]
        else:
            depth = self.depth(stack)
            layers = indices(site, "layer", depth)
            wanted = [HookPoint(stack, site.kind, layer) for layer in layers or range(depth)]
        absent = [point for point in wanted if point not in self.locations]
        if absent and site.kind == "module":
            paths = [p.layer for p in self.locations if p.kind == "module" and p.stack == stack]
            raise unknown("path (of a module with one output vector per token)", site.path, paths)
        if absent:
            have = [p.layer for p in self.locations if p[:2] == (stack, site.kind)]
            fix = f"Use layer={have}." if have else "Use another kind of site."
            raise CausalError(f"{self.name} has no {site}: {self.why_missing(absent[0])}. {fix}")
        if (alias := alias_of(site)) and (why := self.misnamed.get((wanted[0], alias))):
            raise CausalError(
                f"On {self.name}, TransformerLens's {alias} is not the site {site.kind!r}: "
                f"{why}. Name {site} itself if you mean it, or use Site('module', path=...)."
            )
        return wanted


def indices(site: Site, axis: str, size: int) -> list[int] | None:
    """A selector's indices, counted from 0; `None` for all."""
    selector = getattr(site, axis)
    if selector is None:
        return None
    chosen = selector if isinstance(selector, tuple) else (selector,)
    for index in chosen:
        if not -size <= index < size:
            shared = axis == "head" and site.kind in ("k", "v")
            raise CausalError(
                f"{site}: {axis} {index} is out of range. There are {size} "
                f"{'key/value ' * shared}{axis}s here, so use 0 to {size - 1}."
            )
    return list(dict.fromkeys(index % size for index in chosen))
