"""Runs circuits, and scores edges, one chunk of pairs at a time."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array, Line
from causal.data.prompts import Pairs, as_prompts
from causal.engine.budget import (
    Limits,
    budget_of,
    chunks,
    examples_of,
    gradient_tokens,
)
from causal.engine.check import choose, prepared
from causal.engine.chunk import Chunk
from causal.engine.jobs import Job, Listed
from causal.engine.passes import fetched
from causal.errors import CausalError, check_choice, is_out_of_memory
from causal.hooks.actions import Program
from causal.hooks.edits import Edit, Freeze, Mean, Patch
from causal.hooks.inlets import wiring_of
from causal.hooks.plumbing import to_device
from causal.hooks.regions import Rows
from causal.hooks.rerouting import Routes, Weights, numbered
from causal.hooks.sites import Site
from causal.hooks.sources import Sources
from causal.metrics import choose_metric

_SENDERS = (Site("resid_pre", 0), Site("head"), Site("attn_out"), Site("mlp_out"))


class Bench:
    """Pairs made ready for circuits. Make it, and use it, while the model is borrowed."""

    def __init__(
        self,
        sources: Sources,
        pairs: Pairs,
        metric: Any,
        *,
        to: str = "resample",
        over: Any = None,
        engine: str = "auto",
        memory: Any = None,
        variants: int = 1,
    ) -> None:
        """`variants` is how many may share a batch."""
        check_choice("to=", to, ("resample", "mean"))
        check_choice("engine", engine, ("auto", "fast", "plain"))
        if over is not None and to != "mean":
            raise CausalError("over= gives the prompts of a mean. Pass to='mean', or drop it.")
        network, self.pairs = sources.network, pairs
        wiring = wiring_of(network)
        self.graph, self.network = wiring.graph, network
        self.sources = Sources(wiring.network, sources.frames)
        self.metric = choose_metric(metric, pairs.clean, network.encoder)
        self.lines = network.encoder.lines(pairs.clean)
        self._require_equal_lengths()
        streams = 3 * len(self.graph.senders) + 2 * len(self.graph.receivers)
        self.tokens = gradient_tokens(network, self.lines, memory, streams)
        self.room = budget_of(memory, network.device) // 2
        with torch.no_grad():
            self.weights = Weights(wiring)
            trial = Job(pairs.clean, Listed([[Patch(Site("head"), pairs.corrupt)]] * variants))
            self.strategy = choose(network, trial, self.metric, self.lines, engine, 2 * self.tokens)
        self._kept: dict[tuple[int, ...], Trial] = {}
        self._use(Patch(_SENDERS, pairs.corrupt))
        self._confirm()
        if to == "mean":
            self._use(Mean(_SENDERS, pairs.corrupt if over is None else as_prompts(over)))

    def _use(self, ablation: Edit) -> None:
        self.sources.open(self.lines, len(self.pairs)).bind([ablation])
        cover = [ablation, Freeze((Site("resid_pre"), *_SENDERS[1:]))]
        self.ablation = ablation
        self.job = Job(self.pairs.clean, Listed([cover]), source=self.pairs.corrupt)

    def _require_equal_lengths(self) -> None:
        twins = self.sources.examples(self.pairs.corrupt)
        for line in self.lines:
            mine, theirs = line.tracks[0].prompt, twins[line.example].tracks[0].prompt
            if mine != theirs:
                raise CausalError(
                    f"Example {line.example} has {mine} clean tokens and {theirs} corrupt ones. An "
                    "edge spans every position, so twins must be equally long. Drop or reword it."
                )

    def _confirm(self) -> None:
        """All edges must give the clean run, and none the corrupt one, at every node."""
        network, key = self.network, ("edges", self.strategy)
        if key in network.verified and not network.user_hooks and not self.sources.frames:
            return
        trial = Trial(self, [line for line in self.lines if line.example == 0])
        rounding = 32 * torch.finfo(network.hf.dtype).eps
        with torch.no_grad():
            stray = trial.routes.stray(lambda own: trial.chunk.values([own])) if trial.rows else 0
        lost = abs(trial.run(np.ones(len(self.graph), bool)) - trial.clean).max()
        if stray > 2e-3 + rounding or lost > (0.02 + rounding) * max(1, abs(trial.clean).max()):
            raise CausalError(
                f"Running {network.anatomy.name} edge by edge does not give its own outputs, so "
                "its stream is not the sum of its parts. Remove hooks or edits that act on the "
                "stream or the projections, load it in float32, or use path_patch."
            )
        network.verified[key] = True

    def chunks(
        self, examples: Sequence[int] | None = None, tokens: int | None = None
    ) -> list[list[Line]]:
        wanted = set(range(len(self.pairs)) if examples is None else examples)
        lines = [line for line in self.lines if line.example in wanted]
        return chunks(lines, min(self.tokens, tokens or self.tokens), self.network.may_pad)

    @contextmanager
    def halving(self) -> Iterator[None]:
        """Running out of memory ends the block, and halves the chunks from then on."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or self.tokens == 1:
                raise
            self.tokens, self.room, self._kept = self.tokens // 2, 0, {}

    def kept(self, lines: Sequence[Line]) -> Trial:
        """A trial that later calls get again, while the budget has room."""
        key = tuple(examples_of(lines))
        trial = self._kept.get(key) or Trial(self, lines)
        if key not in self._kept and trial.size <= self.room:
            self._kept[key], self.room = trial, self.room - trial.size
        return trial

    def info(self) -> dict[str, Any]:
        return {
            "metric": self.metric.name,
            "engine": self.strategy.engine,
            "runner": self.strategy.runner,
            "examples": len(self.pairs),
        }


