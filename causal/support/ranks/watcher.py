"""A thread that watches the other ranks through torch's store, whatever this rank is waiting in.

Each rank's *heartbeat* is a key that it rewrites twice a second, with how many collectives it has
issued in each group. That shows who is alive, who is being waited for, and who is out of step.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch.distributed as dist

from causal.support.ranks.failures import named
from causal.support.ranks.ledger import LEDGER, Block, accounts_to_json

if TYPE_CHECKING:
    from torch.distributed import Store

SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_BETWEEN_BEATS = 0.5
# A rank is lost after so long a silence. torchrun takes 30 seconds more to kill a frozen one.
SECONDS_OF_SILENCE = 20.0
_SECONDS_OF_SILENCE_IF_CUT_OFF = 3.0
# After a failure, all ranks must be in step again within this time.
SECONDS_TO_SETTLE = 40.0
SECONDS_BEFORE_SAYING_WHO_IS_LATE = 30.0


class _Heartbeat(NamedTuple):
    """Attributes `counts` and `members` have an entry for each process group, by its name."""

    number: int
    counts: dict[str, int]
    members: dict[str, list[int]]

    def is_ahead_of(self, other: _Heartbeat, other_rank: int) -> bool:
        """Whether this rank has issued a collective that the other is yet to join."""
        shared = (name for name, members in self.members.items() if other_rank in members)
        return any(self.counts[name] > other.counts.get(name, 0) for name in shared)


class Watcher:
    """Tells this rank of the others' failures, and ends the job if it cannot go on.

    Attributes:
        waiting_in: What this rank is waiting for the others to begin, and since when.
        unsettled: A failure after which the ranks are not yet in step, and since when.
    """

    def __init__(self, store: Store) -> None:
        # With a connection of its own, the thread is not held up by torch's use of the store.
        self.store: Store = store.clone()  # type: ignore[attr-defined]
        self.rank = dist.get_rank()
        self.waiting_in: tuple[str, float] | None = None
        self.unsettled: tuple[str, float] | None = None
        self._has_said_who_is_late = False
        self._n_beats = 0
        self._others = {
            rank: _Heartbeat(0, {}, {})
            for rank in range(dist.get_world_size())
            if rank != self.rank
        }
        # Silence is counted in this rank's own beats, so that a whole job may be suspended.
        self._missed_beats = dict.fromkeys(self._others, 0)
        for rank, heartbeat in self._others.items():  # The key is set unless it exists.
            self.store.compare_set(f"heartbeat/{rank}", "", json.dumps(heartbeat))
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="causal-ranks", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join(timeout=1)

    def abandon(self, block: Block, cause: str) -> bool:
        """Stops this rank's collectives in a block, and posts its ledger. Returns if that is new.

        No rank issues a dummy before all have posted. So a rank that has computed with a dummy
        always knows of the failure.
        """
        with LEDGER.lock:
            if block.has_failed or block not in LEDGER.blocks:
                return False
            block.has_failed = True
            self.unsettled = (cause, time.monotonic())
            ledger = accounts_to_json(LEDGER.accounts)
        self.store.set(f"ledger/{block.name}/{self.rank}", ledger)
        return True

    def _watch(self) -> None:
        last_beat = 0.0
        while not self._is_stopped.wait(SECONDS_BETWEEN_LOOKS) and dist.is_initialized():
            try:
                self._look_for_failures()
                if time.monotonic() - last_beat > _SECONDS_BETWEEN_BEATS:
                    last_beat = time.monotonic()
                    self._beat()
            except RuntimeError as error:
                if self._needs_the_others:
                    self._end_job(f"The job's store, which rank 0 may hold, has gone: {error}")
                self._is_stopped.wait(SECONDS_OF_SILENCE)

    @property
    def _needs_the_others(self) -> bool:
        """Whether a call is under way. Outside one, other ranks may simply have finished."""
        return bool(LEDGER.blocks or LEDGER.is_waiting or self.unsettled)

    def _look_for_failures(self) -> None:
        for block in list(LEDGER.blocks):
            key = f"failure/{block.name}"
            if not block.has_failed and self.store.check([key]):
                self.abandon(block, self.store.get(key).decode())

    def _beat(self) -> None:
        """Writes this rank's heartbeat, reads the others', and acts on what they show."""
        self._n_beats += 1
        with LEDGER.lock:
            counts = {name: account.count for name, account in LEDGER.accounts.items()}
            members = {name: list(account.members) for name, account in LEDGER.accounts.items()}
            unsettled = self.unsettled
        own = _Heartbeat(self._n_beats, counts, members)
        self.store.set(f"heartbeat/{self.rank}", json.dumps(own))
        stored = self.store.multi_get([f"heartbeat/{rank}" for rank in self._others])
        for rank, text in zip(self._others, stored, strict=True):
            heartbeat = _Heartbeat(*json.loads(text))
            is_new = heartbeat.number != self._others[rank].number
            self._missed_beats[rank] = 0 if is_new else self._missed_beats[rank] + 1
            self._others[rank] = heartbeat
        if not self._needs_the_others:
            return

        if self.store.check(["ended"]):
            self._end_job(self.store.get("ended").decode())
        self._end_if_any_is_lost()
        late = [rank for rank, other in self._others.items() if own.is_ahead_of(other, rank)]
        if unsettled is None:
            self._end_if_out_of_step(own, late)
            self._say_who_is_late(late)
            return
        cause, since = unsettled
        if time.monotonic() - since > SECONDS_TO_SETTLE:
            self._end_job(
                f"{cause}\nThe other ranks did not come to a stop within {SECONDS_TO_SETTLE:g} "
                "seconds. If memory ran out, pass a smaller memory=."
            )

    def _end_if_any_is_lost(self) -> None:
        seconds = _SECONDS_OF_SILENCE_IF_CUT_OFF if LEDGER.is_cut_off else SECONDS_OF_SILENCE
        most_missed = seconds / _SECONDS_BETWEEN_BEATS
        if lost := [rank for rank, missed in self._missed_beats.items() if missed > most_missed]:
            self._end_job(
                f"There has been no sign of life from {named(lost)} for {seconds:g} seconds. It "
                "has exited, was killed or is frozen, and its own output may say why. Start the "
                "job again: a call with checkpoint= resumes."
            )

    def _end_if_out_of_step(self, own: _Heartbeat, late: list[int]) -> None:
        """Two ranks that are each ahead of the other would wait for each other for ever."""
        if crossed := [rank for rank in late if self._others[rank].is_ahead_of(own, self.rank)]:
            self._end_job(
                f"Rank {self.rank} and {named(crossed)} wait for each other at different points. "
                "Every rank must run the same passes, so no hook, edit, metric or call of the "
                "model may depend on the rank."
            )

    def _say_who_is_late(self, late: list[int]) -> None:
        what, since = self.waiting_in or ("", time.monotonic())
        if time.monotonic() - since <= SECONDS_BEFORE_SAYING_WHO_IS_LATE:
            self._has_said_who_is_late = False
        elif late and not self._has_said_who_is_late:
            self._has_said_who_is_late = True
            _say(
                f"Rank {self.rank} is waiting in {what} for {named(late)}. Every rank must make "
                "this call, so it cannot stand under a condition such as `if rank == 0`."
            )

    def _end_job(self, reason: str) -> NoReturn:
        """Ends the process, as no exception can reach a thread that waits in a collective."""
        _say(f"Rank {self.rank} ends the job. {reason}")
        with suppress(RuntimeError, OSError, ValueError):
            self.store.compare_set("ended", "", reason)
            sys.stdout.flush()
        os._exit(1)


def _say(message: str) -> None:
    """Writes to the process's own standard error, which Python's filters and buffers may hide."""
    with suppress(OSError):
        os.write(2, f"causal: {message}\n".encode(errors="replace"))
