"""Gives receivers their own inputs: the stream, plus the change in each sender that is cut off.

On a model that spans devices, all senders' outputs are kept on the first.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from causal.circuits.layout import EdgeLayout, QKVProjection
from causal.data.sequences import Ints
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action, Activation
from causal.hooks.lowlevel.tensors import affine, at, cast_like, to_device

# A run's values at the senders' sites, `[row, head, unit]`.
Tables = Mapping[HookPoint, Tensor]


def _normed(norm: nn.Module | None, stream: Tensor) -> Tensor:
    # Calling the module itself would run its hooks again.
    return stream if norm is None else norm.forward(stream)


class Weights:
    """The projections, cut by head. They last for one call, so changed weights are seen."""

    def __init__(self, layout: EdgeLayout) -> None:
        self.layout, self.graph, hooked = layout, layout.graph, layout.hooked
        empty = torch.empty(0, dtype=hooked.hf.dtype, device=hooked.device)
        locations = hooked.arch.locations
        self.qkvs: dict[HookPoint, tuple[Tensor, Tensor, Tensor]] = {}
        self.outs: list[tuple[Tensor, Tensor]] = []
        for layer, block in enumerate(layout.blocks):
            for qkv in block.qkvs:
                matrix, bias = affine(
                    qkv.module, locations[HookPoint(None, "resid_pre", layer)].width, empty
                )
                columns = qkv.columns.to(matrix.device)
                order = columns.flatten().argsort()
                # Consecutive columns need no copy.
                whole = bool((qkv.columns.flatten().diff() == 1).all())
                cut = matrix.unflatten(1, columns.shape) if whole else matrix[:, columns]
                self.qkvs[qkv.point] = (cut.transpose(0, 1), bias[columns][:, None], order)
            head = locations[HookPoint(None, "head", layer)]
            matrix, bias = affine(block.out, head.heads * head.width, empty)
            self.outs.append((matrix.unflatten(0, (head.heads, -1)), bias))

    def heads(self, layer: int, mixed: Tensor, total: Tensor) -> Tensor:
        """What each head adds to the stream, `[head, row, unit]`, less any bias that runs share."""
        block, (matrix, bias) = self.layout.blocks[layer], self.outs[layer]
        written = torch.bmm(mixed.to(matrix.device).transpose(0, 1), matrix)
        if block.post_norm is None:
            return written if block.scale == 1 else written * block.scale
        # The heads share this run's norm scale, and what it makes of the bias.
        gain = block.post_norm.forward(torch.ones_like(bias)[None]).to(matrix.device)
        total = total[:, 0].to(matrix.device)
        unscaled = ((written.sum(0) + bias) * gain).float()
        scale = (total * unscaled).sum(-1, keepdim=True) / unscaled.square().sum(
            -1, keepdim=True
        ).clamp_min(1e-30)
        written = written * (gain * scale).to(written)
        return written + (total - written.sum(0)) / len(written)

    def senders(self, tables: Tables) -> Tensor:
        """Every sender's output, `[sender, row, unit]`."""
        embedded = tables[HookPoint(None, "resid_pre", 0)][:, 0]
        outputs = embedded.new_empty(len(self.graph.senders), *embedded.shape)
        outputs[0] = embedded
        for layer in range(self.graph.n_layers):
            mixed, total, mlp = (
                tables[HookPoint(None, k, layer)] for k in ("head", "attn_out", "mlp_out")
            )
            first, last = self.graph.first_sender(layer), self.graph.first_sender(layer + 1) - 1
            outputs[first:last], outputs[last] = self.heads(layer, mixed, total), mlp[:, 0]
        return outputs


@dataclass
class _Step(Action):
    """Calls `function(values, rows)` on the rows that can change; it may return new values."""

    point: HookPoint
    start: Ints
    number: Ints
    function: Callable[[Tensor, Ints], Tensor | None]

    @property
    def first(self) -> Ints:
        return self.start

    def apply(self, activation: Activation, mine: Ints) -> None:
        rows = self.number[activation.rows.seq[mine], activation.rows.position[mine]]
        index = to_device(mine[rows >= 0], activation.values.device)
        new = self.function(activation.values[index], rows[rows >= 0])
        if new is not None:
            activation.write(index, new)


