"""`World`: this rank's connection to all the others, through which it agrees and fails with them.

An *agreement* gathers a Python value from each of some ranks. It goes through a gloo group, on the
host, whatever backend the model uses.
"""

from __future__ import annotations

import datetime
import pickle
import signal
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from causal.support.errors import CausalError, is_out_of_memory
from causal.support.ranks.failures import Failure, PeerFailed, agreed_error, named
from causal.support.ranks.ledger import LEDGER, Account, Block, accounts_from_json
from causal.support.ranks.watcher import Watcher

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")
Members = tuple[int, ...]

# A message of up to this size takes one collective, and a larger one takes two.
_FRAME_BYTES = 1 << 14
_LENGTH_BYTES = 8
# A live rank may be waited for as long as it works. The watcher notices one that is not alive.
_TIMEOUT = datetime.timedelta(days=20)
_SECONDS_BETWEEN_POLLS = 0.005
# The values of the user's function may differ between ranks by this share of their norm.
_WITNESS_TOLERANCE = 1e-4


class _Message(NamedTuple):
    """One rank's part in an agreement, with what shows whether the ranks are still in step.

    Attributes:
        point: Names the point of the program that the rank has reached.
        checksums: Those of its ledger, by the name of the group.
        witnessed: By the name of a user's function, a weighted sum of its values and their norm.
    """

    value: Any
    point: str
    checksums: dict[str, int]
    replica: Members
    witnessed: dict[str, tuple[float, float]]


