"""One step of decoding at fixed shapes and addresses, compiled as a single graph.

The step is run once under `make_fx`, which records the tensor operations that it comes to. Hooks,
mixed precision and our attention function have then done their work, and `torch.compile` gets only
that record. The record shares the model's weights, and raises if the model's code branches on a
tensor's values.

A *row* is one text of the batch, and a *column* is a position in the padded batch. A batch may have
fewer of both than the step has room for. The *spare* rows decode a made-up text that nobody reads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.decoding.compiled.edit_buffers import EditBuffers, Room
from causal.hooks.interventions.actions import Program
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel import products
from causal.hooks.lowlevel.attention import configs_of
from causal.hooks.lowlevel.changes import Changes, forward_without_overrides
from causal.hooks.lowlevel.kernels import allow_compiled_code
from causal.hooks.runtime.activation_hooks import ActivationHooks
from causal.hooks.runtime.hooked_model import HookedModel

if TYPE_CHECKING:
    from transformers import CompileConfig, DynamicCache

# A step serves a batch that fills at least this share of its rows, and likewise of its columns.
_LEAST_FILLED = 1 / 4


def cache_name() -> str:
    """Returns the name of a model's argument for its cache, which transformers has changed."""
    from transformers.generation.utils import ALL_CACHE_NAMES

    return str(ALL_CACHE_NAMES[0])


class StepShape(NamedTuple):
    """The size of a step, and the hook points at which it has buffers for edits."""

    rows: int
    columns: int
    rooms: Mapping[HookPoint, Room]

    def serves(self, needed: StepShape) -> bool:
        """Returns whether a step of this shape can do the work of another, without much waste."""
        return (
            _LEAST_FILLED <= needed.rows / self.rows <= 1
            and _LEAST_FILLED <= needed.columns / self.columns <= 1
            and needed.rooms.keys() <= self.rooms.keys()
            and all(self.rooms[point].holds(room) for point, room in needed.rooms.items())
        )


class Past(NamedTuple):
    """Each layer's keys and values, `[row, head, column, unit]`, as an eager cache once held them.

    A layer with one of the sliding `windows` holds only the latest of the `n_columns`.
    """

    layers: list[tuple[Tensor, Tensor]]
    n_columns: int
    windows: list[int | None]

    @classmethod
    def of(cls, cache: DynamicCache) -> Past:
        # This cache grows by replacing its tensors, so they need no copying.
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        windows = [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]
        return cls(layers, cache.get_seq_length(), windows)


