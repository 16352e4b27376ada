"""Masks tokens so that they have no influence, in any family.

Hiding a token from attention is not enough: it would leak through convolutions, recurrent states,
sparse attention's indexer and tables that read token ids. So its id and embedding go too. Where
only attention joins tokens, that changes nothing. A token that is read keeps its own row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array, Ints, Line, Reads, Track
from causal.errors import CausalError
from causal.hooks.actions import Action, Passing, Program, visible
from causal.hooks.anatomy import Point
from causal.hooks.behaviour import probe_line
from causal.hooks.network import Network
from causal.hooks.plumbing import to_device
from causal.hooks.probe import gap
from causal.hooks.sites import Site
from causal.hooks.whole import Whole


def require_masking(network: Network) -> None:
    anatomy = network.anatomy
    for stack in anatomy.stacks:
        name = "cross" if stack.name == "decoder" else stack.name
        for index, layer in enumerate(stack.layers):
            if layer.attends and (point := Point(name, "pattern", index)) not in anatomy.taps:
                raise CausalError(
                    f"Tokens cannot be masked in layer {index} of {anatomy.name}: "
                    f"{anatomy.missing[point]}. Use removal='delete' or 'token'."
                )


def only_attention_mixes(network: Network, length: int) -> bool:
    """Whether, at this length, tokens that are hidden from attention can be swapped unnoticed."""
    patterns = [Point(None, "pattern", layer) for layer in range(len(network.anatomy.layers))]
    if not all(point in network.anatomy.taps for point in patterns):
        return False
    key = ("only attention mixes", sum(window < length for window in network.behaviour.windows))
    if key not in network.verified or network.user_hooks:
        (track,) = probe_line(network, length).tracks
        hidden = torch.arange(len(track.ids)) % 2 == len(track.ids) % 2
        swapped = blanked(track, hidden.nonzero()[:, 0].tolist(), network.encoder.blank)
        rows, program = np.zeros(1, np.int64), Program(Hide(p, hidden[None]) for p in patterns)
        with torch.no_grad():
            logits = [
                network.forward([Line(0, (own,))], rows, program, (rows, rows + len(own.ids) - 1))
                for own in (track, swapped)
            ]
        network.verified[key] = gap(*logits) <= 1e-5
    return bool(network.verified[key])


def blanked(track: Track, hidden: Sequence[int], blank: int) -> Track:
    gone = set(hidden) - set(track.readout)
    return replace(track, ids=tuple(blank if at in gone else t for at, t in enumerate(track.ids)))


def hiding(network: Network, hidden: Array, reads: Reads) -> list[Action]:
    """For `hidden[line, position]`, on lines that are `blanked` already."""
    if not hidden.any():
        return []
    anatomy, gone = network.anatomy, hidden.copy()
    if len(anatomy.stacks) == 1:
        gone[reads.line, reads.position] = False
    (embedding,) = anatomy.points(Site("embed", stack=anatomy.stacks[0].name))

    def zeroed(values: Tensor) -> Tensor:
        return values.masked_fill(to_device(gone, values.device)[..., None, None], 0)

    patterns = (p for p in anatomy.taps if p.kind == "pattern" and p.stack != "decoder")
    return [Whole(embedding, zeroed), *(Hide(p, torch.from_numpy(hidden)) for p in patterns)]


class Hide(Action):
    """No query attends to the keys `hidden[sequence, key]`, as under an attention mask.

    A mask proper would also renumber positions in some families. A query that is left with
    nothing attends to itself.
    """

    def __init__(self, point: Point, hidden: Tensor) -> None:
        self.point, self.hidden = point, hidden

    def apply(self, passing: Passing, mine: Ints) -> None:
        assert passing.rows.scores is not None
        if passing.values is not passing.original:
            raise CausalError(
                "Masking tokens would undo the edit of a pattern. Use removal='token'."
            )
        scores = passing.rows.scores.unflatten(0, (len(self.hidden), -1))
        queries, keys = scores.shape[1], scores.shape[3]
        hidden = torch.nn.functional.pad(self.hidden, (0, keys - self.hidden.shape[1]))
        blocked = to_device(hidden, scores.device)[:, None, None] | ~visible(scores)
        itself = torch.eye(queries, keys, dtype=torch.bool, device=scores.device)[:, None]
        blocked = blocked & ~(blocked.all(-1, keepdim=True) & itself)
        weights = scores.masked_fill(blocked, torch.finfo(scores.dtype).min).softmax(-1)
        passing.values = weights.flatten(0, 1).to(passing.values.dtype)
