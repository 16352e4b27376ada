"""Finds how each block reads the stream, so that every reader can be given its own input."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from causal.errors import CausalError
from causal.hooks.anatomy import Layer, Point, Tap
from causal.hooks.attention import Attention, handle
from causal.hooks.backward import Linearised
from causal.hooks.changes import Changes
from causal.hooks.graph import EdgeGraph
from causal.hooks.network import Network
from causal.hooks.plumbing import first_tensor, swap_first
from causal.hooks.probe import Call, same, watch
from causal.hooks.traits import probe_inputs, refuse_nan_weights


@dataclass
class Inlet:
    """A projection to queries, keys or values. Receiver `first + i` owns `columns[i]`."""

    point: Point
    module: nn.Module
    norm: nn.Module | None
    first: int
    columns: Tensor


@dataclass
class Reading:
    """How one block reads and writes. `mlp` has each input of its MLP, and the norm before it."""

    inlets: list[Inlet]
    mlp: dict[Point, nn.Module | None]
    out: nn.Module
    post_norm: nn.Module | None
    scale: float


@dataclass
class Wiring:
    """`network` is the model with taps added at the inlets and the MLPs' inputs."""

    graph: EdgeGraph
    blocks: list[Reading]
    network: Network


def edge_graph(network: Network) -> EdgeGraph:
    anatomy = network.anatomy
    if len(anatomy.stacks) == 2:
        raise _refusal(network, "it has two streams, the encoder's and the decoder's")
    if lacking := [p for p in anatomy.missing if p.kind == "mlp_out" and p not in anatomy.taps]:
        raise _refusal(network, f"in layer {lacking[0].layer}, {anatomy.missing[lacking[0]]}")
    if any(layer.shares_state for layer in anatomy.layers):
        raise _refusal(network, "its blocks hand each other more than the stream")
    if not all(layer.additive for layer in anatomy.layers):
        raise _refusal(
            network, "its blocks normalise or scale the stream itself, so it is not a sum of parts"
        )
    shapes = set()
    for index, layer in enumerate(anatomy.layers):
        for point in (
            Point(None, kind, index) for kind in ("q", "k", "head", "attn_out", "mlp_out")
        ):
            if point not in anatomy.taps:
                raise _refusal(network, anatomy.missing[point])
        shapes.add(
            (*(anatomy.taps[Point(None, kind, index)].heads for kind in "qk"), layer.parallel)
        )
    if len(shapes) > 1:
        raise _refusal(network, "its layers differ in their heads")
    return EdgeGraph(len(anatomy.layers), *shapes.pop())  # type: ignore[arg-type]


def _refusal(network: Network, reason: str) -> CausalError:
    return CausalError(f"{network.anatomy.name} has no edge graph: {reason}. Use path_patch.")


def wiring_of(network: Network) -> Wiring:
    """Call it while the model is borrowed."""
    graph = edge_graph(network)
    if "inlets" not in network.verified:
        with Changes() as changes:
            changes.without_user_hooks(network.hf.modules())
            try:
                network.verified["inlets"] = _Finder(network).find()
            except CausalError:
                refuse_nan_weights(network.hf)
                raise
    blocks, taps = network.verified["inlets"]
    extended = copy.copy(network)
    extended.anatomy = replace(network.anatomy, taps=network.anatomy.taps | taps)
    return Wiring(graph, blocks, extended)


