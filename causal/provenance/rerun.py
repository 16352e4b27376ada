"""Makes a result again from its `info` alone.

A record comes from a file, so it may call only the library's public functions and the steps that
are listed here, and it chooses no place to write to.
"""

from __future__ import annotations

import inspect
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from causal.errors import CausalError
from causal.provenance.codec import Decoder, NotStored, decode
from causal.provenance.record import FUNCTIONS, NOT_RECORDED, StoredFile, identity_of

# The methods that derive one result from another. Those of the second set take another result.
_STEPS = {
    *("__getitem__", "_at", "mean", "normalized", "words", "by_role", "attention"),
    *("top", "pruned", "random", "__invert__"),
}
_STEPS_WITH_ANOTHER = {"__sub__", "__or__", "__and__"}
# The step `__getattribute__` reads one of these.
_PARTS = {"total", "direct", "indirect", "interaction", "repair"}


class Rerun:
    """One repetition of a result, and of the results that it was made from.

    Args:
        given: The user's arguments. They supply what could not be stored, or replace what was.
        any_model: Whether the model may differ from the recorded one.

    Attributes:
        changed: The names of the stored arguments that `given` replaced.
    """

    def __init__(self, model: Any, given: dict[str, Any], any_model: bool) -> None:
        self.model, self.given, self.any_model = model, given, any_model
        self.changed: list[str] = []
        # What each given argument stands for, if that could not be stored.
        self._supplied: dict[str, tuple[str, str | None]] = {}

    def result(self, info: Mapping[str, Any], is_main: bool = True) -> Any:
        """Only the main result takes changed arguments. Those that it was made from stay."""
        require_record(info)
        if not self.any_model:
            _require_same_model(made_with(info), identity_of(self.model))
        result = self._called(info["call"], is_main)
        for method, args, kwargs in info.get("derived", ()):
            if method in _STEPS_WITH_ANOTHER:
                self._require_no_change()
                args = [self.result(args[0], is_main=False)]
            elif method not in _STEPS and not (method == "__getattribute__" and args[0] in _PARTS):
                raise CausalError(f"The record has a step {method!r}, unknown here. Upgrade.")
            args = [decode(arg) if isinstance(arg, dict) else arg for arg in args]
            result = getattr(result, method)(*args, **kwargs)
        return result

    def _require_no_change(self) -> None:
        if self.changed:
            raise CausalError(
                f"This result combines two calls, and {self.changed[0]}= could mean either. Rerun "
                "each of the two results with it, and combine those."
            )

    def _called(self, call: Mapping[str, Any], is_main: bool) -> Any:
        name, nodes = call["value"]["function"], call["value"]["arguments"]
        if name not in FUNCTIONS or {"path", *NOT_RECORDED} & nodes.keys():
            raise CausalError(f"The record has a call of {name!r} that is unknown here. Upgrade.")
        decoder = Decoder(call["objects"], self.model, lambda info: self.result(info, False))
        arguments = {
            key: self._argument(decoder, key, node, is_main) for key, node in nodes.items()
        }
        if is_main:
            added = [key for key in self.given if key not in nodes and key not in self._supplied]
            arguments |= {key: self.given[key] for key in added}
            self.changed += [key for key in added if key not in NOT_RECORDED]
        blocks = arguments.pop("model_edits", [])
        # A patch's source runs under the outer blocks, so nested ones must stay apart.
        if blocks and len(nodes.get("model_edits", ())) < 2:
            blocks = [blocks]
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(self.model.edit(block))
            for key, value in arguments.items():
                if isinstance(value, StoredFile):
                    arguments[key] = _on_disk(value, stack)
            return self._function(name, arguments)(**arguments)

    def _function(self, name: str, arguments: dict[str, Any]) -> Any:
        """What to call. It takes any `self` out of the arguments, and puts the model in."""
        function, (class_name, _, method) = FUNCTIONS[name], name.rpartition(".")
        if class_name:
            cls = getattr(sys.modules[function.__module__], class_name)
            function = getattr(cls(self.model, **arguments.pop("self")), method)
        elif "self" in arguments:
            function = getattr(arguments.pop("self"), method)
        if "model" in inspect.signature(function).parameters:
            arguments["model"] = self.model
        return function

    def _argument(self, decoder: Decoder, name: str, node: Any, is_main: bool) -> Any:
        is_given = name in self.given
        # An earlier result that is given again need not be made again.
        if is_main and is_given and isinstance(node, dict) and "$result" in node:
            return self.given[name]
        try:
            stored = decoder.value(node)
        except NotStored as lacking:
            return self._supply(name, lacking)
        if is_main and is_given and name not in self._supplied:
            self.changed.append(name)
            return self.given[name]
        return stored

    def _supply(self, name: str, lacking: NotStored) -> Any:
        if name == "self":
            raise CausalError(
                f"{lacking.name}, on which this result was measured, was made by hand or by an "
                "older causal, so the record lacks it. Make it again, and repeat the call on it."
            )
        if name not in self.given:
            source = f" Its source, which is never run, was:\n\n{lacking.source}"
            raise CausalError(
                f"{lacking.name} in {name}= cannot be stored in a file. Pass that argument again: "
                f"rerun(model, {name}=...)." + (source if lacking.source else "")
            )
        meaning = (lacking.name, lacking.source)
        if self._supplied.setdefault(name, meaning) != meaning:
            raise CausalError(
                f"This result comes from two calls, with different values of {name}= that cannot "
                "be stored. Rerun each of their results with its own."
            )
        return self.given[name]


