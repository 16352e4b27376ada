"""Recognises quantised layers, and makes the best of those that cannot be dequantised.

During a *call*, which is one use of this library on the model, most are replaced by a *stand-in*
that computes with the dequantised weight (see `dequantised`). The others keep their kernels, which
round their inputs. Such a *rounding layer* may take its scale from every token of the batch, so a
token's output can depend a little on the others, of other prompts too.

A *row* is one token's input to a layer. Whatever is done through a `Changes` is undone when it
closes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from causal.hooks.lowlevel.changes import AnyFunction, Changes, Override
from causal.hooks.lowlevel.operations import Args, Kwargs
from causal.hooks.lowlevel.repacked import scales_as_loaded
from causal.support.errors import CausalError

# The spacing of a row that is rounded to 8 bits, as a share of its largest entry.
INT8_STEP = 1 / 127
# The attribute that holds a module's stand-in during a call.
STAND_IN = "_causal_stand_in"


def is_quantised(model: nn.Module) -> bool:
    """Returns whether any module is quantised, even if compressed-tensors has decompressed it."""
    return any(
        is_quantised_linear(module)
        or is_quantised_experts(module)
        or "quantization_scheme" in vars(module)  # compressed-tensors sets this.
        for module in model.modules()
    )


def is_quantised_linear(module: nn.Module) -> bool:
    """Returns whether the module is a linear layer in any quantised format."""
    # GPTQ's, AWQ's and HQQ's layers have no `weight`, but all formats keep `in_features`.
    if not isinstance(getattr(module, "in_features", None), int):
        return False
    is_quanto = vars(module).get("weight_qtype") is not None  # It may not be frozen yet.
    return is_quanto or any(map(_is_quantised_weight, _direct_tensors(module)))


def is_quantised_experts(module: nn.Module) -> bool:
    """Returns whether the module holds the stacked, quantised weights of a layer's experts."""
    if not hasattr(module, "num_experts"):
        return False
    stacks = (tensor for tensor in _direct_tensors(module) if tensor.ndim > 2)
    return any(map(_is_quantised_weight, stacks)) or is_mxfp4(module)


def is_mxfp4(module: nn.Module) -> bool:
    """Returns whether the module holds gpt-oss's experts, whose weights are Triton's tensors."""
    return "down_proj_precision_config" in vars(module)


def _direct_tensors(module: nn.Module) -> list[Tensor]:
    """Returns the module's parameters and buffers, without those of its submodules."""
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _is_quantised_weight(tensor: Tensor) -> bool:
    """Returns whether a matrix is stored as integers, as FP8, or in a library's tensor class."""
    if tensor.ndim < 2 or tensor.dtype == torch.bool or hasattr(tensor, "placements"):
        return False  # These are scales, masks and the shards of a distributed weight.
    is_integer_or_fp8 = not tensor.is_floating_point() or tensor.itemsize == 1
    # `quant_state` marks bitsandbytes' tensors, and `__tensor_flatten__` torchao's and quanto's.
    return (
        is_integer_or_fp8 or hasattr(tensor, "quant_state") or hasattr(tensor, "__tensor_flatten__")
    )


def refuse_eager_quantisation(modules: Iterable[nn.Module]) -> None:
    """Raises for `torch.ao`'s layers, whose weights neither torch nor any digest would list."""
    for cls in set(map(type, modules)):
        if cls.__name__.endswith("PackedParams") and cls.__module__.startswith("torch.ao."):
            raise CausalError(
                "This model was quantised by torch.ao.quantization, whose layers hide their "
                "weights, pass no gradient, and may round a whole batch by one scale. Quantise "
                "the original with torchao.quantization.quantize_, which has replaced it."
            )


def stand_in_of(module: nn.Module) -> Any:
    """Returns the `dequantised.StandIn` that computes for a module during a call, or `None`."""
    return vars(module).get(STAND_IN)


