"""How one rank's error becomes the error of all."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from causal.support.errors import CausalError, OutOfMemoryError, attempt, is_out_of_memory


class PeerFailed(BaseException):
    """Takes this rank to the end of a block in which another rank has failed.

    It is no `Exception`, so that code which tries something and goes on cannot swallow it.
    """


def named(ranks: Iterable[int]) -> str:
    """Returns text such as `"rank 1"` or `"ranks 1, 3"`."""
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Failure:
    """A rank's error, in a form that can be sent to the others.

    Attributes:
        pickled: The error itself, or nothing if it cannot be pickled.
        may_be_effect: Whether the rank knew of another's failure already. Its own error may then
            come from computing with a dummy.
    """

    rank: int
    summary: str
    traceback: str
    pickled: bytes
    is_out_of_memory: bool
    is_interrupt: bool
    may_be_effect: bool

    @classmethod
    def of(cls, error: BaseException, rank: int, knew_of_another: bool) -> Failure:
        pickled = attempt(lambda: pickle.dumps(error))
        is_interrupt = isinstance(error, KeyboardInterrupt)
        return cls(
            rank=rank,
            summary=summary_of(error),
            traceback="".join(traceback.format_exception(error)),
            pickled=pickled if isinstance(pickled, bytes) else b"",
            is_out_of_memory=is_out_of_memory(error),
            is_interrupt=is_interrupt,
            may_be_effect=knew_of_another and not is_interrupt,
        )

    def copy_of_error(self) -> BaseException:
        """Returns the error for another rank to raise, with a note of where it came from."""
        error: BaseException = attempt(lambda: pickle.loads(self.pickled))
        if summary_of(error) != self.summary:  # Not every error survives pickling.
            error = (OutOfMemoryError if self.is_out_of_memory else CausalError)(self.summary)
        error.add_note(f"It was raised on rank {self.rank}:\n{self.traceback}")
        return error


def agreed_error(failures: Sequence[Failure], own: BaseException) -> BaseException:
    """Returns the error that all ranks raise, which is this rank's own if that is the same.

    An interrupt comes first. Running out of memory comes last, as a retry would hide the others.
    """
    cause = min(failures, key=lambda f: (f.may_be_effect, not f.is_interrupt, f.is_out_of_memory))
    return own if summary_of(own) == cause.summary else cause.copy_of_error()
