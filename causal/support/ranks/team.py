"""`Ranks`: which processes share a model, and how they agree."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import ClassVar, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

from causal.support.errors import attempt, warning_once
from causal.support.ranks.ledger import LEDGER
from causal.support.ranks.world import World, deferring_interrupts

T = TypeVar("T")


class Ranks:
    """The processes that run one model together. All of them must make it at the same point.

    A method that communicates must be called by all `members`. For one process, none does.

    Args:
        replica: The ranks that hold the same copy of the model as this one, itself included.
            Without it, this process is alone.

    Attributes:
        members: The ranks that agree: those of the whole job, or of one replica.
        replicas: The ranks of each replica among the members.
    """

    # This is `None` until the process has loaded a model together with others.
    world: ClassVar[World | None] = None

    def __init__(self, replica: Sequence[int] | None = None) -> None:
        self.rank = 0
        self.members: tuple[int, ...] = (0,)
        self.replica = tuple(sorted(replica or (0,)))
        self.replicas = [self.replica]
        if replica is None:
            return
        if Ranks.world is None or Ranks.world.default_group is not dist.group.WORLD:
            if Ranks.world is not None:
                Ranks.world.watcher.stop()
            Ranks.world = World()
        self.rank = self._world.rank
        self.members = self._world.members
        self.replicas = sorted(set(self._meet("causal.load", self.replica)))
        self._world.make_groups(self.replicas)

    @property
    def _world(self) -> World:
        assert Ranks.world is not None
        return Ranks.world

    @property
    def is_alone(self) -> bool:
        """Whether there is no other rank to agree with."""
        return len(self.members) == 1

    @property
    def n_replicas(self) -> int:
        return len(self.replicas)

    @property
    def replica_index(self) -> int:
        return self.replicas.index(self.replica)

    @property
    def is_first(self) -> bool:
        """Whether this rank is the first of the members."""
        return self.rank == self.members[0]

    @property
    def writes(self) -> bool:
        """Whether this is the one rank of the job that writes files and shows progress."""
        return self.rank == 0

    # Agreeing on a value

    def gather(self, value: T) -> list[T]:
        """Returns the value of each member, in their order. It must be possible to pickle it."""
        self.check()
        if self.is_alone:
            return [value]
        if not LEDGER.blocks:
            return self._meet("an agreement outside a call", value)
        return self._world.agree(value, self.members, "an agreement inside a call", self.replica)

    def gather_from_replicas(self, value: T) -> list[T]:
        """Returns each replica's value. Its ranks all have the same one, so the first sends it."""
        values = self.gather(value if self.rank == self.replica[0] else None)
        return [cast("T", values[self.members.index(replica[0])]) for replica in self.replicas]

    def first(self, value: T) -> T:
        """Returns the first member's value."""
        return cast("T", self.gather(value if self.is_first else None)[0])

    def least(self, value: int) -> int:
        return min(self.gather(value))

    def on_first(self, function: Callable[[], T]) -> T:
        """Calls the function on the first member alone. All get its result, or raise its error."""
        if self.is_alone:
            return function()
        with self.together():
            result = self._narrowed((self.rank,)).run_together(function) if self.is_first else None
            return cast("T", self.first(result))

    def witness(self, name: str, values: Tensor) -> None:
        """Has the next agreement refuse if the ranks of a replica got different values."""
        if len(self.replica) > 1:
            self._world.witness(name, values)

    def check(self) -> None:
        """Raises if another rank has failed, or a Ctrl-C has come. It does not communicate.

        Numbers that were fetched before a check that passes owe nothing to a dummy.
        """
        if self is not ALONE:
            LEDGER.check()

    # Leaving a block together

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes these the current ranks, in a block that all of them leave in the same way.

        If any raises, all raise that error. The block ends with an agreement, and the outermost
        also begins with one. A generator must not yield from inside it.
        """
        enclosing = enclosing_ranks()
        if self.is_alone:
            with self._as_current():
                yield
        elif enclosing is None:
            with self.call("a step that all ranks take", None):
                yield
        else:
            # Inside a block of one replica, the other replicas are busy with something else.
            ranks = min(self, enclosing, key=lambda ranks: len(ranks.members))
            with ranks._as_current(), ranks._block():
                yield

    def run_together(self, run: Callable[[], T]) -> T:
        """Calls the function inside `together`."""
        with self.together():
            return run()

    @contextmanager
    def call(
        self, name: str, value: T, forget: Callable[[], None] = lambda: None
    ) -> Iterator[list[T]]:
        """Is an outermost `together`, whose first agreement gathers a value from each member.

        It refuses on every rank unless all give the same name. `forget` is called when a failure
        may have left the ranks with different caches.
        """
        with self._world.turn, deferring_interrupts():
            values = self._meet(name, value)
            gather_warnings = self.gather if self.n_replicas > 1 else None
            self._world.forget = forget
            try:
                with self._as_current(), self._block(), warning_once(self.writes, gather_warnings):
                    yield values
            finally:
                self._world.forget = lambda: None

    @contextmanager
    def within_replica(self) -> Iterator[Ranks]:
        """Is a `together` of this rank's replica alone, and gives those ranks."""
        narrowed = self.of_replica()
        with narrowed.together():
            yield narrowed

    def of_replica(self) -> Ranks:
        """Returns the ranks of this replica, which then agree without the others."""
        return self if self.n_replicas == 1 else self._narrowed(self.replica)

    def _narrowed(self, members: tuple[int, ...]) -> Ranks:
        narrowed = copy.copy(self)
        narrowed.members = narrowed.replica = members
        narrowed.replicas = [members]
        return narrowed

    def _meet(self, name: str, value: T) -> list[T]:
        """Gathers a value from members that may be far behind, or may never come."""
        self._world.watcher.waiting_in = (name, time.monotonic())
        try:
            return self._world.agree(value, self.members, name, self.replica)
        finally:
            self._world.watcher.waiting_in = None

    def _block(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_alone else self._world.block(self.members, self.replica)

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        token = _open.set((*_open.get(), self))
        try:
            yield
        finally:
            _open.reset(token)


ALONE = Ranks()
# These are the ranks of each open `together` of this thread, outermost first.
_open: ContextVar[tuple[Ranks, ...]] = ContextVar("ranks", default=(ALONE,))


def current_ranks() -> Ranks:
    """Returns the ranks of the running call, or `ALONE` if this process makes it by itself."""
    return _open.get()[-1]


def enclosing_ranks() -> Ranks | None:
    """Returns the ranks of the innermost open block of a distributed call, if there is one."""
    return next((ranks for ranks in reversed(_open.get()) if ranks is not ALONE), None)


def attempt_together(run: Callable[[], T]) -> T | Exception:
    """Works as `attempt` does for code that runs the model: one rank's error is its replica's."""
    return attempt(lambda: current_ranks().of_replica().run_together(run))


def agreed(verdict: T) -> T:
    """Returns the verdict of the replica's first rank, as a GPU may round another's differently."""
    return current_ranks().of_replica().first(verdict)