def replace_forward(
    changes: Changes, module: nn.Module, forward: AnyFunction, name: str = "forward"
) -> None:
    """Replaces a module's `forward` as if the replacement were the module's real code.

    Unlike `Changes.override`, it acts in every thread, and `forward_without_overrides` returns it.
    """
    # An `Override` runs its `original` in other threads, and here that is the replacement too.
    changes.link(module, name, Override(changes, forward, original=forward))


def plain_tensors(weight: Tensor) -> list[Tensor]:
    """Returns the ordinary tensors that a weight is stored in. torchao's are made of several."""
    if hasattr(weight, "placements"):  # It is split between processes, and this one has a block.
        return [weight.to_local()]  # type: ignore[attr-defined]
    if not hasattr(weight, "__tensor_flatten__"):
        return [weight]
    names, _ = weight.__tensor_flatten__()
    return [part for name in names for part in plain_tensors(getattr(weight, name))]


def tensors_beside_parameters(module: nn.Module) -> list[Tensor]:
    """Returns the tensors, such as scales, that decide a quantised weight but are no parameters."""
    if not (is_quantised_linear(module) or is_quantised_experts(module)):
        return []
    attributes = vars(module)
    weight = getattr(module, "weight", None)
    nested_state = getattr(getattr(weight, "quant_state", None), "state2", None)
    candidates = [
        *module.buffers(recurse=False),
        # HQQ keeps its scales here.
        *attributes.get("meta", {}).values(),
        # bitsandbytes' 4-bit scales may be quantised in turn, and then have scales of their own.
        scales_as_loaded(weight),
        getattr(nested_state, "absmax", None),
        # HQQ's bias is no parameter.
        attributes.get("bias"),
        # bitsandbytes' 8-bit scales move from the weight to the state at the first pass.
        getattr(weight, "SCB", None),
        getattr(attributes.get("state"), "SCB", None),
    ]
    # MXFP4's experts keep their weights and scales in Triton's tensors.
    for name in ("gate_up_proj", "down_proj"):
        mxfp4_config = getattr(module, f"{name}_precision_config", None)
        if mxfp4_config is not None:
            candidates.append(getattr(module, name).storage.data)
            candidates.append(mxfp4_config.weight_scale.storage.data)
    return [tensor for tensor in candidates if isinstance(tensor, Tensor) and not tensor.is_meta]


def one_sequence_at_a_time(changes: Changes, layers: Iterable[nn.Module], n_seqs: int) -> None:
    """Calls each layer once for each sequence, so that it rounds a sequence as it would alone."""

    def forward_separately(forward: AnyFunction, *args: Tensor, **kwargs: object) -> Tensor:
        # The first axis holds the sequences, or their tokens one sequence after another. Any other
        # call is made whole.
        can_split = all(isinstance(rows, Tensor) and len(rows) % n_seqs == 0 for rows in args)
        if kwargs or not can_split:
            return forward(*args, **kwargs)
        sequences = zip(*(rows.chunk(n_seqs) for rows in args), strict=True)
        return torch.cat([forward(*sequence) for sequence in sequences])

    for layer in layers:
        changes.override(layer, partial(forward_separately, layer.forward))


def without_outliers(changes: Changes, layers: Iterable[nn.Module]) -> None:
    """Makes bitsandbytes' 8-bit layers round every column, so that rows do not affect each other.

    Those layers otherwise spare each column in which any row of the batch has an outlier.
    """
    for layer in layers:
        if hasattr(vars(layer).get("state"), "threshold"):
            changes.set(layer.state, "threshold", 0.0)


def round_another_way(changes: Changes, errors: Mapping[nn.Module, float]) -> None:
    """Moves each rounding layer's input at random, by that layer's relative error in `errors`.

    How far a result then moves shows how much of it the layers' rounding could explain.
    """
    generator = torch.Generator().manual_seed(0)

    def perturb(
        error: float, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        if not args or not args[0].is_floating_point():
            return None
        rows, *other_args = args
        signs = torch.randint(-1, 2, rows.shape, generator=generator).to(rows)
        return (rows * (1 + error * signs), *other_args), kwargs

    for layer, error in errors.items():
        changes.before(layer, partial(perturb, error))
