"""A job's values as they come in, from this process, a checkpoint or workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from causal.data.lines import Ints, Line
from causal.engine.checkpoint import Record
from causal.engine.jobs import Job, Measured
from causal.engine.work import Task
from causal.errors import warn
from causal.results import statistics


class Table:
    def __init__(self, variants: int, examples: int) -> None:
        self.edited = np.full((variants, examples), np.nan)
        self.done, self.begun = np.zeros(self.edited.shape, bool), np.zeros(examples, bool)
        self.unedited = {
            name: np.full(examples, np.nan) for name in ("baseline", "source", "noise")
        }
        self.faulty, self.fast, self.runners = np.zeros(examples, bool), True, set[str]()

    @property
    def size(self) -> int:
        return self.done.size + self.begun.size

    @property
    def filled(self) -> int:
        return int(self.done.sum() + self.begun.sum())

    def fill(self, record: Record) -> int:
        """Returns how many runs were new."""
        examples, values, present = record["examples"], record["values"], record["present"]
        cells = np.ix_(record["variants"], examples)
        new = int((~self.done[cells]).sum() + (~self.begun[examples]).sum())
        self.edited[cells] = np.where(present, values, np.nan)
        self.done[cells] = self.begun[examples] = True
        for name, column in self.unedited.items():
            column[examples] = record[name]
        self.faulty[examples] |= (present & ~np.isfinite(values)).any(0)
        self.faulty[examples] |= ~np.isfinite(record["baseline"])
        self.fast &= bool(record["fast"])
        self.runners.add(str(record.get("runner", "unrecorded")))
        return new

    def tasks(self, job: int, lines: Sequence[Line], among: Ints | None = None) -> list[Task]:
        """What is left. Examples that lack the same variants share a task."""
        among = np.arange(len(self.done)) if among is None else among
        tasks: dict[bytes, tuple[list[Line], Ints]] = {}
        for line in lines:
            left = ~self.done[among, line.example]
            if left.any() or not self.begun[line.example]:
                tasks.setdefault(np.packbits(left).tobytes(), ([], among[left]))[0].append(line)
        return [Task(job, own, variants) for own, variants in tasks.values()]

    def warn_if_flat(self) -> None:
        """For the causes that the sites alone do not show."""
        baseline = self.unedited["baseline"]
        moved = abs(self.edited - baseline) > 1e-6 * abs(baseline)
        if np.isfinite(self.edited).any() and not moved.any() and not self.faulty.any():
            warn(
                "No edit had any effect on the metric, beyond rounding. The site may hold those "
                "values already, lie outside an attention window, or be unread by the metric."
            )

    def measured(self, job: Job, info: dict[str, Any]) -> Measured:
        baseline, source, noise = self.unedited.values()
        info = info | {"engine": "fast" if self.fast else "plain"}
        info["runner"] = ", ".join(sorted(self.runners))
        if self.faulty.any():
            warn(
                f"{info['metric']} is not finite for {self.faulty.sum()} of the examples, first "
                "for "
                f"example {self.faulty.argmax()}, and means leave NaN out. Check the edit's size "
                "and the metric; in float16, load the model in bfloat16 or float32."
            )
        elif not np.isnan(noise).any() and self.edited.size:
            info["noise"] = level = float(np.sqrt(np.mean(noise**2)))
            largest = np.nan_to_num(abs(statistics.mean(self.edited - baseline))).max()
            if largest < level:
                warn(
                    f"The largest mean effect, {largest:.2g}, is below the rounding noise of "
                    f"{info['dtype']}, about {level:.2g}. Load the model with dtype=torch.float32."
                )
        return Measured(self.edited, baseline, None if job.source is None else source, info)
