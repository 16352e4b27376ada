"""`Checkpoint`: a folder of finished work.

The manifest, `checkpoint.json`, says which call made the work. Each *piece* is an `.npz` file of
some records. A piece is written whole under a name of its own, so writers need no lock, and a
damaged piece is just passed over and computed again.

Of a distributed job's ranks, only the first touches the folder, and it sends the others what it
reads. So they all resume from the same work, whatever their own disks hold.

A *record* is a dict of arrays, and an *aspect* is one named thing that decides the numbers, such as
the metric. *Full* precision is the model's own dtype, and the only one that version 1 of the format
had. A model is *borrowed* while a call has it locked and in eval mode. The *edit stack* has the
edits of the open `model.edit` blocks, and then the call's own. A *writer* is a name that a worker's
task puts in its pieces' names, so that a retry finds them.
"""

from __future__ import annotations

import io
import itertools
import json
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from causal.engine.call import Call
from causal.engine.checkpoints import migrations
from causal.engine.checkpoints.identity import digest, hooks_digest, model_difference, model_record
from causal.results.provenance.json_types import Json
from causal.support.arrays import Array
from causal.support.errors import CausalError
from causal.support.ranks import current_ranks
from causal.support.storage import PathLike, atomic, check_version

VERSION = 2
SECONDS_BETWEEN_WRITES = 2.0
# So many records of a version 1 folder are read to confirm that its numbers still hold.
_RECORDS_TO_CONFIRM = 200

# The arrays that finish some of a job's work, by name.
Record = Mapping[str, Array]


@dataclass
class Identity:
    """What a folder must have been made by.

    Attributes:
        aspects: The values that decide its numbers, besides the model, its hooks and `model.edit`.
            Each has a name, which the refusal of another call's folder quotes.
        confirm: Tells whether some records of format version 1 are still what the call gives.
        version_1: Returns the aspects and the edit stack as version 1 had them, if they differ.
    """

    call: Call
    aspects: dict[str, object]
    confirm: Callable[[list[Record]], bool] = lambda records: False
    version_1: Callable[[], tuple[dict[str, object], Sequence[object]]] | None = None

    def digests(self) -> dict[str, str]:
        """Returns what a manifest stores of all but the model."""
        digests = {"set of hooks or model.edit": hooks_digest(self.call)}
        digests |= {name: digest(value) for name, value in self.aspects.items()}
        if self.call.precision.name != "full":
            digests["precision"] = self.call.precision.name
        return digests


