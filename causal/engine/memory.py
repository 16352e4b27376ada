"""How much memory this process may still take, on the host or on a device.

Ranks must cut the same batches. So during a distributed call, every rank gets the figures that they
agreed on when the call began.
"""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps a group's memory figures.

    `reclaimable` is the entry of `memory.stat` for the file cache, which counts as used.
    """

    root: str
    limit: str
    used: str
    reclaimable: str


_CGROUP_VERSIONS = (
    _CgroupFiles("", "memory.max", "memory.current", "inactive_file"),
    _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

# glibc keeps freed memory for reuse, up to twice the largest block that it has freed so far.
# It counts blocks of under 32 MB. Freeing one now lets each layer reuse the last layer's pages.
np.empty(31 << 20, np.uint8)


class FreeMemory(NamedTuple):
    """The bytes that one rank finds free on its host and on the model's device, and their names."""

    host: str
    on_host: int
    device: str
    on_device: int

    @classmethod
    def here(cls, device: torch.device) -> FreeMemory:
        host = socket.gethostname()
        name = str(device)
        if device.type == "cuda":  # Each rank may see its own card under the number 0.
            name = str(torch.cuda.get_device_properties(device).uuid)
        return cls(host, free_memory(), f"{host} {name}", free_on(device))


# These are the bytes for each rank on a host and on a device, during a distributed call.
_agreed: ContextVar[tuple[int, int] | None] = ContextVar("agreed_memory", default=None)


@contextmanager
def sharing_memory(ranks: Sequence[FreeMemory]) -> Iterator[None]:
    """Counts as free what the worst-off rank has, if ranks share a host or a device equally."""
    ranks_on_host = Counter(rank.host for rank in ranks)
    ranks_on_device = Counter(rank.device for rank in ranks)
    on_host = min(rank.on_host // ranks_on_host[rank.host] for rank in ranks)
    on_device = min(rank.on_device // ranks_on_device[rank.device] for rank in ranks)
    token = _agreed.set((on_host, on_device))
    try:
        yield
    finally:
        _agreed.reset(token)


def free_memory() -> int:
    """Returns the fewest bytes that the machine, a container or Slurm job, and `ulimit` leave."""
    if agreed := _agreed.get():
        return agreed[0]
    rooms = [psutil.virtual_memory().available, *_room_in_cgroups(), *_room_under_ulimit()]
    return max(0, min(rooms))


def free_on(device: torch.device) -> int:
    """Returns the bytes that new tensors may take on a device.

    torch keeps the memory of freed tensors for reuse. The driver counts that as taken, and we count
    it as free, or each call would get less than the one before it.
    """
    if device.type != "cpu" and (agreed := _agreed.get()):
        return agreed[1]
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    if device.type not in ("cuda", "xpu"):
        return free_memory()
    backend = torch.get_device_module(device)
    unreserved, total = backend.mem_get_info(device)
    allowed = unreserved + backend.memory_reserved(device)
    if device.type == "cuda":
        allowed = min(allowed, total * torch.cuda.get_per_process_memory_fraction(device))
    return max(0, int(allowed - backend.memory_allocated(device)))


def _room_in_cgroups() -> Iterator[int]:
    """Yields the free bytes of each control group that limits this process."""
    for group in _enclosing_cgroups():
        for files in _CGROUP_VERSIONS:
            folder = _CGROUPS / files.root / group
            # Where there is no limit, its file is missing or says "max".
            with suppress(OSError, ValueError):
                limit = int((folder / files.limit).read_text())
                room = limit - int((folder / files.used).read_text())
                with suppress(OSError):
                    lines = (folder / "memory.stat").read_text().splitlines()
                    statistics = dict(map(str.split, lines))
                    room += int(statistics.get(files.reclaimable, 0))
                yield room


def _enclosing_cgroups() -> set[Path]:
    """Returns this process's control groups and all above them, as a limit may be on any."""
    groups = {Path()}  # In a container, the process's group is the root.
    if _MEMBERSHIP.exists():
        for line in _MEMBERSHIP.read_text().splitlines():
            _number, _controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            groups |= {group, *group.parents}
    return groups


def _room_under_ulimit() -> Iterator[int]:
    """Yields the free bytes under the limits on the data segment and the address space, if set."""
    process = psutil.Process()
    if not hasattr(process, "rlimit"):
        return
    for resource, usage in ((psutil.RLIMIT_DATA, "data"), (psutil.RLIMIT_AS, "vms")):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            yield soft_limit - getattr(process.memory_info(), usage)
