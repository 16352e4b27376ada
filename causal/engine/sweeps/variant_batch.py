"""Runs a sweep's variants on one batch of examples, with the plain runner or a fast one.

The source and the baseline run once for the batch. Each variant is then compiled into actions, and
the runner takes as many variants together as the limits allow. It returns logits only for the reads
that a variant can change, and the other reads keep the baseline's.

A *variant* is one list of edits, and the *baseline* is the run with none of them. *Held* edits are
in every run, and the *source* is the prompts that patches come from. An *action* is a hook
function, and a *read* is a sequence and a position whose logits the metric needs. The *cover* is a
few edits that between them touch all that any variant does. A `Freeze` pins an activation to the
baseline's, and a `Relay` gives it its value in an extra run under the edits `via`. In the
*difference form*, linear layers multiply a variant's difference from the baseline in half
precision.

A metric per token has the axis `target`, with an entry for each token that it scores. A sweep has a
`source_model` if its source prompts run on another model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from causal.data.sequences import TokenSequence
from causal.engine.batch import Batch
from causal.engine.budget import Limits
from causal.engine.call import Call
from causal.engine.fast import chunks, onednn
from causal.engine.fast.cached_layers import CachedLayersRunner
from causal.engine.fast.cached_prefix import CachedPrefixRunner
from causal.engine.fast.differences import Differences
from causal.engine.plain import PlainRunner, Variant, Within
from causal.engine.sweeps.variants import Sweep, flattened
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.edits import Composite, Edit, Freeze, Relay
from causal.hooks.interventions.actions import Action, Program, Recorder, Routes, Write
from causal.hooks.interventions.compiler import RelayWrite
from causal.hooks.interventions.resolver import SiteResolver
from causal.hooks.interventions.shard_visits import RecorderForEdits
from causal.hooks.interventions.site_readout import FINAL_STREAM
from causal.hooks.lowlevel import weight_copies
from causal.hooks.lowlevel.tensors import to_device
from causal.hooks.runtime import activations
from causal.hooks.runtime.prepared_run import CallContext
from causal.metrics import Metric
from causal.metrics.scorer import Scorer
from causal.support.arrays import Array

_RUNNERS = {"plain": PlainRunner, "replay": CachedLayersRunner, "suffix": CachedPrefixRunner}
# The rounding noise of a half-precision metric is measured on so many perturbed sets of logits.
_NOISE_DRAWS = 4


@dataclass(frozen=True)
class Strategy:
    """A runner, and the quicker kernels that go with it.

    Attributes:
        runner: `"plain"` skips nothing, `"replay"` skips layers, and `"suffix"` also positions.
        packed: Whether oneDNN multiplies a float32 model's linear layers.
        fits_chunks: Whether the chunks of recurrent mixers are fitted to the prompts.
        fuses: Whether oneDNN may also apply the activations, and have its own copy of the weights.
    """

    runner: Literal["plain", "replay", "suffix"]
    packed: bool = False
    fits_chunks: bool = False
    fuses: bool = True

    @property
    def engine(self) -> str:
        return "plain" if self.runner == "plain" else "fast"

    @contextmanager
    def applied(self, call: Call, limits: Limits | None = None) -> Iterator[None]:
        """Puts the kernels in place. Weights are copied only if `limits` have room for that."""
        with ExitStack() as stack:
            if limits is not None and not limits.may_copy_weights:
                weight_copies.release(call.hooked.hf)
            if self.packed:
                copies_weights = self.fuses and limits is not None and limits.may_copy_weights
                # The layers that oneDNN has packed are kept for reuse, by how they were packed.
                layers = call.cache.packed_layers.setdefault((copies_weights, self.fuses), {})
                stack.enter_context(onednn.packed(call.hooked, layers, copies_weights, self.fuses))
            if self.runner != "plain":
                stack.enter_context(activations.fast_gelu(call.hooked))
            if self.fits_chunks:
                stack.enter_context(chunks.fitted(call.hooked))
            yield


PLAIN = Strategy("plain")


@dataclass
class VariantValues:
    """The outcome of the variants that ran together.

    Attributes:
        values: The metric `[variant, (target,) example]`, still on the device.
        present: A mask `[variant, example]` of where a variant selects anything.
    """

    values: Tensor
    present: Array


@dataclass
class CompiledVariant:
    """A variant's edits as actions.

    Attributes:
        relay_run: The actions of the earlier run that a `Relay` takes values from, if there is one.
        present: A mask of the sequences, or examples, in which the variant selects anything.
        only: A mask of the sequences whose values are wanted, if not all are.
    """

    actions: Sequence[Write]
    relay_run: Sequence[Action]
    present: Array
    only: Array | None = None


def compile_variant(
    compile_edits: Callable[[Iterable[Edit]], list[Write]],
    edits: Sequence[Edit] | None,
    n_seqs: int,
) -> CompiledVariant:
    """Compiles one variant, with `present` by sequence. `None` is for a part the model lacks."""
    actions = compile_edits(edits or ())
    relays = (edit for edit in edits or () if isinstance(edit, Relay))
    via_actions = compile_edits(edit for relay in relays for edit in relay.via)

    # A variant of no edits is the baseline, which has a value everywhere.
    is_baseline = edits is not None and len(edits) == 0
    present = np.full(n_seqs, is_baseline)
    # With a relay, the edits that are being measured are those of its extra run.
    for action in via_actions or actions:
        if action.changes_the_run:  # A `Freeze` alone does not.
            present |= action.present

    # A `Relay` compiles to a `RelayWrite`, whose `capture` records the values to write during the
    # extra run. Actions apply in the order of the list, so a head or MLP is captured before `via`
    # freezes it, but the residual stream after `via` patches it.
    captures = [action.capture for action in actions if isinstance(action, RelayWrite)]
    of_streams = [capture for capture in captures if capture.point.kind.startswith("resid")]
    of_branches = [capture for capture in captures if capture not in of_streams]
    return CompiledVariant(actions, [*of_branches, *via_actions, *of_streams], present)


def recorders_for_freezing(
    resolver: SiteResolver, edits: Iterable[Edit]
) -> dict[HookPoint, Recorder]:
    """Returns a recorder for the baseline's activation at each point that these edits freeze."""
    freezes = (edit for edit in edits if isinstance(edit, Freeze))
    points = {point for edit in freezes for point in resolver.by_point(edit.sites)}
    return {point: RecorderForEdits(resolver.region(point.site, point)) for point in points}


