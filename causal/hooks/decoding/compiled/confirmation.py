"""Finds or compiles a step for a batch, and confirms it on the live model before it is used.

A new step must give what the model's own code gives with an edit in every buffer, so that the graph
has lost none, and must keep to any sliding windows. New or kept, it must then repeat the batch's
first, eager step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.decoding.compiled.kept_steps import kept_steps
from causal.hooks.decoding.compiled.static_step import Past, StaticStep, StepShape
from causal.hooks.interventions.actions import Program
from causal.hooks.lowlevel.attention import route, routes
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.runtime.activation_hooks import ActivationHooks
from causal.hooks.runtime.checks.comparison import allowed_error
from causal.hooks.runtime.hooked_model import HookedModel
from causal.support.errors import is_out_of_memory

if TYPE_CHECKING:
    from transformers import CompileConfig

_DISAGREES = "the compiled step does not give the logits of the eager one"
_LONGEST_QUOTE = 200
# A cached value of this size moves the logits if it gets any attention.
_LOUD_VALUE = 100.0


class StepRequest(NamedTuple):
    """The step that a batch needs. `past` and `inputs` are those of the batch's first step."""

    shape: StepShape
    past: Past
    inputs: Mapping[str, Any]
    config: CompileConfig

    @property
    def settings(self) -> dict[str, object]:
        """The model's arguments other than tensors and the cache."""
        return {
            name: value
            for name, value in self.inputs.items()
            if isinstance(value, bool | int | None) and name != "attention_mask"
        }


def confirmed_step(
    hooked: HookedModel,
    hooks: ActivationHooks,
    request: StepRequest,
    repeats_first_step: Callable[[StaticStep], bool],
) -> StaticStep | str:
    """Returns a step that passes `repeats_first_step`, or why there is none.

    `hooks` are the batch's eager hooks, which must stay out of the graph.
    """
    kept = kept_steps(hooked)
    circumstances = _circumstances(hooked, request)
    step = kept.find(circumstances, request.shape)
    if isinstance(step, str) or (step is not None and repeats_first_step(step)):
        return step
    if step is not None:
        if _agrees_with_model(hooked, hooks, request, step, step.run_model):
            return _DISAGREES  # This batch is the cause, so the step is kept for others.
        kept.clear()  # The model has changed in a way that only its logits show.
    kept.make_room()
    try:
        step = _new_step(hooked, hooks, request)
    except Exception as error:
        if is_out_of_memory(error):
            kept.clear()  # The batch is tried again in halves, which need the room.
            raise
        step = f"the model's step cannot be made one graph ({in_brief(error)})"
    kept.keep(circumstances, request.shape, step)
    return step if isinstance(step, str) or repeats_first_step(step) else _DISAGREES


def agree(hooked: HookedModel, logits: Tensor, expected: Tensor) -> bool:
    """Returns whether two steps' logits differ by no more than the model's rounding explains."""
    return relative_error(logits, expected) <= allowed_error(hooked)


def in_brief(error: BaseException) -> str:
    """Returns an error's class and the start of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_LONGEST_QUOTE]}"


def _circumstances(hooked: HookedModel, request: StepRequest) -> list[object]:
    """Returns all that decides a graph, besides the model and the step's shape."""
    tensors = {name for name, value in request.inputs.items() if isinstance(value, Tensor)}
    return [
        tensors | {"attention_mask"},
        request.settings,
        request.config.to_dict(),
        hooked.dtype,
        routes(hooked.hf),
        torch.is_inference_mode_enabled(),
    ]


def _new_step(
    hooked: HookedModel, hooks: ActivationHooks, request: StepRequest
) -> StaticStep | str:
    """Compiles a step, and tries it with made-up edits in all its buffers."""
    step = StaticStep(hooked, request.shape, request.past, request.inputs)
    record = partial(step.compile, config=request.config)
    if not _agrees_with_model(hooked, hooks, request, step, record):
        return _DISAGREES
    if not _masks_outside_windows(step, request):
        return "the model's sliding window is in its cache alone, and not in its attention mask"
    return step


def _agrees_with_model(
    hooked: HookedModel,
    hooks: ActivationHooks,
    request: StepRequest,
    step: StaticStep,
    run_model: Callable[[HookedModel, Mapping[str, object]], Tensor],
) -> bool:
    """Returns whether the graph gives the logits of the model's own code, under made-up edits.

    `run_model` runs that code on the step's tensors. For a new step, it also makes the graph.
    """
    for buffer in step.buffers.values():
        buffer.make_up_edits()
    with Changes() as changes:
        was_routed = routes(hooked.hf)
        # The first of these silences the hooks of `model.generate` and `model.edit`, with their
        # routing of attention. The second leaves any others with nothing to do.
        changes.set(hooked.lock, "in_library_call", True)
        changes.set(hooks, "program", Program())
        if was_routed:
            route(changes, list(hooked.hf.modules()))
        step.start(request.past, request.inputs)
        expected = run_model(hooked, request.settings)
    step.start(request.past, request.inputs)
    return agree(hooked, step.run(), expected)


def _masks_outside_windows(step: StaticStep, request: StepRequest) -> bool:
    """Returns whether the last column ignores the values that an eager cache would have dropped."""
    n_columns = step.shape.columns
    n_dropped = [max(0, n_columns - (window or n_columns)) for window in request.past.windows]
    if not any(n_dropped):
        return True

    def last_logits(dropped_value: float) -> Tensor:
        step.start(request.past, request.inputs)
        for layer, count in zip(step.cache.layers, n_dropped, strict=True):
            layer.values[:, :, :count] = dropped_value
            layer.cumulative_length.fill_(n_columns - 1)
        return step.run()

    return torch.equal(last_logits(0), last_logits(_LOUD_VALUE))
