"""Attribution from the gradient with respect to the token embeddings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array
from causal.engine.passes import Batch, fetched
from causal.engine.removal import stand_in
from causal.errors import check_choice, check_count, warn
from causal.hooks.backward import Rescale, relevance
from causal.hooks.sites import Site
from causal.hooks.whole import Keep, Whole
from causal.subjects import Subject


class _Inputs:
    """A batch's embeddings, `[line, position, unit]`, and the metric as a function of them."""

    def __init__(self, subject: Subject, batch: Batch) -> None:
        self.subject, self.batch, anatomy = subject, batch, subject.network.anatomy
        (self.point,) = anatomy.points(Site("embed", stack=anatomy.stacks[0].name))
        batch.visit([kept := Keep(self.point)])
        self.x = kept.value[:, :, 0]
        self.copies = max(1, subject.runs.tokens // self.x[..., 0].numel())

    def values(self, inputs: Tensor, rules: AbstractContextManager[Any] | None = None) -> Tensor:
        """From `[copy, line, position, unit]` to `[copy, example]`."""
        self.subject.cost += len(inputs) * len(self.batch.examples)
        swap = Whole(self.point, lambda _: inputs.flatten(0, 1)[:, :, None])
        logits = self.batch.logits(
            [swap], copies=len(inputs), around=lambda _: rules or nullcontext()
        )
        return self.batch.values(logits)

    def slopes(self, inputs: Tensor, rules: AbstractContextManager[Any] | None = None) -> Tensor:
        inputs = inputs.detach().requires_grad_()
        self.subject.cost += len(inputs) * len(self.batch.examples)
        return torch.autograd.grad(self.values(inputs, rules).sum(), inputs)[0].float()

    def baseline(self, kind: str, token: str | int | None) -> Tensor:
        """Special tokens and teacher-forced ones stay as they are."""
        check_choice("baseline", kind, ("token", "zero"))
        model, moves = self.subject.model, torch.zeros(self.x.shape[:2], dtype=torch.bool)
        for row, line in zip(moves, self.batch.lines, strict=True):
            row[: line.tracks[0].prompt] = torch.from_numpy(~self.subject.special[line.example])
        ids = torch.tensor([stand_in(model, token)], device=self.subject.network.device)
        vector = model.hf.get_input_embeddings()(ids).to(self.x) * (kind == "token")
        return torch.where(moves.to(self.x.device)[..., None], vector, self.x)


def _scored(subject: Subject, score: Callable[[_Inputs], Tensor]) -> list[Array]:
    """`score` gives `[example, position]` for a batch."""
    subject.runs.metric, rows = subject.metric(), dict[int, Array]()
    for batch in subject.runs.batches(subject.progress):
        rows.update(zip(batch.examples, fetched(score(_Inputs(subject, batch))), strict=True))
    return [rows[example] for example in range(len(rows))]


def _dot(inputs: _Inputs, slope: Tensor, change: Tensor) -> Tensor:
    return inputs.batch.per_example((slope * change).sum(-1))


def gradient_norm(subject: Subject) -> Sequence[Array]:
    return _scored(
        subject, lambda own: own.batch.per_example(own.slopes(own.x[None])[0]).abs().sum(-1)
    )


def gradient_x_input(subject: Subject) -> Sequence[Array]:
    return _scored(subject, lambda own: _dot(own, own.slopes(own.x[None])[0], own.x))


def lrp(subject: Subject, fixed_attention: bool = False) -> Sequence[Array]:
    def score(own: _Inputs) -> Tensor:
        rules = relevance(subject.model.hf, fixed_attention)
        return _dot(own, own.slopes(own.x[None], rules)[0], own.x)

    return _scored(subject, score)


def smoothgrad(
    subject: Subject, samples: int = 32, noise: float = 0.3, seed: int = 0
) -> Sequence[Array]:
    check_count("samples", samples)

    def noised(own: _Inputs) -> Iterator[Tensor]:
        # Each example has its own stream of noise, whatever batch it is in.
        prompts = [line.tracks[0].ids[: line.tracks[0].prompt] for line in own.batch.lines]
        generators = [np.random.default_rng([seed, *ids]) for ids in prompts]
        for start in range(0, samples, own.copies):
            inputs = own.x.repeat(min(own.copies, samples - start), 1, 1, 1)
            for row, (ids, generator) in enumerate(zip(prompts, generators, strict=True)):
                clean = inputs[:, row, : len(ids)]
                drawn = torch.from_numpy(generator.standard_normal(clean.shape)).to(clean)
                clean += noise * clean[0].std() * drawn
            yield inputs

    def score(own: _Inputs) -> Tensor:
        total = sum((own.slopes(inputs).sum(0) for inputs in noised(own)), torch.zeros_like(own.x))
        return own.batch.per_example(total / samples).abs().sum(-1)

    return _scored(subject, score)


def _from_baseline(
    subject: Subject,
    baseline: str,
    token: str | int | None,
    slope: Callable[[_Inputs, Tensor], Tensor],
    fix: str,
) -> Sequence[Array]:
    """The scores should add up to the metric's change from the baseline; the shortfall is kept."""
    gaps = np.zeros(len(subject.examples))

    def score(own: _Inputs) -> Tensor:
        start = own.baseline(baseline, token)
        ends = fetched(own.values(torch.stack([start, own.x])))
        gaps[own.batch.examples] = ends[1] - ends[0]
        return _dot(own, slope(own, start), own.x - start)

    rows = _scored(subject, score)
    errors = np.array([row.sum() for row in rows]) - gaps
    subject.extras = {"completeness_error": errors, "difference": gaps}
    sizes = np.array([abs(row).sum() for row in rows])
    if (off := abs(errors) > 0.05 * sizes + 1e-4).any():
        at = int(off.argmax())
        warn(
            f"For {off.sum()} of {len(off)} examples the scores do not add up to the change from "
            "the "
            f"baseline; example {at} has {rows[at].sum():.3g} for {gaps[at]:.3g}. {fix}"
        )
    return rows


def integrated_gradients(
    subject: Subject, steps: int = 50, baseline: str = "token", token: str | int | None = None
) -> Sequence[Array]:
    check_count("steps", steps)
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(steps))

    def slope(own: _Inputs, start: Tensor) -> Tensor:
        total = torch.zeros_like(own.x, dtype=torch.float32)
        for shares, sizes in zip(
            ((nodes + 1) / 2).split(own.copies), (weights / 2).split(own.copies), strict=True
        ):
            inputs = start + shares.to(start)[:, None, None, None] * (own.x - start)
            total += torch.einsum("c,clpu->lpu", sizes.to(total), own.slopes(inputs))
        return total

    return _from_baseline(subject, baseline, token, slope, "Raise steps=.")


def deeplift(
    subject: Subject, baseline: str = "token", token: str | int | None = None
) -> Sequence[Array]:
    def slope(own: _Inputs, start: Tensor) -> Tensor:
        rules, hf = Rescale(), subject.model.hf
        own.values(start[None].clone().requires_grad_(), rules.over(hf, recording=True))
        return own.slopes(own.x[None], rules.over(hf, recording=False))[0]

    fix = (
        "The model or metric has a step that DeepLift has no rule for. Use 'integrated_gradients'."
    )
    return _from_baseline(subject, baseline, token, slope, fix)