def _on_disk(file: StoredFile, stack: ExitStack) -> Path:
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="causal-"))
    file.content.tofile(path := Path(folder, Path(file.name).name))
    return path


def what_is_lacking(info: Mapping[str, Any]) -> str:
    """For a result without a record of its call."""
    if "weights" in info or "versions" not in info:
        return "It was put together by hand or from several results, and not by one call"
    return (
        f"It was made by causal {info['versions'].get('causal')}, and its record lacks the "
        "prompts, the edits' tensors, some options, the model's revision and the digest of its "
        "weights"
    )


def require_record(info: Mapping[str, Any]) -> None:
    if "call" not in info:
        raise CausalError(
            f"This result cannot be rerun. {what_is_lacking(info)}. Repeat the original code; "
            "`info` has what was recorded."
        )
    for method, args, _ in info.get("derived", ()):
        if method in _STEPS_WITH_ANOTHER:
            require_record(args[0])
            one, other = made_with(info), made_with(args[0])
            if any(one.get(key) != other.get(key) for key in ("weights", "adapter")):
                raise CausalError(
                    "This combines the results of two models, and rerun takes one. Rerun each "
                    "result on its own model, and combine those."
                )


def made_with(info: Mapping[str, Any]) -> dict[str, Any]:
    """The model and the versions that its call ran with."""
    return dict(info["call"]["value"]["made_with"])


def _require_same_model(info: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    name = str(info.get("model")).removesuffix(" with an adapter")
    options = (f", {key}={info[key]!r}" for key in ("revision", "dtype") if info.get(key))
    load = f"causal.load({info.get('adapter_source', name)!r}{''.join(options)})"
    if info.get("adapter_source"):
        load = f"the adapter {info['adapter_source']!r} in {info['dtype']}"
    if found.get("adapter") != info.get("adapter"):
        cause = f"has {_adapter(found)}, and the result was made with {_adapter(info)}"
        fix = "Set that"
    elif "dtype" in found and found["dtype"] != info["dtype"]:
        cause, fix = f"is in {found['dtype']}, and the result in {info['dtype']}", f"Use {load}"
    elif found["weights"] != info["weights"]:
        cause = f"has other weights than the {name} that made the result"
        fix = f"Use that one, which is {load} unless it was changed after loading"
    elif found.get("hooks") != info.get("hooks"):
        has = "has torch hooks, and the result was made without any"
        cause = has if found["hooks"] else "lacks the torch hooks that the result was made with"
        fix = "Remove them" if found["hooks"] else "Register them again"
    else:
        return
    raise CausalError(f"This model {cause}. {fix}, or pass any_model=True to go on with this one.")


def _adapter(info: Mapping[str, Any]) -> str:
    return f"the adapter {info['adapter']!r}" if info.get("adapter") else "no adapter"
