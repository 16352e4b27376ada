"""Whole forward passes over batches of examples, for methods that need gradients or bulk reads."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array, Line
from causal.data.prompts import Prompts
from causal.engine.advice import warn_if_partly_read
from causal.engine.budget import chunks, examples_of, gradient_tokens
from causal.errors import CausalError
from causal.hooks import deferred
from causal.hooks.actions import Action, Program
from causal.hooks.anatomy import Point
from causal.hooks.edits import Edit, as_edits
from causal.hooks.plumbing import Stop, to_device
from causal.hooks.sources import Sources
from causal.interrupts import guarded
from causal.metrics import Metric, Scorer, choose_metric
from causal.model import Model, require_model
from causal.progress import progress_bar


class Batch:
    """Some whole examples, with the held edits bound."""

    def __init__(
        self,
        sources: Sources,
        lines: Sequence[Line],
        n: int,
        metric: Metric,
        held: Sequence[Edit] = (),
    ) -> None:
        self.network, self.lines = sources.network, lines
        self.run = sources.open(lines, n, lenient=True)
        self.held: list[Action] = [*self.run.ambient, *self.run.bind(held)]
        self.scorer = Scorer(metric, lines, self.network.narrows)
        self.examples = examples_of(lines)
        # For each line, its example counted within this batch.
        self.example = np.cumsum([not line.spare for line in lines]) - 1

    def real(self, track: int = 0) -> Tensor:
        """`[line, position]`: where there is a token."""
        return to_device(self.run.scope.positions(None, track).table >= 0, self.network.device)

    def logits(
        self,
        actions: Iterable[Action] = (),
        *,
        copies: int = 1,
        around: Callable[[Any], AbstractContextManager[Any]] = lambda wires: nullcontext(),
        stop: Point | None = None,
        since: Point | None = None,
    ) -> Tensor:
        """At each read, for `copies` of the batch stacked one after another."""
        with torch.no_grad():
            self.run.prefetch()
        reads, count = self.scorer.reads, len(self.lines)
        rows = (reads.line + count * np.arange(copies)[:, None]).ravel()
        return self.network.forward(
            self.lines,
            np.tile(np.arange(count), copies),
            Program([*self.held, *actions], stop=stop),
            (rows, np.tile(reads.position, copies)),
            vocabulary=self.scorer.vocabulary,
            around=around,
            since=since,
        )

    def visit(self, actions: Sequence[Action]) -> None:
        """Run only as far as the last of these actions."""
        taps = self.network.anatomy.taps
        with suppress(Stop):
            self.logits(actions, stop=max((a.point for a in actions), key=lambda p: taps[p].time))

    def values(self, logits: Tensor) -> Tensor:
        """The metric, `[copy, example]`."""
        reads = len(self.scorer.reads)
        terms = self.scorer.terms(logits, np.arange(len(logits)) % reads)
        return self.scorer.combine(terms.unflatten(0, (-1, reads)))

    def per_example(self, by_line: Tensor) -> Tensor:
        """Sums over the lines of each example."""
        total = by_line.new_zeros(len(self.examples), *by_line.shape[1:])
        return total.index_add(0, to_device(self.example, by_line.device), by_line)

    def compare_with(self, clean: Prompts | None = None) -> None:
        """Give KL its reference: the unedited run of `clean`, by default of these lines."""
        if self.scorer.metric.needs_reference:
            with torch.no_grad():
                self.run.prefetch()
                if clean is None:
                    self.scorer.reference = self.run.execute((), self.scorer.reads)
                else:
                    self.scorer.reference = self.run.donors.of(clean).run(True)


class Passes:
    """Prompts cut into batches that a backward pass has room for. See `passes`."""

    def __init__(
        self, model: Model, prompts: Prompts, metric: Any, edits: Any, memory: Any, extra: int
    ) -> None:
        self.model, self.network, self.prompts = model, model._network, prompts
        self.sources, self.held = model._sources(), as_edits(edits)
        if isinstance(metric, Metric):
            self.metric = metric
        else:
            self.metric = choose_metric(metric, prompts, model.encoder)
        self.lines = model.encoder.lines(prompts)
        warn_if_partly_read(self.metric, self.lines)
        self.tokens = gradient_tokens(self.network, self.lines, memory, extra)
        self.check(self.held)

    def check(self, edits: Sequence[Edit]) -> None:
        """Refuse bad sites and spans now, whichever batch they are in."""
        self.sources.open(self.lines, len(self.prompts)).bind(edits)

    def batch(self, lines: Sequence[Line]) -> Batch:
        return Batch(self.sources, lines, len(self.prompts), self.metric, self.held)

    def batches(
        self, progress: bool | None = False, label: str = "", skip: Collection[int] = ()
    ) -> Iterator[Batch]:
        left = [line for line in self.lines if line.example not in skip]
        with progress_bar(len(self.prompts), progress, label, "example", len(skip)) as bar:
            for lines in chunks(left, self.tokens, self.network.may_pad):
                yield self.batch(lines)
                bar.update(len(examples_of(lines)))

    def info(self, **more: Any) -> dict[str, Any]:
        own = {"metric": self.metric.name, "edits": [repr(edit) for edit in self.held]}
        return self.model._describe(self.prompts, self.lines) | own | more


@guarded
def passes(
    model: Model,
    prompts: Prompts,
    metric: Any = None,
    edits: Any = (),
    memory: Any = None,
    extra: int = 0,
) -> Iterator[Passes]:
    """Borrow the model with gradients on, whatever the caller's mode. `extra` streams are held."""
    with require_model(model)._network.borrowed(), torch.inference_mode(False), torch.enable_grad():
        try:
            yield Passes(model, prompts, metric, edits, memory, extra)
        except AssertionError as error:
            if not traceback.extract_tb(error.__traceback__)[-1].name.startswith("backward"):
                raise
            raise CausalError(
                f"{type(model.hf).__name__} refuses a backward pass without dropout ({error}). "
                "Use a method that needs no gradient."
            ) from error


def fetched(values: Tensor) -> Array:
    deferred.settle()
    return values.detach().cpu().double().numpy()
