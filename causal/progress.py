"""The progress bar that all long work shows."""

from typing import Any


def progress_bar(
    total: int, progress: bool | None, label: str = "", unit: str = "run", done: int = 0
) -> Any:
    """By default it appears only once the work has taken two seconds."""
    from tqdm.auto import tqdm

    shown = {"delay": 0 if progress else 2, "leave": bool(progress)}
    # Left unset, tqdm's own TQDM_DISABLE applies.
    shown |= {"disable": True} if progress is False else {}
    return tqdm(total=total, initial=done, desc=label, unit=unit, smoothing=0.05, **shown)
