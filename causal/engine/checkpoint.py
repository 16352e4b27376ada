"""A folder of finished work: `checkpoint.json` says whose, and each `.npz` holds some parts."""

from __future__ import annotations

import io
import itertools
import json
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from causal.data.lines import Array
from causal.engine import identity, identity_v1
from causal.errors import CausalError
from causal.hooks.network import Network
from causal.results.storage import PathLike, atomic, check_version

VERSION = 2
SECONDS_BETWEEN_WRITES = 2.0

Record = Mapping[str, Array]


@dataclass
class Call:
    """What a folder must have been made by.

    Attributes:
        aspects: The values that decide its numbers, besides the model and its hooks.
        confirm: Whether some stored records are still what the call gives.
        version_1: The aspects and `model.edit` frames as format version 1 had them, if otherwise.
    """

    network: Network
    aspects: dict[str, Any]
    confirm: Callable[[list[Record]], bool]
    version_1: tuple[dict[str, Any], Any] | None = None


class Checkpoint:
    """Records are dicts of arrays. Any number of processes may add to one folder."""

    def __init__(self, folder: PathLike, call: Call) -> None:
        """Refuses a folder that holds other work. Make it while the model is borrowed."""
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = self.folder / "checkpoint.json"
        self._waiting: list[Record] = []
        self._written = 0.0
        model = identity.model_record(call.network)
        own = {"set of hooks or model.edit": identity.hooks_digest(call.network)}
        own |= {name: identity.digest(value) for name, value in call.aspects.items()}
        self.name = identity.digest([own, model["weights"], model["settings"]])[:16]
        stored, pieces = self._contents()
        if stored is not None:
            check_version(self.manifest, stored.get("format_version"), VERSION)
        if stored is not None and int(stored["format_version"]) == VERSION:
            self._require(own, stored)
            if difference := identity.model_difference(stored["model"], model):
                raise self._foreign(f"model (they differ in {difference})")
            self.name = stored["pieces"]
            return
        # Without a manifest, the names of the pieces still say whose they are.
        old = stored is not None or any(not piece.startswith(self.name) for piece in pieces)
        if old:
            self._adopt(call, stored, pieces)
        content = {"format_version": VERSION, "pieces": self.name, "identity": own, "model": model}
        # An old folder that cannot be written to can still be read.
        with suppress(CausalError) if old else nullcontext(), atomic(self.manifest) as temporary:
            temporary.write_text(json.dumps(content, indent=1), encoding="utf-8")

    def _contents(self) -> tuple[dict[str, Any] | None, list[str]]:
        """The manifest, unless it is missing or torn, and the names of the pieces."""
        try:
            found = os.listdir(self.folder)
            text = self.manifest.read_bytes() if self.manifest.name in found else b""
        except FileNotFoundError:
            return None, []
        except OSError as error:
            raise CausalError(
                f"Cannot use {self.folder} as a checkpoint: {error.strerror}. Give another folder."
            ) from error
        pieces = [name for name in found if name.endswith(".piece.npz")]
        try:
            stored = json.loads(text)
        except ValueError:
            return None, pieces
        return stored if isinstance(stored, dict) else {}, pieces

    def _adopt(self, call: Call, stored: dict[str, Any] | None, pieces: list[str]) -> None:
        """Version 1 left some of a call's state out of its identity, so its numbers are tried."""
        aspects, frames = call.version_1 or (call.aspects, call.network.loan.frames)
        own = identity_v1.identity(call.network, aspects, frames)
        self.name = identity_v1.digest(own)[:16]
        if stored is not None:
            self._require(own, stored)
        elif not all(piece.startswith(self.name) for piece in pieces):
            raise self._foreign("call")
        if (records := list(itertools.islice(self.records(), 200))) and not call.confirm(records):
            raise self._foreign("metric or model, or before a result was corrected")

    def _require(self, own: dict[str, str], stored: dict[str, Any]) -> None:
        for aspect, value in own.items():
            if stored.get("identity", {}).get(aspect) != value:
                raise self._foreign(aspect)

    def _foreign(self, aspect: str) -> CausalError:
        return CausalError(
            f"The checkpoint {self.folder} was made with another {aspect}, so its numbers are not "
            "this call's. Give another folder, or delete that one."
        )

    def records(self, writer: str = "") -> Iterator[Record]:
        """Everything that is whole. A zip file's checksums expose a torn or damaged piece."""
        for path in sorted(self.folder.glob(f"{self.name}-{writer}*.piece.npz")):
            found: dict[str, dict[str, Array]] = {}
            try:
                content = path.read_bytes()
                if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
                    continue
                with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                    for key, array in arrays.items():
                        number, name = key.split(".")
                        found.setdefault(number, {})[name] = array
            except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
                continue
            yield from found.values()

    def keeping(self, records: Generator[Record, None, None]) -> Generator[Record, None, None]:
        """Pass records on, and write them; after an interrupt too."""
        try:
            for record in records:
                self.add(record)
                yield record
        finally:
            records.close()
            self.flush()

    def add(self, record: Record, writer: str = "") -> None:
        self._waiting.append(record)
        if time.monotonic() - self._written >= SECONDS_BETWEEN_WRITES:
            self.flush(writer)

    def flush(self, writer: str = "") -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            arrays = {f"{i}.{k}": v for i, record in enumerate(waiting) for k, v in record.items()}
            path = self.folder / f"{self.name}-{writer}{uuid.uuid4().hex[:12]}.piece.npz"
            with atomic(path) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            self._written = time.monotonic()
