"""The first check of a model: is it repeatable, and may its attention go through our function?

It comes before the architecture is traced, since what the trace finds depends on that answer.

A *capability* is a fact about the model that later calls rely on. To `route` attention is to send
it through our function, where it can be hooked. A `Comparison` holds the untouched model's logits
on a made-up sequence, and a *widened* one holds those of a half-precision model run in float32.

`hooked.dtype` is the dtype that the model now computes in, and `HALVES` are float16 and bfloat16.
`attempt` returns the error that a function raises, in place of its result.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.lowlevel.attention import route
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.float32 import HALVES, can_widen, in_float32
from causal.hooks.lowlevel.torch_precision import confirm_float32, without_autocast
from causal.hooks.runtime.checks.comparison import (
    Comparison,
    probe_length_at_load,
    repeat_in_float32,
)
from causal.hooks.runtime.checks.modules import confirm_kernels, inner_step
from causal.hooks.runtime.forward import ForwardRunner
from causal.support.errors import CausalError
from causal.support.ranks import attempt_together

# A setting with such a name may be a length past which attention works in another way.
_WINDOW_NAME = re.compile("window|top_?k|chunk|block_size|floor|local_|budget")
# In float32, sums in a varying order move the logits by less than this share.
_ORDER_OF_SUMS = 1e-4


def compare_backends(hooked: ForwardRunner) -> Comparison:
    """Sets the capabilities `windows`, `length`, `inner_step`, `tolerance` and `routes`.

    Returns the comparison for later checks to reuse, in float32 if the model can run so. If the
    logits are not finite, `tolerance` is left at 0.
    """
    hf = hooked.hf
    capabilities = hooked.capabilities
    # This refuses a device that rounds float32 products to fewer bits.
    confirm_float32(weight.device for weight in hf.parameters())
    capabilities.windows = tuple(sorted(set(_window_sizes(hf.config.to_dict()))))
    # This length is past twice every small window, so that the trials cover what happens there.
    length = probe_length_at_load(hooked)
    seq = hooked.probe_sequence(length)
    # `capabilities.length` is the longest prompt tried. If the model reads an image or a sound, its
    # `medium`, the patches cannot be counted before the model has been traced.
    capabilities.length = length if hooked.encoder.medium else seq.lengths[0]
    with without_autocast(hooked.device), Changes() as changes:
        comparison = Comparison(hooked, seq)
        if _has_overflowed(comparison.expected):
            return comparison
        _confirm_repeatable(comparison)
        # This refuses a fused kernel that differs from the PyTorch code that we run in its place.
        confirm_kernels(hooked)
        # A module may round to fewer bits inside, which only shows in float32 or better.
        # `inner_step` is the coarsest relative step to which any does, or 0.
        if hf.dtype not in HALVES:
            capabilities.inner_step = inner_step(hooked)
        capabilities.tolerance = comparison.measure_slack()  # Rounding explains this much.
        # Attention stays routed only if our forward pass then gives the untouched model's logits.
        route(changes, list(hf.modules()))
        capabilities.routes = comparison.agrees(comparison.hooked_logits)
        if not capabilities.routes:
            changes.close()  # The model gets its own attention back for the rest of the check.
        # Half precision's rounding could hide a fault, so such a model is tried in float32 too.
        widened = repeat_in_float32(comparison)
        if widened is None:
            return comparison
        with in_float32(hf):
            capabilities.routes = capabilities.routes and widened.agrees(widened.hooked_logits)
    return widened


def _has_overflowed(logits: torch.Tensor) -> bool:
    """Returns whether a logit is NaN or huge. Minus infinity only forbids an output."""
    return not logits.nan_to_num(nan=torch.inf, neginf=0).abs().lt(1e38).all()


def _confirm_repeatable(comparison: Comparison) -> None:
    """Refuses a model that gives other logits when it is run again."""
    hooked = comparison.hooked
    error = relative_error(comparison.untouched_logits(), comparison.expected)
    if error > 8 * torch.finfo(hooked.dtype).eps + _ORDER_OF_SUMS:
        raise CausalError(
            f"{type(hooked.hf).__name__} gives other logits each time that it runs, even without "
            "dropout, so noise would pass for effects. Fix its seed in its config, if it has one."
        )
    # Sums in a varying order explain this much in half precision, but not in float32.
    if error > _ORDER_OF_SUMS and hooked.dtype in HALVES and can_widen(hooked.hf):
        with in_float32(hooked.hf):
            widened = attempt_together(lambda: Comparison(hooked, comparison.seq))
            if isinstance(widened, Comparison):
                _confirm_repeatable(widened)


def _window_sizes(config: dict[str, object]) -> Iterator[int]:
    """Yields the numbers in a language model's config that may be windows, going by their names."""
    for name, value in config.items():
        if isinstance(value, dict):
            if "vision" not in name and "audio" not in name:
                yield from _window_sizes(value)
        elif "experts" in str(name):  # A count of experts is no length, though it may be "local".
            continue
        elif _WINDOW_NAME.search(str(name)) and type(value) is int and value > 1:
            yield value
