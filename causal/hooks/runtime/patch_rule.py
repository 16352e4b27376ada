"""Compiles a `Patch`: each selected token gets the activation of its partner in the source run.

The partner is the source's token at the aligned position, unless `origin=`, the site that is read
in the source, names other positions. A token without a partner is left as it is.

A *region* is a site looked up at one hook point, and a `Part` pairs it with a function from its old
values to its new ones. That function sees a *row* for each selected token, and the token's *slot*,
which is its index among the region's positions. The position -1 means no partner. A region's `pick`
keeps its heads and units of a tensor, and its `encode` turns activations into the features of its
autoencoder, if it has one.

A point's `input_index` says whose tokens its tensor runs over, such as an encoder's or a decoder's,
and its `key_input_index` says the same of the keys that its attention looks at.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causal.hooks.edits import Patch, Resample
from causal.hooks.interventions.actions import Part
from causal.hooks.interventions.compiler import EditCompiler
from causal.hooks.interventions.origins import origin_region, paired_slots
from causal.hooks.interventions.positions import first_where
from causal.hooks.interventions.regions import Region, Rows
from causal.hooks.lowlevel.attention import visible
from causal.hooks.lowlevel.tensors import at, to_device
from causal.hooks.runtime.source_run import SourceRun
from causal.support.arrays import Ints


def patch_part(compiler: EditCompiler, source: SourceRun, edit: Patch, region: Region) -> Part:
    """Returns the patch of one region, and notes the point that the source run must record."""
    point = region.point
    origin = region if edit.origin is None else origin_region(source.resolver, edit, region)
    source.points.add(origin.point)
    fill = isinstance(edit, Resample)  # Resampling gives every token a partner.
    origin_positions = None
    if edit.origin is not None and edit.origin.position is not None:
        # The site's positions are paired with the origin's in order. `origin_positions` is `[seq,
        # slot]`, and the region keeps only the positions that got a partner.
        region, origin_positions = paired_slots(edit, region, origin, list(compiler.resolver.seqs))
    # `check` refuses a source model of another shape, and warns of prompts of unequal length. It
    # runs once on all examples, and not again on each batch, whose resolver is `lenient`.
    elif not (compiler.resolver.lenient or fill):
        source.check(edit, region)

    def patched(old: Tensor, rows: Rows, slots: Ints) -> Tensor:
        """Returns the new values for `old`, which has the shape `[row, head, unit]`."""
        if origin_positions is None:
            partner = source.partner(point.input_index, rows.seq, rows.position[:, None], fill)
        else:
            partner = origin_positions[rows.seq, slots][:, None]
        # `partner` is `[row, 1]`. A row without one reads position 0, and is restored below.
        new = _source_values(source, origin, rows.seq, partner[:, 0].clip(0))
        new = new.expand(-1, old.shape[1], -1)  # One head of an origin fills all of the site's.
        is_paired = partner >= 0
        if region.keys is not None:  # In attention weights, each key has a partner too.
            keys = region.keys.table[rows.seq]  # [row, selected key]
            key_partner = source.partner(point.key_input_index, rows.seq, keys)
            is_paired = is_paired & (key_partner >= 0)
            new = new.gather(2, to_device(key_partner.clip(0), new.device)[:, None].expand_as(old))
        if point.kind == "scores":  # The source's window may hide a key that this run sees.
            new = torch.where(visible(new), new.to(old), old)
        if is_paired.all():
            return new
        return torch.where(to_device(is_paired, old.device)[:, None], new.to(old), old)

    # A part's third argument says where it first changes anything. A patch with an origin has none,
    # since a value from another place may differ even where the two prompts are the same.
    if edit.origin is not None:
        return Part(region, patched)
    return Part(region, patched, lambda: _first_changed(compiler, source, region, fill))


def _source_values(source: SourceRun, origin: Region, seq: Ints, position: Ints) -> Tensor:
    """Returns the source's activations in `origin` at these tokens, `[row, head, unit]`."""
    values = source.values(origin.point)
    if origin.heads is None or origin.autoencoder is not None:
        return origin.pick(origin.encode(at(values, seq, position)))
    # The heads are selected with the tokens, so that the other heads are not copied.
    selected = at(values, seq[:, None], position[:, None], origin.heads)
    return replace(origin, heads=None).pick(selected)


def _first_changed(compiler: EditCompiler, source: SourceRun, region: Region, fill: bool) -> Ints:
    """Returns the first position in each sequence at which the patch can change a value.

    Where there is none, `first_where` gives a number that is past every position.
    """
    point = region.point
    positions = region.positions.table  # [seq, slot]
    # The two runs are equal until their tokens differ (`divergence`), or until another edit acts on
    # this one (`disturbed`).
    first_difference = np.minimum(source.divergence(fill), compiler.disturbed)
    may_change = positions >= first_difference[:, None]
    if point in compiler.routes:  # It is known which tokens were sent to which experts.
        # An expert's neurons change only at tokens that reach it here. Its output also changes at
        # those that reached it in the source.
        reaches_expert = compiler.reaches_experts(region)
        if point.kind == "expert":
            partner = source.partner(point.input_index, np.arange(len(positions)), positions, fill)
            reaches_expert = reaches_expert | region.among_experts(source.reached(point), partner)
        may_change &= reaches_expert
    return first_where(positions, may_change)
