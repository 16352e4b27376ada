"""Contextual decomposition (Murdoch et al. 2018; Singh et al. 2019; Hsu et al. 2024).

Every activation is carried as a relevant and an irrelevant part, which sum to its usual value. They
are the first and the second half of the batch. Linear steps need no rule, and the others are caught
as torch functions. No gradient is taken: `requires_grad` only marks the *live* tensors, which hold
parts, since torch passes that mark on by itself. Any other tensor is a constant. A step without a
rule breaks the sum of the parts, so callers must compare that with a plain pass (`require_sum`).
CD-T is the version for transformers by Hsu et al.

A torch function's `operation_name` is without underscores at its ends. `norm_parts` reads the
arguments of a fused `layer_norm` or `rms_norm` as its centred input, gain, bias and epsilon.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from causal.hooks.gradients.backward_rules import (
    ELEMENTWISE,
    FUSED_NORMS,
    PRODUCTS,
    Args,
    Elementwise,
    Kwargs,
    NormParts,
    TorchFunction,
    applying_rules,
    is_live,
    live_arguments,
    norm_parts,
    of_first_argument,
    operation_name,
    refuse_fused,
)
from causal.hooks.gradients.lstm_decomposition import decomposed_lstm
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.float32 import HALVES
from causal.support.errors import CausalError

_NONLINEAR = {*ELEMENTWISE, "softplus", "leaky_relu", "elu", "clamp", "hardtanh", "amax"}
_LAYERS_WITH_BIAS = ("linear", "conv1d")
_SUMS = ("add", "iadd", "radd", "sub", "isub", "rsub")


@contextmanager
def decomposing(model: nn.Module, fixed_attention: bool = True) -> Iterator[None]:
    """Makes the model's forward passes carry both parts.

    The model's weights must be frozen, and gradients on. With `fixed_attention`, both parts are
    mixed by the usual attention pattern.
    """
    # This enters the function mode, and gives each activation module to `_activation` as one
    # function. `unfused` spells attention out step by step.
    rules = applying_rules(model, _Decomposition(fixed_attention), _activation, unfused=True)
    with Changes() as changes, rules:
        for module in model.modules():
            if isinstance(module, nn.LSTM):
                # An LSTM is one kernel, so its `forward` is replaced until the block ends.
                changes.override(module, partial(decomposed_lstm, module))
        yield


def split_by(values: Tensor, relevant: Tensor) -> Tensor:
    """Returns the start of a pass: `values` where the mask is true, and then where it is not."""
    values = values.detach()
    return torch.cat([values * relevant, values * ~relevant]).requires_grad_()


def parts(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the relevant and the irrelevant half of a batch."""
    if not values.ndim or len(values) % 2:
        raise _cannot_follow("it has a tensor whose first axis is not the batch")
    relevant, irrelevant = values.chunk(2)
    return relevant, irrelevant


def require_sum(decomposed: Tensor, plain: Tensor) -> None:
    """Refuses a pass whose outputs' parts do not add up to the outputs of a `plain` pass."""
    tolerance = 5e-2 if plain.dtype in HALVES or torch.is_autocast_enabled("cpu") else 1e-4
    # A question-answering model's logits are minus infinity past the end of the prompt.
    decomposed = decomposed.detach().float().nan_to_num(torch.nan, neginf=0)
    plain = plain.detach().float().nan_to_num(torch.nan, neginf=0)
    relevant, irrelevant = parts(decomposed)
    error = float((relevant + irrelevant - plain).abs().max())
    # The test is negated so that a NaN fails it.
    if not error <= tolerance * float(decomposed.abs().max()) + 1e-6:
        raise _cannot_follow(f"the parts miss the output by {error:.2g}")


def _cannot_follow(cause: str) -> CausalError:
    return CausalError(
        f"Contextual decomposition cannot follow this model: {cause}. It has no rule for the "
        "choice of experts, a GRU, or any other step of that kind. Use 'lrp' or 'erasure'."
    )


