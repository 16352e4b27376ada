"""The comparisons behind the self-check: a fast runner against the plain one, on drastic edits.

The two never agree to the bit, so each trial allows for rounding. In half precision that allowance
is so wide that it could hide a fault, so the trial is repeated in float32.

A *strategy* is a runner with its kernels. It runs *variants*, or lists of edits, beside an unedited
*baseline*. The plain runner makes a whole pass for each. A *row* is one token of one run, and a
*site* is an activation as the user names it.

A model's *stack* is one run of blocks, such as an encoder, and is `None` if there is only one. A
point of the kind `"module"` is any torch module that the user names by its path. `Changes` undoes
its changes to the model when its block ends.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from causal.data.prompts import Prompts
from causal.data.sequences import TokenSequence
from causal.engine.budget import Limits
from causal.engine.call import Call
from causal.engine.sweeps.variant_batch import PLAIN, Strategy, VariantBatch
from causal.engine.sweeps.variants import Listed, Sweep
from causal.hooks.architecture.hook_points import Architecture, HookPoint
from causal.hooks.edits import Apply, Block, Edit
from causal.hooks.interventions.positions import NEVER
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.float32 import in_float32
from causal.hooks.lowlevel.row_table import UNSHARED, RowTable, Slots
from causal.hooks.runtime.checks.comparison import perturb_embeddings, rounding_in_float32, scramble
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.prepared_run import CallContext
from causal.metrics import Metric
from causal.support.arrays import Array
from causal.support.ranks import agreed, attempt_together, current_ranks

# A difference of up to so many times what the embeddings' last bit causes is put down to rounding.
_ROUNDING_MARGIN = 20


@dataclass
class RunnerComparison:
    """Compares runners on a sample of a call's sequences.

    Attributes:
        varied_points: The hook points that the call's variants edit.
    """

    call: Call
    prompts: Prompts
    metric: Metric
    seqs: list[TokenSequence]
    varied_points: set[HookPoint]

    @property
    def can_block_keys(self) -> bool:
        """Whether every prompt is long enough to have a key left when two are blocked."""
        return min(seq.inputs[0].prompt for seq in self.seqs) > 2

    @cached_property
    def _trials(self) -> list[_Trial]:
        """A trial for each precision, finest last. Its last variant edits every position."""
        hooked = self.call.hooked
        arch = hooked.arch
        # `main_points` leaves out those of an image or sound tower, which text does not reach.
        in_blocks = [
            point
            for point in arch.main_points
            if point.kind != "module" and point.layer is not None
        ]
        first_point = min(in_blocks or self.varied_points, key=arch.order)
        edits = _drastic_edits(arch, self.varied_points, self.can_block_keys)
        # An edit of all positions at the earliest point leaves a fast runner no row to skip.
        edits.append(Apply(first_point.site, scramble))
        sweep = Sweep(self.prompts, Listed([[edit] for edit in edits]))
        return [
            _Trial(self.call, sweep, self.metric, self.seqs, precision)
            for precision in _trial_precisions(hooked)
        ]

    def first_to_agree(self, candidates: Sequence[Strategy]) -> tuple[Strategy, str]:
        """Returns the first candidate that passes, or else `PLAIN` and why the last one failed."""
        # The last variant is left for `agrees_in_full_batches`.
        drastic_variants = range(len(self._trials[0].sweep.variants) - 1)
        fault = ""
        for strategy in candidates:
            for trial in self._trials:
                fault = trial.fault(drastic_variants, strategy)
                if fault:
                    break
            if not fault:
                return strategy, ""
        return PLAIN, fault

    def agrees_in_full_batches(self, strategy: Strategy, rows: int) -> bool:
        """Whether the runner is right in a batch of so many rows.

        A block may read its row's number, so one variant is repeated until it fills a batch. The
        model remembers the most rows that each runner passed on, and the fewest that it failed on.
        """
        known_sizes = self.call.hooked.capabilities.batch_rows
        passed, failed = known_sizes.get(strategy.runner, (0, NEVER))  # `NEVER` is a huge number.
        if passed < rows < failed:
            # The size is rounded up, so that a slowly growing sweep is not checked each time.
            size = rows if passed == 0 else max(rows, min(passed * 3 // 2, failed - 1))
            copies = math.ceil(size / sum(sum(seq.lengths) for seq in self.seqs))
            trial = self._trials[-1]
            last_variant = len(trial.sweep.variants) - 1
            if trial.fault([last_variant], strategy, copies):
                failed = rows
            else:
                passed = size
            known_sizes[strategy.runner] = (passed, failed)
        return rows <= passed


def _drastic_edits(arch: Architecture, points: set[HookPoint], can_block_keys: bool) -> list[Edit]:
    """Returns edits that scramble the last and third-last tokens at a few of these points."""
    sites = [point.site.replace(position=[-3, -1]) for point in _points_to_try(arch, points)]
    edits: list[Edit] = [Apply(site, scramble) for site in sites]
    if can_block_keys:
        # `Block` is attention knockout, which takes a way of its own, through attention's mask.
        patterns = [site for site in sites if site.kind == "pattern" and site.stack is None]
        edits += [Block(site.replace(position=-1, key=[0, -2])) for site in patterns]
    return edits


def _points_to_try(arch: Architecture, points: set[HookPoint]) -> list[HookPoint]:
    """Returns a middle layer's point of each kind, one in the last layer, and one in the first.

    The first layer is the model's and not the sweep's, as the verdict serves other sweeps too.
    """

    def kind_then_layer(point: HookPoint) -> tuple[str, int]:
        return str((point.stack, point.kind)), point.layer if isinstance(point.layer, int) else 0

    by_kind: dict[tuple[str | None, str], list[HookPoint]] = {}
    for point in sorted(points, key=kind_then_layer):
        by_kind.setdefault((point.stack, point.kind), []).append(point)
    middles = [layers[(len(layers) - 1) // 2] for layers in by_kind.values()]
    lasts = [layers[-1] for layers in by_kind.values()]
    of_same_kinds = [
        point
        for point in arch.locations
        if point.kind != "module" and (point.stack, point.kind) in by_kind
    ]
    # `locations` has every hook point of the model, with the `time` at which a pass reaches it.
    of_same_kinds.sort(key=lambda point: arch.locations[point].time)
    return list(dict.fromkeys([*middles, *lasts[:1], *of_same_kinds[:1]]))


@dataclass
class _TrialPrecision:
    """A precision to compute a trial in, and the rounding that is allowed there.

    Attributes:
        context: Makes the model compute in this precision.
        share_of_effect: The allowance, as a share of the largest effect.
        share_of_metric: A further allowance, as a share of the largest value of the metric.
        is_fine: Whether a far larger allowance would still leave a fault in sight.
    """

    context: Callable[[], AbstractContextManager[object]]
    share_of_effect: float
    share_of_metric: float
    is_fine: bool = True

    def difference(self, actual: Array, expected: Array) -> float | None:
        """Returns the largest difference of two tables, or `None` if it is within the allowance.

        The tables are `[run, example]`, with the baseline first. Further rows of `actual` are
        copies of its last variant.
        """
        # The last row of `expected` is repeated for the copies.
        expected = expected[np.minimum(np.arange(len(actual)), len(expected) - 1)]
        finite = np.nan_to_num(expected, posinf=0, neginf=0)
        largest_effect = abs(finite - finite[0]).max()
        scale = max(1, abs(finite).max())
        allowance = self.share_of_effect * largest_effect + self.share_of_metric * scale
        if np.allclose(actual, expected, rtol=0, atol=allowance, equal_nan=True):
            return None
        return float(np.nan_to_num(abs(actual - expected), nan=np.inf).max())


def _trial_precisions(hooked: HookedModel) -> list[_TrialPrecision]:
    """Returns the call's precision, and then float32 if that is finer and the model runs in it."""
    last_bit = torch.finfo(hooked.dtype).eps
    tolerance = hooked.capabilities.tolerance
    # `hf.dtype` is that of the weights. A half-precision model that now computes in float32 has a
    # tolerance of its own for that, which is `None` if the model cannot run in float32.
    if hooked.dtype != hooked.hf.dtype:
        tolerance = rounding_in_float32(hooked) or tolerance
    if last_bit <= torch.finfo(torch.float32).eps:
        return [_TrialPrecision(nullcontext, tolerance, tolerance)]
    half = _TrialPrecision(nullcontext, 0.25, 16 * last_bit, is_fine=False)
    float32_slack = rounding_in_float32(hooked)
    if float32_slack is None:
        return [half]
    return [half, _TrialPrecision(partial(in_float32, hooked.hf), float32_slack, float32_slack)]


