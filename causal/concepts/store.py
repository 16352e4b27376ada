"""Writes the zarr store of `collect`, so that a crash loses little and damage can be repaired.

Arrays have their full size from the start, as `store_layout.py` describes. The attribute `done`
counts the examples that are complete, and is written after their rows. `redo` lists the ranges of
examples among them that have since lost a chunk.

The store has a *row* for each token, and an array for each *site*, which is an activation that the
user asked for. A *chunk* is the part of an array that zarr keeps in one file. The `TOKEN_COLUMNS`
are arrays with each row's example, position and token id. The `PROMPT_COLUMNS` have each example's
prompt and its checksum. An *axis* such as `layer` has an array of its labels.
"""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import xarray as xr
from filelock import FileLock

from causal.concepts.chunks import ZarrGroup, lost_chunks, read_or_none
from causal.concepts.store_layout import (
    FLOAT32_BYTES,
    PROMPT_COLUMNS,
    TOKEN_COLUMNS,
    VERSION,
    SiteArray,
    prompt_checksum,
    prompt_json,
    token_column_checksums,
)
from causal.data.prompts import Prompts
from causal.data.sequences import TokenSequence
from causal.engine.budget import readable
from causal.engine.checkpoints.identity import digest, model_difference
from causal.hooks.sites import site_to_json
from causal.results.provenance.json_types import Info
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError
from causal.support.extras import imported
from causal.support.storage import PathLike, check_version, objects, to_json

# A chunk has at most so many bytes of activations, rows of tokens, or prompts.
_CHUNK_BYTES = 1 << 21
_CHUNK_ROWS = 1 << 14
_CHUNK_PROMPTS = 256


@dataclass
class StorePlan:
    """What a finished store holds, which is known before the model runs.

    Attributes:
        arrays: The array of each site.
        starts: The first row of each example, followed by the number of rows.
        checksums: For each example, the checksum of its rows in the `TOKEN_COLUMNS`.
        identity: Digests of the corpus, the sites, the precision and the edits, by the words that
            an error uses for them. A store is only resumed if they and the `model` match.
        model: The record of the model's weights and settings.
        info: How the call was made, for results that are fitted on the store.
    """

    prompts: Prompts
    arrays: list[SiteArray]
    starts: Ints
    checksums: Ints
    identity: dict[str, str]
    model: dict[str, Any]
    info: Info

    @property
    def n_rows(self) -> int:
        return int(self.starts[-1])

    @property
    def row_bytes(self) -> int:
        """The bytes of one token's activations, over all the sites."""
        return sum(array.row_bytes for array in self.arrays)


@contextmanager
def locked(path: PathLike) -> Iterator[bool]:
    """Waits until no other call works on the store, and yields whether a lock could be made.

    The lock lies beside the folder, as zarr tolerates no other files in it.
    """
    folder = Path(path).expanduser().resolve()
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder.parent / f".{folder.name}.lock"))
            has_lock = True
        except (OSError, NotImplementedError):
            has_lock = False  # A finished store on a read-only disk still opens.
        yield has_lock


def require_same_call(path: Path, group: ZarrGroup, plan: StorePlan) -> None:
    """Refuses a store that was collected with another corpus, site, model or edit."""
    attributes = group.attrs
    check_version(path, attributes.get("format_version"), VERSION)
    differences = [
        aspect
        for aspect, expected in plan.identity.items()
        if attributes["identity"].get(aspect) != expected
    ]
    if in_model := model_difference(attributes["model"], plan.model):
        differences.append(f"model (they differ in {in_model})")
    if differences:
        raise CausalError(
            f"{path} was collected with another {differences[0]}, so its activations are "
            "not this call's. Give another path, or delete that one."
        )


