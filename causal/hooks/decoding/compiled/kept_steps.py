"""Keeps a model's compiled steps for later batches and calls, while they still stand for it.

A step's graph holds the model's own weights, so it sees what is written to them. All else about the
model is fixed when the step is recorded. A change of that kind makes the kept steps useless.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from causal.hooks.architecture.hook_points import Architecture
from causal.hooks.decoding.compiled.static_step import StaticStep, StepShape
from causal.hooks.runtime.hooked_model import HookedModel

# Each step holds a cache of keys and values, so only the most recently used are kept.
_MOST_STEPS = 4
_SCALARS = (bool, int, float, str)


class _Kept(NamedTuple):
    """A step, or why none could be made, with the shape and the circumstances that it is for."""

    circumstances: object
    shape: StepShape
    outcome: StaticStep | str


class _HeldTensor:
    """A tensor that a graph may read. It equals any other that reads the same memory alike.

    Weights that were made in inference mode are replaced by new views of them in every call.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _HeldTensor):
            return False
        return self.tensor is other.tensor or self._memory() == other._memory()

    def _memory(self) -> object:
        tensor = self.tensor
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class KeptSteps:
    """The steps of one model as it is now, with the most recently used last.

    *Circumstances* are all that decides a step's graph besides the model and the step's shape.
    """

    def __init__(self, arch: Architecture, state: object) -> None:
        self.arch = ref(arch)  # A strong reference would keep the model alive.
        self.state = state
        self._kept: list[_Kept] = []

    def find(self, circumstances: object, shape: StepShape) -> StaticStep | str | None:
        """Returns a step that serves, or why making one failed, or `None` if none was tried."""
        for index, kept in enumerate(self._kept):
            failed = isinstance(kept.outcome, str)
            fits = kept.shape == shape if failed else kept.shape.serves(shape)
            if fits and kept.circumstances == circumstances:
                self._kept.append(self._kept.pop(index))
                return kept.outcome
        return None

    def make_room(self) -> None:
        """Drops the least recently used step, if another could not be kept beside it."""
        del self._kept[: 1 - _MOST_STEPS]

    def keep(self, circumstances: object, shape: StepShape, outcome: StaticStep | str) -> None:
        self._kept.append(_Kept(circumstances, shape, outcome))

    def clear(self) -> None:
        self._kept.clear()


_by_model: WeakKeyDictionary[HookedModel, KeptSteps] = WeakKeyDictionary()


def kept_steps(hooked: HookedModel) -> KeptSteps:
    """Returns the model's kept steps, of which there are none if the model has changed."""
    state = list(_tensors_and_tables(hooked.hf))
    kept = _by_model.get(hooked)
    # The model gets a new `arch` whenever a module, a setting of one or the config has changed.
    if kept is None or kept.arch() is not hooked.arch or kept.state != state:
        kept = _by_model[hooked] = KeptSteps(hooked.arch, state)
    return kept


def _tensors_and_tables(model: nn.Module) -> Iterator[object]:
    """Yields which tensors the modules hold, and their tables of settings, as of LoRA's scales."""
    for module in model.modules():
        for value in chain(
            module._parameters.values(), module._buffers.values(), vars(module).values()
        ):
            if isinstance(value, Tensor):
                yield _HeldTensor(value)
            elif type(value) in (list, tuple, dict) and value:
                items = value.values() if isinstance(value, dict) else value
                if all(isinstance(item, _SCALARS) for item in items):
                    yield repr(value)
