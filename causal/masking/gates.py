"""DiffMask's gate networks and baselines, one of each per depth."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from causal.engine.hard_concrete import HardConcrete

# The authors' constants: a gate can be exactly shut, but never exactly open.
GATES = HardConcrete(temperature=0.2, low=-0.2, high=1.0)


class Probe(nn.Module):
    """Gates of one depth. `centre` and `spread` standardise its state, whatever the model."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, reads: int, masks: int) -> None:
        super().__init__()
        hidden = max(32, width // 4)
        first = nn.Linear(reads, hidden)
        if reads < 8:
            # In few dimensions states lie between others, which a near-linear start is slow to
            # single out. Wide probes train worse with this gain.
            for parameter in first.parameters():
                parameter.data *= 3
        self.net = nn.Sequential(weight_norm(first), nn.Tanh(), weight_norm(nn.Linear(hidden, 1)))
        self.bias, self.baseline = nn.Parameter(torch.tensor(5.0)), nn.Parameter(torch.zeros(masks))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def standardised(self, state: Tensor) -> Tensor:
        return ((state.to(self.centre) - self.centre) / self.spread).clamp(-6, 6)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = 10 * torch.tanh(self.net(features)[..., 0] / 4) + self.bias
        return logits


class Gates(nn.Module):
    """Input gates read the embedding too, and multiply up; hidden gates stand alone."""

    def __init__(self, widths: Sequence[int], kind: str) -> None:
        super().__init__()
        self.on_input = kind == "input"
        sizes = [
            (w, w + widths[0] * self.on_input, widths[0] if self.on_input else w) for w in widths
        ]
        self.depths = [Probe(*size) for size in sizes]
        self.probes = nn.ModuleList(self.depths)

    @torch.no_grad()
    def adapt(self, states: Sequence[Tensor], start: Tensor | None) -> None:
        """From each depth's `[token, unit]`. Medians, as a few tokens have huge activations."""
        for probe, state in zip(self.depths, states, strict=True):
            probe.centre.copy_(state.float().median(0).values)
            spread = (state - probe.centre).abs().mean(0)
            probe.spread.copy_(1.25 * spread + 0.01 * spread.mean() + 1e-8)
        if start is not None:
            first = self.depths[0]
            first.baseline.copy_((start - first.centre) / first.spread)

    def logits(self, states: Sequence[Tensor], depths: Sequence[int]) -> Tensor:
        """`[depth, example, position]`."""
        first, found = self.depths[0].standardised(states[0]), []
        for depth in depths:
            state = self.depths[depth].standardised(states[depth])
            found.append(
                self.depths[depth](torch.cat([first, state], -1) if self.on_input else state)
            )
        return torch.stack(found)

    def log_keep(self, states: Sequence[Tensor]) -> Tensor:
        opens = GATES.log_open(self.logits(states, range(len(states))))
        return opens.cumsum(0) if self.on_input else opens

    def masked(self, states: Sequence[Tensor], depth: int, keep: Tensor) -> Tensor:
        """The state that is replaced at this depth, with the share `1 - keep` from the baseline."""
        at = 0 if self.on_input else depth
        probe, state = self.depths[at], states[at]
        baseline = (probe.centre + probe.spread * probe.baseline).to(state)
        return torch.lerp(baseline, state, keep.to(state)[..., None])
