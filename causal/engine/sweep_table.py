"""A sweep's values as they come in, and the warnings that only they can prompt."""

from typing import Any

import numpy as np

from causal import statistics
from causal.engine.checkpoints.folder import Record
from causal.engine.variants import Measured, Sweep
from causal.errors import warn


class SweepTable:
    def __init__(self, variants: int, examples: int) -> None:
        self.edited = np.full((variants, examples), np.nan)
        self.unedited = {
            name: np.full(examples, np.nan) for name in ("baseline", "source", "noise")
        }
        self.faulty, self.fast, self.runners = np.zeros(examples, bool), True, set[str]()

    def fill(self, record: Record) -> None:
        examples, values, present = record["examples"], record["values"], record["present"]
        self.edited[np.ix_(record["variants"], examples)] = np.where(present, values, np.nan)
        for name, column in self.unedited.items():
            column[examples] = record[name]
        self.faulty[examples] |= (present & ~np.isfinite(values)).any(0)
        self.faulty[examples] |= ~np.isfinite(record["baseline"])
        self.fast &= bool(record["fast"])
        self.runners.add(str(record.get("runner", "unrecorded")))

    def warn_if_flat(self) -> None:
        """For the causes that the sites alone do not show."""
        baseline = self.unedited["baseline"]
        moved = abs(self.edited - baseline) > 1e-6 * abs(baseline)
        if np.isfinite(self.edited).any() and not moved.any() and not self.faulty.any():
            warn(
                "No edit had any effect on the metric, beyond rounding. The site may hold those "
                "values already, lie outside an attention window, or be unread by the metric."
            )

    def measured(self, sweep: Sweep, info: dict[str, Any]) -> Measured:
        baseline, source, noise = self.unedited.values()
        info = info | {"engine": "fast" if self.fast else "plain"}
        info["runner"] = ", ".join(sorted(self.runners))
        if self.faulty.any():
            warn(
                f"{info['metric']} is not finite for {self.faulty.sum()} of the examples, first "
                f"for example {self.faulty.argmax()}, and means leave NaN out. Check the edit's "
                "size and the metric; in float16, load the model in bfloat16 or float32."
            )
        elif not np.isnan(noise).any() and self.edited.size:
            info["noise"] = level = float(np.sqrt(np.mean(noise**2)))
            largest = np.nan_to_num(abs(statistics.mean(self.edited - baseline))).max()
            if largest < level:
                warn(
                    f"The largest mean effect, {largest:.2g}, is below the rounding noise of "
                    f"{info['dtype']}, about {level:.2g}. Use precision='mixed', or load the "
                    "model in float32."
                )
        return Measured(self.edited, baseline, None if sweep.source is None else source, info)
