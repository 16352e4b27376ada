"""A transcoder's features are read from an MLP's input, and written to its output."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from causal.errors import CausalError
from causal.hooks.architecture.hook_points import Architecture, HookPoint
from causal.hooks.interventions.autoencoders import Autoencoder, metadata
from causal.hooks.sites import Site
from causal.hooks.weights.norms import Norm


@dataclass(eq=False)
class _Encoder:
    """A transcoder, passing for an autoencoder of the tensor that it reads."""

    transcoder: Any
    prepare: Callable[[Tensor], Tensor] = torch.nn.Identity()

    def encode(self, vectors: Tensor) -> Tensor:
        return Autoencoder(self.transcoder).encode(self.prepare(vectors)[:, None])[:, 0]

    def decode(self, features: Tensor, *rest: Any) -> Tensor:
        raise NotImplementedError


def written(transcoder: Any, features: Tensor) -> Tensor:
    """Without its bias and any skip connection, which count as error."""
    product: Tensor = features.to(transcoder.W_dec) @ transcoder.W_dec
    return product


def reading_site(arch: Architecture, site: Site) -> Site:
    """For the site of one MLP's output: its input, as the transcoder's metadata names it."""
    (point,), transcoder = arch.points(site), site.features
    reads, writes = (metadata(transcoder, name) for name in ("hook_name", "hook_name_out"))
    if site.kind != "mlp_out" or (
        writes and arch.points(Site(writes, stack=site.stack)) != [point]
    ):
        where = Site(writes) if writes else "its layer's 'mlp_out'"
        raise CausalError(f"{site}: give a transcoder at the tensor that it writes, {where}.")
    if getattr(transcoder, "W_dec", torch.empty(0)).shape[1:] != (arch.locations[point].width,):
        raise CausalError(f"{site}: the transcoder has no W_dec as wide as the MLP's output.")
    layer, kind, encoder = arch.layer_of(point), "mlp_in", _Encoder(transcoder)
    if reads is not None:
        named = re.fullmatch(rf"blocks\.{point.layer}\.(.+)", reads)
        if named and named[1] in ("hook_mlp_in", "hook_resid_mid"):
            kind = "resid_pre" if layer.parallel else "resid_mid"
        elif named and named[1] == "ln2.hook_normalized":
            encoder.prepare = _without_gain(arch, point)
        elif not named or Site(reads).kind != "mlp_in":
            raise CausalError(f"{site}: the transcoder reads {reads!r}, not this MLP's input.")
    return site._narrow(kind=kind, features=encoder)


def _without_gain(arch: Architecture, point: HookPoint) -> Callable[[Tensor], Tensor]:
    branch = arch.layer_of(point).branches.get("mlp_in")
    if branch is None or (norm := branch.norm) is None:
        raise CausalError(f"The transcoder reads a norm's output, but {point.site} has no norm.")
    zeros = next(norm.parameters(), torch.empty(0)).new_zeros(1, arch.locations[point].width)
    with torch.no_grad():
        gain = Norm.of(norm.forward, zeros.shape[1], zeros, str(point.site)).gain
        bias = norm.forward(zeros)
    return lambda normed: (normed - bias.to(normed)) / gain.to(normed)
