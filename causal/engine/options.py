"""The running options: how a call is run, as opposed to what it computes.

Each option is declared once, in one of the `TypedDict`s below. A public function ends its signature
with `**options: Unpack[...]` of the group that applies to it. `takes_running_options` spells them
out for `help`, and refuses a misspelt one. Editors that use Pyright complete the names from the
`TypedDict`. Those that use Jedi follow `**options` from call to call as far as `RunOptions`, so a
function passes its options on with `**`.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from typing import (
    Any,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
)

from causal.engine.budget import readable
from causal.hooks.runtime.precision import Precision
from causal.support.errors import CausalError, check_choice
from causal.support.storage import PathLike

P = ParamSpec("P")
R = TypeVar("R")


class DaskClient(Protocol):
    def get_executor(self, **options: object) -> Executor: ...


EngineName: TypeAlias = Literal["auto", "fast", "plain"]
Memory: TypeAlias = int | float | str | None
Folder: TypeAlias = PathLike | None
ExecutorLike: TypeAlias = Executor | DaskClient | None


class ProgressOption(TypedDict, total=False):
    progress: bool | None


class ExecutorOption(TypedDict, total=False):
    executor: ExecutorLike


class EngineOption(TypedDict, total=False):
    engine: EngineName


class PassOptions(ProgressOption, total=False):
    """For one pass over some prompts, such as `model.run`."""

    precision: Precision


class LocalOptions(ProgressOption, total=False):
    """For applying something that is already fitted."""

    memory: Memory


class FitOptions(LocalOptions, total=False):
    """For fitting an explainer, which chooses its own precision."""

    checkpoint: Folder


class TrainingOptions(FitOptions, PassOptions, total=False):
    """For training. Each step needs the one before, so there is no executor."""


class BatchOptions(TrainingOptions, ExecutorOption, total=False):
    """For work that can be cut by example."""


class EngineOptions(BatchOptions, EngineOption, total=False):
    """For work that runs many edited variants, which the fast engine can speed up."""


class Resources(EngineOptions, total=False):
    """All the running options, as a sweep takes them.

    They are `progress`, `memory`, `checkpoint`, `executor`, `precision`, `engine` and `dry_run`.
    Each function's help lists and explains those that it takes.
    """

    dry_run: bool


class GenerateOptions(TypedDict, total=False):
    """The usual options of transformers' `generate`, for editors. Its others are accepted too."""

    max_new_tokens: int
    min_new_tokens: int
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    eos_token_id: int | list[int] | None
    stop_strings: str | list[str]
    generation_config: Any
    skip_special_tokens: bool
    compile: bool


class EngineAndGenerateOptions(EngineOptions, GenerateOptions, total=False):
    """For methods that generate text under many edited variants."""


@dataclass(frozen=True)
class RunOptions:
    """The running options of one call, with their defaults filled in."""

    precision: Precision = "auto"
    engine: EngineName = "auto"
    memory: Memory = None
    checkpoint: Folder = None
    executor: Executor | None = None
    dry_run: bool = False
    progress: bool | None = None


DEFAULTS = {field.name: field.default for field in fields(RunOptions)}


def run_options(**keywords: Any) -> RunOptions:
    """Picks the running options out of a function's keywords, and checks them."""
    for name in other_options(keywords):
        keywords.pop(name)
    options = RunOptions(**keywords)
    executor = keywords.get("executor")
    if executor is not None and hasattr(executor, "get_executor"):  # It is a Dask client.
        # With `pure=False`, Dask runs every task anew, even one that equals an earlier one.
        options = replace(options, executor=executor.get_executor(pure=False))
    check_choice("engine", options.engine, get_args(EngineName))
    if not isinstance(options.checkpoint, str | os.PathLike | None):
        raise CausalError(f"checkpoint= is the path of a folder, not {options.checkpoint!r}.")
    if not isinstance(options.executor, Executor | None):
        raise CausalError(
            "executor= takes a Dask client or a concurrent.futures.Executor, not "
            f"{options.executor!r:.60}."
        )
    return options


def other_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that are not running options, such as those for `generate`."""
    return {name: value for name, value in keywords.items() if name not in DEFAULTS}


def takes_running_options(function: Callable[P, R]) -> Callable[P, R]:
    """Spells out `**options: Unpack[...]` in the signature that `help` and notebooks show.

    A keyword that the function does not take is refused. If the `TypedDict` has more than running
    options, those stay behind the `**`, and the function checks them itself.
    """
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    declared = _unpacked_keys(rest, function.__globals__)
    running = [name for name in DEFAULTS if name in declared]
    if not running:
        return function
    for name in running:
        named.append(
            inspect.Parameter(
                name,
                rest.KEYWORD_ONLY,
                default=DEFAULTS[name],
                annotation=Resources.__annotations__[name],
            )
        )
    accepted = [parameter.name for parameter in named]
    takes_others = len(declared) > len(running)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs:
            if name in accepted:
                continue
            if name in DEFAULTS:
                raise CausalError(f"{name}= does not apply to {function.__name__}. Drop {name}=.")
            if not takes_others:
                check_choice("argument", name, accepted)
        return function(*args, **kwargs)

    parameters = [*named, rest] if takes_others else named
    vars(checked)["__signature__"] = signature.replace(parameters=parameters)
    return checked


def _unpacked_keys(parameter: inspect.Parameter, namespace: dict[str, object]) -> list[str]:
    """Returns the keys of the `TypedDict` in `**parameter: Unpack[...]`, if that is its form."""
    annotation = parameter.annotation
    if parameter.kind is not parameter.VAR_KEYWORD:
        return []
    if isinstance(annotation, str):  # The module has `from __future__ import annotations`.
        annotation = eval(annotation, namespace)
    if get_origin(annotation) is not Unpack:
        return []
    (typed_dict,) = get_args(annotation)
    return list(typed_dict.__annotations__)


@dataclass(frozen=True)
class Estimate:
    """What `dry_run=True` returns.

    Attributes:
        variants: Edited runs for each example.
        memory: The expected peak beyond the model, in bytes, with the result.
        result: The size of the result, in bytes.
        seconds: The expected time with no executor, scaled up from a timed sample.
    """

    variants: int
    examples: int
    memory: int
    result: int
    seconds: float
    engine: str

    def __repr__(self) -> str:
        time = (
            f"{self.seconds:.1f} s" if self.seconds < 60 else timedelta(seconds=int(self.seconds))
        )
        return (
            f"{self.variants:,} variants x {self.examples:,} examples on the {self.engine} engine: "
            f"about {time}, and {readable(self.memory)} of memory beyond the model "
            f"(the result is {readable(self.result)})"
        )
