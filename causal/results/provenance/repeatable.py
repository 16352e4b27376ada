"""`Repeatable`: the methods by which a result is run again, or described for a paper.

A result's *record* is its `info`. `info["call"]` has the function and the arguments that made it,
and `info["derived"]` the *steps* taken since, such as a slice or a mean.
"""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import pandas as pd
from torch import nn

from causal.data.prompts import HasEncoder
from causal.hooks.lowlevel.torch_modes import restores_torch_modes
from causal.hooks.manager import HookManager
from causal.results.provenance.json_types import Info, Json
from causal.results.provenance.models import identity_of
from causal.results.provenance.paragraph import paragraph
from causal.results.provenance.rerun import Rerun
from causal.results.provenance.steps import COMBINATIONS, relative_to
from causal.support.errors import CausalError, warn

R = TypeVar("R", bound="Repeatable")
# Numbers count as the same within this share of the largest in their column.
_TOLERANCE = 1e-3
# This much more is allowed, for a column that is all zeros.
_ABSOLUTE_TOLERANCE = 1e-6


class Repeatable:
    """Anything whose `info` records the call that made it."""

    @property
    def _record(self) -> Info:
        """The result's `info`, which is empty for an object that has none."""
        return getattr(self, "info", {})

    @restores_torch_modes
    def rerun(
        self,
        model: HasEncoder | HookManager | nn.Module,
        *,
        any_model: bool = False,
        **arguments: object,
    ) -> Any:
        """Makes this result again from its record, and warns if the numbers then differ.

            causal.load_result("heads.nc").rerun(model)

        Args:
            model: A model with the recorded weights, dtype and adapter. Any other is refused.
            any_model: Repeat the call on a model that differs, such as a fine-tune.
            **arguments: The arguments that no file can hold, such as a function as `metric=`. Any
                other replaces the recorded argument of its name.

        Returns:
            What the call returned, after the same slices, means and other steps.
        """
        # Only a `Model` has an identity. Its class lies above this package, and cannot be imported.
        if not isinstance(model, nn.Module | HookManager) and identity_of(model) is None:
            raise CausalError(f"rerun takes the model, from causal.load, and not {model!r:.60}.")
        repetition = Rerun(model, arguments, any_model)
        new_result = repetition.result(self._record)
        # `changed` lists the recorded arguments that the user replaced.
        should_agree = not repetition.model_differs and not repetition.changed
        if should_agree and isinstance(new_result, Repeatable):
            self._warn_if_different(new_result)
        return new_result

    def _warn_if_different(self, new_result: Repeatable) -> None:
        # This is how far rounding may move a number of a half-precision model.
        floor = self._record.get("noise_floor") or 0
        difference = _first_difference(self._numbers(), new_result._numbers(), floor)
        if difference:
            warn(
                f"The rerun does not give the recorded numbers: {difference}. Check any "
                "argument that you passed again and any open model.edit block, and compare the "
                "versions and the device in the two results' `info`. Training also depends on "
                "the batches that `memory` allows."
            )

    def methods(self) -> str:
        """Returns a paragraph for a paper: the model, data, intervention, metric and statistics."""
        return paragraph(self._record, self._statistics())

    def _statistics(self) -> list[str]:
        """Returns sentences on how the result's tables sum up the examples."""
        return []

    def _numbers(self) -> pd.DataFrame:
        """Returns the table that a rerun must give again."""
        raise NotImplementedError

    def _derive(self, result: R, method: str, /, *args: Json, **kwargs: Json) -> R:
        """Records in a new `result` that `getattr(self, method)(*args, **kwargs)` makes it.

        It returns `result`. Each argument is plain JSON, another result's `info`, or an object
        that `codec.encode` has turned into JSON. The step replaces any that the method took on its
        way.
        """
        # A step such as a subtraction takes a second result. If that came from the same call, only
        # the steps that it does not share with this result are stored.
        step_args = [relative_to(self._record, args[0])] if method in COMBINATIONS else list(args)
        steps = [*self._record.get("derived", ()), [method, step_args, kwargs]]
        vars(result)["info"] = result._record | {"derived": steps}
        return result


def _first_difference(recorded: pd.DataFrame, repeated: pd.DataFrame, floor: float) -> str | None:
    """Describes the first number in which two tables differ by more than rounding, if any does."""
    if len(recorded) != len(repeated):
        return f"its table has {len(repeated):,} rows, and the recorded one {len(recorded):,}"
    numeric_columns = recorded.select_dtypes(["number", "bool"]).columns
    for name in numeric_columns.intersection(repeated.columns):
        old = recorded[name].to_numpy(float, na_value=np.nan)
        new = repeated[name].to_numpy(float, na_value=np.nan)
        largest = abs(old[np.isfinite(old)]).max(initial=0)
        tolerance = floor + _TOLERANCE * largest + _ABSOLUTE_TOLERANCE
        is_close = np.isclose(new, old, rtol=0, atol=tolerance, equal_nan=True)
        if not is_close.all():
            row = np.argmin(is_close)
            return f"{name} is {new[row]:.4g} in row {row}, and was {old[row]:.4g}"
    return None
