"""Whether a model computes in its own dtype, or as in float32."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Literal, TypeAlias, get_args

import torch

from causal.errors import CausalError, check_choice
from causal.hooks.lowlevel.float32 import HALVES, in_float32
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.model_checks import rounding_in_float32
from causal.interrupts import guarded

Precision: TypeAlias = Literal["auto", "full", "mixed"]


def precision_for(hooked: HookedModel, asked: Precision) -> Literal["full", "mixed"]:
    """Call it while the model is borrowed."""
    check_choice("precision", asked, get_args(Precision))
    if asked == "full" or (asked == "auto" and hooked.hf.dtype not in HALVES):
        return "full"
    if reason := _obstacle(hooked):
        if asked == "mixed":
            raise CausalError(f"precision='mixed' cannot be used, as {reason}. Drop precision=.")
        return "full"
    return "mixed"


@guarded
def computing_in(hooked: HookedModel, asked: Precision) -> Iterator[str]:
    """Borrows the model for work with no baseline to differ from. Gives the precision used."""
    with hooked.borrowed():
        used = precision_for(hooked, asked)
        widens = used == "mixed" and hooked.hf.dtype in HALVES
        with in_float32(hooked.hf) if widens else nullcontext():
            yield used


def _obstacle(hooked: HookedModel) -> str | None:
    if torch.is_autocast_enabled(hooked.device.type):
        return "autocast is on"
    if hooked.hf.dtype == torch.float64:
        return "the model is in float64"
    if hooked.hf.dtype in HALVES and rounding_in_float32(hooked) is None:
        return "the model is offloaded, or has kernels that do not run in float32"
    return None
