"""Attribution from the gradient with respect to the token embeddings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from causal.data.sequences import Array
from causal.engine.batch import Batch, to_numpy
from causal.engine.checkpoints.folder import Record
from causal.errors import check_choice, check_count, warn
from causal.explained import ExplainedPrompts
from causal.hooks.gradients.backward_rules import Rescale, positive_gradients, relevance
from causal.hooks.interventions.batch_actions import Capture, Transform

Rules = AbstractContextManager[object] | None


class _Embeddings:
    """A batch's embeddings `x`, `[seq, position, unit]`, and the metric as a function of them."""

    def __init__(self, explained: ExplainedPrompts, batch: Batch) -> None:
        self.explained, self.batch, self.point = explained, batch, explained.call.arch.embedding
        batch.visit([captured := Capture(self.point, is_input=True)])
        self.x = captured.value[:, :, 0]
        self.copies = max(1, explained.passes.size.tokens // self.x[..., 0].numel())

    def values(self, inputs: Tensor, rules: Rules = None) -> Tensor:
        """From `[copy, seq, position, unit]` to `[copy, example]`."""
        self.explained.cost += len(inputs) * len(self.batch.examples)
        swap = Transform(self.point, lambda _: inputs.flatten(0, 1)[:, :, None], is_input=True)
        return self.batch.values(self.batch.logits([swap], copies=len(inputs), within=rules))

    def values_and_slopes(self, inputs: Tensor, rules: Rules = None) -> tuple[Tensor, Tensor]:
        inputs = inputs.detach().requires_grad_()
        self.explained.cost += len(inputs) * len(self.batch.examples)
        values = self.values(inputs, rules)
        return values.detach(), torch.autograd.grad(values.sum(), inputs)[0].float()

    def slopes(self, inputs: Tensor, rules: Rules = None) -> Tensor:
        return self.values_and_slopes(inputs, rules)[1]

    def baseline(self, kind: str, token: str | int | None) -> Tensor:
        """Special tokens and teacher-forced ones stay as they are."""
        check_choice("baseline", kind, ("token", "zero"))
        call, moves = self.explained.call, torch.zeros(self.x.shape[:2], dtype=torch.bool)
        for row, seq in zip(moves, self.batch.seqs, strict=True):
            row[: seq.inputs[0].prompt] = torch.from_numpy(~self.explained.special[seq.example])
        vector = call.embed([call.encoder.stand_in(token)]).to(self.x) * (kind == "token")
        return torch.where(moves.to(self.x.device)[..., None], vector, self.x)


def _map(
    explained: ExplainedPrompts, function: Callable[[_Embeddings], Record]
) -> dict[str, Array]:
    explained.passes.metric = explained.metric()
    return explained.map(lambda batch: function(_Embeddings(explained, batch)), gradients=True)


def _scored(explained: ExplainedPrompts, score: Callable[[_Embeddings], Tensor]) -> Array:
    """`score` gives `[example, position]` for a batch."""
    return _map(explained, lambda embedded: {"scores": to_numpy(score(embedded))})["scores"]


def _dot(embedded: _Embeddings, slope: Tensor, change: Tensor) -> Tensor:
    return embedded.batch.per_example((slope * change).sum(-1))


def _norm(embedded: _Embeddings, rules: Rules = None) -> Tensor:
    return embedded.batch.per_example(embedded.slopes(embedded.x[None], rules)[0]).abs().sum(-1)


def gradient_norm(explained: ExplainedPrompts) -> Array:
    return _scored(explained, _norm)


def guided_backprop(explained: ExplainedPrompts) -> Array:
    return _scored(explained, lambda e: _norm(e, positive_gradients(explained.call.model.hf, True)))


def deconvnet(explained: ExplainedPrompts) -> Array:
    return _scored(
        explained, lambda e: _norm(e, positive_gradients(explained.call.model.hf, False))
    )


def gradient_x_input(explained: ExplainedPrompts) -> Array:
    return _scored(explained, lambda e: _dot(e, e.slopes(e.x[None])[0], e.x))


def lrp(explained: ExplainedPrompts, fixed_attention: bool = False) -> Array:
    def score(embedded: _Embeddings) -> Tensor:
        rules = relevance(explained.call.model.hf, fixed_attention)
        return _dot(embedded, embedded.slopes(embedded.x[None], rules)[0], embedded.x)

    return _scored(explained, score)


def smoothgrad(
    explained: ExplainedPrompts, samples: int = 32, noise: float = 0.3, seed: int = 0
) -> Array:
    check_count("samples", samples)

    def noised(embedded: _Embeddings) -> Iterator[Tensor]:
        # Each example has its own stream of noise, whatever batch it is in.
        prompts = [seq.inputs[0].ids[: seq.inputs[0].prompt] for seq in embedded.batch.seqs]
        generators = [np.random.default_rng([seed, *ids]) for ids in prompts]
        for start in range(0, samples, embedded.copies):
            inputs = embedded.x.repeat(min(embedded.copies, samples - start), 1, 1, 1)
            for row, (ids, generator) in enumerate(zip(prompts, generators, strict=True)):
                clean = inputs[:, row, : len(ids)]
                drawn = torch.from_numpy(generator.standard_normal(clean.shape)).to(clean)
                clean += noise * clean[0].std() * drawn
            yield inputs

    def score(embedded: _Embeddings) -> Tensor:
        total = sum(
            (embedded.slopes(inputs).sum(0) for inputs in noised(embedded)),
            torch.zeros_like(embedded.x),
        )
        return embedded.batch.per_example(total / samples).abs().sum(-1)

    return _scored(explained, score)


def _from_baseline(
    explained: ExplainedPrompts,
    baseline: str,
    token: str | int | None,
    slope: Callable[[_Embeddings, Tensor], tuple[Tensor, Tensor]],
    fix: str,
) -> Array:
    """The scores should add up to the metric's change from the baseline; the shortfall is kept.

    `slope` gives the mean gradient on the way from the baseline, and the metric at both ends.
    """

    def score(embedded: _Embeddings) -> Record:
        start = embedded.baseline(baseline, token)
        gradient, values = slope(embedded, start)
        ends = to_numpy(values)
        rows = to_numpy(_dot(embedded, gradient, embedded.x - start))
        return {
            "rows": rows,
            "gap": ends[1] - ends[0],
            "sum": rows.sum(1),
            "size": abs(rows).sum(1),
        }

    found = _map(explained, score)
    sums, gaps = found["sum"], found["gap"]
    explained.extras = {"completeness_error": sums - gaps, "difference": gaps}
    if (off := abs(sums - gaps) > 0.05 * found["size"] + 1e-4).any():
        at = int(off.argmax())
        warn(
            f"For {off.sum()} of {len(off)} examples the scores do not add up to the change from "
            f"the baseline; example {at} has {sums[at]:.3g} for {gaps[at]:.3g}. {fix}"
        )
    return found["rows"]


def integrated_gradients(
    explained: ExplainedPrompts,
    steps: int = 50,
    baseline: str = "token",
    token: str | int | None = None,
) -> Array:
    check_count("steps", steps)
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(steps))

    def slope(embedded: _Embeddings, start: Tensor) -> tuple[Tensor, Tensor]:
        ends = embedded.values(torch.stack([start, embedded.x]))
        total = torch.zeros_like(embedded.x, dtype=torch.float32)
        for shares, sizes in torch.stack([nodes + 1, weights]).div(2).split(embedded.copies, 1):
            inputs = start + shares.to(start)[:, None, None, None] * (embedded.x - start)
            total += torch.einsum("c,clpu->lpu", sizes.to(total), embedded.slopes(inputs))
        return total, ends

    return _from_baseline(explained, baseline, token, slope, "Raise steps=.")


def deeplift(
    explained: ExplainedPrompts, baseline: str = "token", token: str | int | None = None
) -> Array:
    def slope(embedded: _Embeddings, start: Tensor) -> tuple[Tensor, Tensor]:
        # The rules change only gradients, so these two passes give the metric at both ends too.
        rules, hf = Rescale(), explained.call.model.hf
        reference = start[None].clone().requires_grad_()
        before = embedded.values(reference, rules.over(hf, recording=True)).detach()
        after, slopes = embedded.values_and_slopes(
            embedded.x[None], rules.over(hf, recording=False)
        )
        return slopes[0], torch.cat([before, after])

    fix = (
        "The model or metric has a step that DeepLift has no rule for. Use 'integrated_gradients'."
    )
    return _from_baseline(explained, baseline, token, slope, fix)
