"""Runs circuits of edges, and scores edges, one batch of pairs at a time.

A batch is set up as a *sweep*, the engine's way to run many edited versions, or *variants*, of the
same prompts. That gives it the clean run (the sweep's *baseline*), the corrupt run (its *source*),
and a *strategy*, which is the quickest way of running variants that works on this model. Here the
variants are not ordinary edits but the hook actions of `rerouting.py`, which give each receiver its
own input. `cut[edge]` is the share of each edge that is ablated.

A *row* is one token, and it is *live* if the ablation can change it. In the *difference form*,
linear layers multiply only a variant's difference from the baseline, in half precision. Inside
`call.borrowed()`, the model is in eval mode and in the call's precision.

The *layout* is the model's edge graph, with the hook points where each component reads and writes.
A *sender* is the embedding, a head or an MLP. An *attention edge* joins two of the positions, or
*slots*, that a circuit tells apart. `Sizes` gives the bytes that one token takes in the residual
`stream`, in one layer's attention `pattern` and in one `block`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from causal.circuits.ablation import Ablation, ablation_for
from causal.circuits.edges.attention import key_points
from causal.circuits.edges.checks import allowed_error, edge_layout
from causal.circuits.edges.rerouting import Rerouting
from causal.circuits.edges.weights import Weights
from causal.circuits.positions import Slots
from causal.circuits.runner import CircuitBatch, CircuitRunner
from causal.circuits.subsets.attribution import gate_gradient, integrated_gradient
from causal.data.prompts import Pairs, PromptsLike
from causal.data.sequences import TokenSequence, examples_of
from causal.engine.batch import to_numpy
from causal.engine.budget import Limits, Sizes, readable
from causal.engine.call import Call
from causal.engine.fast.differences import Differences, baseline_bytes
from causal.engine.memory import free_memory
from causal.engine.passes.attention_memory import Footprint
from causal.engine.sweeps.self_check import choose_strategy
from causal.engine.sweeps.variant_batch import Strategy, VariantBatch
from causal.engine.sweeps.variants import Listed, Sweep
from causal.hooks.edits import Edit, Freeze, Patch, Resample
from causal.hooks.interventions.actions import Action
from causal.hooks.sites import Site
from causal.metrics import MetricLike
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError

# How checkpoints name the senders, on any model.
_SENDERS = (Site("resid_pre", 0), Site("head"), Site("attn_out"), Site("mlp_out"))
# Attention edges compute each layer's weights twice, and mix them by a table of the same size.
_ATTENTION_EDGES_FORWARD = Footprint(once=12, instead="With positions=None it needs far less.")
_ATTENTION_EDGES_BACKWARD = replace(_ATTENTION_EDGES_FORWARD, each_layer=10, once=7)
# An edge takes this for its two ends, its score, its gate and the copies that ranking makes.
_BYTES_PER_EDGE = 64
# A graph of fewer edges runs under any budget.
_SMALL_GRAPH = 500_000
# A batch keeps about so many vectors of the stream's size for each token and component.
_VECTORS_PER_COMPONENT = 15
# The full and the empty circuit may miss the clean and corrupt metrics by this, besides rounding.
_METRIC_TOLERANCE = 0.02


class EdgeBatch(CircuitBatch):
    """One batch of pairs, with its clean and ablated runs.

    Attributes:
        variants: The sweep's batch, which makes the passes.
        n_live_rows: How many of its tokens a circuit can change.
    """

    @torch.no_grad()
    def __init__(self, runner: EdgeRunner, seqs: Sequence[TokenSequence]) -> None:
        call = runner.call
        self.graph = runner.graph
        self.examples = np.array(examples_of(seqs))
        # A strategy may pack the weights for quicker kernels, which have no backward pass. So only
        # passes without gradients use it.
        self._with_strategy = partial(runner.strategy.applied, call)
        # These are the most tokens in a batch, and the most rows of variants in one pass.
        limits = Limits(runner.batches.tokens, 2 * runner.batches.tokens)
        with self._with_strategy():
            differences = None
            if runner.half is not None:
                # No half-precision `copies` of the weights are kept.
                differences = Differences(call.hooked, seqs, runner.half, copies=None)
            self.variants = VariantBatch(
                call.context,
                runner.sweep,
                runner.metric,
                seqs,
                runner.strategy,
                limits,
                differences,
                runs_circuits=True,
            )
            ablation = Ablation(self.variants.run, runner.ablation)
            self.rerouting = Rerouting(runner.layout, self.graph, runner.weights, ablation)
            # The runs that give the ablated values are made now, as they cannot start inside a
            # pass.
            self.variants.run.prefetch()

        # `ends` has one hook point for each residual stream, of which an encoder-decoder has two.
        ends = runner.layout.ends
        self.n_live_rows = sum(int(ablation.live(end.input_index).sum()) for end in ends)
        n_tokens = sum(sum(seq.lengths) for seq in seqs)
        vectors = _VECTORS_PER_COMPONENT * len(self.graph.components) * n_tokens
        vectors += runner.layout.senders * self.n_live_rows
        self.nbytes = vectors * Sizes(call.hooked, seqs).stream

        self._clean = to_numpy(self.variants.baseline)
        # With every edge resampled, the run is the corrupt one, which has been made already.
        if isinstance(runner.ablation, Resample):
            assert self.variants.source is not None
            self._ablated = to_numpy(self.variants.source)
        else:
            self._ablated = self.run(np.zeros(len(self.graph), bool))

    @property
    def clean(self) -> Array:
        return self._clean

    @property
    def ablated(self) -> Array:
        return self._ablated

    def metric(self, cut: Tensor) -> Tensor:
        return self.metric_under(self.rerouting.circuit(cut))

    def run(self, kept: Array) -> Array:
        with self._with_strategy():
            return super().run(kept)

    def metric_under(self, actions: Sequence[Action]) -> Tensor:
        """Returns the metric of each example in a pass with these actions."""
        # `scores` lets the strategy skip tokens, but attention edges need whole sequences. For
        # those, `logits` makes a plain pass and `values` turns its logits into the metric. Either
        # result is `[variant, example]`, with one variant.
        if self.graph.index.attention_edges:
            return self.variants.values(self.variants.logits(actions))[0]
        return self.variants.scores([actions])[0]

    @torch.no_grad()
    def _follow_clean_run(self) -> None:
        """Gives the rerouting each sender's output on the clean run."""
        if self.n_live_rows:
            # These hold the clean run at the sites that `EdgeRunner._set_ablation` froze.
            recorders = self.variants.run.baseline
            self.rerouting.follow({point: recorder.values for point, recorder in recorders.items()})

    def attributions(self, fractions: Sequence[float], moves_input: bool) -> Array:
        """Returns each edge's first-order effect, summed over the examples.

        The gradient is averaged over runs that lie these `fractions` of the way to the ablated
        run. With `moves_input` the input embedding is moved that far, and otherwise every edge.
        """
        n_edges = len(self.graph)
        if not self.n_live_rows:
            return np.zeros(n_edges)
        if not moves_input:
            return integrated_gradient(self.metric, torch.ones(n_edges), fractions)
        self._follow_clean_run()
        total = np.zeros(n_edges)
        for fraction in fractions:
            total += self._attribution_with_input_moved(fraction)
        return total / len(fractions)

    def _attribution_with_input_moved(self, fraction: float) -> Array:
        """Returns the gradient at each receiver, times the change in each sender's clean output."""

        def metric(cut: Tensor) -> Tensor:
            return self.metric_under(self.rerouting.attribution_actions(cut, fraction))

        # Inside `unchanged()`, linear layers may return the baseline's outputs, and multiply only
        # in the backward pass. That is valid only if this pass is the clean run.
        is_clean_run = fraction == 0 and not self.graph.index.attention_edges
        with self.variants.runner.unchanged() if is_clean_run else nullcontext():
            return gate_gradient(metric, torch.zeros(len(self.graph)))

    def effects(self, edges: Ints) -> Iterator[tuple[int, Array]]:
        """Patches each of these edges alone, and yields their effects summed over the examples.

        Each item is the number of an edge, and the effects of consecutive edges from that one.
        """
        index = self.graph.index
        into_attention = np.array([place.role == "attention" for place in index.receiver_places])
        is_attention_edge = into_attention[index.edge_receiver]
        with torch.no_grad(), self._with_strategy():
            self._follow_clean_run()
            for together in self._run_together(edges, is_attention_edge):
                first = together[0]
                if is_attention_edge[first]:
                    metrics = self.metric(torch.arange(len(self.graph)) == first)[None]
                elif self.n_live_rows:
                    metrics = self.variants.scores([self.rerouting.one_edge(e) for e in together])
                else:
                    # No token can change, so each edge's variant has no actions.
                    metrics = self.variants.scores([() for _ in together])
                yield first, to_numpy((metrics - self.variants.baseline).sum(1))

    def _run_together(self, edges: Ints, is_attention_edge: Array) -> Iterator[Ints]:
        """Yields as many consecutive edges as fit in one pass. An attention edge comes alone."""
        most = max(1, self.variants.limits.rows // max(1, self.n_live_rows))
        is_alone = is_attention_edge[edges]
        breaks = (np.diff(edges) > 1) | is_alone[1:] | is_alone[:-1]
        for consecutive in np.split(edges, np.flatnonzero(breaks) + 1):
            yield from np.split(consecutive, range(most, len(consecutive), most))


class EdgeRunner(CircuitRunner[EdgeBatch]):
    """Pairs that are ready to run circuits of edges.

    Args:
        to: What an ablated edge carries: its corrupt value (`"resample"`), its `"mean"` or
            `"zero"`.
        over: The prompts of that mean; by default the corrupt ones.
        slots: The positions that edges tell apart. Their `by` is `None` if one slot holds them all.
        variants: How many edited runs may be stacked in one pass.
        differences: Whether a pass may use the difference form, which no gradient passes through.
        keep: Whether its batches will be used again.

    Attributes:
        half: The dtype of the difference form's products, or `None` if that form is not used.
    """

    unit = "edges"

    def __init__(
        self,
        call: Call,
        pairs: Pairs,
        metric: MetricLike,
        to: str = "resample",
        over: PromptsLike | None = None,
        slots: Slots | None = None,
        variants: int = 1,
        differences: bool = False,
        keep: bool = False,
    ) -> None:
        super().__init__(call, pairs, metric, to, over)
        self._arguments = (pairs, metric, to, over, slots, variants, differences)
        self._allows_differences = differences
        self.half = call.precision.half if differences else None
        with call.borrowed(), torch.no_grad():
            self.layout = edge_layout(call.hooked)
            self.weights = Weights(call.hooked, self.layout)
            self.graph = self.layout.graph.by(slots or Slots())
            # This refuses prompts that lack the graph's positions.
            self.graph.slots.table(self.seqs, input_index=0)
            self._require_memory_for_graph()
            if self.graph.index.attention_edges:
                self.forward_footprint = _ATTENTION_EDGES_FORWARD
                self.backward_footprint = _ATTENTION_EDGES_BACKWARD
            ablation = ablation_for(self.layout.sites, pairs, to, over)
            self._cut_into_batches(self._streams_per_token(), keep)
            # The check needs resampling, as only then is the empty circuit's output known.
            self._set_ablation(Resample(self.layout.sites, pairs.corrupt))
            self.strategy = self._fastest_strategy(variants)
            self._confirm_rerouting()
            self._set_ablation(ablation)

    def new_batch(self, seqs: Sequence[TokenSequence]) -> EdgeBatch:
        return EdgeBatch(self, seqs)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Applies the strategy's kernels, for passes without gradients."""
        with self.strategy.applied(self.call), torch.no_grad():
            yield

    @property
    def rounds_to_half(self) -> bool:
        # A checkpoint may hold work from another device, which did use the difference form.
        if self._allows_differences:
            return self.call.precision.may_round(self.call.options.checkpoint)
        return self.call.precision.in_half

    def _fastest_strategy(self, variants: int) -> Strategy:
        """Returns the quickest strategy that agrees with plain passes under resampling."""
        # The strategy is tried with every sender resampled but the first, which is the embedding.
        _embedding, *branches = self.layout.sites
        strategy = choose_strategy(
            self.call,
            self.pairs.clean,
            self.seqs,
            self.metric,
            varied=[Resample(branches, self.pairs.corrupt)],
            variants=variants,
            rows=2 * self.batches.tokens,
        )
        # `fuses` lets a kernel apply the activation too, which is turned off for the difference
        # form.
        return strategy if self.half is None else replace(strategy, fuses=False)

    def _require_memory_for_graph(self) -> None:
        """Refuses a graph with so many positions that its edges would not fit in memory."""
        if self.graph.slots.by is None:
            return
        n_edges = self.graph.most_edges()
        if n_edges < _SMALL_GRAPH:
            return
        needed = n_edges * _BYTES_PER_EDGE
        attention_layers = sum(component.attends for component in self.graph.components)
        if attention_layers:
            sizes = Sizes(self.call.hooked, self.seqs)
            # A footprint counts copies of one layer's attention weights: those kept for
            # `each_layer`, and those held `once`.
            footprint = _ATTENTION_EDGES_BACKWARD
            copies = attention_layers * footprint.each_layer + footprint.once
            needed += int(copies * sizes.longest * sizes.pattern)
        room = min(self.call.budget, free_memory())
        if needed > room:
            raise CausalError(
                f"With {len(self.graph.slots):,} positions there are about {n_edges:,} edges, "
                f"which take {readable(needed)}, and memory= allows {readable(room)}. Tell fewer "
                "positions apart with positions='span' or None, or raise memory=."
            )

    def _streams_per_token(self) -> int:
        """Returns how many vectors of the stream's size rerouting holds for each token."""
        streams = 3 * self.layout.senders
        norms_so_far = 0
        for component, wiring in zip(self.graph.components, self.layout.wirings, strict=True):
            # A block may normalise the stream itself, before its output is added (`skip`) or
            # `after`. Such a norm is applied once more for each later receiver.
            streams += len(component.inputs) * (2 + 2 * norms_so_far)
            norms_so_far += len([norm for norm in (wiring.skip, wiring.after) if norm])
        sizes = Sizes(self.call.hooked, self.seqs)
        if self.half is not None:
            # The difference form keeps the baseline's input and output at every linear layer.
            streams += baseline_bytes(self.call.hooked) // sizes.stream
        patterns = len(self.graph.index.attention_edges) * _ATTENTION_EDGES_BACKWARD.each_layer
        return streams + int(patterns * sizes.pattern // sizes.stream)

    def _set_ablation(self, ablation: Edit) -> None:
        """Makes later batches use this ablation, after checking it against all the pairs."""
        # Compiling the edit is the check, and the result is not needed.
        self.call.context.prepare(self.seqs, len(self.pairs)).compile([ablation])
        self.ablation = ablation
        # A batch records the clean run at every site that its sweep freezes. Rerouting needs the
        # streams and the senders (`followed`), and attention edges the keys and values.
        recorded = [point.site for point in (*self.layout.followed, *key_points(self.graph))]
        variants = Listed([[ablation, Freeze(recorded)]])
        self.sweep = Sweep(self.pairs.clean, variants, source=self.pairs.corrupt)

    def _confirm_rerouting(self) -> None:
        """Checks on one pair that all edges give the clean run, and no edges the corrupt run.

        The layout was checked so when it was found, but not with this strategy, nor under the
        user's hooks and edits.
        """
        hooked = self.call.hooked
        # `hooked.verified` remembers what has been checked on this model.
        key = ("edges", self.strategy, hooked.dtype)
        if key in hooked.verified and not hooked.user_hooks and not self.call.edit_stack:
            return
        batch = self.one_example(0)
        # The rounding of the difference form could hide a fault.
        batch.variants.differences = None
        # With another number of tokens to attend to, a head does not give its corrupt output.
        corrupt = self.call.context.examples(self.pairs.corrupt)[0]
        same_length = corrupt.inputs[0].prompt == self.seqs[0].inputs[0].prompt
        checks_senders = batch.n_live_rows > 0 and same_length

        metrics = [batch.run(np.ones(len(self.graph), bool))]
        if checks_senders:
            # One pass with every edge ablated gives both the empty circuit's metric and how far the
            # senders are from their corrupt outputs.
            sender_error = batch.rerouting.residual_error(
                lambda actions: metrics.append(to_numpy(batch.metric_under(actions)))
            )
        else:
            sender_error = 0.0
            metrics.append(batch.run(np.zeros(len(self.graph), bool)))
        expected = np.array([batch.clean, batch.ablated])
        metric_error = abs(metrics - expected).max()
        rounding = 32 * torch.finfo(hooked.dtype).eps
        tolerance = (_METRIC_TOLERANCE + rounding) * max(1, abs(expected).max())
        if sender_error > allowed_error(hooked) or metric_error > tolerance:
            raise CausalError(
                f"Running {hooked.arch.name} edge by edge does not give its own outputs, so "
                "its stream is not the sum of its parts. Remove hooks or edits that act on the "
                "stream or the projections, load it in float32, or use path_patch."
            )
        if checks_senders:
            hooked.verified[key] = True

    def info(self) -> dict[str, object]:
        return super().info() | {"engine": self.strategy.engine, "runner": self.strategy.runner}

    def ablation_key(self) -> list[object]:
        """Returns the ablation and the positions, in the form that checkpoints know them by."""
        key: list[object]
        if isinstance(self.ablation, Resample):  # Checkpoints know resampling as a `Patch`.
            key = [Patch(_SENDERS, self.ablation.source)]
        else:
            # `_at` gives the same edit at other sites.
            key = [self.ablation._at(_SENDERS)]
        slots = self.graph.slots
        if slots.by:
            key.append([slots.by, slots.names])
        return key

    def peak_bytes(self, batch: EdgeBatch) -> int:
        """Returns the memory that a backward pass over the batch takes."""
        sizes = Sizes(self.call.hooked, batch.variants.seqs)
        per_row = sizes.depth * sizes.block + self._streams_per_token() * sizes.stream
        return batch.nbytes + batch.n_live_rows * per_row
