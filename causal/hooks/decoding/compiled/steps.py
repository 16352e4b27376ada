"""`CompiledSteps` stands in for the model in the steps of one batch.

A *step* is the forward pass on one new token of each row, and a *column* is a position in the
padded batch. The batch's `hooks` apply its edits in eager passes, from the actions in their
`program`. A `StaticStep` is a compiled graph with its tensors, and an `EditSchedule` writes the
edits of each step to those. `attempt` returns the error that a function raises, in place of its
result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from causal.hooks.architecture.hook_points import Architecture, HookPoint
from causal.hooks.decoding.compiled import obstacles
from causal.hooks.decoding.compiled.confirmation import StepRequest, agree, confirmed_step, in_brief
from causal.hooks.decoding.compiled.edit_buffers import Room
from causal.hooks.decoding.compiled.edit_schedule import EditSchedule, actions_of
from causal.hooks.decoding.compiled.static_step import Past, StaticStep, StepShape, cache_name
from causal.hooks.interventions.actions import Write
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.runtime.activation_hooks import ActivationHooks
from causal.hooks.runtime.forward_editor import ForwardEditor
from causal.hooks.runtime.hooked_model import HookedModel
from causal.support.arrays import Array
from causal.support.errors import CausalError, attempt
from causal.support.interrupts import guarded
from causal.support.progress import report

if TYPE_CHECKING:
    from transformers import GenerationConfig
    from transformers.utils import ModelOutput

_FEWEST_COLUMNS = 128


class CompiledSteps:
    """Is called like the model. It runs eagerly until a compiled step has proved to be the same.

    Args:
        config: That of this generation, with its `max_length` in columns.
        look_ahead: Makes the hooks' program cover so many columns, if it does not do so anyway.

    Attributes:
        live: Whether each row's text goes on, if the caller knows that.
    """

    def __init__(
        self,
        hooked: HookedModel,
        hooks: ActivationHooks,
        config: GenerationConfig,
        look_ahead: Callable[[int], None] = lambda n_columns: None,
    ) -> None:
        self.hooked = hooked
        self.hooks = hooks
        self.look_ahead = look_ahead
        self.live: Array | None = None
        self.n_columns: int = config.max_length - 1  # The last token is never run.
        self.compile_config = config.compile_config or hooked.hf._default_compile_config()
        self._n_steps_run = 0
        self._compiled: tuple[StaticStep, EditSchedule] | None = None
        self._cache: object = None

    def __call__(self, **inputs: Any) -> ModelOutput:
        number = self._n_steps_run
        self._n_steps_run += 1
        if self._compiled is not None:
            return self._run_compiled(number, inputs)
        if number > 0:
            return self.hooked.hf(**inputs)
        return self._run_first(inputs)

    def _run_first(self, inputs: Mapping[str, Any]) -> ModelOutput:
        """Runs the first step eagerly, and looks for a compiled step that gives the same logits."""
        hf = self.hooked.hf
        reason = obstacles.model_obstacle(self.hooked) or obstacles.step_obstacle(inputs)
        if reason is not None:
            obstacles.warn_of_eager_decoding(reason)
            return hf(**inputs)
        self._cache = inputs[cache_name()]
        past = Past.of(inputs[cache_name()])
        output = hf(**inputs)
        is_last = past.n_columns + 1 >= self.n_columns
        # Logits with a NaN can confirm nothing, and are for the caller to deal with.
        if not is_last and not output.logits.isnan().any():
            reason = self._take_over(inputs, past, output.logits)
        if reason is not None:
            obstacles.warn_of_eager_decoding(reason)
        return output

    def _take_over(self, inputs: Mapping[str, Any], past: Past, expected: Tensor) -> str | None:
        """Makes a compiled step run the later steps, or returns why none can."""
        arch = self.hooked.arch
        error = attempt(partial(self.look_ahead, self.n_columns))
        if error is not None:
            return f"the edits do not cover a text of the greatest length ({in_brief(error)})"
        # Every hook point that has buffers has the rows of this one.
        first_rows = self.hooks.layout(HookPoint(None, "resid_pre", 0), len(expected))
        reason = obstacles.edit_obstacle(arch, self.hooks.program, first_rows)
        if reason is not None:
            return reason
        writes = [
            (variant, action)
            for variant, action in actions_of(self.hooks.program)
            if isinstance(action, Write) and obstacles.why_unbuffered(arch, action) is None
        ]
        schedule = EditSchedule(writes, first_rows, self.n_columns - past.n_columns)
        rooms = _rooms(arch, schedule, {write.point for _, write in writes})
        shape = StepShape(_rounded_up(len(expected)), self._columns_needed(), rooms)

        def repeats_first_step(step: StaticStep) -> bool:
            step.start(past, inputs)
            schedule.start(step.buffers)
            schedule.load(0)
            return agree(self.hooked, step.run()[: len(expected)], expected)

        request = StepRequest(shape, past, inputs, self.compile_config)
        step = confirmed_step(self.hooked, self.hooks, request, repeats_first_step)
        if isinstance(step, str):
            return step
        self._compiled = (step, schedule)
        return None

    def _columns_needed(self) -> int:
        """Returns the length of the static cache, which is rounded up within the context."""
        rounded = max(_FEWEST_COLUMNS, _rounded_up(self.n_columns))
        return max(self.n_columns, min(rounded, self.hooked.encoder.context or rounded))

    def _run_compiled(self, number: int, inputs: Mapping[str, Any]) -> ModelOutput:
        from transformers.modeling_outputs import CausalLMOutputWithPast

        assert self._compiled is not None
        step, schedule = self._compiled
        n_rows, width = inputs["input_ids"].shape
        if width != 1 or inputs.get(cache_name()) is not self._cache:
            raise CausalError(
                f"{self.hooked.arch.name} starts a new cache in the middle of a text, which a "
                "compiled step cannot follow. Drop compile=True."
            )
        report()  # This refreshes the time on any progress bar.
        step.feed(inputs)
        schedule.load(number)
        logits = step.run()[:n_rows]
        schedule.note_fired(number, self.live)
        # The eager cache is only handed on, as `generate` expects one. It is not filled further.
        return CausalLMOutputWithPast(logits=logits, **{cache_name(): self._cache})


@guarded
def compiling_generate(hooked: HookedModel, editor: ForwardEditor) -> Iterator[None]:
    """Makes one call of the model's own `generate`, under `editor`, take compiled steps."""
    batches: list[CompiledSteps] = []

    def will_compile(model_kwargs: object, config: GenerationConfig) -> bool:
        # With this option the prompt would be taken for steps.
        if config.prefill_chunk_size is None:
            batches.append(CompiledSteps(hooked, editor.hooks, config, editor.look_ahead))
        return bool(batches)

    with Changes() as changes:
        # `generate` asks these two methods whether to compile its steps, and what to call for them.
        changes.override(hooked.hf, will_compile, "_valid_auto_compile_criteria")
        changes.override(hooked.hf, lambda config: batches[-1], "get_compiled_call")
        yield
    if not batches:
        obstacles.warn_of_eager_decoding(
            "only greedy decoding and sampling are compiled, without beams, an assistant or "
            "prefill_chunk_size"
        )


def _rooms(
    arch: Architecture, schedule: EditSchedule, edited: set[HookPoint]
) -> dict[HookPoint, Room]:
    """Returns the buffers to make. An edited kind of site gets the same in all its layers."""
    rooms: dict[HookPoint, Room] = {}
    for kind in {point.kind for point in edited}:
        points = [point for point in edited if point.kind == kind]
        needs = [schedule.room_at(point) for point in points]
        room = Room(*(_rounded_up(max(sizes)) for sizes in zip(*needs, strict=True)))
        if isinstance(points[0].layer, int):
            points = [
                point
                for point in arch.locations
                if point.kind == kind and obstacles.has_one_row_per_text(arch, point)
            ]
        rooms |= dict.fromkeys(points, room)
    return rooms


def _rounded_up(size: int) -> int:
    """Returns the next power of two, or 0 for 0, so that many sizes share one graph."""
    return 1 << (size - 1).bit_length() if size else 0
