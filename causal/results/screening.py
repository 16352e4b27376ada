"""What `screen` returns."""

from typing import Self

import numpy as np
import xarray as xr

from causal.data.sequences import Ints
from causal.errors import CausalError, check_count, warn
from causal.results.effects import Effects


class Screen(Effects, kind="screen"):
    """Effects that are exact in some cells and estimates in the rest.

    `top` lists only the former.
    """

    _later_names = "exact estimate score"

    @property
    def exact(self) -> xr.DataArray:
        """True for the cells that were really patched."""
        return self.dataset["exact"]

    @property
    def estimate(self) -> xr.DataArray:
        """The gradient's estimate of each cell's mean effect, exact cells included."""
        return self.dataset["estimate"]

    def _of_examples(self, rows: list[int]) -> Self:
        part = super()._of_examples(rows)
        # Only their means over all the examples were kept.
        means = {name: part.dataset[name] * np.nan for name in ("estimate", "score")}
        return part._with(part.dataset.assign(means))

    def mean(self, axis: str) -> Effects:
        raise CausalError("A mean would mix exact cells with estimates. Use patch for that.")

    def _ranked(self, k: int) -> Ints:
        check_count("k", k)
        exact = self.exact.to_numpy().ravel()
        order = super()._ranked(exact.size)
        if k > self.info["top"] and not exact[order].all():
            warn(
                f"Only the top {self.info['top']} were searched for; later rows may skip stronger "
                "cells."
            )
        return order[exact[order]][:k]

    def _shown_rows(self) -> int:
        return int(min(8, self.info["top"]))

    def _notes(self) -> list[str]:
        check, exact = self.info["check"], int(np.sum(self.exact.to_numpy()))
        note = f"{exact:,} of {self.exact.size:,} cells are exact, and the rest are estimates."
        if check["cells"]:
            note += (
                f" Of {check['cells']} others drawn at random, {check['missed']} belonged in the "
                f"top, and the worst estimate was off by {check['largest_error']:.2g}."
            )
        return [note, *super()._notes()]
