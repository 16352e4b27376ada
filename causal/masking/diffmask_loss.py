"""DiffMask's objective: keep as little as the margin allows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from causal.engine.minibatches import shuffled
from causal.engine.training import Figures, Multiplier, TrainingState
from causal.masking.gates import GATES, Gates
from causal.masking.targets import CleanRun
from causal.metrics import divergence

# Training aims below the margin, to leave room for new examples.
_AIM = 0.6


def training_step(
    gates: Gates, margin: float, steps: int, seed: int
) -> tuple[TrainingState, Callable[[int, CleanRun], Figures]]:
    generator = torch.Generator().manual_seed(seed)
    count = len(gates.depths)
    # Adam moves every weight alike, so a layer's output moves with its width.
    pace = 0.03 if gates.on_input or count == 1 else 0.08
    groups = [
        {"params": probe.net.parameters(), "lr": pace / len(probe.centre) ** 0.5}
        for probe in gates.depths
    ]
    # A quick baseline would learn to spell out the class, and so hide the tokens that do.
    groups += [
        {"params": [p.baseline], "lr": min(0.003, 0.017 / len(p.baseline) ** 0.5)}
        for p in gates.depths
    ]
    groups.append({"params": [probe.bias for probe in gates.depths], "lr": 0.02})
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda n: min((n + 1) / 20, 1, 0.05 + 2.5 * (1 - n / steps))
    )
    rate, shares = 0.04 * (1 if gates.on_input else min(count, 4)), (0.1, 0.02, 2)
    multipliers = [Multiplier(rate, *(s / margin for s in shares)) for _ in range(count)]
    depths = shuffled(count, seed, steps)

    def step(number: int, run: CleanRun) -> Figures:
        if gates.on_input:
            # Every example is probed to a depth of its own, and half of them to the last.
            at = torch.randint(2 * count, (len(run.free),), generator=generator)
            at, logits = at.clamp_max(count - 1), gates.logits(run.states, range(count))
            used = torch.arange(count)[:, None] <= at
        else:
            at = torch.full((len(run.free),), depths[number])
            logits, used = gates.logits(run.states, [depths[number]]), at[None] >= 0
        used = used.to(logits.device)[..., None] & run.free.to(logits.device)
        keep = torch.where(used, GATES.sample(logits, generator), 1).prod(0)
        opens = torch.where(used, GATES.log_open(logits), 0)
        # A gate that is drawn shut has no gradient, and could never learn that it is needed.
        lifeline = opens.exp().sum(0) * (keep.detach() == 0)
        keep = keep + (lifeline - lifeline.detach())
        chances = opens.sum(0).exp()
        gaps = divergences(gates, run, int(at[0]), keep)[0].cpu()
        kept = (chances.cpu() * run.free.cpu()).sum() / run.free.sum().clamp_min(1).cpu()
        weights = torch.tensor([multipliers[depth].value for depth in at.tolist()])
        # A saturated gate's probability has no slope left, so it gets a steady push: shut if it
        # is wide open, and open if it is shut while the margin is being missed.
        strain = (weights.to(logits)[:, None] * margin / 0.7) ** 2
        pushes = nn.functional.softplus(logits - 2) + strain * nn.functional.softplus(-logits)
        push = ((pushes * used).sum() / used.sum().clamp_min(1)).cpu()
        # Around a flipped prediction the slope says little, but open gates are sure to mend it.
        shutness = (-opens.sum((0, 2)) / run.free.sum(1).clamp_min(1).to(opens)).cpu()
        blame = (gaps.detach() - margin).relu() * shutness
        loss = kept + 0.02 * push + (weights * (gaps + 0.3 * blame)).mean()
        optimiser.zero_grad()
        (loss / (1 + margin * weights.mean())).backward()
        torch.nn.utils.clip_grad_norm_(gates.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        for depth in set(at.tolist()):
            multipliers[depth].update(gaps[at == depth].mean().item() / (_AIM * margin) - 1)
        return {
            "divergence": gaps.mean().item(),
            "kept": kept.item(),
            "multiplier": weights.mean().item(),
        }

    tensors = list(gates.state_dict(keep_vars=True).values())
    return TrainingState(tensors, optimiser, generator, multipliers, schedule), step


def divergences(gates: Gates, run: CleanRun, depth: int, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's divergence, and whether its prediction stands."""
    logits = run.rerun(0 if gates.on_input else depth, gates.masked(run.states, depth, keep))
    return divergence(run.logits, logits), logits.argmax(-1) == run.logits.argmax(-1)