class Trial:
    """One chunk's clean and ablated runs. Values are per example, in the order of `examples`."""

    @torch.no_grad()
    def __init__(self, bench: Bench, lines: Sequence[Line]) -> None:
        self.graph, self.network, self.strategy = bench.graph, bench.network, bench.strategy
        self.examples, limits = examples_of(lines), Limits(bench.tokens, 2 * bench.tokens)
        with prepared(self.network, self.strategy, reorder=False):
            self.chunk = chunk = Chunk(
                bench.sources, bench.job, bench.metric, lines, self.strategy, limits
            )
            actions = chunk.run.bind([bench.ablation])
            chunk.run.prefetch()
        start = (
            np.minimum.reduce([action.first for action in actions]) * self.network.anatomy.causal
        )
        lengths = np.array([line.lengths[0] for line in lines])
        number = numbered(start, lengths)
        line, position = np.nonzero(number >= 0)
        self.rows, program = len(line), Program(actions)
        clean = {
            point: recorder.values[
                tuple(to_device(a, recorder.values.device) for a in (line, position))
            ]
            for point, recorder in chunk.run.binder.baseline.items()
        }
        ablated = {p: program.visit(p, clean[p], Rows(line, position)) for p in program.points}
        self.routes = Routes(bench.weights, clean, ablated, start, number)
        stream = next(iter(clean.values()))[:1].nbytes
        self.size = stream * (
            30 * self.graph.n_layers * int(lengths.sum()) + len(self.graph.senders) * self.rows
        )
        self.clean = fetched(chunk.baseline)
        assert chunk.source_values is not None
        self.ablated = fetched(chunk.source_values)
        if isinstance(bench.ablation, Mean):
            self.ablated = self.run(np.zeros(len(self.graph), bool))

    @torch.no_grad()
    def run(self, kept: Array) -> Array:
        """The metric with only these edges."""
        with prepared(self.network, self.strategy, reorder=False):
            return fetched(self.partly(torch.from_numpy(self.graph.matrix(~kept))))

    def partly(self, cut: Tensor) -> Tensor:
        """The metric with the share `cut[receiver, sender]` of each edge ablated."""
        return self.chunk.values([self.routes.circuit(cut)])[0]

    def attributions(self, towards: Sequence[float]) -> Array:
        """Each edge's first-order effect, summed over examples and averaged over inputs."""
        total = np.zeros(len(self.graph))
        for toward in towards if self.rows else ():
            with torch.no_grad():
                zeros = self.routes.changes.new_zeros(self.graph.exists.shape).requires_grad_()
            with torch.enable_grad():
                values = self.chunk.values([self.routes.slopes(zeros, toward)])
                (slope,) = torch.autograd.grad(values.sum(), zeros)
            total += fetched(slope)[self.graph.exists]
        return total / len(towards)

    def effects(self, start: int) -> Generator[Array, None, None]:
        """The exact effect of each edge from `start` on, summed over examples, a batch at a
        time.
        """
        step = max(1, self.chunk.limits.rows // max(1, self.rows))
        ends = np.stack(self.graph.ends, axis=1)
        with torch.no_grad(), prepared(self.network, self.strategy, reorder=False):
            for first in range(start, len(ends), step):
                variants = [
                    self.routes.one_edge(*edge) for edge in ends[first : first + step].tolist()
                ]
                yield fetched((self.chunk.values(variants) - self.chunk.baseline).sum(1))
