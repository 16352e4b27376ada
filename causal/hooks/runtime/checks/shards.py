"""Confirms how a model that is split between processes is wired.

Each process is a *rank*, and its *shard* is its own heads or neurons of an activation. A shard
looks like an ordinary tensor of a smaller width, and a partial sum like one of the full width. So
nothing is concluded from a name or a plan, but from three ways of running a made-up sequence:

1. The model runs with its own parallel code, which gives the logits to expect, and shows at which
   modules the tensors are narrower.
2. It runs with our *stand-ins*, which make every tensor *whole* on every rank. If that gives other
   logits, the model is refused. All sites are found this way, as on an unsharded model.
3. It runs with stand-ins that keep the narrower tensors *apart*. Every site must then hold the
   whole run's values, or this rank's share of them, and edits and gradients must do the same.
   If not, as where a site holds a partial sum, all passes stay whole and only take longer.

`attempt` returns the error that a function raises, in place of its result.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from causal.hooks.architecture.config import PROBE_LENGTH
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.architecture.hook_points import HookPoint, Location
from causal.hooks.interventions.actions import Program
from causal.hooks.interventions.batch_actions import Capture, Transform
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.float32 import keeping_weights_narrow
from causal.hooks.lowlevel.sharding.layers import ShardedLinear
from causal.hooks.lowlevel.sharding.model import ShardedModel
from causal.hooks.lowlevel.sharding.parts import equal_share
from causal.hooks.lowlevel.sharding.sums import summed
from causal.hooks.lowlevel.tensors import first_tensor
from causal.hooks.runtime.activation_hooks import ActivationHooks
from causal.hooks.runtime.checks.comparison import allowed_error, most_exact
from causal.hooks.runtime.forward import ForwardRunner
from causal.support.errors import CausalError, attempt
from causal.support.ranks import attempt_together

# Sums over ranks round in another order, so this many times the usual error is allowed.
_SLACK = 3
# The trial edit changes each unit by up to this share.
_EDIT_SIZE = 0.05


@dataclass
class ObservedPass:
    """A pass's logits, and the numbers of entries in each module's first input and output."""

    logits: Tensor
    sizes: dict[nn.Module, tuple[int, int]]


def observe(hooked: ForwardRunner) -> ObservedPass:
    """Runs a made-up sequence through the model as it now is."""
    inputs: dict[nn.Module, int] = {}
    sizes: dict[nn.Module, tuple[int, int]] = {}

    def before(module: nn.Module, args: object, kwargs: object) -> None:
        inputs[module] = _size_of((args, kwargs))

    def after(module: nn.Module, args: object, output: object) -> None:
        sizes[module] = (inputs[module], _size_of(output))

    with Changes() as changes:
        for module in hooked.hf.modules():
            changes.before(module, before, first=True)
            changes.after(module, after)
        logits = hooked.all_logits(hooked.arguments_for(hooked.probe_sequence(PROBE_LENGTH)))
    return ObservedPass(logits, sizes)


def _size_of(value: object) -> int:
    tensor = first_tensor(value)
    return 0 if tensor is None else tensor.numel()


def observe_parallel_code(hooked: ForwardRunner) -> ObservedPass:
    """Runs the model with its own parallel code, before any stand-in is installed."""
    observed = attempt(lambda: observe(hooked))
    if isinstance(observed, Exception):
        raise CausalError(
            f"{type(hooked.hf).__name__} does not run as it is sharded ({type(observed).__name__}: "
            f"{observed}). Use a tp_size that divides its numbers of heads and of key/value heads, "
            "or fsdp_size."
        ) from observed
    return observed


def confirm_stand_ins(hooked: ForwardRunner, sharded: ShardedModel, parallel: ObservedPass) -> None:
    """Refuses a model that the stand-ins get wrong, and notes where its own code has shards."""
    whole = observe(hooked)
    error = relative_error(whole.logits, parallel.logits)
    if not error <= _SLACK * hooked.capabilities.tolerance:
        raise CausalError(
            f"When it is sharded, {hooked.arch.name} gives other logits than the whole model "
            f"would (by {error:.2%}), so no result could be trusted. Load it with its default "
            "tp_plan and without fsdp_mixed_precision, or with device_map='auto'."
        )
    sharded.narrowed = {
        module for module, sizes in parallel.sizes.items() if sizes != whole.sizes.get(module)
    }
    for module in sharded.narrowed:
        layer = sharded.layers.get(module)
        if isinstance(layer, ShardedLinear):
            n_inputs, n_outputs = parallel.sizes[module]
            all_inputs, all_outputs = whole.sizes[module]
            layer.takes_part = n_inputs < all_inputs
            layer.gives_part = n_outputs < all_outputs


def find_shards(hooked: ForwardRunner, sharded: ShardedModel) -> None:
    """Gives each site its shard, and allows passes to keep those apart if they prove right."""
    arch = hooked.arch
    arch.is_apart = sharded.is_apart
    narrowed_layers = [
        layer for layer in sharded.layers.values() if layer.module in sharded.narrowed
    ]
    groups = [group for layer in narrowed_layers for group in layer.groups]
    # Shards are understood only if one set of ranks splits each of these layers, and all alike.
    ranks = {tuple(torch.distributed.get_process_group_ranks(group)) for group in groups}
    if len(ranks) != 1 or len(groups) != len(narrowed_layers):
        return
    group = groups[0]

    def is_confirmed() -> bool:
        whole_sizes = _sizes_at_points(hooked, apart=False)
        for point, size in _sizes_at_points(hooked, apart=True).items():
            if size < whole_sizes[point]:
                location = arch.locations[point]
                split_axis = location.heads if location.heads > 1 else location.width
                arch.locations[point] = replace(location, shard=equal_share(split_axis, group))
        pairs = zip(_trial(hooked, apart=True), _trial(hooked, apart=False), strict=True)
        return all(relative_error(*pair) <= _SLACK * allowed_error(hooked) for pair in pairs)

    sharded.may_keep_apart = True  # This turns it on for its trial.
    with most_exact(hooked):
        has_failed = attempt_together(is_confirmed) is not True
    n_failed = summed(torch.tensor(int(has_failed), device=hooked.device), [group])
    sharded.may_keep_apart = not n_failed


class _SizesAtPoints(ActivationHooks):
    """Notes how many entries each point's tensor has, without the reshaping that is under test."""

    sizes: dict[HookPoint, int]

    def _visit(self, point: HookPoint, location: Location, tensor: Tensor | None) -> None:
        self.sizes[point] = _size_of(tensor)

    def visit(self, point: HookPoint, values: Tensor, rows: Rows) -> Tensor:
        self.sizes[point] = values.numel()
        return values