def unembeds_in_slices(context: CallContext, sweep: Sweep) -> bool:
    """Whether the logits can be made apart from the pass, with no edit or hook to be missed."""
    hooked = context.hooked
    # `edit_stack` has the edits of each open `model.edit` block.
    model_edits = (edit for edits in context.edit_stack for edit in edits)
    edits = flattened([*model_edits, *sweep.held, *sweep.variants.cover])
    # A site of this kind is any torch module, which may be the unembedding itself.
    edits_a_module = any(site.kind == "module" for edit in edits for site in edit.sites)
    if hooked.user_hooks or sweep.source_model or edits_a_module:
        return False
    return hooked.capabilities.reads  # Whether the logits follow from the last block's output.


class VariantBatch(Batch):
    """A batch that makes its source and baseline runs at once. `variants` runs the edited ones.

    Attributes:
        run: Compiles edits into actions on these sequences, and makes the runs that they need.
        scorer: Turns the outputs at the reads into the metric.
        differences: The difference form that variants use, or `None` for exact products.
        unedited: The baseline's outputs at each read.
        baseline: The baseline's metric, `[(target,) example]`.
        source: The metric on the sweep's source prompts, if it has any.
        noise: How far rounding the logits moves the metric, if they are in half precision.
        runs_circuits: Whether the caller will run actions of its own on a circuit's edges.
    """

    # A subclass sets this if it needs logits over the whole vocabulary, whatever the metric.
    reads_all_logits = False

    def __init__(
        self,
        context: CallContext,
        sweep: Sweep,
        metric: Metric,
        seqs: Sequence[TokenSequence],
        strategy: Strategy,
        limits: Limits,
        differences: Differences | None = None,
        runs_circuits: bool = False,
    ) -> None:
        super().__init__(context, seqs, len(sweep.prompts), metric, sweep.held)
        self.sweep = sweep
        self.limits = limits
        self.differences = differences
        self.runs_circuits = runs_circuits

        # To narrow is to unembed only the few tokens that the metric scores.
        narrows = strategy != PLAIN and self.hooked.narrows and not self.reads_all_logits
        self.scorer = Scorer(metric, seqs, narrows)
        if unembeds_in_slices(context, sweep) and not self.reads_all_logits:
            self.scorer.in_slices(self.hooked.read, limits.logit_rows)

        cover = list(flattened(sweep.variants.cover))
        source_outputs = self._run_sources(cover)
        self.runner = self._make_runner(strategy, cover)
        self.unedited = self._run_baseline()
        # KL compares with the baseline, unless `_run_sources` has given it another reference.
        if metric.needs_reference and self.scorer.reference is None:
            self.scorer.reference = self.unedited

        self._baseline_terms = self.scorer.terms(self.unedited)
        self.baseline = self.scorer.combine(self._baseline_terms)
        self.source = None if source_outputs is None else self.scorer(source_outputs)
        in_half_precision = self.hooked.dtype.itemsize < 4
        self.noise = self._rounding_noise(self.unedited) if in_half_precision else None

    def _run_sources(self, cover: Sequence[Edit]) -> Tensor | None:
        """Runs all that the variants take values from, and any separate reference for KL.

        Returns the outputs on the sweep's source prompts, if it has any.
        """
        sweep = self.sweep
        self.run.expect(cover)  # One run of each source then records what all variants need.
        outputs = None
        if sweep.source is not None:
            source_run = self.run.source_run(sweep.source, sweep.source_model)
            # `only_first` says that the metric reads one position, however long the answer is.
            outputs = source_run.run(self.metric.only_first, self.scorer.outputs)
        # KL's reference is the unedited run of `clean`, or else of the sweep's own prompts. The
        # baseline serves as that if no edits are held.
        if sweep.clean is not None and sweep.clean is sweep.source:
            self.scorer.reference = outputs
        elif sweep.clean is not None or sweep.held:
            self.compare_with(sweep.clean)
        self.run.prefetch()  # This makes the source and mean runs that are still needed.
        return outputs

    def _make_runner(self, strategy: Strategy, cover: Sequence[Edit]) -> PlainRunner:
        """Returns the runner, and tells `run` what to record of the baseline for the variants."""
        resolver = self.run.resolver
        self.run.baseline = recorders_for_freezing(resolver, cover)
        # A variant may first differ from the baseline at any edit but a `Freeze`.
        edited_sites = (
            site for edit in cover if not isinstance(edit, Freeze) for site in edit.sites
        )
        join_points = set(resolver.by_point(edited_sites))
        # A fast runner skips the tokens before the first that is routed to an edited expert, so
        # `Routes` note which tokens the baseline sends to which experts.
        self.run.routes = {
            point: Routes(point, len(self.seqs))
            for point in join_points
            if self.hooked.arch.locations[point].routed and strategy != PLAIN
        }
        # On a sharded model, a circuit needs whole tensors inside the blocks.
        has_circuit = self.runs_circuits or any(isinstance(edit, Composite) for edit in cover)
        keeps_shards = not has_circuit and self.hooked.may_keep_shards(Program(self.held))
        runner = _RUNNERS[strategy.runner]
        return runner(self.hooked, self.seqs, self.scorer, join_points, keeps_shards)

    def _run_baseline(self) -> Tensor:
        """Returns the baseline's outputs. The runner and the difference form keep parts of it."""
        # Besides the held edits, the pass has the recorders that `_make_runner` chose.
        program = Program([*self.held, *self.run.baseline.values(), *self.run.routes.values()])
        if self.differences is None:
            return self.runner.baseline(program, nullcontext())
        return self.runner.baseline(program, self.differences.keeping(self.runner.snapshots))

    def _rounding_noise(self, outputs: Tensor) -> Tensor:
        """Returns the rms change of the metric when each logit is off by about its last bit."""
        generator = torch.Generator().manual_seed(0)
        last_bit = torch.finfo(self.hooked.hf.dtype).eps
        shape = (_NOISE_DRAWS, *outputs.shape)
        factors = 1 + last_bit * torch.randn(shape, generator=generator).to(outputs.device)
        # A final residual stream has yet to be unembedded, and so keeps the model's dtype.
        dtype = outputs.dtype if self.scorer.outputs is FINAL_STREAM else torch.float32
        metrics = [self.scorer((outputs.float() * factor).to(dtype)) for factor in factors]
        return (torch.stack(metrics) - self.baseline).square().mean(0).sqrt()

    def variants(
        self, indices: Iterable[int], only: Array | None = None
    ) -> Iterator[VariantValues]:
        """Runs these variants in order, as many together as the limits allow.

        Args:
            only: A mask `[len(indices), seq]` of the sequences whose values are wanted, if not all.
        """
        waiting: list[CompiledVariant] = []
        rows = 0
        for place, index in enumerate(indices):
            variant = self._compile(index)
            if only is not None:
                variant.only = only[place]
            # The cost is the token rows that the variant adds to a pass.
            cost = max(1, self.runner.cost(variant.relay_run or variant.actions))
            if waiting and rows + cost > self.limits.rows:
                yield self._run(waiting)
                waiting = []
                rows = 0
            waiting.append(variant)
            rows += cost
        if waiting:
            yield self._run(waiting)

    def scores(self, variants: Sequence[Variant], only: Array | None = None) -> Tensor:
        """Runs compiled variants together. Returns the metric `[variant, (target,) example]`."""
        # Terms are the few numbers that the metric takes from logits, `[variant, read, column]`.
        # A read that a variant cannot reach keeps the baseline's.
        terms = self._baseline_terms.repeat(len(variants), 1, 1)
        with self.rounding():
            changed_reads = self.runner.run(self.held, variants, self.limits.logit_rows, only)
            for row_variants, reads, logits in changed_reads:
                index = (to_device(row_variants, terms.device), to_device(reads, terms.device))
                terms[index] = self.scorer.terms(logits, reads)
        return self.scorer.combine(terms)

    def rounding(self) -> Within:
        """Returns a context in which variants use the difference form, if the batch has it."""
        return nullcontext() if self.differences is None else self.differences.multiplying()

    def _compile(self, index: int) -> CompiledVariant:
        """Compiles one of the sweep's variants, with `present` by example."""
        variant = compile_variant(self.run.compile, self.sweep.variants[index], len(self.seqs))
        # `self.example` is each sequence's example, which is present if any of its sequences is.
        return replace(variant, present=np.bincount(self.example, variant.present) > 0)

    def _run(self, variants: list[CompiledVariant]) -> VariantValues:
        """Runs these variants together, after the runs that their relays take values from."""
        relay_runs = [variant.relay_run for variant in variants]
        if any(relay_runs):
            with self.rounding():
                # The runner is lazy. These runs only fill the captures, so they need no logits.
                list(self.runner.run(self.held, relay_runs, logit_rows=0))
        only = None
        if variants[0].only is not None:
            only = np.array([variant.only for variant in variants])
        values = self.scores([variant.actions for variant in variants], only)
        return VariantValues(values, np.stack([variant.present for variant in variants]))
