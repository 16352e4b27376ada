"""Runs circuits, and scores edges, one batch of pairs at a time."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.circuits.layout import edge_layout
from causal.circuits.rerouting import Rerouting, Weights, numbered
from causal.data.batches import BatchSize
from causal.data.prompts import Pairs, PromptsLike, as_prompts, require_pairs, require_text
from causal.data.sequences import Array, Ints, TokenSequence, examples_of
from causal.engine.batch import to_numpy
from causal.engine.budget import Limits, Sizes, gradient_tokens
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Identity, Record
from causal.engine.fast.differences import Differences, baseline_bytes
from causal.engine.jobs import Job
from causal.engine.minibatches import Minibatches
from causal.engine.self_check import choose_strategy
from causal.engine.variant_batch import VariantBatch
from causal.engine.variants import Listed, Sweep
from causal.errors import CausalError, check_choice
from causal.hooks.edits import Edit, Freeze, Mean, Patch
from causal.hooks.interventions.actions import Action, Program
from causal.hooks.interventions.regions import Rows
from causal.hooks.interventions.site_readout import SiteReadout
from causal.hooks.lowlevel.tensors import at
from causal.hooks.runtime.prepared_run import CallContext
from causal.hooks.sites import Site
from causal.metrics import MetricLike, choose_metric

_SENDERS = (Site("resid_pre", 0), Site("head"), Site("attn_out"), Site("mlp_out"))


class CircuitRunner:
    """Pairs made ready for circuits. `variants` is how many may be run together.

    Attributes:
        batches: With `keep`, their clean and ablated runs are kept while the budget has room.
        gap: The mean clean metric less the ablated one, once circuits have been evaluated.
        half: With `differences`, the call's dtype for their products. No gradient passes those.
    """

    def __init__(
        self,
        call: Call,
        pairs: Pairs,
        metric: MetricLike,
        to: str = "resample",
        over: PromptsLike | None = None,
        variants: int = 1,
        differences: bool = False,
        keep: bool = False,
    ) -> None:
        check_choice("to=", to, ("resample", "mean"))
        if over is not None and to != "mean":
            raise CausalError("over= gives the prompts of a mean. Pass to='mean', or drop it.")
        require_pairs(pairs, "A circuit")
        self._arguments = (call, pairs, metric, to, over, variants, differences)
        self.half, self.gap = call.half if differences else None, np.nan
        self.call, self.pairs, hooked = call, pairs, call.hooked
        require_text(pairs.clean, "A circuit")
        if isinstance(metric, SiteReadout):
            raise CausalError("A circuit ends at the logits. Use another metric, or path_patch.")
        with call.borrowed():
            layout = edge_layout(hooked)
            self.graph, self.context = layout.graph, CallContext(layout.hooked, call.edit_stack)
            self.metric = choose_metric(metric, pairs.clean, call.encoder)
            self.seqs = call.encoder.sequences(pairs.clean)
            self._require_equal_lengths()
            streams = 3 * len(self.graph.senders) + 2 * len(self.graph.receivers)
            if self.half is not None:
                streams += baseline_bytes(hooked) // Sizes(hooked, self.seqs).stream
            tokens = gradient_tokens(hooked, self.seqs, call.budget, streams)
            room = call.budget // 2
            # With a cycle, its batches would outlast the call.
            prepare = partial(CircuitBatch, weakref.proxy(self))
            nbytes = operator.attrgetter("nbytes")
            self.batches = Minibatches(
                self.seqs, tokens, call.may_pad, prepare, nbytes, room * keep
            )
            with torch.no_grad():
                self.weights = Weights(layout)
                sweep = Sweep(
                    pairs.clean, Listed([[Patch(Site("head"), pairs.corrupt)]] * variants)
                )
                self.strategy = choose_strategy(call, sweep, self.metric, self.seqs, 2 * tokens)
            if self.half is not None:
                self.strategy = replace(self.strategy, packed=False)
            self._use(Patch(_SENDERS, pairs.corrupt))
            self._confirm()
            if to == "mean":
                self._use(Mean(_SENDERS, pairs.corrupt if over is None else as_prompts(over)))

    def __reduce__(self) -> tuple[object, ...]:
        """A worker makes its own."""
        return CircuitRunner, self._arguments

    def _use(self, ablation: Edit) -> None:
        self.context.prepare(self.seqs, len(self.pairs)).compile([ablation])
        cover, self.ablation = [ablation, Freeze((Site("resid_pre"), *_SENDERS[1:]))], ablation
        self.sweep = Sweep(self.pairs.clean, Listed([cover]), source=self.pairs.corrupt)

    def _require_equal_lengths(self) -> None:
        twins = self.context.examples(self.pairs.corrupt)
        for seq in self.seqs:
            mine, theirs = seq.inputs[0].prompt, twins[seq.example].inputs[0].prompt
            if mine != theirs:
                raise CausalError(
                    f"Example {seq.example} has {mine} clean tokens and {theirs} corrupt ones. An "
                    "edge spans every position, so twins must be equally long. Drop or reword it."
                )

    def _confirm(self) -> None:
        """All edges must give the clean run, and none the corrupt one, at every node."""
        hooked, key = self.call.hooked, ("edges", self.strategy, self.call.hooked.dtype)
        if key in hooked.verified and not hooked.user_hooks and not self.call.edit_stack:
            return
        batch, rounding = self.one_example(0), 32 * torch.finfo(hooked.dtype).eps
        batch.variants.differences = None  # Their rounding could hide a fault.
        with torch.no_grad():
            stray = batch.rerouting.stray(batch.score) if batch.rows else 0
        lost = abs(batch.run(np.ones(len(self.graph), bool)) - batch.clean).max()
        if stray > 2e-3 + rounding or lost > (0.02 + rounding) * max(1, abs(batch.clean).max()):
            raise CausalError(
                f"Running {hooked.arch.name} edge by edge does not give its own outputs, so "
                "its stream is not the sum of its parts. Remove hooks or edits that act on the "
                "stream or the projections, load it in float32, or use path_patch."
            )
        hooked.verified[key] = True

    def one_example(self, example: int) -> CircuitBatch:
        return CircuitBatch(self, [seq for seq in self.seqs if seq.example == example])

    def noise_floor(self, measure: Callable[[CircuitBatch], Array]) -> float | None:
        """The largest error in what `measure` makes of the first example, against float32."""
        if not self.call.rounds_to_half:
            return 0.0
        if (call := self.call.in_float32()) is None:
            return None
        values = []
        for runner in (self, CircuitRunner(call, *self._arguments[1:])):
            with runner.call.borrowed():
                values.append(measure(runner.one_example(0)))
        return float(abs(values[0] - values[1]).max())

    def info(self) -> dict[str, Any]:
        info = {
            "metric": self.metric.name,
            "examples": len(self.pairs),
            "precision": self.call.precision,
        }
        return info | {"engine": self.strategy.engine, "runner": self.strategy.runner}

    def identity(self, key: list[object]) -> Identity:
        aspects: dict[str, object] = {
            "data set": [self.seqs, self.pairs, self.metric.data],
            "metric": self.metric.key,
            "site or edit": [*key, self.ablation],
        }
        return Identity(self.call, aspects)

    def confirms(self, records: list[Record]) -> bool:
        """Whether one example's clean and corrupt values are still the stored ones."""
        batch, stored = self.one_example(records[0]["examples"][0]), records[0]["unedited"][:, :1]
        slack = 10 * self.call.hooked.capabilities.slack * max(1, abs(stored).max())
        return np.allclose([batch.clean, batch.ablated], stored, rtol=0, atol=slack)

    def peak(self, batch: CircuitBatch) -> int:
        """The bytes that a backward pass over it takes."""
        sizes = Sizes(self.call.hooked, batch.variants.seqs)
        per_row = sizes.depth * sizes.block + 2 * len(self.graph.receivers) * sizes.stream
        return batch.nbytes + batch.rows * per_row


