"""Stands in for the large layers of a sweep's variants, with the difference form."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import Ints, TokenSequence
from causal.engine.fast.near_ties import NearTies, routers
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel import experts, products
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.difference_form import BaselineLayer, Difference, Match
from causal.hooks.lowlevel.float32 import as_stored
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.large_layers import LargeLayer


def baseline_bytes(hooked: HookedModel) -> int:
    """Of one token's inputs and outputs at the large layers. It may reach half of the experts."""
    numbers = (
        sum(layer.weight.shape) * (3 * len(layer.module.down_proj) // 2 if layer.routed else 1)
        for layer in hooked.large_layers
    )
    return 4 * sum(numbers)


class Differences:
    """For one batch of sequences. `copies` keeps a float32 model's weights in half precision.

    Attributes:
        ties: Where rounding may have sent a token to another expert.
    """

    def __init__(
        self,
        hooked: HookedModel,
        seqs: Sequence[TokenSequence],
        half: torch.dtype,
        copies: dict[Hashable, Tensor] | None,
    ) -> None:
        self.hooked, self.seqs, self.half, self.copies = hooked, seqs, half, copies
        self.layers = hooked.large_layers
        # Two parts round no more than float32 does. Experts would only launch more kernels.
        splits = products.splits_rows(hooked.device, half)
        if splits:
            self.layers = [layer for layer in self.layers if not layer.routed]
        self.ties = NearTies(hooked.arch, [] if splits else routers(hooked.arch), len(seqs))
        # By layer: which of the model's inputs its rows belong to, and what the baseline gave it.
        self._inputs: dict[nn.Module, tuple[int, list[Tensor]]] = {}
        self._outputs: dict[nn.Module, Tensor] = {}
        self._experts: dict[Hashable, tuple[Ints, dict[str, BaselineLayer]]] = {}
        # By input: `[seq, position]`, each token's row in the baseline.
        self._row_numbers: dict[int, Ints] = {}
        self._forget_last()

    def _forget_last(self) -> None:
        self._last_input: tuple[Tensor, int, Tensor] | None = None
        self._last_match: tuple[Rows, Ints, Match] | None = None
        self._last_difference: Difference | None = None

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Enter it inside the baseline's pass, where it sees each layer's output for every row."""
        with Changes() as changes:
            changes.on_close(self._forget_last)
            for layer in self.layers:
                module = layer.module
                changes.override(module, partial(self._keep, layer, module.forward))
            self.ties.watch_baseline(changes)
            yield

    @contextmanager
    def multiplying(self) -> Iterator[None]:
        """Run variants inside this."""
        with Changes() as changes:
            changes.on_close(self._forget_last)
            for layer in self.layers if self.ties.can_be_seen else ():
                if layer.module in self._inputs:
                    multiply = self._through_experts if layer.routed else self._through_linear
                    changes.override(
                        layer.module, partial(self._run, layer, layer.module.forward, multiply)
                    )
            yield

    def _keep(
        self, layer: LargeLayer, forward: Callable[..., Tensor], *given: Tensor, **named: Any
    ) -> Tensor:
        output = forward(*given, **named)
        for input_index, rows in {} if named else self.hooked.rows_running(self.seqs).items():
            if len(rows) == given[0].shape[:-1].numel():
                if input_index not in self._row_numbers:
                    numbers = np.zeros((len(self.seqs), rows.position.max() + 2), np.int64)
                    numbers[rows.seq, rows.position] = np.arange(len(rows))
                    self._row_numbers[input_index] = numbers
                self._inputs[layer.module] = input_index, [self._copy(own) for own in given]
                self._outputs[layer.module] = output.flatten(0, -2).clone()
                break
        return output

    def _copy(self, given: Tensor) -> Tensor:
        """The model may go on to change it in place. Layers that read one input share its copy."""
        last = self._last_input
        if last is None or last[0] is not given or last[1] != given._version:
            last = self._last_input = given, given._version, given.flatten(0, -2).clone()
        return last[2]

    def _run(
        self, layer: LargeLayer, forward: Any, multiply: Any, *given: Tensor, **named: Any
    ) -> Any:
        input_index = self._inputs[layer.module][0]
        rows = self.hooked.rows_running(self.seqs).get(input_index)
        if named or rows is None or not 0 < len(rows) == given[0].shape[:-1].numel():
            return forward(*given, **named)
        if self._last_match is None or self._last_match[0] is not rows:
            index = self._row_numbers[input_index][rows.seq, rows.position]
            self._last_match = rows, index, Match(index)
        return multiply(layer, *self._last_match[1:], *given)

    def _through_linear(self, layer: LargeLayer, _: Ints, match: Match, given: Tensor) -> Tensor:
        module, (inputs,) = layer.module, self._inputs[layer.module][1]
        with as_stored():
            half = self._in_half(module, layer.weight)
            baseline = BaselineLayer(layer.weight, half, module.bias, inputs, self._outputs[module])
            if self._last_difference is None or not self._last_difference.is_of(given):
                self._last_difference = Difference(given, baseline, match)
            return self._last_difference.through(baseline)

    def _through_experts(self, layer: LargeLayer, index: Ints, _: Match, *routed: Tensor) -> Tensor:
        """A token that the baseline sent elsewhere is far from any row that the expert had."""

        def project_for(expert: int, tokens: Tensor) -> experts.Project:
            places, baselines = self._expert(layer.module, expert)
            if not baselines:
                return partial(experts.projected, layer.module, expert)
            match = Match(places[index[tokens.cpu().numpy()]])

            def project(name: str, rows: Tensor) -> Tensor:
                with as_stored():
                    return Difference(rows, baselines[name], match).through(baselines[name])

            return project

        return experts.one_expert_at_a_time(layer.module, project_for, *routed)

    @torch.no_grad()
    def _expert(self, module: Any, expert: int) -> tuple[Ints, dict[str, BaselineLayer]]:
        """Each baseline row's place among those of an expert, and its projections of them."""
        if (module, expert) not in self._experts:
            rows, chosen, _ = self._inputs[module][1]
            reached, baselines = (chosen == expert).any(1), dict[str, BaselineLayer]()

            def project(name: str, inputs: Tensor) -> Tensor:
                with as_stored():
                    weight = experts.expert_weight(module, name, expert)
                    bias = experts.expert_bias(module, name, expert)
                    half = self._in_half((module, name, expert), weight)
                    outputs = products.linear(inputs, weight, bias)
                baselines[name] = BaselineLayer(weight, half, bias, inputs, outputs.clone())
                return outputs

            if reached.any():
                project("down_proj", experts.neurons_of(module, project, rows[reached]))
            places = (reached.cpu().numpy().cumsum() - 1).clip(0)
            self._experts[module, expert] = places, baselines
        return self._experts[module, expert]

    def _in_half(self, key: Hashable, weight: Tensor) -> Tensor:
        copies = {} if self.copies is None else self.copies
        if key not in copies:
            copies[key] = weight.to(self.half)
        return copies[key]