class World:
    """The groups, the store and the watcher of this process. All ranks must make it together.

    Attributes:
        forget: Drops what the running call has cached. A failure may come after one rank has
            stored something and before another has, and then only the second would run it again.
    """

    def __init__(self) -> None:
        self.default_group = dist.group.WORLD
        self.rank = dist.get_rank()
        self.members = tuple(range(dist.get_world_size()))
        # Calls from several threads take turns, or their collectives would mingle.
        self.turn = threading.RLock()
        self.forget: Callable[[], None] = lambda: None
        self._groups: dict[Members, ProcessGroup] = {}
        self._program = Block("", self.members)
        self._witnessed: dict[str, Tensor] = {}
        LEDGER.accounts.clear()
        self.make_groups([self.members])
        # A job that torchrun restarts may find the keys of its last attempt in the store.
        prefix = self.agree(uuid.uuid4().hex, self.members, "causal.load")[0]
        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"causal/{prefix}", store)
        self.watcher = Watcher(self._store)

    def make_groups(self, all_members: Sequence[Members]) -> None:
        """Makes a group of each set of ranks. Every rank of the job must ask for every set."""
        for members in all_members:
            if members not in self._groups and (len(members) > 1 or members == self.members):
                self._groups[members] = dist.new_group(list(members), _TIMEOUT, "gloo")

    # Agreeing

    def witness(self, name: str, values: Tensor) -> None:
        """Adds a function's values to what the next agreement compares, without fetching them."""
        values = values.detach().flatten().float().nan_to_num(posinf=0, neginf=0)
        irregular_weights = torch.arange(len(values), device=values.device).mul(2.4).cos()
        sums = torch.stack([(values * irregular_weights).sum(), values.square().sum()])
        self._witnessed[name] = sums + self._witnessed.get(name, torch.zeros_like(sums)).to(sums)

    def agree(self, value: T, members: Members, point: str, replica: Members = ()) -> list[T]:
        """Returns each member's value, and raises on all of them if they are out of step."""
        witnessed = {
            name: (float(total), float(squares) ** 0.5)
            for name, (total, squares) in self._witnessed.items()
        }
        self._witnessed = {}
        checksums = {name: account.checksum for name, account in LEDGER.accounts.items()}
        own = _Message(value, point, checksums, replica, witnessed)
        pickles = self._exchange(pickle.dumps(own), self._groups[members])
        messages = {rank: pickle.loads(data) for rank, data in zip(members, pickles, strict=True)}
        _require_same_point(messages)
        _require_same_passes(messages)
        _require_same_witnessed(messages)
        return [message.value for message in messages.values()]

    def _exchange(self, data: bytes, group: ProcessGroup, room: int = _FRAME_BYTES) -> list[bytes]:
        """Returns each rank's bytes. They travel in frames of one size, after their length."""
        frame = np.zeros(_LENGTH_BYTES + room, np.uint8)
        content = len(data).to_bytes(_LENGTH_BYTES) + data[:room]
        frame[: len(content)] = np.frombuffer(content, np.uint8)
        frames = np.empty((group.size(), len(frame)), np.uint8)
        # Only a dummy stops an agreement that has begun, so it holds on all ranks or on none.
        LEDGER.finish(LEDGER.start(torch.from_numpy(frame), group, torch.from_numpy(frames)))
        lengths = [int.from_bytes(row[:_LENGTH_BYTES].tobytes()) for row in frames]
        if 0 in lengths:
            raise PeerFailed
        if max(lengths) > room:
            return self._exchange(data, group, max(lengths))
        contents = frames[:, _LENGTH_BYTES:]
        return [row[:length].tobytes() for row, length in zip(contents, lengths, strict=True)]

    # Leaving a block together

    @contextmanager
    def block(self, members: Members, replica: Members) -> Iterator[None]:
        """Ends with an agreement. If any member raises before that, all raise the same error."""
        outer = LEDGER.blocks[-1] if LEDGER.blocks else self._program
        number = outer.inner_blocks[members] = outer.inner_blocks.get(members, 0) + 1
        block = Block(f"{outer.name}.{number}of{members[0]}+{len(members)}", members)
        LEDGER.blocks.append(block)
        try:
            yield
            LEDGER.check()
            self.agree(None, members, f"the end of block {block.name}", replica)
        except BaseException as error:
            agreed = self._settle(block, error)
            if agreed is error:
                raise
            raise agreed from None
        LEDGER.blocks.pop()

    def _settle(self, block: Block, error: BaseException) -> BaseException:
        """Brings the members into step after a failure, and returns the error that all raise.

        It raises `PeerFailed` if a rank has failed in an outer block, which then settles both.
        """
        failure = None
        try:
            if not isinstance(error, PeerFailed):
                failure = self._report(block, error)
            ledgers = self._ledgers_of(block)
        finally:
            LEDGER.blocks.remove(block)
        self._witnessed = {}
        LEDGER.catch_up(ledgers)
        failures = self.agree(failure, block.members, f"the failure of block {block.name}")
        with LEDGER.lock:
            if not any(outer.has_failed for outer in LEDGER.blocks):
                self.watcher.unsettled = None
        agreed = agreed_error([failure for failure in failures if failure], error)
        is_interrupt = isinstance(agreed, KeyboardInterrupt)
        if is_interrupt:  # One Ctrl-C reaches every rank, and counts once.
            LEDGER.is_interrupted = False
        # Any other error inside a call either goes on to end it, or was expected by a self-check.
        if is_interrupt or is_out_of_memory(agreed) or not LEDGER.blocks:
            self.forget()
        return agreed

    def _report(self, block: Block, error: BaseException) -> Failure:
        """Tells the other members that this rank has failed."""
        knew_of_another = any(open_block.has_failed for open_block in LEDGER.blocks)
        failure = Failure.of(error, self.rank, knew_of_another)
        if is_out_of_memory(error):  # The frames hold the failed pass's tensors.
            traceback.clear_frames(error.__traceback__)
        cause = f"Rank {self.rank} failed:\n{failure.traceback}"
        if self.watcher.abandon(block, cause):
            self._store.set(f"failure/{block.name}", cause.encode(errors="replace").decode())
        return failure

    def _ledgers_of(self, block: Block) -> list[dict[str, Account]]:
        """Waits until every member has stopped issuing collectives, and returns their ledgers."""
        keys = [f"ledger/{block.name}/{rank}" for rank in block.members]
        while not self._store.check(keys):
            if any(outer.has_failed for outer in LEDGER.blocks if outer is not block):
                raise PeerFailed
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return [accounts_from_json(text) for text in self._store.multi_get(keys)]


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Holds a Ctrl-C back until the next collective or agreement, where all ranks can stop.

    A second one is raised at once. A handler that the user has set is left alone.
    """

    def defer(*_: object) -> None:
        if LEDGER.is_interrupted:
            LEDGER.check()
        LEDGER.is_interrupted = True

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        LEDGER.check()


def _require_same_point(messages: dict[int, _Message]) -> None:
    ranks_by_point: dict[str, list[int]] = {}
    for rank, message in messages.items():
        ranks_by_point.setdefault(message.point, []).append(rank)
    if len(ranks_by_point) > 1:
        places = "; ".join(f"{point} on {named(ranks)}" for point, ranks in ranks_by_point.items())
        raise CausalError(
            f"The ranks are at different points: {places}. Every rank must make the same calls "
            "in the same order."
        )


def _require_same_passes(messages: dict[int, _Message]) -> None:
    first_seen: dict[str, tuple[int, int]] = {}
    for rank, message in messages.items():
        for group_name, checksum in message.checksums.items():
            other_rank, expected = first_seen.setdefault(group_name, (rank, checksum))
            if checksum != expected:
                raise CausalError(
                    f"Ranks {other_rank} and {rank} have run different passes of the model, so "
                    "their sums mean nothing. Start the job again, with the same inputs on both."
                )


def _require_same_witnessed(messages: dict[int, _Message]) -> None:
    for rank, message in messages.items():
        for name, (total, norm) in message.witnessed.items():
            first_rank = message.replica[0]
            expected, _ = messages[first_rank].witnessed.get(name, (0, 0))
            if abs(total - expected) > _WITNESS_TOLERANCE * norm:
                raise CausalError(
                    f"{name} gave different values on ranks {first_rank} and {rank}. Seed "
                    "whatever it draws or was built from, and let nothing in it depend on the "
                    "rank or the time."
                )
