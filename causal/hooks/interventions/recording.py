"""What a run hands back: its logits, and the sites that it recorded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import overload

import torch
from torch import Tensor

from causal.errors import CausalError, warn
from causal.hooks.interventions.actions import Recorder
from causal.hooks.interventions.resolver import SiteResolver, axes
from causal.hooks.sites import Site, SiteLike, alias_of, as_sites


def recorders_for(resolver: SiteResolver, record: SiteLike) -> dict[Site, list[Recorder]]:
    sites = as_sites(record) if record else ()
    for site in sites:
        if site.without:
            raise CausalError(f"{site} has holes, so it is no tensor. Record the whole site.")
        if alias_of(site) in ("attn.hook_pattern", "attn.hook_attn_scores"):
            warn(
                "A pattern is [example, query, head, key] here, and [example, head, query, key] in "
                "TransformerLens. Use .transpose(1, 2) for theirs, or name its site."
            )
    return {site: resolver.recorders(site, project=True) for site in sites}


def stacked(recorders: Sequence[Recorder]) -> Tensor:
    """`[example, layer, position, head, unit]`, less the axes that the site drops."""
    values = [recorder.values for recorder in recorders]
    if len({tensor.shape for tensor in values}) > 1:
        raise CausalError(
            f"{recorders[0].region.site} differs in size by layer. Record each apart."
        )
    device = values[0].device
    joined = torch.stack([tensor.to(device) for tensor in values], dim=1)
    shown = axes(recorders[0].region).values()
    return joined.squeeze([axis for axis, keep in enumerate(shown) if not keep])


class Recording:
    """`recording[site]` is the site after the edits: `[example, layer, position, (head,) unit]`.

    An axis is dropped where the site gives an int. Slots past an example's end are zero.
    A list of sites gives a list of tensors.
    """

    def __init__(self, values: dict[Site, Tensor]) -> None:
        self._values = values

    @overload
    def __getitem__(self, site: Site | str) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, site: Iterable[SiteLike]) -> list[Tensor]: ...
    def __getitem__(self, site: SiteLike) -> Tensor | list[Tensor]:
        if not isinstance(site, Site | str):
            return [self[one] for one in as_sites(site)]
        (wanted,) = as_sites(site)
        if wanted not in self._values:
            raise CausalError(
                f"{wanted} was not recorded; these were: {list(self._values)}. Add it to record=."
            )
        return self._values[wanted]

    def __repr__(self) -> str:
        shapes = {site: list(tensor.shape) for site, tensor in self._values.items()}
        return f"{type(self).__name__}({shapes})"
