"""DiffMask's training: each gate learns how much its token lowers the divergence."""

import math
from collections.abc import Callable, Sequence

import scipy
import torch

from causal.engine.minibatches import shuffled
from causal.engine.training import Figures, Multiplier, TrainingState
from causal.masking.gates import Gates
from causal.masking.targets import CleanRun
from causal.metrics import divergence

# The mean top probability to which a surer model's output is softened.
_CONFIDENCE = 0.85
# Training masks aim at this many margins: within one, too few predictions move to learn from.
_OVERSHOOT = 2
# How much more it costs an earlier input gate to underrate a token than to overrate it.
_CAUTION = 20


def softening(runs: Sequence[CleanRun]) -> float:
    """The temperature. A sure model's divergence has no slope until its prediction flips."""

    def excess(temperature: float) -> float:
        tops = [(run.logits.float() / temperature).softmax(-1).amax(-1) for run in runs]
        return torch.cat(tops).mean().item() - _CONFIDENCE

    return (
        float(scipy.optimize.brentq(excess, 1, 1e4, xtol=0.01))
        if excess(1) > 0 > excess(1e4)
        else 1.0
    )


def adam(
    probes: Sequence[torch.nn.Module], width: int, steps: int
) -> tuple[torch.optim.Adam, torch.optim.lr_scheduler.LRScheduler]:
    # Adam moves every weight alike, so a layer's output moves with its width.
    rate = 0.04 / width**0.5
    named = [pair for probe in probes for pair in probe.named_parameters()]
    groups = [
        {"params": [own for name, own in named if name != "baseline"], "lr": rate},
        # A quick baseline would learn to spell out the class, and so hide the tokens that do.
        {"params": [own for name, own in named if name == "baseline"], "lr": rate / 4},
    ]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))
    return optimiser, torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)


def training_step(
    gates: Gates, margin: float, temperature: float, steps: int, seed: int
) -> tuple[TrainingState, Callable[[int, CleanRun], Figures]]:
    generator, count = torch.Generator().manual_seed(seed), len(gates.depths)
    optimiser, schedule = adam(gates.depths, max(len(p.centre) for p in gates.depths), steps)
    depths, multipliers = (
        shuffled(count, seed, steps),
        [Multiplier(0.1, 0.5, 0.1, 1e3) for _ in range(count)],
    )

    def step(number: int, run: CleanRun) -> Figures:
        trained = range(count) if gates.on_input else [depths[number]]
        worth = gates.worth(run.states, run.real, trained)
        free, last = run.free.to(worth.device), worth[-1].detach()
        # Masks are soft, and each of its own size, so that every token has a slope to learn from.
        multiplier = multipliers[trained[-1]]
        shifts = torch.normal(math.log(multiplier.value), 1.5, (len(free), 1), generator=generator)
        keep = (last + shifts.to(last)).sigmoid().where(free, 1).requires_grad_()
        logits = run.rerun(*gates.masked(run.states, trained[-1], keep), True)
        optimiser.zero_grad()
        divergence(run.logits, logits / temperature).mean().backward()
        assert keep.grad is not None
        # Each example counts alike, or a few flipped ones would be all that is learned from.
        slopes, tokens = keep.grad.where(free, 0), free.sum(1, True).clamp_min(1)
        sizes = (slopes.square().sum(1, True) / tokens).sqrt() + 1e-12
        # A hidden gate cannot know the answer, so it keeps what counts either way.
        wanted = (-slopes if gates.on_input else slopes.abs()) / sizes
        # An earlier gate learns a high estimate of what the last will say.
        errors = worth - torch.cat([last.expand_as(worth[:-1]), wanted[None]])
        early = torch.arange(len(worth), device=worth.device)[:, None, None] < len(worth) - 1
        costs = errors.square() * torch.where(early & (errors > 0), 1 / _CAUTION, 1)
        losses = costs.where(free, 0).sum((1, 2)) / tokens.sum()
        losses.sum().backward()
        optimiser.step()
        schedule.step()
        gap = divergence(run.logits, logits).mean().item()
        multiplier.update(gap / (_OVERSHOOT * margin) - 1)
        return {
            "loss": losses[-1].item(),
            "divergence": gap,
            "kept": (keep.where(free, 0).sum() / tokens.sum()).item(),
            "multiplier": multiplier.value,
        }

    tensors = list(gates.state_dict(keep_vars=True).values())
    return TrainingState(tensors, optimiser, generator, multipliers, schedule), step
