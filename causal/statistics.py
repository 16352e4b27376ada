"""Uncertainty over examples. Arrays are `[cell, example]`, with NaN where there is no value.

Resamples are matrix products, as sweeps have tens of thousands of cells. `clusters` numbers each
example's cluster from 0: those are then what is taken to be independent, and is resampled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from causal.data.sequences import Array, Ints
from causal.errors import CausalError, check_count

# With fewer examples, an interval says little.
FEWEST = 5
_CELLS_AT_ONCE = 1024
# A resample of a few alike values has next to no spread, which would make its t boundless.
_LEAST_SPREAD = 0.3


def counts(values: Array) -> Array:
    return np.asarray((~np.isnan(values)).sum(-1))


def mean(values: Array) -> Array:
    n = counts(values)
    return np.where(n > 0, np.nansum(values, -1) / np.maximum(n, 1), np.nan)


def _chunks(cells: Ints) -> Iterator[Ints]:
    return (cells[start : start + _CELLS_AT_ONCE] for start in range(0, len(cells), _CELLS_AT_ONCE))


def by_cluster(values: Array, clusters: Ints | None) -> Array:
    """Sums, `[cell, cluster]`. NaN where a cluster has no value."""
    if clusters is None:
        return values
    members = clusters[:, None] == np.arange(clusters.max() + 1)
    return np.where(~np.isnan(values) @ members, np.nan_to_num(values) @ members, np.nan)


@dataclass
class _Ratio:
    """A mean as the ratio of two sums over clusters, which also serves for a ratio of means.

    Attributes:
        residuals: Each cluster's sum, less `estimate` times its weight.
    """

    estimate: Array
    residuals: Array
    weights: Array
    present: Array

    @classmethod
    def of(cls, values: Array, clusters: Ints | None, over: Array | None = None) -> Self:
        below = np.where(np.isnan(values), np.nan, 1.0 if over is None else over)
        sums, weights = (by_cluster(own, clusters) for own in (values, below))
        present, (sums, weights) = ~np.isnan(sums), np.nan_to_num([sums, weights])
        estimate = sums.sum(1) / weights.sum(1)
        return cls(estimate, sums - estimate[:, None] * weights, weights, present)

    def __getitem__(self, cells: Ints) -> Self:
        return type(self)(*(array[cells] for array in vars(self).values()))

    @property
    def count(self) -> Array:
        return np.asarray(self.present.sum(1))

    @property
    def jackknife(self) -> Array:
        """What leaving each cluster out does, scaled so that the squares add up to a variance."""
        rest = self.weights.sum(1, keepdims=True) - self.weights
        return np.asarray(self.residuals / rest * np.sqrt(1 - 1 / self.count[:, None]))

    def resampled(self, times: Array) -> tuple[Array, Array]:
        """The estimate's shift and variance, with each cluster taken `times[cluster, sample]`."""
        residuals, weights = self.residuals, self.weights
        total = weights @ times
        shift = residuals @ times / total
        squares = residuals**2 @ times + shift * (
            shift * (weights**2 @ times) - 2 * (residuals * weights) @ times
        )
        return shift, squares.clip(0) / total**2


def _student(level: float, freedom: Array) -> Array:
    from scipy.special import stdtrit

    if not 0 < level < 1:
        raise CausalError(f"level is a probability such as 0.95, not {level}.")
    return np.asarray(stdtrit(freedom, (1 + level) / 2))


@np.errstate(invalid="ignore", divide="ignore")
def bootstrap(
    values: Array,
    level: float = 0.95,
    samples: int = 2000,
    seed: int = 0,
    clusters: Ints | None = None,
    over: Array | None = None,
) -> Array:
    """Intervals of the mean, or of its ratio to that of `over`: `[2, cell]`.

    Each end is the further of two: the studentised bootstrap's, which follows a skew, and
    Student's with a jackknife variance, which holds for a few clusters. Plain percentiles are too
    narrow in both cases. NaN for a cell with under two examples or clusters.
    """
    check_count("samples", samples)
    ratio = _Ratio.of(values, clusters, over)
    student = _student(level, ratio.count - 1) * np.linalg.norm(ratio.jackknife, axis=1)
    reach, n = np.stack([student, student]), ratio.weights.shape[1]
    times = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), samples).T.astype(float)
    for cells in _chunks(np.flatnonzero(student > 0)):
        part = ratio[cells]
        error = np.linalg.norm(part.residuals, axis=1) / abs(part.weights.sum(1))
        shift, variance = part.resampled(times)
        t = np.nan_to_num(shift / np.maximum(np.sqrt(variance), _LEAST_SPREAD * error[:, None]))
        above, below = np.quantile(t, [(1 + level) / 2, (1 - level) / 2], axis=1) * error
        reach[:, cells] = np.maximum(student[cells], [above, -below])
    return np.asarray(ratio.estimate + reach * [[-1], [1]])


