"""Finds how each block reads the stream, so that every reader can be given its own input."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from causal.circuits.graph import EdgeGraph
from causal.errors import CausalError
from causal.hooks.architecture.config import refuse_nan_weights
from causal.hooks.architecture.forward_trace import ModuleCall, same, trace_forward
from causal.hooks.architecture.hook_points import Architecture, HookPoint, Layer, Location
from causal.hooks.gradients.backward_rules import Linearised
from causal.hooks.lowlevel.attention import Attention, AttentionOutput, handle
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import first_tensor, swap_first
from causal.hooks.runtime.hooked_model import HookedModel


@dataclass
class QKVProjection:
    """A projection to queries, keys or values. Receiver `first + i` owns `columns[i]`."""

    point: HookPoint
    module: nn.Module
    norm: nn.Module | None
    first: int
    columns: Tensor


@dataclass
class BlockIO:
    """How one block reads and writes. `mlp` has each input of its MLP, and the norm before it."""

    qkvs: list[QKVProjection]
    mlp: dict[HookPoint, nn.Module | None]
    out: nn.Module
    post_norm: nn.Module | None
    scale: float


@dataclass
class EdgeLayout:
    """`hooked` is the model with hook points added at the projections and the MLPs' inputs."""

    graph: EdgeGraph
    blocks: list[BlockIO]
    hooked: HookedModel


def edge_graph(arch: Architecture) -> EdgeGraph:
    if len(arch.stacks) == 2:
        raise _refusal(arch, "it has two streams, the encoder's and the decoder's")
    if lacking := [
        p for p in arch.missing if p[:2] == (None, "mlp_out") and p not in arch.locations
    ]:
        raise _refusal(arch, f"in layer {lacking[0].layer}, {arch.missing[lacking[0]]}")
    if any(layer.shares_state for layer in arch.layers):
        raise _refusal(arch, "its blocks hand each other more than the stream")
    if not all(layer.additive for layer in arch.layers):
        raise _refusal(
            arch, "its blocks normalise or scale the stream itself, so it is not a sum of parts"
        )
    if not all(layer.only_heads for layer in arch.layers):
        raise _refusal(arch, "more than its heads mix its tokens")
    shapes = set()
    for index, layer in enumerate(arch.layers):
        for point in (
            HookPoint(None, kind, index) for kind in ("q", "k", "head", "attn_out", "mlp_out")
        ):
            if point not in arch.locations:
                raise _refusal(arch, arch.missing[point])
        shapes.add(
            (*(arch.locations[HookPoint(None, kind, index)].heads for kind in "qk"), layer.parallel)
        )
    if len(shapes) > 1:
        raise _refusal(arch, "its layers differ in their heads")
    return EdgeGraph(len(arch.layers), *shapes.pop())  # type: ignore[arg-type]


def _refusal(arch: Architecture, reason: str) -> CausalError:
    return CausalError(f"{arch.name} has no edge graph: {reason}. Use path_patch.")


def edge_layout(hooked: HookedModel) -> EdgeLayout:
    """Call it while the model is borrowed."""
    graph = edge_graph(hooked.arch)
    if "edge layout" not in hooked.verified:
        with Changes() as changes:
            changes.without_user_hooks(hooked.hf.modules())
            try:
                hooked.verified["edge layout"] = _Finder(hooked).find()
            except CausalError:
                refuse_nan_weights(hooked.hf)
                raise
    blocks, locations = hooked.verified["edge layout"]
    extended = copy.copy(hooked)
    extended.arch = replace(hooked.arch, locations=hooked.arch.locations | locations)
    return EdgeLayout(graph, blocks, extended)


