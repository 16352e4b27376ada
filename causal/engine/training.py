"""What learned masks share: Hard Concrete gates, dials for constraints, and the step loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq
from torch import Tensor

from causal.data.lines import Ints
from causal.data.prompts import part_of
from causal.errors import CausalError, warn
from causal.progress import progress_bar

T = TypeVar("T")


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


class Rationed:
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
        shift = brentq(
            lambda b: float(self.gates.log_open(fixed + b).exp().sum()) - size,
            -reach,
            reach,
            xtol=1e-3,
        )
        # The shift falls as any gate rises, which the gradient must know.
        chances = self.gates.log_open(fixed + shift).exp()
        slopes = chances * (1 - chances) + 1e-12
        return self.logits + shift - (slopes * (self.logits - fixed)).sum() / slopes.sum()


@dataclass
class Dial:
    """Rises while a constraint is violated and falls while it is not: a multiplier, or a size.

    It moves by factors, so its scale needs no tuning.
    """

    rate: float
    value: float
    least: float
    most: float

    def update(self, excess: float) -> None:
        """`excess` is the constraint's violation as a share of its allowance."""
        moved = self.value * math.exp(self.rate * max(-1, min(3, excess)))
        self.value = max(self.least, min(self.most, moved))


def shrinking(cells: int, steps: int) -> Dial:
    """A size that can fall from all cells to one within the steps."""
    return Dial(1.3 * math.log(cells + 1) / steps, cells, 1, cells)


def train(
    steps: int, step: Callable[[int], Mapping[str, float]], progress: bool | None
) -> pd.DataFrame:
    """The history of what each step reports. An interrupt ends training and keeps it."""
    rows = []
    try:
        with progress_bar(steps, progress, "training", "step") as bar:
            for number in range(steps):
                rows.append({"step": number, **step(number)})
                if not all(map(math.isfinite, rows[-1].values())):
                    raise CausalError(
                        f"Training is not finite: {rows[-1]}. Load the model in float32."
                    )
                bar.update()
    except KeyboardInterrupt:
        if not rows:
            raise
        warn(
            f"Training was interrupted after {len(rows)} of {steps} steps. What it learned is kept."
        )
    return pd.DataFrame(rows)


def endlessly(items: Sequence[T], seed: int) -> Iterator[T]:
    """Each item once, in a new order, over and over."""
    generator = np.random.default_rng(seed)
    while True:
        yield from (items[index] for index in generator.permutation(len(items)))


def check_share(share: Any) -> None:
    if not isinstance(share, float) or not 0 < share < 1:
        raise CausalError(f"held_out must be a share between 0 and 1 here, not {share!r:.60}.")


def split(n: int, share: float, seed: int) -> tuple[Ints, Ints]:
    """The examples to fit on, and those held out."""
    check_share(share)
    if n < 2:
        raise CausalError("Holding examples out takes at least two that differ. Add more.")
    order, count = np.random.default_rng(seed).permutation(n), min(n - 1, max(1, round(n * share)))
    return np.sort(order[count:]), np.sort(order[:count])


def held_apart(texts: Sequence[Any], share: float, seed: int) -> tuple[Ints, Ints]:
    """Like `split`, but copies of a prompt stay on one side."""
    groups = pd.factorize(pd.Series(texts))[0]
    held = np.isin(groups, split(int(groups.max()) + 1, share, seed)[1])
    return np.flatnonzero(~held), np.flatnonzero(held)


def hold_out(examples: Any, held_out: Any, seed: int) -> tuple[Any, Any]:
    """`held_out` is a share of the examples, or other examples."""
    if isinstance(held_out, type(examples)):
        return examples, held_out
    fitted, held = held_apart(examples.clean._keys, held_out, seed)
    return part_of(examples, fitted), part_of(examples, held)


def fewest(suffices: Callable[[int], bool], most: int, first: int = 8) -> int:
    """More need not be better, so sizes are tried upwards before they are halved."""
    low, high = 0, min(first, most)
    while high < most and not suffices(high):
        low, high = high, min(most, high + max(1, high // 2))
    while high - low > max(1, high // 50):
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
