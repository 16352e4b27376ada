"""The progress bar that all long work shows."""

from typing import Any


def progress_bar(total: int, progress: bool | None, label: str = "", unit: str = "run") -> Any:
    """By default it appears only once the work has taken two seconds."""
    from tqdm.auto import tqdm

    delay = 2 if progress is None else 0
    return tqdm(
        total=total, desc=label, unit=unit, disable=progress is False, delay=delay, leave=bool(progress),
        smoothing=0.05,
    )  # fmt: skip