class StaticStep:
    """A step's tensors and its graph. It holds no module, so it keeps no model alive.

    Args:
        past, inputs: The cache and the model's arguments in an eager step.

    Attributes:
        tensors: The model's tensor arguments, by name.
        buffers: The edits that the step applies, by hook point.
        cache: A cache of transformers' static layers.
    """

    def __init__(
        self, hooked: HookedModel, shape: StepShape, past: Past, inputs: Mapping[str, Any]
    ) -> None:
        from transformers.cache_utils import Cache, StaticLayer

        device = hooked.device
        self.shape = shape
        self.tensors = {
            name: value.new_zeros(shape.rows, 1)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }
        # `generate` drops a mask that hides nothing, but a later batch may need one.
        self.tensors["attention_mask"] = torch.ones(
            shape.rows, shape.columns, dtype=torch.long, device=device
        )
        self.buffers: dict[HookPoint, EditBuffers] = {}
        dtype = torch.promote_types(hooked.dtype, torch.float32)
        for point, room in shape.rooms.items():
            location = hooked.arch.locations[point]
            size = (shape.rows, location.heads, location.width)
            offset = torch.zeros(size, dtype=dtype, device=device)
            self.buffers[point] = EditBuffers(point, room, offset)
        # A sliding window's layer counts its tokens in Python, which a graph cannot follow. So
        # every layer keeps all columns, and the model's mask hides those outside a window.
        layers = []
        for states in past.layers:
            layer = StaticLayer(shape.columns)
            layer.lazy_initialization(*(part[:1].expand(shape.rows, -1, -1, -1) for part in states))
            layers.append(layer)
        self.cache = Cache(layers=layers)
        # A CUDA graph reads each tensor at the address that it had when the graph was captured.
        edit_tensors = (tensor for buffer in self.buffers.values() for tensor in buffer.tensors)
        for tensor in (*self.tensors.values(), *edit_tensors):
            torch._dynamo.mark_static_address(tensor)
        self._graph: Callable[[], Tensor] | None = None

    def start(self, past: Past, inputs: Mapping[str, Any]) -> None:
        """Forgets any earlier text, and gets ready to repeat an eager step."""
        for tensor in self.tensors.values():
            tensor.zero_()
        self.tensors["attention_mask"].fill_(1)
        self.feed(inputs)
        end = past.n_columns
        for layer, states in zip(self.cache.layers, past.layers, strict=True):
            for target, source in zip((layer.keys, layer.values), states, strict=True):
                n_rows, _, n_held, _ = source.shape
                target.zero_()
                target[:n_rows, :, end - n_held : end] = source
            layer.cumulative_length.fill_(end)

    def feed(self, inputs: Mapping[str, Any]) -> None:
        """Copies an eager step's tensor arguments to their fixed places."""
        for name, target in self.tensors.items():
            source = inputs.get(name)
            if source is not None:
                n_rows, width = source.shape
                target[:n_rows, :width] = source

    def run_model(self, hooked: HookedModel, settings: Mapping[str, object]) -> Tensor:
        """Runs the model's own code on the step's tensors, and returns `[row, 1, token]`.

        `settings` are the model's arguments that are no tensors, without its cache.
        """
        zeros = np.zeros(self.shape.rows, np.int64)
        rows = Rows(zeros, zeros)  # The buffers do not ask which token a row is.
        program = Program(self.buffers.values())
        hooks = ActivationHooks(hooked.arch, program, lambda point, count: rows)
        with Changes() as changes:
            _run_experts_at_fixed_shapes(changes, hooked)
            hooks.attach(changes)
            # The whole product is one operation of the graph, as it keeps buffers of its own.
            changes.override(products, _product_operator(), "multiply")
            output = hooked.hf.forward(**self.tensors, **settings, **{cache_name(): self.cache})
        hooks.require_visits(program.points)
        logits: Tensor = output.logits
        return logits

    def compile(
        self, hooked: HookedModel, settings: Mapping[str, object], config: CompileConfig
    ) -> Tensor:
        """Records the step, and returns the logits that the model's own code gave meanwhile.

        torch compiles the record in the first `run`.
        """
        from torch.fx.experimental.proxy_tensor import make_fx

        logits = []

        def recorded() -> Tensor:
            logits.append(self.run_model(hooked, settings))
            return logits[0]

        # A module that the user has compiled then runs its own code, as in the rest of the call.
        with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
            record = make_fx(recorded)()
        # Each record's `forward` is a new function, so torch's limit on recompiling one function is
        # never reached.
        self._graph = torch.compile(record.forward, **_arguments_of_compile(config))
        return logits[0]

    def run(self) -> Tensor:
        """Runs the graph, and returns the logits `[row, 1, token]`."""
        assert self._graph is not None
        # Mixed precision is part of the record, and must not be applied twice.
        with Changes() as changes, torch._C.DisableTorchFunction():
            allow_compiled_code(changes)
            torch.compiler.cudagraph_mark_step_begin()
            return self._graph().clone()  # A CUDA graph overwrites its output in the next step.


def _arguments_of_compile(config: CompileConfig) -> dict[str, Any]:
    """Returns the keywords of `torch.compile`: those of transformers, for one fixed graph."""
    options = config.options
    if config.backend == "inductor":
        # Otherwise fused kernels skip the roundings of half precision that the eager step makes.
        as_eager = {"emulate_precision_casts": True}
        options = (
            torch._inductor.list_mode_options(config.mode or "default") | as_eager | (options or {})
        )
    return {"backend": config.backend, "options": options, "fullgraph": True, "dynamic": False}


def _run_experts_at_fixed_shapes(changes: Changes, hooked: HookedModel) -> None:
    """Makes any experts gather their weights for each token, as transformers does on a GPU.

    Its other ways, and that of mixed precision, depend on how many tokens each expert gets.
    """
    for layer in hooked.large_layers:
        if layer.routed:  # It is a module of experts.
            changes.override(layer.module, forward_without_overrides(layer.module))
    for config in configs_of(list(hooked.hf.modules())):
        changes.set(config, "_experts_implementation_internal", "batched_mm")


@cache
def _product_operator() -> Callable[[Tensor, Tensor], Tensor]:
    """Returns mixed precision's product with a large weight, as an operator of torch's."""
    multiply = products.multiply

    @torch.library.custom_op("causal::multiply", mutates_args=())
    def operator(rows: Tensor, matrix: Tensor) -> Tensor:
        return multiply(rows, matrix).contiguous()

    @operator.register_fake
    def empty_product(rows: Tensor, matrix: Tensor) -> Tensor:
        return rows.new_empty(*rows.shape[:-1], matrix.shape[-1])

    return operator