class CircuitJob(Job):
    def __init__(self, runner: CircuitRunner, steps: int) -> None:
        self.runner, self.seqs, self.steps = runner, runner.seqs, steps

    @property
    def size(self) -> BatchSize:
        return self.runner.batches


class CircuitBatch:
    """One batch's clean and ablated runs. Values are per example, in the order of `examples`."""

    @torch.no_grad()
    def __init__(self, runner: CircuitRunner, seqs: Sequence[TokenSequence]) -> None:
        self.graph, self.packing = runner.graph, partial(runner.strategy.applied, runner.call)
        self.examples, tokens = np.array(examples_of(seqs)), runner.batches.tokens
        with self.packing():
            half, hooked = runner.half, runner.context.hooked
            differences = None if half is None else Differences(hooked, seqs, half, None)
            options = (seqs, runner.strategy, Limits(tokens, 2 * tokens), differences)
            self.variants = batch = VariantBatch(
                runner.context, runner.sweep, runner.metric, *options
            )
            actions = batch.run.compile([runner.ablation])
            batch.run.prefetch()
        start = np.minimum.reduce([action.first for action in actions]) * runner.call.arch.causal
        lengths = np.array([seq.lengths[0] for seq in seqs])
        number = numbered(start, lengths)
        seq, position = np.nonzero(number >= 0)
        rows, program = Rows(seq, position), Program(actions)
        clean = {p: at(r.values, rows.seq, rows.position) for p, r in batch.run.baseline.items()}
        ablated = {point: program.visit(point, clean[point], rows) for point in program.points}
        self.rerouting = Rerouting(runner.weights, clean, ablated, start, number)
        self.rows = len(rows)
        streams = (
            30 * self.graph.n_layers * int(lengths.sum()) + len(self.graph.senders) * self.rows
        )
        self.nbytes = streams * next(iter(clean.values()))[:1].nbytes
        assert batch.source is not None
        self.clean, self.ablated = to_numpy(batch.baseline), to_numpy(batch.source)
        if isinstance(runner.ablation, Mean):
            self.ablated = self.run(np.zeros(len(self.graph), bool))

    def score(self, actions: Sequence[Action]) -> Tensor:
        return self.variants.scores([actions])[0]

    @torch.no_grad()
    def run(self, kept: Array) -> Array:
        """The metric with only these edges."""
        with self.packing():
            return to_numpy(self.partly(torch.from_numpy(self.graph.matrix(~kept))))

    def partly(self, cut: Tensor) -> Tensor:
        """The metric with the share `cut[receiver, sender]` of each edge ablated."""
        return self.score(self.rerouting.circuit(cut))

    def attributions(self, towards: Sequence[float]) -> Array:
        """Each edge's first-order effect, summed over examples and averaged over inputs."""
        total = np.zeros(len(self.graph))
        for toward in towards if self.rows else ():
            with torch.no_grad():
                zeros = self.rerouting.changes.new_zeros(self.graph.exists.shape).requires_grad_()
            with torch.enable_grad():
                values = self.score(self.rerouting.slopes(zeros, toward))
                (slope,) = torch.autograd.grad(values.sum(), zeros)
            total += to_numpy(slope)[self.graph.exists]
        return total / len(towards)

    def effects(self, edges: Ints) -> Iterator[tuple[int, Array]]:
        """The exact effects, summed over examples, of a row of edges at a time, and its first."""
        step = max(1, self.variants.limits.rows // max(1, self.rows))
        ends = np.stack(self.graph.ends, 1)
        with torch.no_grad(), self.packing():
            for row in np.split(edges, np.flatnonzero(np.diff(edges) > 1) + 1):
                for part in np.split(row, range(step, len(row), step)):
                    values = self.variants.scores(
                        [self.rerouting.one_edge(*e) for e in ends[part].tolist()]
                    )
                    yield part[0], to_numpy((values - self.variants.baseline).sum(1))