def _shardable_points(hooked: ForwardRunner) -> list[HookPoint]:
    """Returns the points but those inside experts and `head_out`, which our own code lays out."""
    locations = hooked.arch.locations
    return [point for point in locations if locations[point].side not in ("experts", "shares")]


def _sizes_at_points(hooked: ForwardRunner, apart: bool) -> dict[HookPoint, int]:
    """Returns how many entries this rank has at each point, in a pass on a made-up sequence."""

    def any_rows(point: HookPoint, count: int) -> Rows:
        return Rows(np.zeros(count, np.int64), np.arange(count))

    program = Program(map(Capture, _shardable_points(hooked)))  # It only says where to hook.
    hooks = _SizesAtPoints(hooked.arch, program, any_rows)
    hooks.sizes = {}
    with Changes() as changes:
        hooked.keep_shards(changes, apart)
        hooks.attach(changes)
        hooked.all_logits(hooked.arguments_for(hooked.probe_sequence(PROBE_LENGTH)))
    return hooks.sizes


def _trial(hooked: ForwardRunner, apart: bool) -> list[Tensor]:
    """Edits every point, and returns the values there, the logits, and their gradient."""
    seen: dict[HookPoint, Tensor] = {}

    def note_and_edit(point: HookPoint, values: Tensor) -> Tensor:
        seen[point] = values.detach().cpu()
        return values * (1 + _EDIT_SIZE * _uneven_like(values))

    points = _shardable_points(hooked)
    start = Capture(min(points, key=hooked.arch.order), watch=True)
    edits = [Transform(point, partial(note_and_edit, point)) for point in points]
    seq = hooked.probe_sequence(PROBE_LENGTH)
    first_row = np.zeros(1, np.int64)
    last_token = (first_row, first_row + seq.lengths[-1] - 1)
    with torch.enable_grad(), keeping_weights_narrow():
        program = Program([start, *edits])
        logits = hooked.forward([seq], first_row, program, last_token, keeps_shards=apart)
        (gradient,) = torch.autograd.grad(logits, start.value, _uneven_like(logits))
    return [logits, gradient, *(seen[point] for point in points)]


def _uneven_like(values: Tensor) -> Tensor:
    """Returns numbers between -1 and 1 that differ from entry to entry, alike on every rank."""
    return torch.arange(values.numel(), device=values.device).cos().view(values.shape).to(values)
