"""Computes the mean activations that a `Mean` edit writes.

`TokenGroups` decides which tokens of the reference prompts are averaged together, such as all those
at one position of one template. Compiling an edit asks for the groups that it needs (`expect`).
`compute` then runs the reference prompts in batches, and keeps only a running sum for each group.

The *reference prompts* are those of `Mean(over=)`. A token counts in several groups, one at each
*level* from the narrowest to the widest. A *row* here is a group's index in the table of means, and
a *slot* numbers the tokens that are recorded of one sequence. Tables are padded with -1. A point
`has_keys` if it is attention's scores or pattern.

A *resolver* looks a site up in some sequences' tokens, and a *region* is what it finds at one hook
point. If it is *lenient*, it passes over a position that a sequence lacks. A `Recorder` is a hook
function that keeps a region's activations.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causal.data.averaging import TokenGroups
from causal.data.sequences import TokenSequence, teacher_forced
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.edits import Mean
from causal.hooks.interventions.actions import Recorder
from causal.hooks.interventions.positions import Positions
from causal.hooks.interventions.resolver import SiteResolver
from causal.hooks.lowlevel.attention import visible
from causal.hooks.lowlevel.tensors import at, at_least_float32, to_device
from causal.hooks.runtime.protocols import Context
from causal.hooks.sites import Site
from causal.support.arrays import Ints
from causal.support.ranks import ALONE, Ranks

# This has the sums `[row, head, unit]` of some prompts at each point.
_Sums = dict[HookPoint, Tensor]


class MeanActivations:
    """A site's mean activations over some reference prompts, for each group of tokens in use.

    Args:
        examples: The reference prompts.
        point: Any of the site's hook points.

    Attributes:
        points: The hook points at which means are wanted, which compiling an edit adds.
        values: The means `[row, head, unit]` at each point where they have been computed.
        rows: The row of `values` that holds each group's mean.
        used: The groups that the call's examples take their means from, which compiling adds too.
    """

    def __init__(
        self,
        context: Context,
        examples: Sequence[TokenSequence],
        edit: Mean,
        site: Site,
        point: HookPoint,
    ) -> None:
        self.context = context
        self.hooked = hooked = context.hooked
        self.site = site
        self.n_examples = len(examples)
        # The answers' tokens are appended to the prompts, so that their positions have means too.
        # That applies only to a model that `generates` text.
        self.seqs = teacher_forced(examples, hooked.encoder.generates)
        self.resolver = SiteResolver(hooked.arch, self.seqs)
        self._has_keys = point.has_keys
        queries = self._queries(self.resolver, point) if point.has_keys else None
        # With `per="token"`, all the prompts' tokens but the first are pooled in one group.
        self.groups = TokenGroups(self.seqs, point.input_index, edit.per == "token", queries)
        self.points: set[HookPoint] = set()
        self.used: set[int] = set()
        self.values: dict[HookPoint, Tensor] = {}
        self.rows: dict[int, int] = {}

    def chosen(self, resolver: SiteResolver, point: HookPoint) -> Ints:
        """Returns the group whose mean each token of the resolver's sequences gets, or -1.

        The shape is `[seq, position]`, or for attention weights `[seq, selected query]`.
        """
        if point.has_keys:
            queries = self._queries(resolver, point)
            return _stack_padded(list(map(self.groups.chosen, resolver.seqs, queries)))
        return _stack_padded([self.groups.chosen(seq) for seq in resolver.seqs])

    def _queries(self, resolver: SiteResolver, point: HookPoint) -> Ints:
        """Returns `[seq, query, 2]`: each query's position, and how many selected keys it sees."""
        region = resolver.region(self.site, point, lenient=True)
        assert region.keys is not None
        # Each table has the selected positions of each sequence.
        queries = region.positions.table
        keys = region.keys.table
        if point.stack == "decoder" or (point.stack is None and self.hooked.arch.causal):
            # A query sees the keys up to its own position. A model's only stack has no name.
            n_visible = np.array(
                [
                    np.sort(seq_keys[seq_keys >= 0]).searchsorted(seq_queries, "right")
                    for seq_keys, seq_queries in zip(keys, queries, strict=True)
                ]
            )
        else:
            n_visible = np.broadcast_to((keys >= 0).sum(1, keepdims=True), queries.shape)
        return np.stack([queries, n_visible], -1)

    def expect(self, groups: set[int]) -> None:
        """Asks the next `compute` for the means of these groups.

        If means were computed without them, it asks for all groups, so that there is no third time.
        """
        if groups <= self.rows.keys():
            return
        if self.values:
            groups = self.groups.usable  # These are all whose mean a token may be given.
            self.values = {}
        for group in sorted(groups):
            self.rows.setdefault(group, len(self.rows))

    def counts(self) -> dict[str, int]:
        """Returns the number of different prompts, and the fewest and the most in any one mean."""
        counts = self.groups.n_prompts[list(self.used)]
        total = len(self.groups.prompts)
        return {"prompts": total, "fewest": int(counts.min()), "most": int(counts.max())}

    @property
    def missing_points(self) -> set[HookPoint]:
        """The points at which means are wanted, and have not been computed."""
        return self.points - self.values.keys()

    @torch.no_grad()
    def compute(self, ranks: Ranks = ALONE) -> None:
        """Runs the reference prompts, and fills `values` at the points that have none yet.

        If `ranks` has several replicas of the model, they share the prompts out.
        """
        points = self.missing_points
        if not points or not self.rows:
            return
        if ranks.n_replicas == 1:
            # The means are kept, so either every rank gets them or none does.
            with (self.hooked.ranks or ranks).within_replica():
                sums = self._sum_prompts(range(len(self.seqs)), points)
        else:
            sums = self._sum_on_replicas(ranks, points)
        n_tokens = self.groups.n_tokens[list(self.rows)]  # The keys are in the order of the rows.
        for point, total in sums.items():
            self.values[point] = total / to_device(n_tokens, total.device)[:, None, None]

    def _sum_prompts(self, indices: range, points: set[HookPoint]) -> _Sums:
        """Runs these reference prompts in batches, and returns their sums."""
        if not indices:
            return {}
        row_of_group = np.full(len(self.groups.n_tokens), -1)
        row_of_group[list(self.rows)] = list(self.rows.values())

        def sum_batch(batch: list[int]) -> list[_Sums]:
            return [self._sum_batch([indices[place] for place in batch], points, row_of_group)]

        return _added(self.hooked.in_batches([self.seqs[index] for index in indices], sum_batch))

    def _sum_on_replicas(self, ranks: Ranks, points: set[HookPoint]) -> _Sums:
        """Runs this replica's share of the reference prompts, and returns the sums of them all."""
        share = range(ranks.replica_index, len(self.seqs), ranks.n_replicas)
        with ranks.together(), ranks.within_replica():
            own_sums = self._sum_prompts(share, points)
        on_host = {point: total.cpu() for point, total in own_sums.items()}
        sums = _added(ranks.gather_from_replicas(on_host))
        return {point: total.to(self.hooked.device) for point, total in sums.items()}

    def _sum_batch(self, batch: list[int], points: set[HookPoint], row_of_group: Ints) -> _Sums:
        """Runs some reference prompts, and returns each point's sums `[row, head, unit]`."""
        seqs = [self.seqs[index] for index in batch]
        run = self.context.prepare(seqs, self.n_examples, lenient=True)
        run.require_spans()  # Open `model.edit` blocks edit this run too, so it needs their spans.
        # `members` has a token's group at each level, so each of these is `[token, level]`. It is
        # -1 where a group's mean is not wanted.
        token_rows = [row_of_group[self.groups.members[index]] for index in batch]
        regions = [run.resolver.region(self.site, point) for point in points]
        if not self._has_keys:  # Only the tokens that count in some mean are recorded.
            counted = [np.flatnonzero((rows >= 0).any(1)) for rows in token_rows]
            token_rows = [rows[kept] for rows, kept in zip(token_rows, counted, strict=True)]
            # `single` would say that the positions name just one token of each sequence.
            positions = Positions(_stack_padded(counted), single=False)
            regions = [replace(region, positions=positions) for region in regions]
        recorders = [Recorder(region) for region in regions]
        run.execute(recorders)
        return {
            recorder.point: self._sum_by_row(recorder.values, _stack_padded(token_rows))
            for recorder in recorders
            if recorder.filled.any()  # Otherwise it has recorded no token of this batch.
        }

    def _sum_by_row(self, values: Tensor, rows: Ints) -> Tensor:
        """Returns the sum of each group's tokens, `[row, head, unit]`.

        `values` has the shape `[seq, slot, head, unit]`. `rows` has the shape `[seq, slot, level]`,
        and lists the rows to which each token is added.
        """
        if self.site.kind == "scores":
            values = values * visible(values)  # The huge negative scores of masked keys become 0.
        values = at_least_float32(values)
        sums = values.new_zeros(len(self.rows), *values.shape[2:])
        for level_rows in np.moveaxis(rows, -1, 0):
            seq, slot = np.nonzero(level_rows >= 0)
            targets = to_device(level_rows[seq, slot], values.device)
            sums.index_add_(0, targets, at(values, seq, slot))
        return sums


def _stack_padded(arrays: Sequence[Ints]) -> Ints:
    """Stacks arrays, with -1 after the end of the shorter ones."""
    longest = max(1, *map(len, arrays))
    stacked = np.full((len(arrays), longest, *arrays[0].shape[1:]), -1)
    for index, array in enumerate(arrays):
        stacked[index, : len(array)] = array
    return stacked


def _added(parts: Iterable[_Sums]) -> _Sums:
    """Adds up the sums of some batches or replicas, point by point."""
    sums: _Sums = {}
    for part in parts:
        for point, part_sum in part.items():
            sums[point] = _add_padded(sums.get(point), part_sum)
    return sums


def _add_padded(first: Tensor | None, second: Tensor) -> Tensor:
    """Adds two tensors as if padded with zeros to one shape, since batches differ in their keys."""
    if first is None:
        return second
    total = first.new_zeros([max(sizes) for sizes in zip(first.shape, second.shape, strict=True)])
    for term in (first, second):
        total[tuple(slice(size) for size in term.shape)] += term
    return total
