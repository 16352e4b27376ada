"""`SharedStore`: the store of `collect`, which one rank writes and every rank then reads.

A *rank* is one process of a distributed job. An ordinary process is its own first rank, and has
nobody to wait for.

A network disk may show one machine's writes to another late, and zarr reads an absent chunk as NaN.
Another machine's own disk may even hold an older store under the same path. So each of the other
ranks checks the store as it sees it: before the model runs, and again when the store is finished.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import xarray as xr

from causal.concepts.store import Store, StorePlan, locked, open_lazily, require_same_call
from causal.data.prompts import Prompts
from causal.data.sequences import TokenSequence
from causal.support.arrays import Array
from causal.support.errors import CausalError, attempt
from causal.support.ranks import current_ranks
from causal.support.storage import PathLike

# By default, NFS remembers for up to a minute that a file was absent.
SECONDS_TO_APPEAR = 75.0
_SECONDS_BETWEEN_LOOKS = 0.5


class SharedStore:
    """A `Store` at the first rank's path. All ranks must make it, and call its methods, in step.

    Args:
        lock: Gets the first rank's lock on the store, which holds until it closes.

    Attributes:
        missing: For each example, whether it was still to be written when the store was opened.
    """

    def __init__(self, path: PathLike, plan: StorePlan, lock: ExitStack) -> None:
        self._ranks = current_ranks()

        def take_up() -> tuple[Path, Array, dict[str, str]]:
            # No lock can be made on a read-only disk, where a finished store still opens.
            has_lock = lock.enter_context(locked(path))
            self._store = Store(path, plan, may_write=has_lock)
            return self._store.path.absolute(), self._store.missing.copy(), plan.identity

        self.path, self.missing, identity = self._ranks.on_first(take_up)
        # The digest of a user's function covers the values that it can reach, such as its rank.
        self.plan = replace(plan, identity=identity)
        self._wait_for(self._require_begun)

    def append(
        self,
        row: int,
        columns: Mapping[str, Array],
        prompts: Prompts,
        seqs: Sequence[TokenSequence],
    ) -> None:
        """Writes consecutive examples, as `Store.append` does."""
        self._ranks.on_first(lambda: self._store.append(row, columns, prompts, seqs))

    def open(self) -> xr.Dataset:
        """Returns the finished store, once this rank and every other can read all of it."""
        # A `Store` that may not write refuses a folder in which anything is missing.
        self._wait_for(lambda: Store(self.path, self.plan, may_write=False))
        with self._ranks.together():  # The lock must hold until every rank has opened the store.
            return open_lazily(self.path)

    def _require_begun(self) -> None:
        import zarr

        require_same_call(self.path, zarr.open_group(self.path, mode="r"), self.plan)

    def _wait_for(self, check: Callable[[], object]) -> None:
        """Returns once `check` has passed on every rank but the first, or else refuses on all."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        with self._ranks.together():
            while not self._ranks.is_first and isinstance(attempt(check), Exception):
                if time.monotonic() > deadline:
                    raise CausalError(
                        f"Rank {self._ranks.rank} does not see what the first rank wrote to "
                        f"{self.path}. Collect to a disk that all the ranks share."
                    )
                self._ranks.check()
                time.sleep(_SECONDS_BETWEEN_LOOKS)
