"""The zarr store that `collect` writes: its layout, and adding to it so that a crash loses little.

Arrays have their full size from the start. The attribute `done` counts the examples that are
whole, and is written after their rows.
"""

from __future__ import annotations

import json
import math
import shutil
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from causal.data.prompts import Prompts
from causal.data.records import as_record
from causal.data.sequences import Array, TokenSequence
from causal.engine.budget import readable
from causal.engine.checkpoints.identity import digest, model_difference
from causal.errors import CausalError
from causal.hooks.interventions.regions import Region
from causal.hooks.kinds import KINDS
from causal.hooks.sites import Site, site_to_json
from causal.storage import PathLike, check_version, objects, to_json

VERSION = 1
PLACES = ("example", "position", "token_id")
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 21, 1 << 14


@dataclass
class Variable:
    """One site's array. `labels` has those of each axis after `token`, by the dimension's name."""

    name: str
    site: Site
    labels: dict[str, list[int]]

    @classmethod
    def all_of(cls, sites: Sequence[Sequence[Region]]) -> list[Variable]:
        """For each site, its regions. A name that is taken gains the array's, or a number."""
        variables, dims = list[Variable](), dict[str, list[int]]()
        for regions in sites:
            site, kind = regions[0].site, regions[0].site.kind
            if len({region.shape for region in regions}) > 1:
                raise CausalError(f"{site} differs in size by layer. List a site for each.")
            alike = sum(own.site.kind == kind for own in variables)
            name = kind + "s" * (kind in ("head", "expert"))  # Those two are dimensions.
            variables.append(own := cls(f"{name}_{alike + 1}" if alike else name, site, {}))
            for axis, labels in axes_of(regions).items():
                taken = dims.setdefault(axis, labels) != labels
                own.labels[f"{own.name}_{axis}" if taken else axis] = labels
        return variables

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.labels.values()))

    @property
    def row_bytes(self) -> int:
        return 4 * math.prod(self.shape)


def axes_of(regions: Sequence[Region]) -> dict[str, list[int]]:
    region, axes = regions[0], dict[str, list[Any]]()
    if KINDS[region.site.kind].layers:
        axes["layer"] = [own.point.layer for own in regions]
    sizes, chosen = (region.n_heads, region.n_units), (region.heads, region.units)
    for name, size, own in zip(region.axis_names, sizes, chosen, strict=True):
        if name != "head" or KINDS[region.site.kind].heads:
            axes[name] = list(range(size)) if own is None else own.tolist()
    return {name: list(map(int, labels)) for name, labels in axes.items()}


def as_row(prompts: Prompts, index: int) -> str:
    """All of an example that reading its activations needs, as JSON."""
    return to_json(as_record(prompts, index))


def tokens_digest(seq: TokenSequence) -> int:
    return zlib.crc32(repr([own.ids for own in seq.inputs]).encode())


class Store:
    """Makes the store, or takes up one that the same call began.

    Attributes:
        done: The examples that it holds.
    """

    def __init__(
        self,
        path: PathLike,
        variables: Sequence[Variable],
        rows: int,
        prompts: Prompts,
        about: dict[str, Any],
    ) -> None:
        """`about` has the call's `identity`, its `model` and its `info`."""
        import zarr

        self.path = Path(path).expanduser()
        try:
            begun = self.path.exists() and any(self.path.iterdir())
            self.done = (
                self._done(zarr.open_group(self.path, mode="r").attrs, about) if begun else 0
            )
            self._require_room(variables, rows * (1 - self.done / len(prompts)))
            if not self.done:
                self._create(variables, rows, prompts, about)
            elif self.done < len(prompts):
                self.group = zarr.open_group(self.path, mode="r+")
        except (OSError, zarr.errors.BaseZarrError) as error:
            raise CausalError(
                f"Cannot collect to {self.path} ({error}). Give a new or empty folder."
            ) from error

    def _done(self, stored: Any, about: dict[str, Any]) -> int:
        check_version(self.path, stored.get("format_version"), VERSION)
        differs = [k for k, v in about["identity"].items() if stored["identity"].get(k) != v]
        if model := model_difference(stored["model"], about["model"]):
            differs.append(f"model (they differ in {model})")
        if differs:
            raise CausalError(
                f"{self.path} was collected with another {differs[0]}, so its activations are not "
                "this call's. Give another path, or delete that one."
            )
        return int(stored["done"])

    def _require_room(self, variables: Sequence[Variable], rows: float) -> None:
        size = rows * sum(own.row_bytes for own in variables)
        folder = next(own for own in (self.path, *self.path.absolute().parents) if own.exists())
        if size > (free := shutil.disk_usage(folder).free):
            raise CausalError(
                f"These activations would take {readable(size)}, but {readable(free)} is free at "
                f"{folder}. Collect fewer layers, positions or examples."
            )

    def _create(
        self, variables: Sequence[Variable], rows: int, prompts: Prompts, about: dict[str, Any]
    ) -> None:
        import zarr

        options = {"bos": prompts.bos, "chat": prompts.chat, "media": prompts._media is not None}
        head = {"format_version": VERSION, "done": 0, "size": [len(prompts), rows]}
        attributes = json.loads(to_json(head | about | {"prompts": options}))
        self.group = group = zarr.create_group(self.path, overwrite=True, attributes=attributes)
        for own in variables:
            # A chunk has one layer, so that reading one leaves the others on disk.
            chunk = [1 if name.endswith("layer") else len(n) for name, n in own.labels.items()]
            most = min(rows, _CHUNK_ROWS, _CHUNK_BYTES // 4 // math.prod(chunk))
            about_site: Any = {
                "site": site_to_json(own.site),
                "features": digest(own.site.features),
            }
            group.create_array(
                own.name, shape=(rows, *own.shape), dtype="float32", fill_value=np.nan,
                chunks=(max(1, most), *chunk),
                dimension_names=("token", *own.labels), compressors=None,
                attributes=about_site | {"coordinates": " ".join(PLACES)},
            )  # fmt: skip
            for name, labels in own.labels.items():
                if name not in group:
                    group.create_array(name, data=np.array(labels), dimension_names=[name])
        columns = [(name, "token", rows, "int64") for name in PLACES]
        columns += [("prompt_json", "prompt", len(prompts), "str")]
        columns += [("prompt_checksum", "prompt", len(prompts), "int64")]
        for name, dim, size, dtype in columns:
            chunks = (_CHUNK_ROWS if dim == "token" else 256,)
            group.create_array(
                name, shape=(size,), dtype=dtype, chunks=chunks, dimension_names=[dim]
            )

    def append(
        self,
        row: int,
        columns: Mapping[str, Array],
        prompts: Prompts,
        seqs: Sequence[TokenSequence],
    ) -> None:
        """The next examples, whose first token has that row."""
        group: Any = self.group
        examples = slice(self.done, self.done + len(prompts))
        try:
            for name, values in columns.items():
                group[name][row : row + len(values)] = values
            group["prompt_json"][examples] = objects(
                [as_row(prompts, i) for i in range(len(prompts))]
            )
            group["prompt_checksum"][examples] = np.array(list(map(tokens_digest, seqs)))
            group.attrs["done"] = self.done = examples.stop
        except OSError as error:
            raise CausalError(
                f"Cannot write to {self.path}: {error.strerror}. Free some space, and repeat the "
                "call: it goes on from here."
            ) from error

    def opened(self) -> xr.Dataset:
        options: Any = {"chunks": None, "consolidated": False, "mask_and_scale": False}
        return xr.open_dataset(self.path, engine="zarr", cache=False, **options)
