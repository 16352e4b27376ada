"""A way into attention that leaves the computing to the family's own function.

transformers lets a model name its attention function. Ours hands each call to the handler set
for that module, if there is one, and otherwise passes it on. Weights are reached by catching
the softmax inside the family's eager function, so softcaps, sinks and biases stay theirs.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from causal.errors import CausalError

# Two names, so that a call knows whether the user's model allowed the fused kernel.
_EAGER, _FUSED = "causal_unfused", "causal_fused"
SOFTMAXES = (torch.nn.functional.softmax, torch.softmax, Tensor.softmax)

OnWeights = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Attention:
    """One call of the attention function. Tensors are `[batch, head, position, unit]`."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    options: dict[str, Any]

    def compute(self, on_weights: OnWeights | None = None) -> tuple[Tensor, Tensor | None]:
        """The output `[batch, position, head, unit]`; `on_weights(weights, scores)` may edit."""
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        arguments = (self.module, self.q, self.k, self.v, self.mask)
        eager = _eager_function(type(self.module).forward)
        if on_weights is not None:
            with CatchSoftmax(on_weights):
                return eager(*arguments, **self.options)
        fused = getattr(self.module.config, "_attn_implementation", None) == _FUSED
        if fused and all(self.options.get(name) is None for name in ("softcap", "s_aux")):
            return sdpa_attention_forward(*arguments, **self.options)
        return eager(*arguments, **self.options)


Handler = Callable[[Attention], tuple[Tensor, Tensor | None]]
_handlers: dict[nn.Module, Handler] = {}


class CatchSoftmax(TorchFunctionMode):
    def __init__(self, on_weights: OnWeights) -> None:
        super().__init__()
        self.on_weights = on_weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.on_weights(result, args[0]) if func in SOFTMAXES else result


@functools.cache
def _eager_function(method: Any) -> Any:
    forward = inspect.unwrap(method)
    if "ALL_ATTENTION_FUNCTIONS" not in getattr(getattr(forward, "__code__", None), "co_names", ()):
        return None
    return forward.__globals__.get("eager_attention_forward")


def uses_interface(module: nn.Module) -> bool:
    return _eager_function(type(module).forward) is not None


def _dispatch(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any
) -> Any:
    mask = rest[0] if rest else options.pop("attention_mask", None)
    call = Attention(module, q, k, v, mask, options)
    return _handlers.get(module, Attention.compute)(call)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask

    for name in (_EAGER, _FUSED):
        AttentionInterface.register(name, _dispatch)
        # Without a mask function of the same name, transformers builds no mask at all.
        AttentionMaskInterface.register(name, eager_mask)


def handler_of(module: nn.Module) -> Handler:
    return _handlers.get(module, Attention.compute)


@contextmanager
def handling(module: nn.Module, handler: Handler) -> Iterator[None]:
    previous = _handlers.get(module)
    try:
        _handlers[module] = handler
        yield
    finally:
        if previous is None:
            _handlers.pop(module, None)
        else:
            _handlers[module] = previous


@contextmanager
def our_backend(modules: list[nn.Module], fused: bool = True) -> Iterator[None]:
    """Route the model's attention through `_dispatch`, if its family allows that."""
    _register()
    configs: dict[int, Any] = {}
    if any(map(uses_interface, modules)):
        configs = {id(c): c for module in modules if (c := vars(module).get("config")) is not None}
    saved = [(c, c._attn_implementation) for c in configs.values() if hasattr(c, "sub_configs")]
    try:
        for config, name in saved:
            known = name in (None, "eager", "sdpa", "flex_attention", _EAGER, _FUSED)
            if not known and "flash" not in name:
                raise CausalError(
                    f"The model computes attention with {name!r}, which would be bypassed. "
                    "Load it with attn_implementation='sdpa' or 'eager'."
                )
            allowed = fused and name not in (None, "eager", _EAGER)
            config._attn_implementation_internal = _FUSED if allowed else _EAGER
        yield
    finally:
        for config, name in saved:
            config._attn_implementation_internal = name
