"""DiffMask without a training set: one free gate for each token of each prompt."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from causal.data.sequences import Array
from causal.engine.batch import Batch, to_numpy
from causal.engine.checkpoints.folder import Record
from causal.engine.training import Multiplier
from causal.errors import CausalError, check_count, warn
from causal.explained import ExplainedPrompts
from causal.hooks.interventions.actions import Action
from causal.hooks.interventions.batch_actions import Capture, Transform
from causal.masking.gates import GATES
from causal.metrics import Metric, divergence, require_distribution


def diffmask(
    explained: ExplainedPrompts,
    steps: int = 100,
    margin: float = 0.1,
    token: str | int | None = None,
    seed: int = 0,
) -> Array:
    """The baseline is a fixed token: one learned for a single prompt could spell out the answer."""
    check_count("steps", steps)
    if not margin > 0:
        raise CausalError(f"margin is a divergence in nats, such as 0.1, not {margin}.")
    require_distribution(explained.call.encoder, "diffmask")
    contrastive, token = explained.prompts.foil is not None, explained.call.encoder.stand_in(token)
    seqs = None if contrastive else [replace(seq, answer=(), foil=()) for seq in explained.examples]
    fit = partial(_fit, explained, steps, margin, token, seed)
    found = explained.map(fit, seqs=seqs, gradients=True)
    if (missed := found["divergence"] > 3 * margin).any():
        warn(
            f"The masks of {missed.sum()} example(s), first {missed.argmax()}, end far past the "
            "margin. Raise steps=."
        )
    explained.notes |= {"probabilities": True, "untargeted": not contrastive}
    return found["chances"]


def _fit(
    explained: ExplainedPrompts, steps: int, margin: float, token: int, seed: int, batch: Batch
) -> Record:
    batch = explained.passes.batch(
        batch.seqs, Metric("logit_diff" if explained.prompts.foil else "kl")
    )
    point, explained.cost = explained.call.arch.embedding, (2 * steps + 1) * len(batch.examples)

    def output(action: Action) -> torch.Tensor:
        """With a foil, only the choice between it and the answer has to stay."""
        logits = batch.logits([action])
        if explained.prompts.foil is None:
            return logits
        return torch.nn.functional.pad(batch.values(logits).T, (0, 1))

    def masked(keep: Tensor, state: Tensor) -> Tensor:
        return torch.lerp(baseline.to(state), state, keep)

    clean, baseline = (
        output(embedded := Capture(point, is_input=True)),
        explained.call.embed([token]),
    )
    logits = [torch.full((explained.lengths[e],), 4.0, requires_grad=True) for e in batch.examples]
    free = [torch.from_numpy(~explained.special[example]) for example in batch.examples]
    generators = [torch.Generator().manual_seed(seed) for _ in logits]
    multipliers = [Multiplier(8 / steps, 0.5 / margin, 0.002 / margin, 5 / margin) for _ in logits]
    optimiser, seen = torch.optim.Adam(logits, 25 / steps), []
    for _ in range(steps):
        samples = map(GATES.sample, logits, generators)
        drawn = [sample.where(f, 1) for sample, f in zip(samples, free, strict=True)]
        keep = pad_sequence([torch.ones(embedded.value.shape[1]), *drawn], True, 1)
        keep = keep[1 + batch.example].to(embedded.value)[..., None, None]
        gaps = divergence(
            clean, output(Transform(point, partial(masked, keep), is_input=True))
        ).cpu()
        sizes = torch.stack([GATES.log_open(row).exp().mean() for row in logits])
        optimiser.zero_grad()
        (sizes + torch.tensor([m.value for m in multipliers]) * gaps).sum().backward()
        optimiser.step()
        for multiplier, gap in zip(multipliers, gaps.tolist(), strict=True):
            multiplier.update(gap / margin - 1)
        seen.append(to_numpy(gaps))
    chances = [GATES.log_open(row).exp().where(f, 1) for row, f in zip(logits, free, strict=True)]
    last = np.median(seen[-1 - steps // 5 :], axis=0)
    return {"chances": to_numpy(pad_sequence(chances, True)), "divergence": last}
