"""The gates that learned masks are made of."""

import math
from dataclasses import dataclass

import scipy
import torch
from torch import Tensor


@dataclass(frozen=True)
class HardConcrete:
    """Gates that can be exactly shut, and yet have gradients (Louizos et al. 2018)."""

    temperature: float = 2 / 3
    low: float = -0.1
    high: float = 1.1

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.rand(logits.shape, generator=generator).logit(1e-6).to(logits)
        soft = torch.sigmoid((logits + noise) / self.temperature)
        return (self.low + soft * (self.high - self.low)).clamp(0, 1)

    def log_open(self, logits: Tensor) -> Tensor:
        """The log-probability that a gate is not shut."""
        shift = self.temperature * math.log(-self.low / self.high)
        return torch.nn.functional.logsigmoid(logits - shift)


class BudgetedGates:
    """Gates whose expected number of open ones is set outright, so that they compete for places.

    A penalty on their number would need a multiplier, which overshoots and shuts them all.
    """

    gates = HardConcrete()

    def __init__(self, shape: tuple[int, ...], seed: int) -> None:
        self.logits = torch.zeros(shape, requires_grad=True)
        self.generator = torch.Generator().manual_seed(seed)

    def chances(self, size: float) -> Tensor:
        return self.gates.log_open(self._shifted(size)).exp().detach()

    def sample(self, size: float) -> Tensor:
        return self.gates.sample(self._shifted(size), self.generator)

    def _shifted(self, size: float) -> Tensor:
        fixed = self.logits.detach()
        size, reach = min(size, 0.98 * fixed.numel()), float(fixed.abs().max()) + 30
        shift = scipy.optimize.brentq(
            lambda b: float(self.gates.log_open(fixed + b).exp().sum()) - size,
            -reach,
            reach,
            xtol=1e-3,
        )
        # The shift falls as any gate rises, which the gradient must know.
        chances = self.gates.log_open(fixed + shift).exp()
        slopes = chances * (1 - chances) + 1e-12
        return self.logits + shift - (slopes * (self.logits - fixed)).sum() / slopes.sum()
