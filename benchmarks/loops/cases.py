"""What a case is given, what it returns, and the register of all cases."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

import causal
from benchmarks.loops.inputs import SIZES, pairs_of
from benchmarks.loops.subject import Subject

CASES = {}


class NotApplicable(Exception):
    """The case needs another kind of model or input."""


@dataclass(frozen=True)
class Case:
    """Attributes:
    name: The function that is timed, and after any colon, how it is called.
    target: Whether the case is in the group `targets`.
    passes: Whether the loop is only the passes that the method's definition needs.
    short: Whether the case has short prompts of its own, and so is not run at other lengths.
    process: Whether each call is a new process, so that none is warm.
    """

    name: str
    build: Callable
    target: bool = False
    passes: bool = False
    short: bool = False
    process: bool = False

    @property
    def verb(self):
        return self.name.partition(":")[0]


def case(name, **traits):
    def register(build):
        CASES[name] = Case(name, build, **traits)
        return build

    return register


@dataclass
class Trial:
    """Attributes:
    ours: Our call, with no arguments.
    loop: A function of a `Plain` model. It may return numbers, or `{index: numbers}` for the cells
        that it ran.
    values: From our result to the same numbers, if the two are comparable.
    peers: By a peer's name, a function of what `Subject.peer` gives.
    """

    ours: Callable
    loop: Callable
    values: Callable | None = None
    peers: dict = field(default_factory=dict)


def in_hook_libraries(loop):
    """Both take the same hooks as `Plain`, so the same loop runs in them."""
    return {"TransformerLens": loop, "nnsight": loop}


@dataclass
class Setup:
    """The model and inputs of one call.

    Attributes:
        repeated: Whether the model has just been called on these prompts.
        prepared: What a case has made beforehand, which lasts over its calls.
        result: Of our call, once it has run. A search's loop reads from it how long to go on.
    """

    subject: Subject
    model: causal.Model
    size_name: str = "small"
    length: str = "short"
    seed: int = 0
    precision: str = "auto"
    repeated: bool = False
    prepared: dict = field(default_factory=dict)
    result: Any = None

    @property
    def size(self):
        return SIZES[self.size_name]

    def draw(self, count, purpose):
        seed = zlib.crc32(f"{self.seed} {purpose}".encode())
        return pairs_of(self.subject.tokenizer, count, self.length, seed)

    @cached_property
    def pairs(self):
        return self.draw(self.size.pairs, "pairs")

    @cached_property
    def other_pairs(self):
        return self.draw(self.size.pairs, "other pairs")

    @property
    def prompts(self):
        return self.pairs.clean

    @property
    def few_prompts(self):
        """For methods that run each prompt many times."""
        return self.prompts[: self.size.pairs // 4]

    @cached_property
    def corpus(self):
        return causal.Prompts(self.draw(self.size.corpus, "corpus").clean.text)

    @property
    def labels(self):
        """Whether each prompt of the corpus names the subject first."""
        return [number % 2 for number in range(self.size.corpus)]

    @property
    def middle(self):
        return self.model.n_layers // 2

    @property
    def layers(self):
        """Evenly spread, since a late layer costs us less than an early one."""
        depth = self.model.n_layers
        count = self.size.layers or depth
        return [(2 * number + 1) * depth // (2 * count) for number in range(count)]

    @cached_property
    def vector(self):
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randn(self.model.d_model, generator=generator).to(self.model.hf.device)

    def once(self, make):
        """Prepares something at a case's first call. It is not timed."""
        if not self.prepared:
            self.prepared["value"] = make()
        return self.prepared["value"]

    def call(self, function, *args, **options):
        """Our call, with the chosen precision and without a progress bar, where it takes those."""
        parameters = inspect.signature(function).parameters
        if "precision" in parameters:
            takes_precision = parameters["precision"].default == "auto"
        else:
            takes_precision = "resources" in parameters or "options" in parameters
        if takes_precision:
            options.setdefault("precision", self.precision)
        if "progress" in parameters:
            options["progress"] = False
        return partial(function, *args, **options)

    def verb(self, function, *args, **options):
        """As `call`, for a function whose first argument is the model."""
        return self.call(function, self.model, *args, **options)
