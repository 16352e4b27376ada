"""How a public call on a distributed model begins: the ranks confirm that it is one call.

Ranks that ran different prompts or edits would add up shards that have nothing to do with each
other, and no error would show it. So one agreement compares their arguments and their machines, and
refuses on every rank if those differ. It also settles the free memory and the random numbers.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from causal.engine.call import BareCall, Call
from causal.engine.checkpoints.identity import SchemaDigester
from causal.engine.loaded_model import ModelHandle
from causal.engine.memory import FreeMemory, sharing_memory
from causal.hooks.lowlevel.changes import user_hooks
from causal.hooks.lowlevel.float32 import without_widening
from causal.hooks.lowlevel.products import cpu_has_bfloat16
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.model_identity import digest_of_weights, has_new_weights
from causal.results.provenance.repeatable import Repeatable
from causal.support.errors import CausalError, attempt
from causal.support.ranks import ALONE, Ranks, enclosing_ranks
from causal.support.ranks.failures import named
from causal.support.ranks.generators import States, drawing_as, generator_states

P = ParamSpec("P")
R = TypeVar("R")
# Ranks may differ in these arguments, which leave the numbers alone.
_FREE_ARGUMENTS = ("progress",)
# Only the first rank writes to these folders, so the others need only agree that there is one.
_FOLDERS = ("checkpoint", "path")
# The ranks compare or share what these functions return, so what they hold need not be the same.
_CHECKED_BY_VALUE = ("metric", "judge")
# A model is looked for so deep in an argument, as in a list of edits whose `Patch` names one.
_DEEPEST_MODEL = 4
_NUMBERED_DEVICE = re.compile(r"(cuda|xpu):\d+")


def in_lockstep(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function that runs a model, so that the model's ranks run it together."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> R:
        args = tuple(map(_list_if_iterator, args))
        kwargs = {name: _list_if_iterator(value) for name, value in kwargs.items()}
        if Ranks.world is None:
            return function(*args, **kwargs)
        # Binding fails if an argument is missing or unknown, which the function itself explains.
        bound = attempt(lambda: signature.bind(*args, **kwargs).arguments)
        arguments = {"arguments": args, **kwargs} if isinstance(bound, Exception) else bound
        with same_call(function.__qualname__, {**arguments, **kwargs}):
            return function(*args, **kwargs)

    return run


def _list_if_iterator(argument: object) -> object:
    """Reads an iterator into a list, so that it can be compared and recorded as well as used."""
    return list(argument) if isinstance(argument, Iterator) else argument


class _Introduction(NamedTuple):
    """What a rank tells the others when a call begins.

    Attributes:
        digests: By the words for it, a digest of each thing that the user gave the call.
        has_new_weights: Whether its part of the weights has changed since ranks compared theirs.
    """

    digests: dict[str, str]
    machine: dict[str, object]
    memory: FreeMemory
    generators: States
    has_new_weights: bool


@contextmanager
def same_call(name: str, arguments: Mapping[str, object]) -> Iterator[None]:
    """Runs the block on all ranks of the arguments' models, once it is known to be the same."""
    models = [hooked for hooked in _models_in(list(arguments.values())) if hooked.ranks]
    if not models:
        with ALONE.together():
            yield
        return
    hooked = models[0]
    ranks = hooked.ranks
    assert ranks is not None
    enclosing = enclosing_ranks()
    _require_same_layout([model.ranks for model in models if model.ranks], enclosing or ranks)
    if enclosing is not None:  # The call is part of one that has been compared.
        with ranks.together():
            yield
        return

    device = hooked.device
    own = _Introduction(
        _digests(arguments, hooked),
        _machine(device),
        FreeMemory.here(device),
        generator_states(),
        any(map(has_new_weights, models)),
    )

    def forget() -> None:
        for model in models:
            model.forget_findings()
            model.known_products.clear()

    with ranks.call(f"{name}()", own, forget) as everyone:
        _require_same_call(name, everyone)
        if any(rank.has_new_weights for rank in everyone):
            for model in models:
                digest_of_weights(model)  # This refuses ranks whose weights no longer agree.
        with sharing_memory([rank.memory for rank in everyone]), drawing_as(everyone[0].generators):
            yield


@contextmanager
def same_edits(model: ModelHandle, edits: object) -> Iterator[None]:
    """Opens a `model.edit` block on all ranks, in which an edit draws the same random numbers."""
    if model._hooked.ranks is None:
        yield
        return
    with same_call("Model.edit", {"model": model, "edits": edits}):
        first = generator_states()
    with drawing_as(first):
        yield


def _models_in(value: object, depth: int = _DEEPEST_MODEL) -> Iterator[HookedModel]:
    """Yields the models in a collection, or in the attributes of this library's objects."""
    inner: Iterable[object] = ()
    if isinstance(value, ModelHandle):
        yield value._hooked
    elif isinstance(value, Call):
        yield value.hooked
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, dict):
        inner = value.values()
    elif _is_ours(value):
        inner = getattr(value, "__dict__", {}).values()
    for item in inner if depth else ():
        yield from _models_in(item, depth - 1)


def _is_ours(value: object) -> bool:
    return any(base.__module__.startswith("causal.") for base in type(value).__mro__)


def _require_same_layout(of_models: Sequence[Ranks], running: Ranks) -> None:
    if any(ranks.replica != running.replica for ranks in of_models):
        raise CausalError(
            "This call uses models that are split over different ranks. Load all of them with the "
            "same distributed_config, or load the smaller one without any."
        )


