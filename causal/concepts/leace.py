"""LEACE (Belrose et al. 2023): the least change that gives all classes the same mean.

The authors' package does not import on recent versions of torch. The tests compare with it.
"""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

# Of a whitened covariance with the labels, which is at most 1/2. Below it there is only rounding.
_NEGLIGIBLE = 1e-6


class Covariance:
    """Of vectors that come in batches, in float64."""

    def __init__(self) -> None:
        self.n, self.mean, self._scatter = 0, torch.zeros(()).double(), torch.zeros(()).double()

    def add(self, vectors: Tensor) -> None:
        vars(self).pop("shrunk", None)
        batch, total = vectors.double(), self.n + len(vectors)
        centred, step = batch - batch.mean(0), batch.mean(0) - self.mean
        between = self.n * len(batch) / total * step.outer(step)
        self._scatter = self._scatter + centred.T @ centred + between
        self.n, self.mean = total, self.mean + step * len(batch) / total

    @cached_property
    def shrunk(self) -> tuple[Tensor, Tensor]:
        """Its eigenvalues, drawn toward their mean as in Bodnar et al. (2014), and eigenvectors."""
        values, vectors = torch.linalg.eigh(self._scatter / self.n)
        share = values.sum() ** 2 / self.n / (values - values.mean()).square().sum()
        return values.lerp(values.mean(), share.nan_to_num(1).clamp(max=1)), vectors


def leace(covariance: Covariance, means: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """From each class's mean and count: `[rank, unit]` each, what is read and what is taken off."""
    with_labels = (means - covariance.mean).T * counts / (covariance.n - 1)
    values, vectors = covariance.shrunk
    varies = values > values.max() * len(values) * torch.finfo(values.dtype).eps
    spreads, axes = values[varies].sqrt(), vectors[:, varies]
    left, sizes, _ = torch.linalg.svd((axes / spreads).T @ with_labels, full_matrices=False)
    whitened = left[:, sizes > _NEGLIGIBLE].T
    return whitened @ (axes / spreads).T, whitened @ (axes * spreads).T