@dataclass
class _Trial:
    """Some variants in one precision. Each runner's baseline is made once."""

    call: Call
    sweep: Sweep
    metric: Metric
    seqs: list[TokenSequence]
    precision: _TrialPrecision
    _batches: dict[Strategy, VariantBatch] = field(default_factory=dict)
    _plain_values: dict[tuple[int, ...], Array] = field(default_factory=dict)

    def fault(self, variants: Sequence[int], strategy: Strategy, copies: int = 1) -> str:
        """Says how a strategy differs from the plain runner on these variants, or returns `""`."""
        key = tuple(variants)
        if key not in self._plain_values:
            self._plain_values[key] = self._values(variants, PLAIN)
        expected = self._plain_values[key]
        # `attempt_together` returns an error instead of raising it.
        outcome = attempt_together(lambda: self._values(variants, strategy, copies))
        if isinstance(outcome, Exception):
            return f"its code raised {type(outcome).__name__}: {outcome}"
        # The largest difference that any rank of the replica finds holds for all of them.
        replica = current_ranks().of_replica()
        differences = replica.gather(self.precision.difference(outcome, expected))
        difference = max(filter(None, differences), default=None)
        if difference is None:
            return ""
        if self.precision.is_fine:
            allowance = _ROUNDING_MARGIN * self._change_by_rounding(variants, expected)
            if agreed(difference <= allowance):
                return ""
        return f"a trial differed from the plain engine by {difference:.2g}"

    def _values(self, variants: Sequence[int], strategy: Strategy, copies: int = 1) -> Array:
        """Returns the metric `[run, example]` of the baseline and then of the variants' copies."""
        hooked = self.call.hooked
        with self.precision.context(), strategy.applied(self.call), Changes() as changes:
            if strategy not in self._batches:
                without_edits = CallContext(hooked, ())
                no_limits = Limits(NEVER, NEVER)
                self._batches[strategy] = VariantBatch(
                    without_edits, self.sweep, self.metric, self.seqs, strategy, no_limits
                )
            if copies > 1:
                _multiply_copies_once(changes, hooked, self.seqs)
            batch = self._batches[strategy]
            edited = (part.values for part in batch.variants([*variants] * copies))
            return torch.cat([batch.baseline[None], *edited]).cpu().numpy()

    def _change_by_rounding(self, variants: Sequence[int], expected: Array) -> float:
        """Returns how far the plain values move when the embeddings are off by their last bit.

        It is measured on these very prompts, as some make Pythia, for one, far more sensitive.
        """
        with Changes() as changes:
            perturb_embeddings(changes, self.call.hooked)
            # With no room, the model's cache of linear layers' outputs cannot undo the change.
            changes.set(self.call.hooked.known_products, "room", 0)
            change = replace(self, _batches={})._values(variants, PLAIN) - expected
        return float(np.nan_to_num(abs(change), posinf=0).max())


