"""Decides whether influences are changes in the metric, or only a ranking.

An influence function is one Newton step from the minimum of the penalised training loss. Its size
is right only if the weights are at that minimum, and if no single example decides much of the fit.

An example's *leverage* is its influence on itself, `g · G⁻¹ · g`, for its gradient `g` and the
curvature `G`. The leverages add up to the curvature's *degrees of freedom*.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from causal.engine.batch import Batch
from causal.hooks.lowlevel.sharding import whole
from causal.training_data.curvature import Curvature, EkFac, GaussNewton
from causal.training_data.gradients import ExampleGradients
from causal.training_data.linear_layers import LinearLayer, weight_matrix

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Leaving an example out changes 1 / (1 - its leverage) times what is predicted. This is the most
# that the mean leverage may be.
_MAX_LEVERAGE = 0.15
# How far the gradients of the loss and of the penalty may be from cancelling, as a share.
_MAX_IMBALANCE = 0.2
# Retraining on a mean loss gives the other examples more weight, which takes the mean score off
# each change. This is how long the mean gradient may be, as a share of a typical example's.
_MAX_MEAN_GRADIENT = 0.15


def why_only_a_ranking(
    train: ExampleGradients, curvature: Curvature, damping: float | None
) -> str | None:
    """Returns the reason as a clause, or `None` if the scores predict leave-one-out retraining.

    `train` gives the training examples' gradients. `curvature` is `G` in EK-FAC's approximation or
    as the Gauss-Newton matrix, or else TracIn's identity matrix.
    """
    if not isinstance(curvature, EkFac | GaussNewton):
        return "TracIn has no curvature"
    # The damping that is added to the curvature stands for the L2 penalty, if the user gave it.
    if damping is None:
        return "damping= does not give the L2 penalty of training"
    if isinstance(curvature, EkFac) and len(train.layers) > 1:
        return "EK-FAC ignores how layers make up for each other"
    n_examples = len(train.passes.seqs)
    degrees_of_freedom = curvature.degrees_of_freedom
    if degrees_of_freedom > _MAX_LEVERAGE * n_examples:
        return "there are too few examples for the parameters"

    # At the minimum, the gradient of the summed log-probabilities equals that of the penalty.
    logprob_gradient = _summed_logprob_gradient(train)
    penalty_gradient = [
        n_examples * damping * _parameter_matrix(train.call.model.hf, layer).to(like)
        for layer, like in zip(train.layers, logprob_gradient, strict=True)
    ]
    imbalance = [
        of_logprob - of_penalty
        for of_logprob, of_penalty in zip(logprob_gradient, penalty_gradient, strict=True)
    ]
    penalty_size = _squared_length(penalty_gradient, curvature)
    is_at_minimum = _squared_length(imbalance, curvature) <= _MAX_IMBALANCE**2 * penalty_size
    if not is_at_minimum:
        return "the weights are not at the minimum of the loss with that L2 penalty"
    # The mean gradient's squared length is penalty_size / n², and a typical example's is its
    # leverage, degrees_of_freedom / n.
    if penalty_size > _MAX_MEAN_GRADIENT**2 * n_examples * degrees_of_freedom:
        return "under so strong a penalty, the change depends on how retraining weighs the rest"
    return None


def _summed_logprob_gradient(train: ExampleGradients) -> list[Tensor]:
    """Returns for each layer the sum of all the training examples' gradients, `[out, in]`."""

    def batch_sum(batch: Batch) -> Iterator[Tensor]:
        # The two factors are `[sequence, token, out]` and `[sequence, token, in]`. Their product,
        # summed over tokens, is the gradient of the log-probability.
        for output_gradients, inputs in train.metric_factors(batch):
            yield output_gradients.flatten(0, 1).T @ inputs.flatten(0, 1)

    # `total` sums over the batches. A checkpoint knows the work by the list, and files it under
    # the stage "gradient".
    return train.passes.total(batch_sum, ["gradient", train.layers], "gradient", train.passes.seqs)


def _squared_length(gradient: list[Tensor], curvature: Curvature) -> float:
    """Returns `g · G⁻¹ · g` for one gradient `g`, which has `[out, in]` for each layer."""
    solved = curvature.solve([layer[None] for layer in gradient])
    return sum(
        float((layer * solution).sum()) for layer, solution in zip(gradient, solved, strict=True)
    )


def _parameter_matrix(hf: PreTrainedModel, layer: LinearLayer) -> Tensor:
    """Returns the layer's chosen parameters as `[out, in]`, with any bias as the last column."""
    module = hf.get_submodule(layer.path)
    columns = [
        whole(weight_matrix(module)) if name == "weight" else whole(module.bias)[:, None]
        for name in layer.names
    ]
    return torch.cat(columns, 1).detach()
