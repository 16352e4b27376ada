"""Each sequence's gradient at the weights of linear layers, from one backward pass over a batch.

For a layer `s = W a`, the gradient at `W` is the sum over a sequence's tokens of the outer product
of the gradient at `s` with `a`. Autograd adds these up over the whole batch. This file keeps the
two factors instead, by recording each layer's input and asking for the gradient at its output.

That is only right if a layer sees each sequence's rows separately, and if its weight is used
nowhere else. `LayerRecorder.confirmed_layers` checks both against autograd.

A *call* here is one run of a layer in the forward pass. `Changes` undoes what is done through it,
such as a replaced `forward`, when its `with` block ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import TokenSequence
from causal.hooks.architecture.hook_points import Architecture
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.float32 import HALVES, without_widening
from causal.hooks.lowlevel.sharding.parts import local
from causal.hooks.lowlevel.tensors import at_least_float32, sharded_layer
from causal.support.errors import CausalError
from causal.training_data.linear_layers import LinearLayer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# How far a layer's gradient may be from autograd's, as a share of its norm.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2
# A layer with a tiny gradient is judged as if it also had this share of the largest one's norm.
_NORM_FLOOR = 1e-3


class Factors(NamedTuple):
    """The two factors of each sequence's gradient at one layer. A row is usually a token.

    Attributes:
        output_gradients: The gradient at the layer's output, `[sequence, row, out]`.
        inputs: The layer's input, with a column of ones for a bias, `[sequence, row, in]`.
    """

    output_gradients: Tensor
    inputs: Tensor

    def weight_gradients(self) -> Tensor:
        """Returns each sequence's gradient at the weights, `[sequence, out, in]`."""
        return self.output_gradients.mT @ self.inputs

    def weight_gradient_tiles(self, max_floats: int) -> Iterator[tuple[slice, Tensor]]:
        """Yields `weight_gradients` in tiles of about `max_floats`, with their slices of `out`."""
        n_sequences, _, n_inputs = self.inputs.shape
        outputs_per_tile = max(1, max_floats // (n_sequences * n_inputs))
        for start in range(0, self.output_gradients.shape[-1], outputs_per_tile):
            outputs = slice(start, start + outputs_per_tile)
            yield outputs, self.output_gradients[..., outputs].mT @ self.inputs


class _LayerCall(NamedTuple):
    """One call of a layer in the forward pass. `layer_index` is its place among the chosen ones."""

    layer_index: int
    input: Tensor
    output: Tensor


class LayerRecorder:
    """Records the inputs and outputs of the chosen layers, in one pass over these sequences."""

    def __init__(
        self,
        hf: PreTrainedModel,
        arch: Architecture,
        layers: Sequence[LinearLayer],
        seqs: Sequence[TokenSequence],
    ) -> None:
        self.layers = layers
        self.modules = [hf.get_submodule(layer.path) for layer in layers]
        self.n_sequences = len(seqs)
        # An encoder-decoder has a padded length for each of its two inputs.
        self.padded_lengths = set(np.max([seq.lengths for seq in seqs], 0).tolist())
        self.modules_in_blocks = {
            module for block in arch.all_layers for module in block.module.modules()
        }
        self.calls: list[_LayerCall] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Adds every call of the layers inside this context to `calls`."""

        def record(layer_index: int, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            # The weights may be frozen, and the gradient at the output is needed all the same.
            output = forward(x).requires_grad_()
            self.calls.append(_LayerCall(layer_index, x.detach(), output))
            return output.clone()  # The model's code may write in place.

        with Changes() as changes:
            for layer_index, module in enumerate(self.modules):
                changes.override(module, partial(record, layer_index, module.forward))
            yield

    def factors(self, values: Tensor, weights: Tensor, retain_graph: bool = False) -> list[Factors]:
        """Returns for each layer the factors of the gradient of `(values * weights).sum()`.

        `values` come from the recorded pass, and `weights` has a number for each of them.
        """
        by_layer: list[list[Factors]] = [[] for _ in self.layers]
        for call, output_gradient in self._backward(values, weights, retain_graph):
            if not self._keeps_sequences_apart(call):
                raise CausalError(
                    f"{self.layers[call.layer_index].path!r} takes only some tokens, as an expert "
                    "does, so its rows cannot be told apart by example. Name other layers in "
                    "parameters=."
                )
            by_layer[call.layer_index].append(self._factors_of_call(call, output_gradient))
        return [self._join_calls(index, calls) for index, calls in enumerate(by_layer)]

    def _backward(
        self, values: Tensor, weights: Tensor, retain_graph: bool
    ) -> list[tuple[_LayerCall, Tensor]]:
        """Returns the calls that the values depend on, each with the gradient at its output.

        Other calls do not count. DoRA, for one, also runs its layers on an identity matrix, for a
        norm that it holds constant.
        """
        if not values.requires_grad:
            raise CausalError("None of these parameters reaches the output. Name others.")
        outputs = [call.output for call in self.calls]
        gradients = torch.autograd.grad(values, outputs, weights, retain_graph, allow_unused=True)
        return [
            (call, gradient)
            for call, gradient in zip(self.calls, gradients, strict=True)
            if gradient is not None
        ]

    def _keeps_sequences_apart(self, call: _LayerCall) -> bool:
        """Returns whether the call's input has an equal run of rows for each sequence.

        Some blocks flatten their sequences and tokens into one axis, which is fine. An expert
        gets only the tokens that are routed to it, which is not.
        """
        is_in_block = self.modules[call.layer_index] in self.modules_in_blocks
        if call.input.ndim == 2 and is_in_block:
            return len(call.input) / self.n_sequences in self.padded_lengths
        return len(call.input) == self.n_sequences

    def _factors_of_call(self, call: _LayerCall, output_gradient: Tensor) -> Factors:
        """Returns the factors of one call, without the rows where no sequence has a gradient."""
        gradients = self._by_sequence(output_gradient)
        inputs = self._by_sequence(call.input)
        # Late in a model, most positions no longer reach the scored logits, and can be dropped.
        has_gradient = gradients.any(2).any(0)
        if not has_gradient.all():
            gradients = gradients[:, has_gradient]
            inputs = inputs[:, has_gradient]
        # A layer's `names` are its chosen parameters: "weight", "bias" or both. A bias acts as a
        # weight on an input of 1.
        columns = [
            inputs if name == "weight" else torch.ones_like(inputs[..., :1])
            for name in self.layers[call.layer_index].names
        ]
        return Factors(gradients, torch.cat(columns, -1))

    def _by_sequence(self, tensor: Tensor) -> Tensor:
        """Returns the tensor as `[sequence, row, unit]`, in at least float32."""
        return at_least_float32(tensor).reshape(self.n_sequences, -1, tensor.shape[-1])

    def _join_calls(self, layer_index: int, calls: list[Factors]) -> Factors:
        """Joins the rows of a layer's calls, as it may have been called several times, or never."""
        if len(calls) == 1:
            return calls[0]
        if calls:
            gradients = torch.cat([call.output_gradients for call in calls], 1)
            return Factors(gradients, torch.cat([call.inputs for call in calls], 1))
        # A layer that was never called has factors with no rows, whose product is zero.
        like = at_least_float32(local(self.modules[layer_index].weight)[:0])
        n_outputs, n_inputs = self.layers[layer_index].shape
        no_gradients = like.new_zeros(self.n_sequences, 0, n_outputs)
        return Factors(no_gradients, like.new_zeros(self.n_sequences, 0, n_inputs))

    def confirmed_layers(self, run: Callable[[], Tensor]) -> list[LinearLayer]:
        """Returns the layers that are called, and whose factors give autograd's gradient.

        `run` makes a recorded forward pass, and returns a value for each sequence. The gradients
        are compared for the first sequence.
        """
        named = [
            (module, name)
            for layer, module in zip(self.layers, self.modules, strict=True)
            for name in layer.names
        ]
        parameters = [_parameter_in_use(module, name) for module, name in named]
        with Changes() as changes:
            for parameter in parameters:
                changes.on_close(partial(parameter.requires_grad_, parameter.requires_grad))
                parameter.requires_grad_()
            values = run()
            if self.calls:
                self._forget_layers_that_mix_sequences(values)
            if not self.calls:
                return []
            factors = self.factors(values, torch.ones_like(values), retain_graph=True)
            # The library may run a half-precision model on float32 copies of its weights. That
            # *widening* is suspended, since the gradient is wanted at the weights themselves.
            with without_widening():
                blocks = torch.autograd.grad(values[0], parameters, materialize_grads=True)
                gradients = [
                    _whole_gradient(module, name, block)
                    for (module, name), block in zip(named, blocks, strict=True)
                ]

        is_half = parameters[0].dtype in HALVES or torch.is_autocast_enabled("cpu")
        tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
        agrees = self._agree_on_first_sequence(factors, gradients, tolerance)
        called = {call.layer_index for call in self.calls}
        return [
            layer for index, layer in enumerate(self.layers) if index in called and agrees[index]
        ]

    def _forget_layers_that_mix_sequences(self, values: Tensor) -> None:
        """Drops from `calls` each layer whose rows cannot be told apart by sequence."""
        reaching = self._backward(values, torch.ones_like(values), retain_graph=True)
        mixing = {call.layer_index for call, _ in reaching if not self._keeps_sequences_apart(call)}
        self.calls = [call for call in self.calls if call.layer_index not in mixing]

    def _agree_on_first_sequence(
        self, factors: list[Factors], parameter_gradients: Sequence[Tensor], tolerance: float
    ) -> list[bool]:
        """Returns for each layer whether its factors multiply out to autograd's gradient.

        `parameter_gradients` has a tensor for each name of each layer, in order.
        """
        remaining = iter(parameter_gradients)
        errors, norms = [], []
        for layer, module, layer_factors in zip(self.layers, self.modules, factors, strict=True):
            columns = [_as_columns(module, next(remaining)) for _ in layer.names]
            expected = torch.cat(columns, 1).float()
            product = layer_factors.output_gradients[0].T @ layer_factors.inputs[0]
            errors.append(float((product - expected).norm()))
            norms.append(float(expected.norm()))
        floor = _NORM_FLOOR * max(norms)
        return [
            error <= tolerance * (norm + floor) for error, norm in zip(errors, norms, strict=True)
        ]


def _as_columns(module: nn.Module, gradient: Tensor) -> Tensor:
    """Returns a bias's gradient as `[out, 1]`, and a weight's as `[out, in]`."""
    if gradient.ndim == 1:
        return gradient[:, None]
    # The other kind of layer is GPT-2's `Conv1D`, which stores its weight transposed.
    return gradient if isinstance(module, nn.Linear) else gradient.T


def _parameter_in_use(module: nn.Module, name: str) -> Tensor:
    """Returns a layer's parameter, or this process's block of a weight that is sharded."""
    sharded = sharded_layer(module)
    parameter: Tensor = getattr(
        module if sharded is None or name == "bias" else sharded.local, name
    )
    return parameter


def _whole_gradient(module: nn.Module, name: str, gradient: Tensor) -> Tensor:
    """Turns the gradient of `_parameter_in_use` into that of the whole parameter."""
    sharded = sharded_layer(module)
    if sharded is None or name == "bias":
        return gradient
    whole: Tensor = sharded.joined(gradient)
    return whole.T if sharded.is_transposed else whole
