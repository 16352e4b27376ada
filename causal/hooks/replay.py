"""Runs whole sequences, with the modules before an edit answering from the baseline run.

It asks nothing of a model but that its blocks are modules, so it serves encoder-decoders,
families with their own attention code, and models that carry the user's hooks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from causal.data.lines import Ints, Line, Reads
from causal.hooks.actions import Program
from causal.hooks.anatomy import Layer, Point
from causal.hooks.changes import Changes
from causal.hooks.network import Network
from causal.hooks.plumbing import to_device


@dataclass
class Items:
    """Which variant runs which line from which position. `joins[owner]` is its first edit."""

    owner: Ints
    line: Ints
    start: Ints
    joins: Sequence[Point | None]

    def by_point(self) -> list[tuple[Point, Items]]:
        points = list(dict.fromkeys(self.joins))
        numbers = np.array([points.index(point) for point in self.joins])[self.owner]
        return [
            (point, Items(self.owner[mine], self.line[mine], self.start[mine], self.joins))
            for number, point in enumerate(points)
            if point is not None and (mine := numbers == number).any()
        ]


def reusable(layer: Layer, time: int) -> list[nn.Module]:
    """The block's linear layers that have finished by `time`."""
    return [projection.module for projection in layer.projections if projection.end <= time]


def keep_outputs(
    changes: Changes, modules: Iterable[nn.Module], kept: dict[nn.Module, Any]
) -> None:
    """Outputs are kept from before any hook, because hooks run again on each replay."""

    def keep(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        kept[module] = tree_map_only(Tensor, Tensor.clone, output)
        return output

    for module in modules:
        changes.override(module, partial(keep, module, module.forward))


class ReplayRunner:
    """Keeps what it needs of a baseline run over `lines`, then runs variants against it."""

    def __init__(self, network: Network, lines: Sequence[Line], reads: Reads, joins: set[Point]):
        self.network, self.lines, self.reads, self.joins = network, lines, reads, joins
        self.widths = np.max([line.lengths for line in lines], axis=0).tolist()
        self.outputs: dict[nn.Module, Any] = {}

    def baseline(
        self, program: Program, where: tuple[Ints, Ints], vocabulary: Ints | None
    ) -> Tensor:
        modules = {module for point in self.joins for module in self._skipped(point)}
        with Changes() as changes:
            keep_outputs(changes, modules, self.outputs)
            everyone = np.arange(len(self.lines))
            return self.network.forward(self.lines, everyone, program, where, vocabulary=vocabulary)

    def cost(self, start: Ints, line: Ints) -> int:
        return len(line) * int(sum(self.widths))

    def run(self, program: Program, items: Items, vocabulary: Ints | None) -> Iterator[Any]:
        """For each point that variants join at: the owner, number and logits of their reads."""
        for point, part in items.by_point():
            row, read = np.nonzero(part.line[:, None] == self.reads.line)
            with Changes() as changes:
                for module in self.outputs.keys() & set(self._skipped(point)):
                    changes.override(module, partial(self._replay, module, part.line))
                logits = self.network.forward(
                    self.lines, part.line, program, (row, self.reads.position[read]),
                    owners=part.owner, vocabulary=vocabulary, widths=self.widths, since=point,
                )  # fmt: skip
            yield part.owner[row], read, logits

    def _skipped(self, point: Point) -> list[nn.Module]:
        anatomy = self.network.anatomy
        time = anatomy.taps[point].time
        encoded = len(anatomy.stacks) == 2 and point.stack != "encoder"
        modules: list[nn.Module] = []
        for layer in anatomy.layers:
            if layer.end <= time and not layer.fills_table:
                modules.append(layer.module)
            else:
                modules += reusable(layer, time)
                modules += [p.module for p in layer.projections if encoded and p.reads_encoder]
        return list(dict.fromkeys(modules))

    def _replay(self, module: nn.Module, line: Ints, *args: Any, **kwargs: Any) -> Any:
        def gather(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0 or (len(tensor) == 1 and len(self.lines) > 1):
                return tensor
            # Some families fold positions into the batch axis.
            grouped = tensor.unflatten(0, (len(self.lines), -1))
            return torch.flatten(grouped[to_device(line, tensor.device)], 0, 1)

        return tree_map_only(Tensor, gather, self.outputs[module])