class Store:
    """Creates a store, or takes up one that the same call began and finds what it has lost.

    Attributes:
        done: How many examples, from the first on, have been written.
        missing: For each example, whether it is still to be written, or to be written again.
    """

    def __init__(self, path: PathLike, plan: StorePlan, may_write: bool) -> None:
        import zarr

        self.path = Path(path).expanduser()
        self.plan = plan
        self.done = 0
        self.missing = np.ones(len(plan.prompts), bool)
        try:
            if self.path.exists() and any(self.path.iterdir()):
                self.group: ZarrGroup = zarr.open_group(self.path, mode="r")
                require_same_call(self.path, self.group, plan)
                self.done = cast("int", self.group.attrs["done"])
            unreadable_files = self._find_missing() if self.done else []
            # A store that is complete stays open for reading only.
            if not self.missing.any() and not self._damaged_axes():
                return
            if not may_write:
                raise CausalError(
                    f"Cannot collect to {self.path}, as no lock file can be made beside it. Give "
                    "a path inside a folder that can be written to."
                )
            self._open_for_writing(unreadable_files)
        except (OSError, zarr.errors.BaseZarrError) as error:
            raise CausalError(
                f"Cannot collect to {self.path} ({error}). Give a new or empty folder."
            ) from error

    def append(
        self,
        row: int,
        columns: Mapping[str, Array],
        prompts: Prompts,
        seqs: Sequence[TokenSequence],
    ) -> None:
        """Writes consecutive examples, whose first token has this row, and records them as done.

        `columns` has their rows of each site's array and of the `TOKEN_COLUMNS`.
        """
        group = self.group
        examples = slice(seqs[0].example, seqs[-1].example + 1)
        try:
            for name, values in columns.items():
                group[name][row : row + len(values)] = values
            texts = [prompt_json(prompts, index) for index in range(len(prompts))]
            group["prompt_json"][examples] = objects(texts)
            group["prompt_checksum"][examples] = np.array([prompt_checksum(seq) for seq in seqs])
            self.missing[examples] = False
            self.done = max(self.done, examples.stop)
            self._record_progress()
        except OSError as error:
            raise CausalError(
                f"Cannot write to {self.path}: {error.strerror}. Free some space, and repeat the "
                "call: it goes on from here."
            ) from error

    def _find_missing(self) -> list[Path]:
        """Fills in `missing`, from the recorded progress and from the files that are really there.

        Returns:
            The chunks that cannot be read. They must be deleted before they can be written to.
        """
        self.missing[: self.done] = False
        for start, stop in self.group.attrs.get("redo", ()):
            self.missing[start:stop] = True

        unreadable_files = []
        site_names = [array.name for array in self.plan.arrays]
        for name in [*site_names, *TOKEN_COLUMNS, *PROMPT_COLUMNS]:
            if name not in self.group:
                self.missing[:] = True
                continue
            starts = self.plan.starts
            if name in PROMPT_COLUMNS:
                starts = np.arange(len(starts))  # These arrays have one row for each example.
            # A chunk is lost if its file is absent, cut short or undecodable.
            for rows, file in lost_chunks(self.path, self.group[name]):
                unreadable_files.append(file)
                # zarr does not write a chunk of zeros, which a token column may well have. Those
                # columns are checked by their content, below.
                if name in TOKEN_COLUMNS and not file.exists():
                    continue
                overlaps_chunk = (starts[:-1] < rows.stop) & (starts[1:] > rows.start)
                self.missing |= overlaps_chunk

        for first in range(0, self.done, _CHUNK_ROWS):
            examples = slice(first, min(first + _CHUNK_ROWS, self.done))
            self.missing[examples] |= self._has_wrong_token_columns(examples)
        return unreadable_files

    def _has_wrong_token_columns(self, examples: slice) -> Array:
        """Returns for each of these examples whether its `TOKEN_COLUMNS` fail their checksum."""
        expected = self.plan.checksums[examples]
        starts = self.plan.starts[examples.start : examples.stop + 1]
        columns = {}
        for name in TOKEN_COLUMNS:
            column = read_or_none(self.group.get(name), slice(starts[0], starts[-1]))
            if column is None:
                return np.ones(len(expected), bool)
            columns[name] = column
        return np.asarray(token_column_checksums(columns, np.diff(starts)) != expected)

    def _damaged_axes(self) -> dict[str, list[int]]:
        """Returns the right labels of each axis whose stored labels are absent or wrong."""
        damaged = {}
        for array in self.plan.arrays:
            for name, labels in array.axes.items():
                stored = read_or_none(self.group.get(name), slice(None))
                if stored is None or not np.array_equal(stored, labels):
                    damaged[name] = labels
        return damaged

    def _open_for_writing(self, unreadable_files: list[Path]) -> None:
        """Creates the store or reopens it, and leaves every array ready to be written to."""
        import zarr

        self._require_disk_space()
        if self.done:
            self.group = zarr.open_group(self.path, mode="r+")
            # A chunk that is half written again looks whole, so its loss is recorded first.
            self._record_progress()
        else:
            attributes = self._initial_attributes()
            self.group = zarr.create_group(self.path, overwrite=True, attributes=attributes)
        for file in unreadable_files:
            file.unlink(missing_ok=True)
        self._create_absent_arrays()

    def _record_progress(self) -> None:
        """Writes the attributes `done` and `redo`, from which a later call resumes."""
        # Each run of missing examples begins and ends where `missing` changes.
        changes = np.diff(self.missing[: self.done], prepend=False, append=False)
        redo = np.flatnonzero(changes).reshape(-1, 2).tolist()
        self.group = self.group.update_attributes({"done": self.done, "redo": redo})

    def _require_disk_space(self) -> None:
        """Refuses to go on if the missing examples' activations would not fit on the disk."""
        missing_rows = np.diff(self.plan.starts)[self.missing].sum()
        needed = missing_rows * self.plan.row_bytes
        folder = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise CausalError(
                f"These activations would take {readable(needed)}, but {readable(free)} is free at "
                f"{folder}. Collect fewer layers, positions or examples."
            )

    def _initial_attributes(self) -> dict[str, object]:
        """Returns the attributes of a new store, as plain JSON values."""
        plan, prompts = self.plan, self.plan.prompts
        attributes = {
            "format_version": VERSION,
            "done": 0,
            "size": [len(prompts), plan.n_rows],
            "identity": plan.identity,
            "model": plan.model,
            "info": plan.info,
            "prompts": {
                "bos": prompts.bos,
                "chat": prompts.chat,
                "media": prompts._media is not None,  # These are images or sounds.
            },
        }
        return dict(json.loads(to_json(attributes)))

    def _create_absent_arrays(self) -> None:
        """Creates each array that the store lacks, and rewrites the labels of damaged axes."""
        for array in self.plan.arrays:
            if array.name not in self.group:
                self._create_site_array(array)
        for name, labels in self._damaged_axes().items():
            self.group.create_array(
                name, data=np.array(labels), dimension_names=[name], overwrite=True
            )
        for name in TOKEN_COLUMNS:
            if name not in self.group:
                self._create_column(name, "int64", "token", self.plan.n_rows, _CHUNK_ROWS)
        for name, dtype in PROMPT_COLUMNS.items():
            if name not in self.group:
                self._create_column(name, dtype, "prompt", len(self.plan.prompts), _CHUNK_PROMPTS)

    def _create_site_array(self, array: SiteArray) -> None:
        """Creates one site's array at its full size. Rows that are not yet written read as NaN."""
        # A chunk has one layer, so that reading one layer leaves the others on disk. That axis may
        # have a prefix, as in `mlp_out_layer`.
        chunk_row_shape = [
            1 if name.endswith("layer") else len(labels) for name, labels in array.axes.items()
        ]
        rows_that_fit = _CHUNK_BYTES // FLOAT32_BYTES // math.prod(chunk_row_shape)
        chunk_rows = max(1, min(self.plan.n_rows, _CHUNK_ROWS, rows_that_fit))
        self.group.create_array(
            array.name,
            shape=(self.plan.n_rows, *array.row_shape),
            dtype="float32",
            fill_value=np.nan,
            chunks=(chunk_rows, *chunk_row_shape),
            dimension_names=("token", *array.axes),
            compressors=None,
            attributes={
                "site": site_to_json(array.site),
                # A reader tells by this digest whether a site has the same autoencoder.
                "features": digest(array.site.features),
                "coordinates": " ".join(TOKEN_COLUMNS),  # xarray opens these as coordinates.
            },
            overwrite=True,
        )

    def _create_column(
        self, name: str, dtype: str, dimension: str, length: int, chunk_length: int
    ) -> None:
        """Creates a one-dimensional array, in place of any that has this name."""
        self.group.create_array(
            name,
            shape=(length,),
            dtype=dtype,
            chunks=(chunk_length,),
            dimension_names=[dimension],
            overwrite=True,
        )