def _multiply_copies_once(
    changes: Changes, hooked: HookedModel, seqs: Sequence[TokenSequence]
) -> None:
    """Makes a batch of copies cheap: each large linear layer multiplies equal rows only once.

    Copies of a variant ought to give equal rows. Rows that differ are all multiplied, so a fault
    still shows.
    """
    if hooked.user_hooks:  # The user's hooks may tell the copies apart.
        return
    width = max(max(seq.lengths) for seq in seqs)

    def multiply(forward: Callable[..., Tensor], *args: Tensor, **kwargs: object) -> Tensor:
        # These are the sequence, position and variant of each row in the pass that is running.
        # Input 0 is the model's only one, or its encoder's.
        rows = hooked.rows_running(seqs).get(0)
        # A pass on other sequences, or one that stacks no variants, holds no copies.
        if rows is None or rows.variant is None:
            return forward(*args, **kwargs)
        is_padding = rows.position < 0
        # A `RowTable` calls `forward` on one row of each numbered slot, and gives that output to
        # the slot's other rows if their inputs match. So each sequence and position gets a slot.
        # A row that is marked `UNSHARED` has no slot, and is always multiplied.
        slots = np.where(is_padding, UNSHARED, rows.seq * width + rows.position)
        empty_table = RowTable(len(seqs) * width)
        return empty_table.multiply(forward, Slots(slots), *args, **kwargs)

    for layer in hooked.large_layers:
        changes.override(layer.module, partial(multiply, layer.module.forward))
