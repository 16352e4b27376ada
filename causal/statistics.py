"""Uncertainty over examples. Arrays are `[cell, example]`, with NaN where there is no value.

Resamples are matrix products, as sweeps have tens of thousands of cells.
"""

import numpy as np

from causal.data.sequences import Array
from causal.errors import CausalError, check_count

_CELLS_AT_ONCE = 2048


def counts(values: Array) -> Array:
    return np.asarray((~np.isnan(values)).sum(-1))


def mean(values: Array) -> Array:
    n = counts(values)
    return np.where(n > 0, np.nansum(values, -1) / np.maximum(n, 1), np.nan)


def bootstrap(values: Array, level: float = 0.95, samples: int = 2000, seed: int = 0) -> Array:
    """Percentile intervals of the mean, `[2, cell]`. NaN for a cell with under two examples."""
    if not 0 < level < 1:
        raise CausalError(f"level is a probability such as 0.95, not {level}.")
    check_count("samples", samples)
    n, tails = values.shape[1], [(1 - level) / 2, (1 + level) / 2]
    weights = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), samples).T.astype(float)
    bounds = np.full((2, len(values)), np.nan)
    enough = np.flatnonzero((~np.isnan(values)).sum(1) >= 2)
    for start in range(0, len(enough), _CELLS_AT_ONCE):
        cells = enough[start : start + _CELLS_AT_ONCE]
        missing = np.isnan(values[cells])
        with np.errstate(invalid="ignore", divide="ignore"):
            means = np.where(missing, 0, values[cells]) @ weights / (~missing @ weights)
        bounds[:, cells] = (np.nanquantile if missing.any() else np.quantile)(means, tails, axis=1)
    return bounds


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
    observed = abs(scaled.sum(1)) - 1e-9
    largest, p = np.zeros(signs.shape[1]), np.empty(len(values))
    for start in range(0, len(values), _CELLS_AT_ONCE):
        cells = slice(start, start + _CELLS_AT_ONCE)
        null = abs(scaled[cells] @ signs)
        largest = np.maximum(largest, null.max(0))
        p[cells] = (null >= observed[cells, None]).mean(1)
    if correct:
        p = 1 - np.searchsorted(np.sort(largest), observed) / len(largest)
    return np.where(np.isnan(values).all(1), np.nan, p)
