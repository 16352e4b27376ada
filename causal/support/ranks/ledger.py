"""The collectives that this rank issues, and the ledger in which it notes them.

Nothing here is local to a thread, as autograd issues a GPU's collectives from threads of its own.
"""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from causal.support.errors import is_out_of_memory
from causal.support.ranks.failures import PeerFailed

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Work

# A GPU's queue lets a rank run ahead of the others, though by fewer collectives than these.
_REMEMBERED = 4096
# A collective fails if a rank has gone. The watcher then needs this long to see which one.
_SECONDS_TO_FIND_THE_LOST = 6


class Collective(NamedTuple):
    """What another rank must know to take part in a collective."""

    kind: Literal["sum", "gather"]
    numel: int
    dtype: torch.dtype
    device_type: str


@dataclass
class Account:
    """The collectives that this rank has issued in one process group.

    Attributes:
        checksum: Depends on the size of every collective so far.
        recent: The last collectives, each after its number among those of all groups.
    """

    members: tuple[int, ...]
    count: int = 0
    checksum: int = 0
    recent: deque[tuple[int, Collective]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))


def accounts_to_json(accounts: dict[str, Account]) -> str:
    """Returns the accounts as text for the job's store. A dtype is written as its name."""
    fields = {
        name: vars(account) | {"recent": list(account.recent)} for name, account in accounts.items()
    }
    return json.dumps(fields, default=lambda dtype: str(dtype).removeprefix("torch."))


def accounts_from_json(text: bytes) -> dict[str, Account]:
    """Returns the accounts that another rank has posted."""
    accounts = {}
    for name, fields in json.loads(text).items():
        account = Account(tuple(fields["members"]), fields["count"], fields["checksum"])
        for number, (kind, numel, dtype, device_type) in fields["recent"]:
            collective = Collective(kind, numel, getattr(torch, dtype), device_type)
            account.recent.append((number, collective))
        accounts[name] = account
    return accounts


@dataclass(eq=False)
class Block:
    """An open `Ranks.together()`.

    Attributes:
        name: Is the same on all `members`, and is that of no other block of the job.
        inner_blocks: How many blocks each set of ranks has opened directly inside this one.
        has_failed: Whether this rank knows that one of the members has failed in it.
    """

    name: str
    members: tuple[int, ...]
    inner_blocks: dict[tuple[int, ...], int] = field(default_factory=dict)
    has_failed: bool = False


class Ledger:
    """What this rank has issued, and whether it may issue more.

    Attributes:
        accounts: By the name of the group, which is the same on all its ranks.
        blocks: The open blocks, outermost first.
        is_interrupted: Whether a Ctrl-C has come that is yet to be raised.
        is_waiting: Whether this rank is inside a collective.
        is_cut_off: Whether a collective has just failed, as it does when a rank has gone.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.accounts: dict[str, Account] = {}
        self.blocks: list[Block] = []
        self.is_interrupted = False
        self.is_waiting = False
        self.is_cut_off = False
        self._total = 0

    def check_peers(self) -> None:
        """Raises if a rank has failed in an open block."""
        if any(block.has_failed for block in self.blocks):
            raise PeerFailed

    def check(self) -> None:
        """Raises if a Ctrl-C has come, or if a rank has failed in an open block."""
        if self.is_interrupted:
            self.is_interrupted = False
            raise KeyboardInterrupt
        self.check_peers()

    def start(self, tensor: Tensor, group: ProcessGroup, output: Tensor | None = None) -> Work:
        """Notes and starts a sum of the tensor in place, or a gather of it into `output`."""
        kind: Literal["sum", "gather"] = "sum" if output is None else "gather"
        # Under the lock, the watcher posts a ledger either with this collective or instead of it.
        with self.lock:
            self.check_peers()
            self._note(Collective(kind, tensor.numel(), tensor.dtype, tensor.device.type), group)
        # A function mode, such as that of mixed precision, could change a tensor's dtype.
        with torch._C.DisableTorchFunction():
            if output is None:
                return cast("Work", dist.all_reduce(tensor, group=group, async_op=True))
            parts = list(output.view(group.size(), -1))
            return cast("Work", dist.all_gather(parts, tensor.flatten(), group, async_op=True))

    def _note(self, collective: Collective, group: ProcessGroup) -> None:
        if group.group_name not in self.accounts:
            self.accounts[group.group_name] = Account(tuple(dist.get_process_group_ranks(group)))
        account = self.accounts[group.group_name]
        account.count += 1
        account.checksum = hash((account.checksum, collective.numel, collective.dtype.itemsize))
        self._total += 1
        account.recent.append((self._total, collective))

    def finish(self, work: Work) -> None:
        """Waits for a collective. On a GPU it is only the device that waits."""
        try:
            self.is_waiting = True
            work.wait()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                self.is_cut_off = True
                time.sleep(_SECONDS_TO_FIND_THE_LOST)
            raise
        finally:
            self.is_waiting = self.is_cut_off = False

    def catch_up(self, others: Iterable[dict[str, Account]]) -> None:
        """Issues a dummy for each collective that other ranks have issued, and this one has not."""
        missing: dict[tuple[str, int], tuple[int, Collective]] = {}
        for accounts in others:
            for name, account in accounts.items():
                if dist.get_rank() not in account.members:
                    continue
                issued = self.accounts[name].count if name in self.accounts else 0
                for count in range(issued, account.count):
                    missing.setdefault((name, count), account.recent[count - account.count])

        # Dummies of one kind share their memory, which may be what has just run out.
        zeros: dict[Collective, Tensor] = {}
        started = []
        for (name, _), (_, collective) in sorted(missing.items(), key=lambda item: item[1][0]):
            group = dist.distributed_c10d._resolve_process_group(cast("Any", name))
            kind, numel, dtype, device_type = collective
            if collective not in zeros:
                zeros[collective] = torch.zeros(numel, dtype=dtype, device=device_type)
            dummy = zeros[collective]
            output = dummy.new_empty(group.size() * numel) if kind == "gather" else None
            started.append(self.start(dummy, group, output))
        for work in started:
            self.finish(work)


LEDGER = Ledger()


def add_up(tensor: Tensor, group: ProcessGroup) -> None:
    """Replaces a contiguous tensor by its sum over the ranks of the group."""
    LEDGER.finish(LEDGER.start(tensor, group))
    LEDGER.check()
