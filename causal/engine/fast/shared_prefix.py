"""Multiplies the tokens that all prompts start with only once, in unedited whole passes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from causal.data.sequences import TokenSequence
from causal.engine.fast.differences import linear_layers
from causal.errors import CausalError
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.deferred import check_later
from causal.hooks.runtime.hooked_model import HookedModel

_SHORTEST = 32


class SharedPrefix:
    """Keeps each linear layer's output for the prefix, from the first pass of a job.

    Attributes:
        ids: Empty if there is too little to share, or no `room` for it.
    """

    def __init__(self, hooked: HookedModel, seqs: Sequence[TokenSequence], room: float) -> None:
        self.hooked, self.weights = hooked, linear_layers(hooked)
        self.kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        ids = tuple(os.path.commonprefix([seq.inputs[0].ids[:-1] for seq in seqs]))
        nbytes = len(ids) * sum(4 * len(weight) for weight in self.weights.values())
        # A model that may be padded computes the same for a prefix, whatever follows it.
        fits = hooked.may_pad and hooked.dtype == torch.float32 and nbytes <= room
        self.ids = ids if fits and len(ids) >= _SHORTEST and len(seqs) > 1 else ()

    @contextmanager
    def reused(self) -> Iterator[None]:
        with Changes() as changes:
            for module in self.weights if self.ids else ():
                changes.override(module, partial(self._multiply, module, module.forward))
            yield

    def _multiply(
        self, module: nn.Module, own: Callable[[Tensor], Tensor], given: Tensor
    ) -> Tensor:
        (seqs, rows), n = self.hooked.running, len(self.ids)
        if 0 not in rows or given.shape[:-1].numel() != len(rows[0]):
            return own(given)
        running = rows[0].seq[rows[0].position == 0].tolist()
        if any(seqs[seq].inputs[0].ids[:n] != self.ids for seq in running):
            return own(given)
        inputs = given.reshape(len(running), -1, given.shape[-1])
        if module not in self.kept:
            self.kept[module] = (inputs[0, n - 1].clone(), own(inputs[:1, :n]))
        last, prefix = self.kept[module]
        # The last row has seen all the others, so it shows any difference in them.
        differs = (inputs[:, n - 1] - last).norm(dim=-1).max() > 1e-3 * last.norm()
        check_later(differs, _refuse)
        parts = [prefix.expand(len(inputs), -1, -1), own(inputs[:, n:].contiguous())]
        return torch.cat(parts, 1).view(*given.shape[:-1], -1)


def _refuse() -> None:
    raise CausalError(
        "The model computes the prompts' common start differently for each of them, so it cannot "
        "be shared. Use engine='plain'."
    )
