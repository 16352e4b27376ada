"""Runs a recurrent or convolving token mixer on only the rows that variants change.

Its own code gets whole sequences, so its state is rebuilt exactly, whatever form that has. But its
linear layers, where nearly all its arithmetic is, take the unchanged rows from the baseline run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from causal.engine.fast.cached_layers import keep_outputs
from causal.hooks.architecture.hook_points import Mixer
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import Snapshots, at, first_tensor, swap_first, to_device

# A state can be a megabyte for each sequence, and a scan is slow once they outgrow the cache.
_CPU_TOKENS = 256


class CachedMixer:
    """Make it before the baseline run, which must happen within `changes`."""

    def __init__(self, changes: Changes, mixer: Mixer) -> None:
        self.mixer, self.outputs = mixer, dict[nn.Module, Any]()
        changes.before(mixer.module, self._keep_arguments)
        keep_outputs(changes, [mixer.module, *mixer.projections], self.outputs, Snapshots())

    def _keep_arguments(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.arguments = (args, kwargs)

    def replay(self, rows: Rows, *args: Any, **kwargs: Any) -> Any:
        """The baseline's output for these rows."""
        kept = self.outputs[self.mixer.module]
        return swap_first(kept, at(_leading(kept), rows.seq, rows.position)[None])

    def run(
        self,
        rows: Rows,
        unchanged: Collection[nn.Module],
        announce: Callable[[Rows], None],
        forward: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`rows` lie end to end in the arguments. `announce` is told whose rows hooks will see."""
        changed, width = _leading((args, kwargs)), _leading(self.arguments).shape[1]
        starts = np.flatnonzero(rows.begins)
        step = max(1, _CPU_TOKENS // width) if changed.device.type == "cpu" else len(starts)
        outputs = [
            self._run(rows[np.arange(a, b)], changed[:, a:b], unchanged, announce, forward)
            for a, b in pairwise([*starts[::step], len(rows)])
        ]
        announce(rows)
        return swap_first(outputs[0], torch.cat([_leading(output) for output in outputs], 1))

    def _run(
        self,
        rows: Rows,
        changed: Tensor,
        unchanged: Collection[nn.Module],
        announce: Callable[[Rows], None],
        forward: Callable[..., Any],
    ) -> Any:
        assert rows.owner is not None
        before, begins = _leading(self.arguments), rows.begins
        n_seqs, width = before.shape[:2]
        seqs, places = rows.seq[begins], (begins.cumsum() - 1) * width + rows.position
        positions = np.full(len(seqs) * width, -1)
        positions[places] = rows.position
        whole = Rows(seqs.repeat(width), positions, rows.owner[begins].repeat(width))

        def picked(full: Tensor) -> Tensor:
            return at(full.reshape(-1, full.shape[-1]), places)

        def filled(kept: Tensor, new: Tensor | None) -> Tensor:
            full = at(kept.reshape(n_seqs, width, -1), seqs)
            if new is not None:
                index = to_device(places, full.device)
                full.view(len(positions), -1).index_copy_(0, index, new.reshape(len(places), -1))
            return full

        def project(module: nn.Module, own: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
            announce(rows)
            new = None if module in unchanged else own(picked(given))
            announce(whole)
            return filled(self.outputs[module], new).view(*given.shape[:-1], -1)

        def per_seq(tensor: Tensor) -> Tensor:
            if tensor is before:
                return filled(tensor, changed)
            return at(tensor, seqs) if tensor.ndim > 1 and len(tensor) == n_seqs else tensor

        args, kwargs = tree_map_only(Tensor, per_seq, self.arguments)
        announce(whole)
        with Changes() as changes:
            for module in self.mixer.projections:
                changes.override(module, partial(project, module, module.forward))
            output = forward(*args, **kwargs)
        return swap_first(output, picked(_leading(output))[None])


def _leading(value: object) -> Tensor:
    tensor = first_tensor(value)
    assert tensor is not None
    return tensor
