"""The projections into and out of heads, cut by head."""

from __future__ import annotations

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from causal.circuits.edges.layout import EdgeLayout
from causal.circuits.edges.wiring import HeadWrites, Reader, transformed
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.lowlevel.tensors import affine, to_device
from causal.hooks.runtime.hooked_model import HookedModel


class Weights:
    """They last for one call, so changed weights are seen."""

    @torch.no_grad()
    def __init__(self, hooked: HookedModel, layout: EdgeLayout) -> None:
        empty, places = (
            torch.empty(0, dtype=hooked.hf.dtype, device=hooked.device),
            hooked.arch.locations,
        )
        # `[input, unit, column]`, the biases, and the columns unless they are all, in order.
        self._inputs: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}
        self._outputs: dict[HookPoint, tuple[Tensor, Tensor]] = {}
        for wiring in layout.wirings:
            for reader in wiring.readers:
                if (columns := reader.columns) is not None:
                    matrix, bias = affine(
                        reader.module, places[layout.ends[reader.stream]].width, empty
                    )
                    whole = torch.equal(columns.flatten(), torch.arange(matrix.shape[1]))
                    columns = to_device(columns, matrix.device)
                    cut = matrix.unflatten(1, columns.shape) if whole else matrix[:, columns]
                    own = cut.detach().transpose(0, 1), bias[columns][:, None]
                    self._inputs[id(reader)] = (*own, None if whole else columns)
            if (heads := wiring.heads) is not None:
                place = places[heads.point]
                matrix, bias = affine(heads.projection, place.heads * place.width, empty)
                self._outputs[heads.point] = matrix.detach().unflatten(0, (place.heads, -1)), bias

    def read(
        self, reader: Reader, normed: Tensor, values: Tensor, only: slice | None = None
    ) -> Tensor:
        """A reader's `values`, if its inputs, or `only` some, find `normed[input, row, unit]`."""
        if reader.columns is None:
            return normed.transpose(0, 1)
        matrix, bias, columns = self._inputs[id(reader)]
        if only is not None:
            matrix, bias, columns = matrix[only], bias[only], reader.columns[only]
        projected = torch.baddbmm(bias, normed.to(matrix.device), matrix)
        projected = rearrange(projected, "i n u -> n 1 (i u)").to(values)
        if columns is None:
            return projected
        return values.index_copy(2, to_device(columns.flatten(), values.device), projected)

    def output(self, heads: HeadWrites, mixed: Tensor) -> Tensor:
        """What these heads add to the stream together, `[row, unit]`."""
        way: Any = (heads.projection, *filter(None, [heads.norm]), heads.scale)
        return transformed(way, mixed.flatten(1))

    def _written(self, heads: HeadWrites, mixed: Tensor) -> tuple[Tensor, Tensor]:
        matrix, bias = self._outputs[heads.point]
        return torch.bmm(mixed.to(matrix.device).transpose(0, 1), matrix), bias

    def heads(self, heads: HeadWrites, mixed: Tensor) -> Tensor:
        """What each head adds to the stream, `[head, row, unit]`, less the projection's bias."""
        written = self._written(heads, mixed)[0]
        return written if heads.scale == 1 else written * heads.scale

    def normed_heads(self, heads: HeadWrites, mixed: Tensor, total: Tensor) -> Tensor:
        """Behind a norm, the heads share this run's scale, and what it makes of the bias."""
        assert heads.norm is not None
        written, bias = self._written(heads, mixed)
        gain = heads.norm.forward(torch.ones_like(bias)[None]).to(written.device)
        total = total[:, 0].to(written.device)
        unscaled = ((written.sum(0) + bias) * gain).float()
        size = unscaled.square().sum(-1, keepdim=True).clamp_min(1e-30)
        written = written * (gain * (total * unscaled).sum(-1, keepdim=True) / size).to(written)
        return written + (total - written.sum(0)) / len(written)
