"""Attention for the suffix runner, whose rows of many variants lie end to end in one sequence.

A *suffix* is the rows of one variant of one sequence, from its first edited position to the end.
It must attend to the baseline's keys and values before that position, and to its own from there
on. There are two ways to arrange that:

- A *segment* is a batch of suffixes with the same start and length. Each gets a copy of the
  baseline's keys in front of its own, so that attention is as usual.
- Short suffixes after a long prefix *share* one copy of the baseline's keys. All their own keys
  follow that copy, and a mask hides them from each other.

A *variant* is a run with some edits, the *baseline* is the run without them, and a *row* is one
token of one run. In this file a *call* is the arguments of one use of the attention function, and a
*read* is a row whose logits the metric needs.

`hooks` apply the pass's edits, and `hooks.program.points` are the hook points that have any. A
`Block` edit is attention knockout. A `HookPoint` takes a stack, a kind and a layer, and the stack
is always `None` here, as the model has only one. `at(tensor, *indices)` is `tensor[indices]`, for
NumPy indices.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.attention import Attention, AttentionOutput
from causal.hooks.lowlevel.tensors import at, to_device
from causal.hooks.runtime.activation_hooks import ActivationHooks
from causal.support.arrays import Array, Ints

# A suffix shares keys if it is short, and its prefix is long or has many keys for each of its rows.
_SHORT_SUFFIX = 32
_LONG_PREFIX = 128
_KEYS_PER_ROW = 32
# About so many rows share one copy of the keys. More would spend too long on each other's keys.
_ROWS_TOGETHER = 96


def shares_keys(starts: Ints, lengths: Ints) -> Array:
    """Returns a mask of the suffixes for which copying the prefix's keys would cost the most."""
    has_long_prefix = starts >= np.minimum(_LONG_PREFIX, _KEYS_PER_ROW * lengths)
    return has_long_prefix & (lengths <= _SHORT_SUFFIX)


@dataclass
class _Segment:
    """Suffixes with the same start and length.

    Attributes:
        index: `[suffix, step]`: the row at position `start + step`.
        k: The keys `[suffix, head, position, unit]` from position 0 on. `v` is alike.
    """

    index: Ints
    start: int
    k: Tensor | None = None
    v: Tensor | None = None


class _Piece(NamedTuple):
    """Attention's output `[row, head, unit]` for some of the queries, and their indices."""

    queries: Ints
    output: Tensor


