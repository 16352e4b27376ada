"""The progress bar that all long work shows.

A method opens `counting_batches`, and the batch loop, however far below, calls `report`. A context
variable connects the two, so that no function between them has to pass the bar on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from causal.support.ranks import current_ranks

if TYPE_CHECKING:
    from tqdm.auto import tqdm

# This holds the tqdm bar of the innermost `counting_batches`.
_current_bar: ContextVar[Any] = ContextVar("counter", default=None)
_SECONDS_BEFORE_SHOWING = 2


def progress_bar(
    total: int | None, progress: bool | None, label: str = "", unit: str = "run", done: int = 0
) -> tqdm:
    """Returns a tqdm bar that starts at `done` of `total`.

    With `progress=True` it shows at once and stays, and with `False` it never shows. By default it
    appears only once the work has taken two seconds. Of several ranks, only the first shows it.
    """
    from tqdm.auto import tqdm

    options = {"delay": 0 if progress else _SECONDS_BEFORE_SHOWING, "leave": bool(progress)}
    # Otherwise `disable` stays unset, so that TQDM_DISABLE applies.
    if progress is False or not current_ranks().writes:
        options["disable"] = True
    return tqdm(total=total, initial=done, desc=label, unit=unit, smoothing=0.05, **options)


@contextmanager
def counting_batches(progress: bool | None, label: str, once: bool = True) -> Iterator[None]:
    """Shows a bar of the sequences that the batch loop runs inside the block.

    With `once`, the bar's total grows as work is announced. Otherwise the sequences are run an
    unknown number of times, and the bar has no total.
    """
    with progress_bar(0 if once else None, progress, label, "sequence") as bar:
        token = _current_bar.set(bar)
        try:
            yield
        finally:
            _current_bar.reset(token)


def report(done: int = 0, coming: int = 0) -> None:
    """Adds `done` sequences to the bar of any `counting_batches`, and `coming` to its total.

    With neither, it still refreshes the elapsed time.
    """
    bar = _current_bar.get()
    if bar is not None:
        bar.miniters = 0  # Otherwise tqdm skips redraws until enough has been done.
        if bar.total is not None:
            bar.total += coming
        bar.update(done)
