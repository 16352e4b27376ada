"""What the sweeping methods share: a site's cells, and the labels of their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from causal.data.prompts import Prompts
from causal.engine.call import Call
from causal.engine.variants import Measured
from causal.errors import warn
from causal.hooks.interventions.grid import Axes, Grid
from causal.hooks.interventions.resolver import SiteResolver
from causal.hooks.sites import SiteLike, as_sites
from causal.results.base import Result
from causal.results.effects import grid_to_json
from causal.results.images import PICTURED, stored, with_source
from causal.storage import objects

R = TypeVar("R", bound=Result)
_VARIES = "(varies)"


class Layout:
    """A grid over some prompts, and the labels of its results. Patches come from `source`."""

    def __init__(
        self, call: Call, prompts: Prompts, site: SiteLike, by: Axes, source: Prompts | None = None
    ) -> None:
        self.resolver = SiteResolver(call.arch, call.encoder.sequences(prompts, advise=False))
        self.encoder, self.grid = call.encoder, Grid.of(self.resolver, as_sites(site), by)
        self.sites, self._call, self._source = self.grid.sites, call, source

    @property
    def name(self) -> str:
        """The sites, briefly, for a title."""
        kinds = ", ".join(dict.fromkeys(site.kind for site in self.sites))
        only = repr(self.sites[0])
        brief = len(self.sites) == 1 and self.sites[0]._selectors() and len(only) < 45
        return only if brief else kinds

    @property
    def prompt_only(self) -> bool:
        on_answers = (s for s in self.sites if self.resolver.arch.points(s)[0].input_index == -1)
        return "position" in self.grid.by and any(site.position is None for site in on_answers)

    def result(self, cls: type[R], measured: Measured, **info: object) -> R:
        info |= {"site": [repr(site) for site in self.sites], "grid": grid_to_json(self.grid)}
        dataset = to_dataset(measured, self.grid.by, dict(self.grid.coords))
        if "position" in self.grid.by:
            dataset = self._with_tokens(dataset, aligns=info.get("method") != "trace")
            info |= self._images()
        result = cls(dataset, measured.info | info)
        result._grid = self.grid
        return result

    def _images(self) -> dict[str, object]:
        """The first examples' pictures, if the positions include an image's."""
        input_index = self.resolver.arch.points(self.sites[0])[0].input_index
        seqs = [seq for seq in self.resolver.seqs if not seq.foil_only][:PICTURED]
        parts = self.grid.parts["position"]
        span = range(*seqs[0].input(input_index).spans.get("image", (0, 0)))
        if not all(isinstance(part, int) for part in parts) or sum(p in span for p in parts) < 2:
            return {}
        grids = [self._call.patch_grid(seq, input_index) for seq in seqs]
        images = [grid and stored(**vars(grid)) for grid in grids]
        sources = (
            self.encoder.sequences(self._source[:PICTURED], advise=False) if self._source else []
        )
        for seq in sources:
            # Finding a grid runs the model, and twins often share their image.
            run, image = seqs[seq.example].media, images[seq.example]
            same = run and seq.media and run.source == seq.media.source
            if image and not (seq.foil_only or same):
                grid = self._call.patch_grid(seq, input_index)
                images[seq.example] = with_source(image, stored(**vars(grid))) if grid else image
        return {"images": images}

    def _with_tokens(self, dataset: xr.Dataset, aligns: bool) -> xr.Dataset:
        """Each example's own `tokens`, and as the coordinate `token` what they all share."""
        input_index = self.resolver.arch.points(self.sites[0])[0].input_index
        parts, encoder = self.grid.parts["position"], self.encoder
        places = np.array(
            [self.resolver.positions(p, input_index, lenient=True).table[:, 0] for p in parts]
        )
        seqs = [(row, seq) for row, seq in enumerate(self.resolver.seqs) if not seq.foil_only]
        tokens = np.full((len(parts), len(seqs)), "", object)
        for row, seq in seqs:
            shown = [*encoder.show(seq.input(input_index).ids, target=input_index == -1), ""]
            tokens[:, seq.example] = objects([shown[place] for place in places[:, row]])
        present = places[:, [row for row, _ in seqs]] >= 0
        distinct = [list(dict.fromkeys(row[has])) for row, has in zip(tokens, present, strict=True)]
        labels = objects([_VARIES if len(seen) > 1 else "".join(seen) for seen in distinct])
        stack_inputs = [seq.input(input_index) for _, seq in seqs]
        shifted = len({(t.prompt, *t.spans.values()) for t in stack_inputs}) > 1
        counted = [isinstance(part, int) and part >= 0 for part in parts]
        if aligns and shifted and (mixed := np.flatnonzero((labels == _VARIES) & counted)).size:
            warn(
                f"The examples do not line up: position {parts[mixed[0]]} holds "
                f"{distinct[mixed[0]][:3]}, so its mean mixes them. Name spans and sweep "
                "by='span', or count from the end with position=[-3, -2, -1]."
            )
        dataset = dataset.assign(tokens=(("position", "example"), tokens))
        return dataset.assign_coords(token=("position", labels, {"title": "token (position)"}))


def to_dataset(measured: Measured, by: Sequence[str], coords: dict[str, Any]) -> xr.Dataset:
    shape = [*(len(coords[axis]) for axis in by), -1]
    variables = {
        "edited": ((*by, "example"), measured.edited.reshape(shape)),
        "baseline": ("example", measured.baseline),
    }
    if measured.source is not None:
        variables["source"] = ("example", measured.source)
    return xr.Dataset(variables, coords | {"example": np.arange(len(measured.baseline))})
