"""Transcoders, whose features are read from an MLP's input and written to its output.

The user gives a transcoder at the tensor that it writes, `mlp_out`. Which tensor it reads, before
or after the norm, follows from its metadata. A transcoder that is fed the wrong one still gives
features, but meaningless ones, so any metadata that names another tensor is refused.

A `Site` names a kind of activation and its layer, and has the transcoder as its `features`. The
metadata is SAELens's: `hook_name` is a TransformerLens hook, `hf_hook_name` is a Hugging Face
module, and each has a twin that ends in `_out` for what is written.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from causal.hooks.architecture.hook_points import Architecture, HookPoint
from causal.hooks.interventions.autoencoders import (
    Autoencoder,
    metadata,
    named_by_module,
    reads_centred_stream,
)
from causal.hooks.lowlevel.sharding.parts import local
from causal.hooks.sites import Site
from causal.model.weights.norms import Norm
from causal.support.errors import CausalError


@dataclass(eq=False)
class _Encoder:
    """A transcoder that passes for an autoencoder of the tensor that it reads. It only encodes.

    Attributes:
        prepare: Turns that tensor into what the transcoder was trained on.
        centred: Whether it was trained on a stream whose mean had been taken off.
    """

    transcoder: object
    prepare: Callable[[Tensor], Tensor] = torch.nn.Identity()
    centred: bool = False

    def encode(self, vectors: Tensor) -> Tensor:
        # `Autoencoder` takes `[row, head, unit]`, so the vectors pass as a single head.
        autoencoder = Autoencoder(self.transcoder, centred=self.centred)
        return autoencoder.encode(self.prepare(vectors)[:, None])[:, 0]

    def decode(self, features: Tensor, *rest: object) -> Tensor:
        raise NotImplementedError


def decode_change(transcoder: Any, change: Tensor) -> Tensor:
    """Returns how far the MLP's output moves if the transcoder's features move by `change`.

    The transcoder's bias and any skip connection do not move, and count as error.
    """
    product: Tensor = change.to(transcoder.W_dec) @ transcoder.W_dec
    return product


def reading_site(arch: Architecture, site: Site) -> Site:
    """Returns the site that a transcoder reads, given that of the one MLP's output it writes."""
    (point,) = arch.points(site)
    transcoder = site.features
    _require_written_tensor(arch, site, point)
    if getattr(transcoder, "W_dec", torch.empty(0)).shape[1:] != (arch.locations[point].width,):
        raise CausalError(f"{site}: the transcoder has no W_dec as wide as the MLP's output.")
    kind, reads_without_gain = _read_tensor(arch, site, point)
    encoder = _Encoder(transcoder)
    if reads_without_gain:
        encoder.prepare = _without_gain(arch, point)
    # The transcoder reads the residual stream, which TransformerLens may have centred in training.
    if kind != "mlp_in":
        encoder.centred = reads_centred_stream(arch, site)
    # This is a copy of the site at the tensor that is read, with the encoder as its autoencoder.
    return site._narrow(kind=kind, features=encoder)


def _read_tensor(arch: Architecture, site: Site, point: HookPoint) -> tuple[str, bool]:
    """Returns the kind of site that the transcoder reads, and whether it lacks the norm's gain.

    The kind is `mlp_in` for the norm's output, and that of the stream for the norm's input.
    """
    stream = "resid_pre" if arch.layer_of(point).parallel else "resid_mid"
    # These are the hook points at the module that the metadata names, if it names one.
    module_points = named_by_module(arch, site, "hf_hook_name")
    if module_points is not None:
        name = metadata(site.features, "hf_hook_name")
        for kind in ("mlp_in", stream):
            if point._replace(kind=kind) in module_points:
                return kind, False
    else:
        name = metadata(site.features, "hook_name")
        if name is None:
            return "mlp_in", False
        in_this_block = re.fullmatch(rf"blocks\.{point.layer}\.(.+)", name)
        hook = in_this_block[1] if in_this_block else None
        # TransformerLens's `hook_mlp_in` comes before the norm, unlike our `mlp_in`.
        if hook in ("hook_mlp_in", "hook_resid_mid"):
            return stream, False
        if hook == "ln2.hook_normalized":
            return "mlp_in", True
        # `Site` also takes a TransformerLens hook's name, and works out its kind.
        if hook is not None and Site(name).kind == "mlp_in":
            return "mlp_in", False
    raise CausalError(f"{site}: the transcoder reads {name!r}, not this MLP's input.")


def _require_written_tensor(arch: Architecture, site: Site, point: HookPoint) -> None:
    """Refuses a transcoder that is not given at the MLP's output that its metadata names."""
    # `written` has the hook points that the metadata names, or is `None` if it names none.
    written = named_by_module(arch, site, "hf_hook_name_out")
    hook_name = metadata(site.features, "hook_name_out")
    if written is None and hook_name:
        written = arch.points(Site(hook_name, stack=site.stack))
    if written is not None and not any(other.kind == "mlp_out" for other in written):
        raise CausalError(
            f"{site}: the transcoder writes {written[0].site}, which is not what an MLP adds to "
            "the stream. Use one that writes 'mlp_out'."
        )
    if site.kind != "mlp_out" or (written is not None and point not in written):
        where = "its layer's 'mlp_out'" if written is None else written[0].site
        raise CausalError(f"{site}: give a transcoder at the tensor that it writes, {where}.")


def _without_gain(arch: Architecture, point: HookPoint) -> Callable[[Tensor], Tensor]:
    """Returns a function that takes the gain and bias off the output of the MLP's norm."""
    branch = arch.layer_of(point).branches.get("mlp_in")
    if branch is None or branch.norm is None:
        raise CausalError(f"The transcoder reads a norm's output, but {point.site} has no norm.")
    norm = branch.norm
    width = arch.locations[point].width
    zeros = local(next(norm.parameters(), torch.empty(0))).new_zeros(1, width)
    with torch.no_grad():
        # `Norm.of` measures the gain by running the norm, and a norm turns zeros into its bias.
        gain = Norm.of(norm.forward, width, zeros, str(point.site)).gain
        bias = norm.forward(zeros)
    return lambda normed: (normed - bias.to(normed)) / gain.to(normed)