class _CallDigester(SchemaDigester):
    """Digests an argument without running a model, and without what is natural to each rank.

    Args:
        reads_functions: Whether a function counts with the values that it uses, or just by name.
    """

    def __init__(self, reads_functions: bool) -> None:
        super().__init__()
        self._reads_functions = reads_functions

    def __call__(self, value: object) -> str:
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, str) and (device := _NUMBERED_DEVICE.fullmatch(value)):
            return device[1]
        if isinstance(value, Tensor) and hasattr(value, "device_mesh"):  # It is a shard.
            return str(value.shape)
        if isinstance(value, ModelHandle):
            hooked = value._hooked
            return f"{hooked.identity.name} {hooked.hf.dtype} {len(hooked.arch.locations)}"
        if isinstance(value, HookedModel | BareCall) or hasattr(type(value), "base_model"):
            return type(value).__name__
        return super().__call__(value)

    def parts(self, value: object) -> Iterable[object]:
        if hasattr(value, "data_vars") and isinstance(value, Mapping):  # It is xarray's dataset.
            return _parts_of_dataset(value)
        if callable(value) and not self._reads_functions:
            return [getattr(value, "__name__", type(value).__name__)]
        return super().parts(value)

    def parts_of_instance(self, value: Any) -> list[object]:
        if not type(value).__module__.startswith("causal.") or not hasattr(value, "__dict__"):
            return super().parts_of_instance(value)
        # A result's `info` has the time that it took. Cached properties and other private
        # attributes may have been filled by a figure that one rank drew.
        names = vars(value).keys() - {"info"} - set(dir(type(value)))
        if not isinstance(value, Repeatable):
            names = {name for name in names if not name.startswith("_")}
        return [type(value).__name__, {name: vars(value)[name] for name in sorted(names)}]


def _parts_of_dataset(dataset: Any) -> list[object]:
    """Returns a dataset's values, or for a store of `collect` what identifies them."""
    if "identity" not in dataset.attrs:
        return [(name, array.to_numpy()) for name, array in dataset.items()]
    # A store may be far larger than memory. Its labels tell which part of it has been selected.
    labels = [(name, array.to_numpy()) for name, array in sorted(dataset.coords.items())]
    return [dataset.attrs["identity"], sorted(dataset.data_vars), labels]


def _digests(arguments: Mapping[str, object], hooked: HookedModel) -> dict[str, str]:
    """Returns digests of the arguments, and of the state that the user has put the model in."""

    def digest(value: object, reads_functions: bool = True) -> str:
        # What cannot be read must not raise here, where the other ranks would not hear of it.
        with without_widening():
            outcome = attempt(lambda: _CallDigester(reads_functions)(value))
        return outcome if isinstance(outcome, str) else _CallDigester(False)(type(value))

    arguments = {
        name: value is None if name in _FOLDERS else value for name, value in arguments.items()
    }
    digests = {
        f"{name}=": digest(value, reads_functions=name not in _CHECKED_BY_VALUE)
        for name, value in arguments.items()
        if name not in _FREE_ARGUMENTS and not name.endswith("options")
    }
    device_type = hooked.device.type
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    hooks = [hook for module in hooked.hf.modules() for hook in user_hooks(module) if hook]
    return digests | {
        "the open model.edit blocks": digest(hooked.lock.edit_stack),
        "the hooks on the model": digest(hooks, reads_functions=False),
        "torch's gradient mode or autocast": str((torch.is_grad_enabled(), autocast)),
    }


def _machine(device: torch.device) -> dict[str, object]:
    """Returns what decides the kernels that are chosen, and the last bits of their results.

    Ranks that round differently would choose different tokens or experts, and reach different
    verdicts in the self-checks.
    """
    machine: dict[str, object] = {"versions": _versions()}
    for variable in ("CAUSAL_HALF_PRODUCTS", "CAUSAL_PACK"):
        machine[variable] = os.environ.get(variable)
    if device.type == "cuda":
        return machine | {"device": torch.cuda.get_device_name(device)}
    if device.type != "cpu":
        return machine | {"device": device.type}
    instructions = torch.backends.cpu.get_cpu_capability()
    instructions += " bfloat16" if cpu_has_bfloat16() else ""
    instructions += " AMX" if torch.cpu._is_amx_tile_supported() else ""
    return machine | {"device": instructions, "number of threads": torch.get_num_threads()}


@functools.cache
def _versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "numpy"))


def _require_same_call(name: str, everyone: Sequence[_Introduction]) -> None:
    """Raises unless every rank's arguments and machine are the first's. The list is by rank."""
    first = everyone[0]
    for what in dict.fromkeys(what for rank in everyone for what in rank.digests):
        expected = first.digests.get(what)
        if others := [n for n, rank in enumerate(everyone) if rank.digests.get(what) != expected]:
            raise CausalError(
                f"In {name}(), {named(others)} and rank 0 differ in {what}. The ranks run one "
                "model together, so all must make the same call. Seed whatever is random, sort "
                "sets, and let no function that is passed use the rank."
            )
    for what, ours in first.machine.items():
        for number, rank in enumerate(everyone):
            if (theirs := rank.machine.get(what)) != ours:
                raise CausalError(
                    f"Ranks 0 and {number} differ in their {what}: {ours} and {theirs}. They would "
                    "round differently, and fall out of step. Start all ranks alike."
                )
