"""Whether influences are changes in the metric, or only a ranking.

An influence function is one Newton step from the minimum of the penalised training loss. Its size
is right only if the weights are at that minimum, and if no single example decides much of the fit.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from causal.engine.batch import Batch
from causal.hooks.gradients.linear_layers import LinearLayer
from causal.hooks.lowlevel.tensors import plain_weight
from causal.training_data.curvature import GaussNewton, Identity, Kronecker
from causal.training_data.gradients import ExampleGradients

# Leaving an example out changes 1 / (1 - its leverage) times what is predicted.
_MOST_LEVERAGE = 0.15
# How far the gradients of the loss and of the penalty may be from cancelling, as a share.
_MOST_IMBALANCE = 0.2


def why_only_a_ranking(
    train: ExampleGradients, curvature: Identity, damping: float | None
) -> str | None:
    """The reason as a clause, or `None` if the scores predict leave-one-out retraining."""
    if not isinstance(curvature, Kronecker | GaussNewton):
        return "TracIn has no curvature"
    if damping is None:
        return "damping= does not give the L2 penalty of training"
    if isinstance(curvature, Kronecker) and len(train.layers) > 1:
        return "EK-FAC ignores how layers make up for each other"
    if curvature.degrees_of_freedom > _MOST_LEVERAGE * len(train.passes.seqs):
        return "there are too few examples for the parameters"
    if not _imbalance(train, curvature, damping) <= _MOST_IMBALANCE:
        return "the weights are not at the minimum of the loss with that L2 penalty"
    return None


def _imbalance(train: ExampleGradients, curvature: Identity, damping: float) -> float:
    """The length of the penalised loss's gradient over that of the penalty's alone."""

    def summed(batch: Batch) -> Iterator[Tensor]:
        for slopes, inputs in train.of_metric(batch):
            yield slopes.flatten(0, 1).T @ inputs.flatten(0, 1)

    def squared_length(gradients: list[Tensor]) -> float:
        solved = curvature.solve([gradient[None] for gradient in gradients])
        return sum(float((a * b).sum()) for a, b in zip(gradients, solved, strict=True))

    seqs, hf = train.passes.seqs, train.call.model.hf
    of_logprob = train.passes.total(summed, ["gradient", train.layers], "gradient", seqs)
    of_penalty = [
        len(seqs) * damping * _weights(hf, layer).to(like)
        for layer, like in zip(train.layers, of_logprob, strict=True)
    ]
    remainder = [a - b for a, b in zip(of_logprob, of_penalty, strict=True)]
    return float((squared_length(remainder) / (squared_length(of_penalty) + 1e-30)) ** 0.5)


def _weights(hf: Any, layer: LinearLayer) -> Tensor:
    """`[out, in]`, with any bias as the last column."""
    module = hf.get_submodule(layer.path)
    columns: list[Any] = [
        plain_weight(module) if name == "weight" else module.bias[:, None] for name in layer.names
    ]
    return torch.cat(columns, 1).detach()
