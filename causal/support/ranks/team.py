"""`Ranks`: which processes share a model, and how they agree."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")


@functools.cache
def _group(members: tuple[int, ...]) -> Any:
    return dist.new_group(list(members), backend="gloo")


class Ranks:
    """The processes that run one model together. All of them must make it at the same point."""

    def __init__(self, replica: Sequence[int] | None = None) -> None:
        self.rank = 0 if replica is None else dist.get_rank()
        self.members = (0,) if replica is None else tuple(range(dist.get_world_size()))
        self.replica = tuple(sorted(replica or (0,)))
        self.replicas = sorted(set(self.gather(self.replica)))
        if replica is not None:
            for members in self.replicas:
                _group(members)

    @property
    def n_replicas(self) -> int:
        return len(self.replicas)

    @property
    def replica_index(self) -> int:
        return self.replicas.index(self.replica)

    @property
    def is_first(self) -> bool:
        return self.rank == self.members[0]

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        if len(self.members) == 1:
            return [value]
        values = [value] * len(self.members)
        dist.all_gather_object(values, value, _group(self.members))
        return values

    def gather_from_replicas(self, value: T) -> list[T]:
        """Returns each replica's value. Its ranks all have the same one, so the first sends it."""
        values = self.gather(value if self.rank == self.replica[0] else None)
        return [cast("T", values[self.members.index(replica[0])]) for replica in self.replicas]

    def first(self, value: T) -> T:
        return self.gather(value)[0]

    def least(self, value: int) -> int:
        return min(self.gather(value))

    def on_first(self, function: Callable[[], T]) -> T:
        with self.together():
            result = function() if self.is_first else None
        return cast("T", self.first(result))

    def check(self) -> None:
        """Raises if another rank has failed."""

    @contextmanager
    def together(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        except Exception as error:
            self.gather(error)
            raise
        finally:
            _current.reset(token)
        for failure in self.gather(cast("Exception | None", None)):
            if failure is not None:
                raise failure

    @contextmanager
    def within_replica(self) -> Iterator[Ranks]:
        narrowed = copy.copy(self)
        narrowed.members = self.replica
        narrowed.replicas = [self.replica]
        with narrowed.together():
            yield narrowed


ALONE = Ranks()
_current = ContextVar("ranks", default=ALONE)


def current_ranks() -> Ranks:
    """Returns the ranks of the running call, or `ALONE`."""
    return _current.get()


def add_up(tensor: Tensor, group: ProcessGroup) -> None:
    """Replaces a contiguous tensor by its sum over the ranks of the group."""
    dist.all_reduce(tensor, group=group)


def gather_into(output: Tensor, tensor: Tensor, group: ProcessGroup) -> None:
    """Fills a contiguous `output` with the tensor of each rank of the group, one after another."""
    dist.all_gather(list(output.view(group.size(), -1)), tensor.reshape(-1), group=group)
