"""How a public call on a distributed model begins: the ranks confirm that it is one call.

Ranks that ran different prompts or edits would add up shards that have nothing to do with each
other, and no error would show it. So one agreement compares their arguments and their machines, and
refuses on every rank if those differ. It also settles the free memory and the random numbers.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

from causal.engine.call import Call
from causal.engine.call_digests import digests_of_call, machine_of
from causal.engine.loaded_model import ModelHandle
from causal.engine.memory import FreeMemory, sharing_memory
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.model_identity import digest_of_weights, has_new_weights
from causal.support.errors import CausalError, attempt
from causal.support.ranks import ALONE, Ranks, enclosing_ranks
from causal.support.ranks.failures import named
from causal.support.ranks.generators import States, drawing_as, generator_states

P = ParamSpec("P")
R = TypeVar("R")
# A model is looked for so deep in an argument, as in a list of edits whose `Patch` names one.
_DEEPEST_MODEL = 4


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

    digests: dict[str, str | None]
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
        digests_of_call(arguments, hooked),
        machine_of(device),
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


def _require_same_call(name: str, everyone: Sequence[_Introduction]) -> None:
    """Raises unless every rank's arguments and machine are the first's. The list is by rank."""
    first = everyone[0]
    for what in dict.fromkeys(what for rank in everyone for what in rank.digests):
        expected = first.digests.get(what)
        if what in first.digests and expected is None:
            raise CausalError(
                f"In {name}(), the ranks cannot compare {what} to confirm that they make the same "
                "call. Let it hold only plain values, tensors and functions."
            )
        if others := [n for n, rank in enumerate(everyone) if rank.digests.get(what) != expected]:
            raise CausalError(
                f"In {name}(), {named(others)} and rank 0 differ in {what}. The ranks run one "
                "model together, so all must make the same call. Seed whatever is random, sort "
                "sets, and let no function use a variable that differs by rank, such as a log."
            )
    for what, ours in first.machine.items():
        for number, rank in enumerate(everyone):
            if (theirs := rank.machine.get(what)) != ours:
                raise CausalError(
                    f"Ranks 0 and {number} differ in their {what}: {ours} and {theirs}. They would "
                    "round differently, and fall out of step. Start all ranks alike."
                )
