"""Decides which dtypes a call computes in.

In bfloat16 or float16, rounding is as large as most effects. So by default a half-precision model
runs in *mixed* precision: its weights stay as they are stored, and every activation is float32.
*Full* precision is the model's own dtype. Despite its name, it is the coarser of the two on such a
model, and it is the default only for float32 and float64 models.

Mixed precision would lose the speed of half-precision products, so a long sweep uses the
*difference form*. Each linear layer multiplies only a variant's difference from the baseline:

    y = y_baseline + half(x - x_baseline) @ W_half

Rounding then scales with the effect, and not with the activations. Afterwards the sweep is checked
against float32 on a sample, and variants that erred too much are run again (`rounding_check.py`).

Two things may surprise. The difference form is used only where it is the quicker, so `"mixed"`
gives other last bits on other hardware. And `"auto"` follows a checkpoint that was begun in full
precision, so that one result never mixes the two.

`CAUSAL_HALF_PRODUCTS=0` turns the difference form off. Any other value turns it on, however short
the sweep and whether or not it is quicker.

A *sweep* compares many edited runs, its *variants*, with one *baseline* run. A model is *borrowed*
while a call has it locked and in eval mode.
"""

from __future__ import annotations

import json
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from causal.hooks.architecture.hook_points import Architecture
from causal.hooks.lowlevel.float32 import HALVES
from causal.hooks.lowlevel.products import cpu_has_bfloat16, splits_rows
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.precision import Precision as Precision
from causal.hooks.runtime.precision import precision_for
from causal.support.errors import attempt, warn
from causal.support.ranks import current_ranks
from causal.support.storage import PathLike

# On fewer rows, measuring the difference form's rounding costs more than the form saves.
_FEWEST_ROWS = 2000


@dataclass(frozen=True)
class PrecisionPolicy:
    """The dtypes that one call computes in.

    Attributes:
        name: `"full"` is the model's own dtype, and `"mixed"` is as in float32.
        half: The dtype in which sweeps multiply their variants' differences, if they do.
        model_is_half: Whether the model's weights are in half precision.
        autocast: The dtype of the caller's `torch.autocast`, if that is on.
    """

    name: Literal["full", "mixed"]
    half: torch.dtype | None
    model_is_half: bool
    autocast: torch.dtype | None

    @property
    def in_half(self) -> bool:
        """Whether the activations themselves are in half precision."""
        return self.name == "full" and self.model_is_half

    def may_round(self, checkpoint: PathLike | None) -> bool:
        """Whether a sweep's products may be in half precision, here or where it was begun."""
        # The machine that began the checkpoint may have used the difference form.
        may_be_resumed = self.name == "mixed" and checkpoint is not None
        return self.in_half or self.half is not None or may_be_resumed

    def autocasting(self, device: torch.device) -> AbstractContextManager[object]:
        """Turns the caller's autocast on in a worker, as torch keeps it for each thread."""
        return torch.autocast(device.type, self.autocast) if self.autocast else nullcontext()


def choose_precision(
    hooked: HookedModel, asked: Precision, checkpoint: PathLike | None
) -> PrecisionPolicy:
    """Settles what `precision=` means on this model. Call it while the model is borrowed."""
    name = _full_or_mixed(hooked, asked, checkpoint)
    half = half_for_products(hooked) if name == "mixed" else None
    device = hooked.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return PrecisionPolicy(name, half, hooked.hf.dtype in HALVES, autocast)


def _full_or_mixed(
    hooked: HookedModel, asked: Precision, checkpoint: PathLike | None
) -> Literal["full", "mixed"]:
    """Returns the model's precision, unless `"auto"` has to follow a checkpoint's."""
    if precision_for(hooked, asked) == "full":
        return "full"
    if asked != "auto" or checkpoint is None:
        return "mixed"
    # Only the first rank need see the folder.
    if current_ranks().on_first(lambda: _was_begun_in_full(checkpoint)):
        dtype = str(hooked.hf.dtype).removeprefix("torch.")
        warn(
            f"The checkpoint {checkpoint} was computed in {dtype}, so "
            "this call goes on in that. Give another folder for effects as in float32."
        )
        return "full"
    return "mixed"


def _was_begun_in_full(checkpoint: PathLike) -> bool:
    """Whether the folder holds work in full precision, whose manifest names no precision."""
    folder = Path(checkpoint).expanduser()
    # A method with several stages keeps each in a subfolder.
    patterns = ("checkpoint.json", "*/checkpoint.json", "*/*/checkpoint.json")
    manifests = (path for pattern in patterns for path in folder.glob(pattern))
    texts = (path.read_bytes() for path in manifests)
    # A manifest that was torn while it was written may have lost its precision, and tells nothing.
    return any(b'"precision"' not in text and _is_json(text) for text in texts)


def _is_json(text: bytes) -> bool:
    return not isinstance(attempt(lambda: json.loads(text)), ValueError)


def difference_form_pays(rows: float) -> bool:
    """Whether the difference form saves time on a sweep that changes so many token rows."""
    return rows >= _FEWEST_ROWS or "CAUSAL_HALF_PRODUCTS" in os.environ


def half_for_products(hooked: HookedModel) -> torch.dtype | None:
    """Returns the dtype of the difference form, or `None` if all products are to be exact."""
    device = hooked.device
    half = _best_half_dtype(hooked)
    # A GPU that `splits_rows` multiplies a difference as the sum of two half-precision parts,
    # which rounds about as little as float32 does.
    if _makes_choices(hooked.arch) and not splits_rows(device, half):
        return None
    if (forced := os.environ.get("CAUSAL_HALF_PRODUCTS")) is not None:
        return None if forced == "0" else half
    # Unless it is forced, the form is used only on hardware where it is the quicker.
    if device.type != "cpu":
        return half if splits_rows(device, half) else None
    if hooked.hf.dtype in HALVES:
        is_quicker = cpu_has_bfloat16()
    else:
        # With vector instructions alone, a float32 model's packed and fused layers are as quick.
        is_quicker = torch.cpu._is_amx_tile_supported()
    return half if is_quicker and half == torch.bfloat16 else None


def _best_half_dtype(hooked: HookedModel) -> torch.dtype:
    """Returns the model's dtype if that is half precision, or else one that the device has."""
    dtype: torch.dtype = hooked.hf.dtype
    if dtype in HALVES:
        return dtype
    if hooked.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def _makes_choices(arch: Architecture) -> bool:
    """Whether the model routes tokens to experts, or selects keys.

    The slightest rounding can change such a choice, and so move an effect far.
    """
    points = (*arch.locations, *arch.missing)
    # A router that could not be hooked is `missing`. It is `absent` too only if there is none.
    has_router = any(point.kind == "router" and point not in arch.absent for point in points)
    return arch.selects_keys or has_router