class Rerouting:
    """A clean and an ablated run of some sequences, from which circuits are run.

    Args:
        start: For each sequence, the first position where the two runs differ.
        number: `[seq, position]`: each later token's row in the tables, else -1. It has one
            column to spare, for padding.
    """

    def __init__(self, weights: Weights, clean: Tables, ablated: Tables, start: Ints, number: Ints):
        self.weights, self.graph, self.blocks = weights, weights.graph, weights.layout.blocks
        self.clean, self.ablated_tables, self.start, self.number = clean, ablated, start, number

    def step(self, point: HookPoint, function: Callable[[Tensor, Ints], Tensor | None]) -> Action:
        return _Step(point, self.start, self.number, function)

    @cached_property
    def ablated(self) -> Tensor:
        return self.weights.senders(self.ablated_tables)

    @cached_property
    def changes(self) -> Tensor:
        """Each sender's ablated output less its clean one."""
        return self.weights.senders(self.ablated_tables).sub_(self.weights.senders(self.clean))

    def circuit(self, cut: Tensor) -> list[Action]:
        """Run with the share `cut[receiver, sender]` of each edge ablated."""
        return _Run(self, cut, None).actions()

    def stray(self, execute: Callable[[list[Action]], object]) -> float:
        """With every edge cut, the relative error of the heads' and MLPs' outputs."""
        run = _Run(self, torch.from_numpy(self.graph.exists), None)
        execute(run.actions())
        return float(run.changes[1:].float().norm() / run.ablated[1:].float().norm())

    def slopes(self, zeros: Tensor, toward: float) -> list[Action]:
        """A run whose gradient for `zeros[receiver, sender]` is edge attribution patching.

        Its input embedding is the share `toward` of the way to the ablated one.
        """
        return _Run(self, zeros, toward).actions()

    def one_edge(self, receiver: int, sender: int) -> list[Action]:
        """Ablate a single edge. Up to its receiver the run is the clean one."""
        layer, place = divmod(receiver, self.graph.n_qkv + 1)

        def moved(rows: Ints, *kinds: str) -> Tensor:
            tables = (
                self.changes[sender],
                *(self.clean[HookPoint(None, k, layer)][:, 0] for k in kinds),
            )
            change, *streams = (at(table, rows) for table in tables)
            return sum((stream.to(change.device) for stream in streams), change)

        def projected(qkv: QKVProjection, values: Tensor, rows: Ints) -> Tensor:
            (matrix, bias, _), head = self.weights.qkvs[qkv.point], place - qkv.first
            normed = _normed(qkv.norm, moved(rows, "resid_pre")).to(matrix.device)
            new = torch.addmm(bias[head], normed, matrix[head])[:, None].to(values.device)
            return values.index_copy(2, to_device(qkv.columns[head], values.device), new)

        def read(norm: nn.Module | None, values: Tensor, rows: Ints) -> Tensor:
            kinds = ("resid_pre",) if self.graph.parallel else ("resid_pre", "attn_out")
            return _normed(norm, moved(rows, *kinds))[:, None]

        if layer == self.graph.n_layers:
            last = HookPoint(None, "resid_post", layer - 1)
            return [self.step(last, lambda values, rows: values + moved(rows)[:, None].to(values))]
        if place == self.graph.n_qkv:
            return [self.step(p, partial(read, norm)) for p, norm in self.blocks[layer].mlp.items()]
        owners = (i for i in self.blocks[layer].qkvs if 0 <= place - i.first < len(i.columns))
        return [self.step(qkv.point, partial(projected, qkv)) for qkv in owners]


class _Mix(torch.autograd.Function):
    """`stream + cut @ changes`. `changes` only ever grows, so it needs no copy for each layer."""

    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, cut: Tensor, changes: list[Tensor], idle: bool, *parts: Tensor
    ) -> Tensor:
        ctx.changes = changes[0].flatten(1)
        ctx.cut = cut.detach()
        ctx.sizes = [len(p) for p in parts]
        if idle:
            return stream.expand(len(cut), -1, -1).clone()
        return torch.addmm(stream.flatten(), cut, ctx.changes).view(len(cut), *stream.shape)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        flat, parts = slope.flatten(1), ()
        if ctx.sizes:
            parts = (ctx.cut.T @ flat).view(-1, *slope.shape[1:]).split(ctx.sizes)
        return slope.sum(0), flat @ ctx.changes.T, None, None, *parts