class _Finder:
    def __init__(self, hooked: HookedModel) -> None:
        self.hooked, self.locations = hooked, dict[HookPoint, Location]()
        self.arch, self.inputs = hooked.arch, hooked.probe_inputs()
        self.calls = trace_forward(hooked.hf, self.inputs).calls
        self.outputs: dict[nn.Module, Tensor] = {}
        self.attentions: dict[nn.Module, Attention] = {}
        # The inputs of each block and of its output projection.
        self.streams: dict[nn.Module, Tensor] = {}

    def find(self) -> tuple[list[BlockIO], dict[HookPoint, Location]]:
        def cut(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            self.outputs[module] = output.detach().requires_grad_()
            return self.outputs[module].clone()

        def keep(call: Attention) -> AttentionOutput:
            self.attentions[call.module] = call
            return call.compute()

        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            stream = first_tensor((args, kwargs))
            assert stream is not None
            self.streams[module] = stream.detach().requires_grad_()
            return swap_first((args, kwargs), self.streams[module].clone())

        layers = self.arch.layers
        # A norm across heads would link all their columns, unless its scale is held.
        with Changes() as changes, torch.enable_grad(), Linearised():
            for index, layer in enumerate(layers):
                assert layer.attention is not None
                changes.before(layer.module, enter)
                changes.before(
                    self._location(index, "head").module,
                    lambda module, args, kwargs: self.streams.update({module: args[0]}),
                )
                handle(changes, layer.attention, keep)
                for module in (p.module for p in layer.projections if p.end < layer.attention_time):
                    changes.after(module, cut)
            self.hooked.hf(**self.inputs)
        return [self._block(index, layer) for index, layer in enumerate(layers)], self.locations

    def _block(self, index: int, layer: Layer) -> BlockIO:
        block = next(call for call in self.calls if call.module is layer.module)
        inner = [call for call in self.calls if call.inside(block)]
        location = partial(self._location, index)
        qkvs: list[QKVProjection] = []
        for call in (call for call in inner if call.module in self.outputs):
            owners = self._owners(layer, self.outputs[call.module])
            if (owners >= 0).any():
                owned = torch.stack([owners == r for r in range(owners.min(), owners.max() + 1)])
                if (owners < 0).any() or len(owned.sum(1).unique()) > 1:
                    raise _refusal(self.arch, "its projections do not split evenly into heads")
                point = HookPoint(None, f"qkv {len(qkvs)}", index)
                self.locations[point] = Location(call.module, "output", call.end, len(owners))
                columns = owned.nonzero()[:, 1].view(len(owned), -1)
                norm = self._norm(inner, block.input, call)
                qkvs.append(QKVProjection(point, call.module, norm, int(owners.min()), columns))
        with torch.enable_grad():
            ends = [
                self.streams[layer.module],
                *(self.outputs[m] for m in self.outputs.keys() - {i.module for i in qkvs}),
            ]
            heads = self.streams[location("head").module].sum()
            others = torch.autograd.grad(heads, ends, retain_graph=True, allow_unused=True)
        if any(slope is not None for slope in others):
            raise _refusal(
                self.arch, "its heads read the stream other than as queries, keys and values"
            )
        middle = None if layer.parallel else location("resid_mid").module
        stream = next((call.input for call in inner if call.module is middle), block.input)
        sources = [stream, *(c.output for c in inner if _is_norm(c) and same(c.input, stream))]
        readers = [
            call
            for call in inner
            if not _is_norm(call)
            and call.start > location("head").time
            and call.module is not location("head").module
            and any(same(call.input, source) for source in sources)
        ]
        mlp: dict[HookPoint, nn.Module | None] = {}
        for call in (call for call in readers if not any(map(call.inside, readers))):
            point = HookPoint(None, f"mlp input {len(mlp)}", index)
            self.locations[point] = Location(
                call.module, "input", call.start, location("resid_pre").width
            )
            mlp[point] = self._norm(inner, stream, call)
        if not qkvs or not mlp:
            raise _refusal(self.arch, "the modules that read its stream could not be found")
        out, end = location("head").module, location("attn_out")
        written = [
            next(c.output for c in inner if c.module is module) for module in (out, end.module)
        ]
        ending = next(call for call in inner if call.module is end.module)
        if not same(*written) and not (_is_norm(ending) and same(ending.input, written[0])):
            raise _refusal(self.arch, "more than a norm lies between its heads and the stream")
        return BlockIO(qkvs, mlp, out, None if same(*written) else end.module, end.scale)

    def _location(self, index: int, kind: str) -> Location:
        if HookPoint(None, kind, index) not in self.arch.locations:
            raise _refusal(self.arch, f"its {kind} cannot be reached")
        return self.arch.locations[HookPoint(None, kind, index)]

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

    def _norm(
        self, inner: list[ModuleCall], stream: Tensor | None, reader: ModuleCall
    ) -> nn.Module | None:
        if same(reader.input, stream):
            return None
        for call in inner:
            if _is_norm(call) and same(call.input, stream) and same(call.output, reader.input):
                return call.module
        raise _refusal(self.arch, f"more than a norm lies between the stream and {reader.path}")


def _is_norm(call: ModuleCall) -> bool:
    return all(parameter.ndim < 2 for parameter in call.module.parameters())