def affine(module: Any, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer's `[in, out]` matrix and its bias, whatever form it stores them in."""
    bias = module.forward(like.new_zeros(1, width))[0]
    if type(module.weight) is nn.Parameter and not module.weight.is_meta:
        if type(module) is nn.Linear or type(module).__name__ == "Conv1D":
            return module.weight.t() if type(module) is nn.Linear else module.weight, bias
    return module.forward(torch.eye(width).to(like)) - bias, bias


class _Finder:
    def __init__(self, network: Network) -> None:
        self.network, self.taps = network, dict[Point, Tap]()
        self.inputs = probe_inputs(network.hf, network.encoder, network.device)
        self.calls = watch(network.hf, self.inputs).calls
        self.outputs: dict[nn.Module, Tensor] = {}
        self.attentions: dict[nn.Module, Attention] = {}
        # The inputs of each block and of its output projection.
        self.streams: dict[nn.Module, Tensor] = {}

    def find(self) -> tuple[list[Reading], dict[Point, Tap]]:
        def cut(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            self.outputs[module] = output.detach().requires_grad_()
            return self.outputs[module].clone()

        def keep(call: Attention) -> Any:
            self.attentions[call.module] = call
            return call.compute()

        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            stream = first_tensor((args, kwargs))
            assert stream is not None
            self.streams[module] = stream.detach().requires_grad_()
            return swap_first((args, kwargs), self.streams[module].clone())

        layers = self.network.anatomy.layers
        # A norm across heads would link all their columns, unless its scale is held.
        with Changes() as changes, torch.enable_grad(), Linearised():
            for index, layer in enumerate(layers):
                assert layer.attention is not None
                changes.before(layer.module, enter)
                changes.before(
                    self._tap_of(index, "head").module,
                    lambda module, args, kwargs: self.streams.update({module: args[0]}),
                )
                handle(changes, layer.attention, keep)
                for module in (p.module for p in layer.projections if p.end < layer.attention_time):
                    changes.after(module, cut)
            self.network.hf(**self.inputs)
        return [self._block(index, layer) for index, layer in enumerate(layers)], self.taps

    def _block(self, index: int, layer: Layer) -> Reading:
        block = next(call for call in self.calls if call.module is layer.module)
        inner = [call for call in self.calls if call.inside(block)]
        tap = partial(self._tap_of, index)
        inlets: list[Inlet] = []
        for call in (call for call in inner if call.module in self.outputs):
            owners = self._owners(layer, self.outputs[call.module])
            if (owners >= 0).any():
                owned = torch.stack([owners == r for r in range(owners.min(), owners.max() + 1)])
                if (owners < 0).any() or len(owned.sum(1).unique()) > 1:
                    raise _refusal(self.network, "its projections do not split evenly into heads")
                point = Point(None, f"inlet {len(inlets)}", index)
                self.taps[point] = Tap(call.module, "output", call.end, len(owners))
                columns = owned.nonzero()[:, 1].view(len(owned), -1)
                norm = self._norm(inner, block.input, call)
                inlets.append(Inlet(point, call.module, norm, int(owners.min()), columns))
        with torch.enable_grad():
            ends = [
                self.streams[layer.module],
                *(self.outputs[m] for m in self.outputs.keys() - {i.module for i in inlets}),
            ]
            heads = self.streams[tap("head").module].sum()
            others = torch.autograd.grad(heads, ends, retain_graph=True, allow_unused=True)
        if any(slope is not None for slope in others):
            raise _refusal(
                self.network, "its heads read the stream other than as queries, keys and values"
            )
        middle = None if layer.parallel else tap("resid_mid").module
        stream = next((call.input for call in inner if call.module is middle), block.input)
        sources = [stream, *(c.output for c in inner if _is_norm(c) and same(c.input, stream))]
        readers = [
            call
            for call in inner
            if not _is_norm(call)
            and call.start > tap("head").time
            and call.module is not tap("head").module
            and any(same(call.input, source) for source in sources)
        ]
        mlp: dict[Point, nn.Module | None] = {}
        for call in (call for call in readers if not any(map(call.inside, readers))):
            point = Point(None, f"mlp input {len(mlp)}", index)
            self.taps[point] = Tap(call.module, "input", call.start, tap("resid_pre").width)
            mlp[point] = self._norm(inner, stream, call)
        if not inlets or not mlp:
            raise _refusal(self.network, "the modules that read its stream could not be found")
        out, end = tap("head").module, tap("attn_out")
        written = [
            next(c.output for c in inner if c.module is module) for module in (out, end.module)
        ]
        ending = next(call for call in inner if call.module is end.module)
        if not same(*written) and not (_is_norm(ending) and same(ending.input, written[0])):
            raise _refusal(self.network, "more than a norm lies between its heads and the stream")
        return Reading(inlets, mlp, out, None if same(*written) else end.module, end.scale)

    def _tap_of(self, index: int, kind: str) -> Tap:
        if Point(None, kind, index) not in self.network.anatomy.taps:
            raise _refusal(self.network, f"its {kind} cannot be reached")
        return self.network.anatomy.taps[Point(None, kind, index)]

    def _owners(self, layer: Layer, output: Tensor) -> Tensor:
        """For each column of a projection, the receiver that it reaches, or -1."""
        assert layer.attention is not None
        call, generator = self.attentions[layer.attention], torch.Generator().manual_seed(0)
        reached = []
        with torch.enable_grad():
            for head in (head for tensor in (call.q, call.k, call.v) for head in tensor.unbind(1)):
                probe = torch.randn(head.shape, generator=generator).to(head)
                (slope,) = torch.autograd.grad(
                    head, output, probe, retain_graph=True, materialize_grads=True
                )
                reached.append(slope.flatten(0, -2).abs().sum(0).cpu())
        strength, owner = torch.stack(reached).max(0)
        return owner.where(strength > 0, -1)

    def _norm(self, inner: list[Call], stream: Tensor | None, reader: Call) -> nn.Module | None:
        if same(reader.input, stream):
            return None
        for call in inner:
            if _is_norm(call) and same(call.input, stream) and same(call.output, reader.input):
                return call.module
        raise _refusal(self.network, f"more than a norm lies between the stream and {reader.path}")


def _is_norm(call: Call) -> bool:
    return all(parameter.ndim < 2 for parameter in call.module.parameters())