class _Run:
    """One pass. With `toward`, the changes are those of the clean run; else they are this run's."""

    def __init__(self, rerouting: Rerouting, cut: Tensor, toward: float | None) -> None:
        self.rerouting, self.graph, self.toward = rerouting, rerouting.graph, toward
        self.ablated = rerouting.ablated if toward is None else rerouting.changes
        self.changes = torch.empty_like(self.ablated) if toward is None else rerouting.changes
        self.cut, self.parts = cast_like(cut, self.changes), dict[int, Tensor]()

    def actions(self) -> list[Action]:
        step, actions = self.rerouting.step, []
        for layer, block in enumerate(self.rerouting.blocks):
            visits = {
                "resid_pre": self._enter,
                "head": self._mixed,
                "attn_out": self._attended,
                "mlp_out": self._fed,
            }
            actions += [
                step(HookPoint(None, k, layer), partial(f, layer)) for k, f in visits.items()
            ]
            actions += [step(i.point, partial(self._project, layer, i)) for i in block.qkvs]
            actions += [step(p, partial(self._read, layer, norm)) for p, norm in block.mlp.items()]
        return [*actions, step(HookPoint(None, "resid_post", layer), self._leave)]

    def _send(self, first: int, outputs: Callable[[], Tensor]) -> None:
        if self.toward is None:
            written = outputs().to(self.changes.device)
            self.parts[first] = self.ablated[first : first + len(written)] - written
            self.changes[first : first + len(written)] = self.parts[first].detach()

    def _inputs(self, first: int, count: int, stream: Tensor) -> Tensor:
        reach = int(self.graph.reach[first])
        parts = [self.parts[sender] for sender in sorted(self.parts) if sender < reach]
        cut, idle = self.cut[first : first + count, :reach], self.toward is not None
        mixed: Tensor = _Mix.apply(stream.to(cut.device), cut, [self.changes[:reach]], idle, *parts)
        return mixed

    def _enter(self, layer: int, values: Tensor, rows: Ints) -> Tensor | None:
        if len(rows) < self.changes.shape[1]:
            # In the last block, only the rows that are read go on.
            index = to_device(rows, self.changes.device)
            self.ablated, self.changes = self.ablated[:, index], self.changes[:, index]
            self.parts = {sender: part[:, index] for sender, part in self.parts.items()}
        if layer == 0 and self.toward:
            values = values + self.toward * self.changes[0, :, None].to(values.device)
        self.stream = self.middle = values[:, 0]
        if layer == 0:
            self._send(0, lambda: self.stream[None])
        return values if layer == 0 else None

    def _project(self, layer: int, qkv: QKVProjection, values: Tensor, rows: Ints) -> Tensor:
        matrix, bias, order = self.rerouting.weights.qkvs[qkv.point]
        inputs = self._inputs(
            self.graph.first_receiver(layer) + qkv.first, len(matrix), self.stream
        )
        projected = torch.baddbmm(bias, _normed(qkv.norm, inputs).to(matrix.device), matrix)
        return rearrange(projected, "r n u -> n 1 (r u)").index_select(2, order)

    def _mixed(self, layer: int, values: Tensor, rows: Ints) -> None:
        self.mixed = values

    def _attended(self, layer: int, values: Tensor, rows: Ints) -> None:
        heads = partial(self.rerouting.weights.heads, layer, self.mixed, values)
        self._send(self.graph.first_sender(layer), heads)
        if not self.graph.parallel:
            self.middle = self.stream + values[:, 0].to(self.stream.device)

    def _read(self, layer: int, norm: nn.Module | None, values: Tensor, rows: Ints) -> Tensor:
        receiver = self.graph.first_receiver(layer) + self.graph.n_qkv
        return _normed(norm, self._inputs(receiver, 1, self.middle)).transpose(0, 1)

    def _fed(self, layer: int, values: Tensor, rows: Ints) -> None:
        self._send(self.graph.first_sender(layer + 1) - 1, lambda: values.transpose(0, 1))

    def _leave(self, values: Tensor, rows: Ints) -> Tensor:
        return self._inputs(len(self.cut) - 1, 1, values[:, 0]).transpose(0, 1)


def numbered(start: Ints, lengths: Ints) -> Ints:
    """`Rerouting.number` for sequences of these lengths."""
    positions = np.arange(lengths.max() + 1)
    active = (positions >= start[:, None]) & (positions < lengths[:, None])
    return np.where(active, active.cumsum().reshape(active.shape) - 1, -1)
