"""Optional: fits the chunks of a recurrent mixer's scan to the prompts, on a CPU.

Such a scan pads each sequence to whole chunks of 64 or 256 tokens, and its work grows with their
square. Their size does not change the result, as the self-check confirms.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import first_tensor
from causal.hooks.runtime.hooked_model import HookedModel

_LONGEST = 64


def chunked_mixers(hooked: HookedModel) -> list[nn.Module]:
    """A GPU's kernels have sizes of their own."""
    modules = (mixer.module for layer in hooked.arch.layers for mixer in layer.mixers)
    found = [m for m in modules if hasattr(m, "chunk_size") or _passes_on(type(m).forward)]
    return found if hooked.device.type == "cpu" else []


@functools.cache
def _passes_on(method: Any) -> bool:
    """Whether it takes any keyword, and calls a function that has a `chunk_size`."""
    forward = inspect.unwrap(method)
    called = filter(inspect.isfunction, map(forward.__globals__.get, forward.__code__.co_names))
    takes_one = any("chunk_size" in inspect.signature(function).parameters for function in called)
    return takes_one and inspect.getfullargspec(forward).varkw is not None


def _run(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    given = first_tensor((args, kwargs))
    assert given is not None
    size = math.ceil(given.shape[1] / math.ceil(given.shape[1] / _LONGEST))
    if not hasattr(module, "chunk_size"):
        return forward(*args, **kwargs, chunk_size=size)
    with Changes() as changes:
        changes.set(module, "chunk_size", size)
        return forward(*args, **kwargs)


@contextmanager
def fitted(hooked: HookedModel) -> Iterator[None]:
    with Changes() as changes:
        for module in chunked_mixers(hooked):
            changes.override(module, functools.partial(_run, module, module.forward))
        yield