class CachedAttention:
    """One layer's attention for some rows.

    Attributes:
        baseline: The layer's call in the baseline run. Its keys and values are
            `[seq, position, head, unit]`.
        sharing: A mask of the rows whose suffix shares keys. The others are in `segments`.
        suffix_of_row: The number of each row's suffix.
        start_of_row: The position at which each row's suffix starts.
        blocked: A mask `[row, head or 1, key]` of what `Block` edits hide, if a pattern is edited.
    """

    def __init__(self, hooks: ActivationHooks, layer: int, baseline: Attention, rows: Rows) -> None:
        self.hooks = hooks
        self.layer = layer
        self.baseline = baseline
        self.rows = rows
        self.pattern = HookPoint(None, "pattern", layer)
        self.blocked: Array | None = None

        first_rows = np.flatnonzero(rows.begins)  # Each suffix begins at one of these.
        lengths = np.diff(first_rows, append=len(rows))
        starts = rows.position[first_rows]
        self.suffix_of_row = np.arange(len(first_rows)).repeat(lengths)
        self.start_of_row = starts.repeat(lengths)

        is_sharing = shares_keys(starts, lengths)
        program = hooks.program
        if self.pattern in program.points:
            # Shared keys are not in their positions' columns, so a suffix cannot share if a hook
            # needs to see its pattern. But blocking needs only a mask, which sharing builds anyway,
            # so a suffix with a blocked key shares even where that would not pay otherwise.
            # Each `reduceat` tells whether any row of a suffix is marked.
            n_heads = hooks.arch.locations[self.pattern].heads
            n_keys = baseline.k.shape[1]
            self.blocked, needs_pattern = program.blocked(self.pattern, rows, n_heads, n_keys)
            has_blocked_key = np.logical_or.reduceat(self.blocked.any((1, 2)), first_rows)
            # In a sharded model, this process may have only some of the heads.
            shard = hooks.arch.shard_at(self.pattern)
            if shard is not None and self.blocked.shape[1] > 1:
                self.blocked = shard.take(torch.from_numpy(self.blocked), 1).numpy()
            hook_needs_pattern = np.logical_or.reduceat(needs_pattern, first_rows)
            is_sharing = (is_sharing | has_blocked_key) & ~hook_needs_pattern
        # Sharing needs a mask to add to, and would put the scores in the wrong columns too.
        if baseline.mask is None or HookPoint(None, "scores", layer) in program.points:
            is_sharing[:] = False
        self.sharing: Array = is_sharing.repeat(lengths)
        self.segments = _segments(
            first_rows[~is_sharing], starts[~is_sharing], lengths[~is_sharing]
        )

    def attend(self, call: Attention) -> AttentionOutput:
        """Stands in for the layer's attention, on a call that holds all the rows."""
        self.take_keys(call)
        queries = self._edited("q", call)
        pieces = list(self._attend_sharing(call, queries, np.arange(len(self.rows))))
        masks = self.baseline.mask
        for segment in self.segments:
            index = segment.index.ravel()
            rows = self.rows[index]
            mask = None
            if masks is not None:
                # These suffixes' sequences are equally long, so the first one's mask serves all.
                # The masks are `[seq or 1, head or 1, query, key]`.
                stop = segment.start + segment.index.shape[1]
                mask = masks[rows.seq[0] % len(masks), None, :, segment.start : stop, :stop]
            # The queries become `[suffix, head, step, unit]`.
            q = _rows_of_segment(queries, segment).transpose(1, 2)
            pieces.append(_Piece(index, self._compute(call, rows, q, segment.k, segment.v, mask)))
            segment.k = segment.v = None  # This frees the copied keys and values.
        return _in_order(pieces), None  # The attention weights are not returned.

    def attend_reads(self, read_rows: Ints, call: Attention) -> AttentionOutput:
        """Does the same for a call that holds only `read_rows`, after `take_keys` on all rows."""
        queries = self._edited("q", call)
        pieces = list(self._attend_sharing(call, queries, read_rows))
        masks = self.baseline.mask
        for segment in self.segments:
            assert segment.k is not None and segment.v is not None
            suffixes, steps = np.nonzero(np.isin(segment.index, read_rows))
            if not len(suffixes):
                continue
            # Each read is a batch entry of one query, with its own copy of its suffix's keys.
            index = np.searchsorted(read_rows, segment.index[suffixes, steps])
            rows = self.rows[read_rows[index]]
            k, v = segment.k, segment.v
            # With exactly one read in each suffix, the keys are in the right order already.
            if not np.array_equal(suffixes, np.arange(len(k))):
                k, v = at(k, suffixes), at(v, suffixes)
            mask = None
            if masks is not None:
                # This picks each read's row of its mask, as `[read, head or 1, key]`.
                mask = at(masks.transpose(1, 2), rows.seq % len(masks), rows.position)
                mask = mask[:, :, None, : k.shape[2]]
            q = at(queries, index)[:, :, None]
            pieces.append(_Piece(index, self._compute(call, rows, q, k, v, mask)))
        return _in_order(pieces), None

    def take_keys(self, call: Attention) -> None:
        """Keeps the rows' keys and values. Each segment gets them after the baseline's."""
        self._own_keys_values = {kind: self._edited(kind, call) for kind in ("k", "v")}
        for kind, new in self._own_keys_values.items():
            for segment in self.segments:
                tensor = _rows_of_segment(new, segment)
                if segment.start:
                    seqs = self.rows.seq[segment.index[:, 0]]
                    prefix = at(getattr(self.baseline, kind)[:, : segment.start], seqs)
                    tensor = torch.cat([prefix, tensor], dim=1)
                setattr(segment, kind, tensor.transpose(1, 2))

    def _edited(self, kind: str, call: Attention) -> Tensor:
        """Returns the call's `"q"`, `"k"` or `"v"` after any edits, as `[row, head, unit]`."""
        point = HookPoint(None, kind, self.layer)
        # The call's tensor is `[1, head, row, unit]`.
        return self.hooks.visit_heads(point, getattr(call, kind))[0].transpose(0, 1)

    def _compute(
        self,
        call: Attention,
        rows: Rows | None,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        """Runs the model's own attention on tensors `[batch, head, position, unit]`.

        Returns `[row, head, unit]`. With the queries' `rows`, the pattern's edits are applied.
        """
        assert k is not None and v is not None
        options = dict(call.options)
        if mask is None:  # Without a mask, every query sees every key.
            options["is_causal"] = False
        call = replace(call, options=options, q=q, k=k, v=v, mask=mask)
        if rows is None:
            output, _ = call.compute()
        else:
            output, _ = self.hooks.compute_attention(self.pattern, call, rows)
        return output.flatten(0, 1)

    def _attend_sharing(
        self, call: Attention, queries: Tensor, row_of_query: Ints
    ) -> Iterator[_Piece]:
        """Yields the output for the queries whose suffixes share the baseline's keys."""
        for seq, key_rows in self._sharing_groups():
            index = np.flatnonzero(np.isin(row_of_query, key_rows))
            if not len(index):
                continue
            prefix_length = int(self.start_of_row[key_rows].max())
            k, v = (
                torch.cat([getattr(self.baseline, kind)[seq, :prefix_length], at(new, key_rows)])
                for kind, new in self._own_keys_values.items()
            )
            mask = self._sharing_mask(seq, row_of_query[index], key_rows, prefix_length)
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in (at(queries, index), k, v))
            yield _Piece(index, self._compute(call, None, q, k, v, mask))

    def _sharing_groups(self) -> Iterator[tuple[int, Ints]]:
        """Yields a sequence's number, and rows of it that attend to one copy of its keys."""
        for seq in np.unique(self.rows.seq[self.sharing]).tolist():
            rows = np.flatnonzero(self.sharing & (self.rows.seq == seq))
            # A suffix stays whole: all its rows go to the group of its first.
            suffixes = self.suffix_of_row[rows]
            groups = np.searchsorted(suffixes, suffixes) // _ROWS_TOGETHER
            for group_rows in np.split(rows, np.flatnonzero(np.diff(groups)) + 1):
                yield seq, group_rows

    def _sharing_mask(
        self, seq: int, query_rows: Ints, key_rows: Ints, prefix_length: int
    ) -> Tensor:
        """Returns the mask `[1, head, query, key]` for the baseline's keys followed by `key_rows`.

        It is the model's own mask at these positions, so sliding windows still hold. Each query is
        also kept from the baseline's keys that its suffix replaces, and from other suffixes.
        """
        masks = self.baseline.mask
        assert masks is not None
        prefix = np.arange(prefix_length)
        key_positions = np.concatenate([prefix, self.rows.position[key_rows]])
        query_positions = self.rows.position[query_rows, None]
        by_position = masks[seq % len(masks)].permute(1, 2, 0)  # [position, position, head]
        mask = at(by_position, query_positions, key_positions).transpose(1, 2)  # [query, head, key]

        is_replaced = prefix >= self.start_of_row[query_rows, None]
        is_other_suffix = self.suffix_of_row[key_rows] != self.suffix_of_row[query_rows, None]
        hidden = np.hstack([is_replaced, is_other_suffix])[:, None]
        if self.blocked is not None:
            hidden = hidden | self.blocked[query_rows][..., key_positions]
            # The mask has applied the `Block` edits, so their hook point must not count as missed.
            self.hooks.program.visited.add(self.pattern)
        hiding_value = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return torch.where(to_device(hidden, mask.device), hiding_value, mask).transpose(0, 1)[None]


def _segments(first_rows: Ints, starts: Ints, lengths: Ints) -> list[_Segment]:
    """Gathers suffixes into one segment for each start and length."""
    segments = []
    for start, length in sorted(set(zip(starts.tolist(), lengths.tolist(), strict=True))):
        members = (starts == start) & (lengths == length)
        segments.append(_Segment(first_rows[members, None] + np.arange(length), start))
    return segments


def _rows_of_segment(values: Tensor, segment: _Segment) -> Tensor:
    """Picks a segment's `[suffix, step, head, unit]` out of `[row, head, unit]`."""
    if segment.index.size < len(values):
        values = at(values, segment.index.ravel())
    return values.unflatten(0, segment.index.shape)


def _in_order(pieces: list[_Piece]) -> Tensor:
    """Joins the pieces into `[1, row, head, unit]`, in the order of the queries."""
    first = pieces[0].output
    if len(pieces) == 1:
        return first[None]
    joined = first.new_empty(sum(len(piece.queries) for piece in pieces), *first.shape[1:])
    for piece in pieces:
        joined.index_copy_(0, to_device(piece.queries, piece.output.device), piece.output)
    return joined[None]
