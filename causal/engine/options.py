"""The arguments that every sweep takes for big jobs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, ParamSpec, TypedDict, TypeVar

from causal.engine.budget import readable
from causal.results.storage import PathLike

P = ParamSpec("P")
R = TypeVar("R")


class Resources(TypedDict, total=False):
    """Attributes:
    memory: The most that batches and cached runs may take, in bytes or as `"2GB"`. By default
        half of what is free.
    checkpoint: A folder that keeps finished work, from which the same call resumes.
    executor: A Dask client or a `concurrent.futures.Executor` to run chunks of examples on.
    dry_run: Return an `Estimate` in place of the result.
    """

    memory: int | str | None
    checkpoint: PathLike | None
    executor: Any
    dry_run: bool


def stage(resources: Resources, name: str) -> Resources:
    """For one of several sweeps in a method. Each keeps its work in its own subfolder."""
    folder = resources.get("checkpoint")
    return resources if folder is None else resources | {"checkpoint": Path(folder, name)}


@dataclass(frozen=True)
class Estimate:
    """What `dry_run=True` returns.

    Attributes:
        variants: Edited runs for each example.
        memory: The expected peak beyond the model, in bytes, with the result.
        result: The size of the result, in bytes.
        seconds: The expected time in one process, scaled up from a timed sample.
    """

    variants: int
    examples: int
    memory: int
    result: int
    seconds: float
    engine: str

    def __repr__(self) -> str:
        time = (
            f"{self.seconds:.1f} s" if self.seconds < 60 else timedelta(seconds=int(self.seconds))
        )
        return (
            f"{self.variants:,} variants x {self.examples:,} examples on the {self.engine} engine: "
            f"about {time}, and {readable(self.memory)} of memory beyond the model "
            f"(the result is {readable(self.result)})"
        )


class Estimated(Exception):
    """Ends a method at the point where its real work would start."""


def may_dry_run(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return method(*args, **kwargs)
        except Estimated as stop:
            return stop.args[0]

    return call