def open_lazily(path: Path) -> xr.Dataset:
    """Opens a store as a dataset that reads from the disk each time, and keeps nothing."""
    return xr.open_dataset(
        path, engine="zarr", cache=False, chunks=None, consolidated=False, mask_and_scale=False
    )


def open_collection(path: PathLike) -> xr.Dataset:
    """Opens a store that `collect` has finished. Refuses one that is unfinished or damaged."""
    zarr = imported("zarr", "collect")
    folder = Path(path).expanduser()
    try:
        group = zarr.open_group(folder, mode="r")
    except (OSError, zarr.errors.BaseZarrError) as error:
        raise CausalError(f"{folder} is no store that collect wrote ({error}).") from error
    check_version(folder, group.attrs.get("format_version"), VERSION)
    n_examples, _ = group.attrs["size"]
    is_unfinished = group.attrs["done"] < n_examples or group.attrs.get("redo")
    # The other arrays may have chunks of zeros, which zarr does not write.
    arrays = [
        array for name, array in group.arrays() if "site" in array.attrs or name in PROMPT_COLUMNS
    ]
    if is_unfinished or any(any(lost_chunks(folder, array)) for array in arrays):
        raise CausalError(
            f"{folder} is unfinished, or has lost a chunk. Repeat that call of collect, which "
            "writes what is missing."
        )
    return open_lazily(folder)
