"""A folder of finished work: `checkpoint.json` says whose, and each `.npz` holds some parts."""

from __future__ import annotations

import io
import json
import time
import uuid
import zipfile
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path

import numpy as np

from causal.data.lines import Array
from causal.engine.fingerprint import digest
from causal.errors import CausalError
from causal.results.storage import PathLike, atomic, check_version

VERSION = 1
SECONDS_BETWEEN_WRITES = 2.0

Record = Mapping[str, Array]


class Checkpoint:
    """Records are dicts of arrays. Any number of processes may add to one folder."""

    def __init__(self, folder: PathLike, identity: dict[str, str]) -> None:
        self.folder, self.identity = Path(folder).expanduser().absolute(), identity
        self.manifest, self.name = self.folder / "checkpoint.json", digest(identity)[:16]
        self._waiting: list[Record] = []
        self._written = 0.0

    def claim(self) -> None:
        """Refuse a folder that holds other work."""
        try:
            stored = json.loads(self.manifest.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            # Missing or torn. The names of the pieces still say whose they are.
            if any(not path.name.startswith(self.name) for path in self.folder.glob("*.piece.npz")):
                raise self._foreign("call") from None
            with atomic(self.manifest) as temporary:
                content = {"format_version": VERSION, "identity": self.identity}
                temporary.write_text(json.dumps(content, indent=1), encoding="utf-8")
            return
        stored = stored if isinstance(stored, dict) else {}
        check_version(self.manifest, stored.get("format_version"), VERSION)
        for aspect, value in self.identity.items():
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