class Checkpoint:
    """Reads and writes the records of one call. Any number of processes may add to its folder.

    All ranks must make it, and read its `records`, at the same point. Writing waits for no other
    rank, and does nothing except on the first.

    Attributes:
        prefix: The start of each piece's name: a digest of the call that began the folder.
    """

    def __init__(self, folder: PathLike, identity: Identity) -> None:
        """Refuses a folder that holds other work. Make it while the model is borrowed."""
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = self.folder / "checkpoint.json"
        self._unwritten: list[Record] = []
        self._last_write = 0.0
        ranks = current_ranks()
        self._writes = ranks.is_first
        model = model_record(identity.call.hooked)
        digests = identity.digests()
        self.prefix = digest([digests, model["weights"], model["settings"]])[:16]
        ranks.on_first(lambda: self._open(identity, digests, model))

    def _open(self, identity: Identity, digests: dict[str, str], model: dict[str, Json]) -> None:
        """Begins a new folder, or takes up one that the same call began."""
        stored, pieces = self._manifest_and_pieces()
        if stored is not None:
            check_version(self.manifest, stored.get("format_version"), VERSION)
        # A manifest of this version must match the call and the model.
        if stored is not None and int(stored["format_version"]) == VERSION:
            self._require_same_digests(digests, stored)
            if difference := model_difference(stored["model"], model):
                raise self._refusal(f"model (they differ in {difference})")
            self.prefix = stored["pieces"]
        # Without a manifest, the names of the pieces still say whose they are. A new folder has
        # no pieces, and so is taken here too.
        elif stored is None and self._made_all(pieces):
            self._write_manifest(digests, model)
        else:  # The folder is of version 1, or is another call's and is refused.
            self._adopt_version_1(identity, stored, pieces)
            with suppress(CausalError):  # An old folder that cannot be written can still be read.
                self._write_manifest(digests, model)

    def _manifest_and_pieces(self) -> tuple[dict[str, Json] | None, list[str]]:
        """Returns the manifest, or `None` if it is missing or torn, and the pieces' names."""
        try:
            names = os.listdir(self.folder)
            text = self.manifest.read_bytes() if self.manifest.name in names else b""
        except FileNotFoundError:
            return None, []
        except OSError as error:
            raise CausalError(
                f"Cannot use {self.folder} as a checkpoint: {error.strerror}. Give another folder."
            ) from error
        pieces = [name for name in names if name.endswith(".piece.npz")]
        try:
            stored = json.loads(text)
        except ValueError:
            return None, pieces
        # JSON of another shape becomes a manifest with no version, which is then refused.
        return (stored if isinstance(stored, dict) else {}), pieces

    def _made_all(self, pieces: list[str]) -> bool:
        """Returns whether this call made all the pieces, as far as their names tell."""
        return all(piece.startswith(self.prefix) for piece in pieces)

    def _write_manifest(self, digests: dict[str, str], model: dict[str, Json]) -> None:
        content = {
            "format_version": VERSION,
            "pieces": self.prefix,
            "identity": digests,
            "model": model,
        }
        with atomic(self.manifest) as temporary:
            temporary.write_text(json.dumps(content, indent=1), encoding="utf-8")

    def _adopt_version_1(
        self, identity: Identity, stored: dict[str, object] | None, pieces: list[str]
    ) -> None:
        """Takes over a folder of format version 1, or refuses it if another call made it."""
        call = identity.call
        if call.precision.name != "full":
            raise self._refusal("precision")
        # Version 1 knew a model by things that sharding changes, such as its modules' classes.
        if call.hooked.ranks is not None:
            if stored is None:
                raise self._refusal("call")
            raise CausalError(
                f"The checkpoint {self.folder} is in the format of an early release. Resume it "
                "once without distributed_config, which brings it up to date."
            )
        if identity.version_1 is None:
            digests = migrations.version_1_digests(call.hooked, identity.aspects, call.edit_stack)
        else:
            digests = migrations.version_1_digests(call.hooked, *identity.version_1())
        self.prefix = migrations.version_1_digest(digests)[:16]
        if stored is not None:
            self._require_same_digests(digests, stored)
        elif not self._made_all(pieces):
            raise self._refusal("call")
        # Version 1 left some of a call's state out of its identity, so its numbers are tried too.
        records = list(itertools.islice(self.records(), _RECORDS_TO_CONFIRM))
        if records and not identity.confirm(records):
            raise self._refusal("metric or model")

    def _require_same_digests(self, digests: dict[str, str], stored: dict[str, Json]) -> None:
        # Full precision has no entry, so it is compared even where `digests` lacks one.
        for aspect in (*digests, "precision"):
            if stored.get("identity", {}).get(aspect) != digests.get(aspect):
                raise self._refusal(aspect)

    def _refusal(self, aspect: str) -> CausalError:
        return CausalError(
            f"The checkpoint {self.folder} was made with another {aspect}, or before that was "
            "corrected as CHANGELOG.md lists. So its numbers are not this call's. Give another "
            "folder, or delete that one."
        )

    def records(self, writer: str = "") -> Iterator[Record]:
        """Yields the records of every undamaged piece, or only of those that `writer` wrote."""
        ranks = current_ranks()
        pattern = f"{self.prefix}-{writer}*.piece.npz"
        # The pieces are sent one at a time, as together they may be large.
        for path in ranks.on_first(lambda: sorted(self.folder.glob(pattern))):
            yield from ranks.on_first(partial(_read_piece, path))

    @property
    def due(self) -> bool:
        """Whether the last write is long enough ago for another. Only the first rank's ever is."""
        return self._writes and time.monotonic() - self._last_write >= SECONDS_BETWEEN_WRITES

    def add(self, record: Record, writer: str = "") -> None:
        """Keeps a record until a write is due. Call `flush` after the last one."""
        if not self._writes:
            return
        self._unwritten.append(record)
        if self.due:
            self.flush(writer)

    def flush(self, writer: str = "") -> None:
        """Writes the records that `add` has kept, as a new piece."""
        records = self._unwritten
        self._unwritten = []
        if records:
            self.write(records, writer + uuid.uuid4().hex[:12])

    def write(self, records: Sequence[Record], piece: str) -> None:
        """Writes a piece, which takes the place of any piece of that name."""
        if not self._writes:
            return
        arrays = {
            f"{number}.{name}": array
            for number, record in enumerate(records)
            for name, array in record.items()
        }
        path = self.folder / f"{self.prefix}-{piece}.piece.npz"
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        self._last_write = time.monotonic()


def _read_piece(path: Path) -> list[Record]:
    """Returns a piece's records, or none if the zip file's checksums show that it is damaged."""
    records: dict[str, dict[str, Array]] = {}
    try:
        content = path.read_bytes()
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
            return []
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            for key, array in arrays.items():
                number, name = key.split(".")
                records.setdefault(number, {})[name] = array
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
        return []
    return list(records.values())
