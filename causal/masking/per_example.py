"""DiffMask without a training set: one free gate for each token of each prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from causal.data.lines import Array
from causal.engine.budget import chunks
from causal.engine.passes import Batch, fetched
from causal.engine.removal import stand_in
from causal.engine.training import Dial
from causal.errors import CausalError, check_count, warn
from causal.hooks.sites import Site
from causal.hooks.whole import Keep, Whole
from causal.masking.gates import GATES
from causal.metrics import Metric, divergence, require_distribution
from causal.progress import progress_bar
from causal.subjects import Subject


def diffmask(
    subject: Subject,
    steps: int = 100,
    margin: float = 0.1,
    token: str | int | None = None,
    seed: int = 0,
) -> Sequence[Array]:
    """The baseline is a fixed token: one learned for a single prompt could spell out the answer."""
    check_count("steps", steps)
    if not margin > 0:
        raise CausalError(f"margin is a divergence in nats, such as 0.1, not {margin}.")
    require_distribution(subject.model.encoder, "diffmask")
    runs, rows, missed = subject.runs, dict[int, Array](), []
    contrastive, n = subject.prompts.foil is not None, len(subject.examples)
    lines = (
        runs.lines
        if contrastive
        else [replace(line, answer=(), foil=()) for line in subject.examples]
    )
    with progress_bar(n, subject.progress, unit="example") as bar:
        for own in chunks(lines, runs.tokens, runs.network.may_pad):
            batch = Batch(
                runs.sources, own, n, Metric("logit_diff" if contrastive else "kl", None, {})
            )
            chances, gaps = _fit(
                subject, batch, steps, margin, stand_in(subject.model, token), seed
            )
            rows.update(zip(batch.examples, chances, strict=True))
            missed += [
                example
                for example, gap in zip(batch.examples, gaps, strict=True)
                if gap > 3 * margin
            ]
            subject.cost += (2 * steps + 1) * len(batch.examples)
            bar.update(len(batch.examples))
    if missed:
        warn(
            f"The masks of {len(missed)} example(s), first {min(missed)}, end far past the "
            "margin. Raise steps=."
        )
    subject.notes |= {"probabilities": True, "untargeted": not contrastive}
    return [rows[example] for example in range(n)]


def _fit(
    subject: Subject, batch: Batch, steps: int, margin: float, token: int, seed: int
) -> tuple[Array, Array]:
    anatomy = subject.network.anatomy
    (point,) = anatomy.points(Site("embed", stack=anatomy.stacks[0].name))

    def output(action: Any) -> torch.Tensor:
        """With a foil, only the choice between it and the answer has to stay."""
        logits = batch.logits([action])
        if subject.prompts.foil is None:
            return logits
        return torch.nn.functional.pad(batch.values(logits).T, (0, 1))

    clean = output(kept := Keep(point))
    baseline = subject.model.hf.get_input_embeddings()(
        torch.tensor([token], device=subject.network.device)
    )
    logits = [torch.full((subject.lengths[e],), 4.0, requires_grad=True) for e in batch.examples]
    free = [torch.from_numpy(~subject.special[example]) for example in batch.examples]
    generators = [torch.Generator().manual_seed(seed) for _ in logits]
    optimiser, multipliers = (
        torch.optim.Adam(logits, 25 / steps),
        [Dial(8 / steps, 0.5 / margin, 0.002 / margin, 5 / margin) for _ in logits],
    )
    seen = []
    for _ in range(steps):
        drawn = [
            GATES.sample(own, generator).where(mine, 1)
            for own, generator, mine in zip(logits, generators, free, strict=True)
        ]
        keep = torch.nn.utils.rnn.pad_sequence([torch.ones(kept.value.shape[1]), *drawn], True, 1)
        keep = keep[1 + batch.example].to(kept.value)[..., None, None]
        swap = Whole(point, lambda state, keep=keep: torch.lerp(baseline.to(state), state, keep))  # type: ignore[misc]
        gaps = divergence(clean, output(swap)).cpu()
        sizes = torch.stack([GATES.log_open(own).exp().mean() for own in logits])
        optimiser.zero_grad()
        (sizes + torch.tensor([own.value for own in multipliers]) * gaps).sum().backward()
        optimiser.step()
        for multiplier, gap in zip(multipliers, gaps.tolist(), strict=True):
            multiplier.update(gap / margin - 1)
        seen.append(fetched(gaps))
    chances = [
        GATES.log_open(own).exp().where(mine, 1) for own, mine in zip(logits, free, strict=True)
    ]
    return fetched(torch.nn.utils.rnn.pad_sequence(chances, True)), np.median(
        seen[-1 - steps // 5 :], axis=0
    )
