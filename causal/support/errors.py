"""The library's exception and warning, and checks of arguments."""

import difflib
import inspect
import itertools
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_MOST_OPTIONS_LISTED = 30
# Only torch's allocators for CUDA and XPU have an exception for running out of memory.
_NO_MEMORY = re.compile(
    "out.of.(device.|host.)?memory"  # The drivers of CUDA, MPS and XPU.
    "|_STATUS_ALLOC_FAILED|_ALLOCATION_FAILED"  # cuBLAS, cuDNN and their like.
    "|invalid buffer size|insufficient memory"  # MPS.
    "|can't allocate memory|cannot allocate memory|bad_alloc"  # Linux and macOS.
    "|not enough memory|bad allocation|paging file is too small",  # Windows.
    re.IGNORECASE,
)


class CausalError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


class OutOfMemoryError(CausalError, torch.OutOfMemoryError):
    """Even the smallest batch did not fit. Code that catches torch's error catches this one."""


class CausalWarning(UserWarning):
    """The call went on, but its result may not mean what was intended."""


@dataclass
class _Warned:
    """The messages of the warnings in a `warning_once` block, and whether this rank shows them."""

    shows: bool
    messages: list[str] = field(default_factory=list)


_warned: ContextVar[_Warned | None] = ContextVar("warned", default=None)


def warn(message: str) -> None:
    """Warns at the user's line, however deep the call is."""
    # The user's line is the one that called the outermost of the library's frames.
    user_level = 2
    for level, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe()), 1):
        if frame.f_code.co_filename.startswith(_PACKAGE):
            user_level = level + 1
    warned = _warned.get()
    if warned is not None:
        warned.messages.append(message)
    # A warning that is recorded is not shown, but a filter can still turn it into an error.
    is_shown = warned is None or warned.shows
    with nullcontext() if is_shown else warnings.catch_warnings(record=True):
        warnings.warn(message, CausalWarning, stacklevel=user_level)


@contextmanager
def warning_once(
    shows: bool, gather: Callable[[list[str]], list[list[str]]] | None = None
) -> Iterator[None]:
    """Makes one process of a distributed job show the warnings that all give inside the block.

    Args:
        shows: Whether this process is that one.
        gather: Returns every process's list of messages, given this one's. It is needed if they
            run different examples, which may call for different warnings.
    """
    warned = _Warned(shows)
    token = _warned.set(warned)
    try:
        yield
        by_process = [] if gather is None else gather(list(warned.messages))
        for message in itertools.chain(*by_process):
            if message not in warned.messages:
                warn(message)
    finally:
        _warned.reset(token)


def unknown(what: str, value: object, options: Iterable[object]) -> CausalError:
    """Returns the error for a value that is not among `options`, with the closest one suggested."""
    options = list(options)
    closest = difflib.get_close_matches(str(value), [str(option) for option in options], n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    listing = ", ".join(map(repr, options[:_MOST_OPTIONS_LISTED]))
    if len(options) > _MOST_OPTIONS_LISTED:
        listing += ", ..."
    return CausalError(f"Unknown {what} {value!r}.{hint} Choose from: {listing or '(none)'}.")


def check_choice(what: str, value: object, options: Iterable[object]) -> None:
    """Raises unless `value` is among `options`. The error calls the argument `what`."""
    options = list(options)
    if value not in options:
        raise unknown(what, value, options)


def check_count(what: str, value: int, least: int = 1) -> None:
    """Raises unless `value` is an integer, of Python or numpy, that is at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise CausalError(f"{what} must be a whole number of at least {least}, not {value!r}.")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that memory ran out, on any device."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError | OSError) and bool(_NO_MEMORY.search(str(error)))


def attempt(run: Callable[[], T]) -> T | Exception:
    """Returns what `run` returns, or the error that it raises, unless memory ran out.

    It is for trying a model's code in a new way, where any error only rules that way out.
    """
    try:
        return run()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return error