class _Decomposition(TorchFunctionMode):
    """Applies the rule for each torch function that is given a tensor of parts."""

    def __init__(self, fixed_attention: bool) -> None:
        super().__init__()
        self.fixed_attention = fixed_attention
        self.has_routed = False

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = operation_name(func)
        self.has_routed |= name == "topk"
        if self.has_routed and name in ("sort", "argsort"):
            # A token's two parts could swap places, and would still add up to the output.
            raise _cannot_follow("it sorts its rows by expert")
        live = live_arguments(args, kwargs)
        if not live:
            return func(*args, **kwargs)
        refuse_fused(func)  # Fused attention would hide its softmax and its products.
        # This is the same call with its first argument left open.
        function = of_first_argument(func, args, kwargs)
        x = live[0]
        if name in ("rsqrt", "sqrt") or (name == "pow" and args[1:] == (-0.5,)):
            return function(_total(x))  # A norm divides both parts by the length of their sum.
        if name in _NONLINEAR:
            return _nonlinear(function, x)
        if name == "softmax":
            return self._softmax(function, x)
        if name in FUSED_NORMS:
            return _norm(norm_parts(name, *args, **kwargs))
        if name in _LAYERS_WITH_BIAS:
            return _layer_with_bias(func, args, kwargs)
        if name in ("addmm", "baddbmm"):
            return _constant_plus_product(args, kwargs, both_hold_parts=len(live) == 2)
        if name in PRODUCTS and len(live) == 2:
            return _product(*live) if name == "mul" else _matrix_product(*live)
        if name in _SUMS and len(live) == 1 and len(args) == 2 and not kwargs:
            return _sum_with_constant(name, *args)
        return func(*args, **kwargs)

    def _softmax(self, softmax: Elementwise, scores: Tensor) -> Tensor:
        """Returns the usual pattern if attention is fixed, and otherwise the pattern's parts.

        The relevant part is then the pattern that the relevant scores would give alone.
        """
        total_scores = _total(scores)
        pattern = softmax(total_scores)
        if self.fixed_attention:
            return pattern
        batch = len(scores) // 2
        lowest = torch.finfo(scores.dtype).min
        # The attention mask is a constant, so it was added to the irrelevant scores only.
        is_masked = total_scores[:batch] < lowest / 2
        relevant = softmax(scores[:batch].masked_fill(is_masked, lowest))
        return torch.cat([relevant, pattern[:batch] - relevant])


def _total(values: Tensor) -> Tensor:
    """Returns the sum of the parts as a constant, in both halves of the batch."""
    total = torch.add(*parts(values.detach()))
    return torch.cat([total, total])


def _nonlinear(function: Elementwise, x: Tensor) -> Tensor:
    """Applies a function to the irrelevant part alone. The rest of its usual output is relevant."""
    relevant, irrelevant = parts(x.detach())
    irrelevant_output = function(irrelevant.clone())
    relevant_output = function(relevant + irrelevant) - irrelevant_output
    # The copy is no leaf of autograd, so the model may change it in place.
    return torch.cat([relevant_output, irrelevant_output]).requires_grad_().clone()


def _activation(function: Elementwise, x: Tensor) -> Tensor:
    return _nonlinear(function, x) if is_live(x) else function(x)


def _with_constant(x: Tensor, constant: Tensor | float | None) -> Tensor:
    """Adds a constant, such as a bias, to the irrelevant part.

    CD-T shares a bias by the parts' sizes, but then it swamps the part of a single token.
    """
    if constant is None:
        return x
    shifted = x + constant
    relevant, _ = parts(x.expand_as(shifted))
    _, irrelevant = parts(shifted)
    return torch.cat([relevant, irrelevant])


def _sum_with_constant(name: str, first: Any, second: Any) -> Tensor:
    """Adds or subtracts two operands, of which one holds parts and the other is a constant."""
    if name == "rsub":  # This computes `second - first`.
        first, second = second, first
    if "sub" in name:
        second = -second
    if is_live(first):
        return _with_constant(first, second)
    return _with_constant(second, first)


def _norm(norm: NormParts) -> Tensor:
    """Divides both parts by the length of their sum, and adds any bias to the irrelevant one."""
    scale = (_total(norm.centred).square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return _with_constant(norm.centred * scale * norm.gain, norm.bias)


def _layer_with_bias(layer: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """Calls `linear` or `conv1d` without its bias, and adds that to the irrelevant part."""
    if len(args) > 2:
        x, weight, bias, *options = args
        output = layer(x, weight, None, *options, **kwargs)
    else:
        bias = kwargs.get("bias")
        output = layer(*args, **kwargs | {"bias": None})
    if bias is not None and operation_name(layer) == "conv1d":
        bias = bias[:, None]  # The channels come before the positions.
    return _with_constant(output, bias)


def _constant_plus_product(args: Args, kwargs: Kwargs, both_hold_parts: bool) -> Tensor:
    """Computes `beta * constant + alpha * a @ b`, as `addmm` and `baddbmm` do."""
    constant, *others = (*args, *kwargs.values())
    a, b = (argument for argument in others if isinstance(argument, Tensor))
    product = _matrix_product(a, b) if both_hold_parts else a @ b
    beta = kwargs.get("beta", 1)
    return _with_constant(kwargs.get("alpha", 1) * product, beta * constant if beta else None)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies elementwise, and gives each part half of the cross terms.

    Given all to one part, the cross terms overflow in a stack of gated MLPs.
    """
    return (a * _total(b) + b * _total(a)) / 2


def _matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies matrices in attention. As in CD-T, only relevant times relevant is relevant."""
    a_relevant, a_irrelevant = parts(a)
    b_relevant, b_irrelevant = parts(b)
    relevant = a_relevant @ b_relevant
    irrelevant = a_irrelevant @ (b_relevant + b_irrelevant) + a_relevant @ b_irrelevant
    return torch.cat([relevant, irrelevant])