@np.errstate(invalid="ignore", divide="ignore")
def difference(values: Array, first: Array, level: float, clusters: Ints | None = None) -> Array:
    """The mean of the examples `first` less that of the rest, and Welch's interval: `[3, cell]`."""
    one, other = (_Ratio.of(np.where(side, values, np.nan), clusters) for side in (first, ~first))
    parts = [(np.square(own.jackknife).sum(1), own.count - 1) for own in (one, other)]
    freedom = sum(v for v, _ in parts) ** 2 / sum(v**2 / n for v, n in parts)
    freedom = np.fmin(freedom, (one.present | other.present).sum(1) - 1)
    reach = _student(level, freedom) * np.linalg.norm(one.jackknife - other.jackknife, axis=1)
    return np.asarray(
        one.estimate - other.estimate + np.stack([np.zeros(len(reach)), -reach, reach])
    )


@np.errstate(invalid="ignore", divide="ignore")
def difference_p(
    values: Array,
    first: Array,
    correct: bool = True,
    samples: int = 2000,
    seed: int = 0,
    clusters: Ints | None = None,
) -> Array:
    """Two-sided p-values for no `difference`, from Welch's t with the groups' labels shuffled.

    If a cluster has examples of both groups, clusters' parts in the difference change sign instead.
    """
    check_count("samples", samples)
    pooled = _Ratio.of(values, clusters)
    sides = [np.where(side, values - pooled.estimate[:, None], np.nan) for side in (first, ~first)]
    one, other = (_Ratio.of(side, clusters) for side in sides)
    enough = np.minimum(one.count, other.count) > 1
    has_first, has_other = (
        by_cluster(1.0 * side[None], clusters)[0] > 0 for side in (first, ~first)
    )
    if (has_first & has_other).any():
        a, b = (np.nan_to_num(by_cluster(side / counts(side)[:, None], clusters)) for side in sides)
        return sign_flip_p(np.where(enough[:, None], a - b, np.nan), correct, samples, seed)
    labels = np.random.default_rng(seed).permuted(np.tile(has_first, (samples + 1, 1)), axis=1).T
    labels[:, 0] = has_first

    def welch(cells: Ints) -> Array:
        part, found = pooled[cells], []
        for times in (1.0 * labels, 1.0 * ~labels):
            (shift, variance), n = part.resampled(times), part.present @ times
            found.append((shift, variance * n / (n - 1)))
        (a, a_variance), (b, b_variance) = found
        return np.nan_to_num(abs(a - b) / np.sqrt(a_variance + b_variance))

    return _p_values(welch, enough, correct)


def _p_values(statistic: Callable[[Ints], Array], tested: Array, correct: bool) -> Array:
    """`statistic(cells)` is `[cell, sample]`, and its first sample is the one observed."""
    largest, (observed, p) = np.zeros(1), np.full((2, len(tested)), np.nan)
    for cells in _chunks(np.flatnonzero(tested)):
        null = statistic(cells)
        observed[cells] = null[:, 0] * (1 - 1e-9) - 1e-9
        largest = np.maximum(largest, null.max(0))
        p[cells] = (null >= observed[cells, None]).mean(1)
    if correct:
        p = 1 - np.searchsorted(np.sort(largest), observed) / len(largest)
    return np.where(tested, p, np.nan)


def sign_flip_p(values: Array, correct: bool = True, samples: int = 2000, seed: int = 0) -> Array:
    """Two-sided p-values for a mean of zero, from flipping the signs of whole examples.

    `correct` compares each cell with the largest standardised mean of all cells (max-T), which
    bounds the chance of any false positive. All flips are tried when there are few enough.
    """
    check_count("samples", samples)
    n = values.shape[1]
    if 2**n <= samples:
        signs = 1.0 - 2 * (np.arange(2**n) >> np.arange(n)[:, None] & 1)
    else:
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], (n, samples + 1))
        signs[:, 0] = 1
    filled = np.nan_to_num(values)
    scaled = filled / np.maximum(np.linalg.norm(filled, axis=1, keepdims=True), 1e-300)
    return _p_values(lambda cells: abs(scaled[cells] @ signs), counts(values) > 0, correct)
