"""Tests that remove tokens by their scores. Each gives one value per method and example."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from causal.attribution.interventions import Game
from causal.data.lines import Array
from causal.engine.removal import Removal
from causal.subjects import Subject

# DeYoung et al.'s shares of the tokens, rounded up to whole ones.
SHARES = (0.01, 0.05, 0.1, 0.2, 0.5)
_SUBSETS = 16

# `[method][example]`: the scores of the ordinary tokens.
Scores = Sequence[Sequence[Array]]


def ranks(scores: Array, seed: int) -> Array:
    """0 for the highest. Ties fall at random, since position alone can be informative."""
    ties = np.random.default_rng([seed, len(scores)]).random(len(scores))
    return np.lexsort((ties, -scores)).argsort()


def correlation(a: Array, b: Array) -> float:
    """0 where one side is constant, and NaN where there are too few values to tell."""
    if len(a) < 3:
        return np.nan
    return 0.0 if np.ptp(a) == 0 or np.ptp(b) == 0 else float(np.corrcoef(a, b)[0, 1])


def rank_correlation(a: Array, b: Array) -> float:
    """Two equal rankings count as 1, even if they rank nothing."""
    a, b = rankdata(a), rankdata(b)
    return 1.0 if len(a) >= 3 and np.array_equal(a, b) else correlation(a, b)


def _drops(subject: Subject, removal: Removal, name: str, sets: Sequence[Array]) -> Array:
    """`[example, set]`: the fall in a metric when only the tokens `sets[example][set]` stay."""
    requests = []
    for example, own in enumerate(sets):
        everything = np.ones((1, own.shape[1]), bool)
        requests += Game(subject, removal, example, name).requests(
            np.concatenate([everything, own])
        )
    values = subject.reruns.values(removal, requests, name, subject.progress).reshape(len(sets), -1)
    return values[:, :1] - values[:, 1:]


def _confidence(subject: Subject) -> str:
    return "prob_share" if subject.prompts.foil else "prob"


def curves(subject: Subject, removal: Removal, scores: Scores, seed: int) -> Array:
    """Comprehensiveness and sufficiency, `[2, method, share, example]`."""
    sets = []
    for rows in zip(*scores, strict=True):
        tops = np.array(
            [
                ranks(row, seed) < math.ceil(share * len(row) - 1e-9)
                for row in rows
                for share in SHARES
            ]
        )
        sets.append(np.concatenate([~tops, tops]))
    return _drops(subject, removal, _confidence(subject), sets).T.reshape(
        2, len(scores), len(SHARES), -1
    )


def polarity(subject: Subject, removal: Removal, scores: Scores, seed: int) -> Array:
    """1 if removing the strongest token moves the confidence as its sign says (Liu et al.).

    `[2, method, example]`. The second is the control: the same sign on the token of the last
    method, which is random. Most removals do harm, so positive scores are often right by chance.
    """
    sets = [
        np.array([ranks(abs(row), seed) > 0 for row in rows]) for rows in zip(*scores, strict=True)
    ]
    signs = [
        [row[~kept].sum() for row, kept in zip(rows, own, strict=True)]
        for *rows, own in zip(*scores, sets, strict=True)
    ]
    drops = _drops(subject, removal, _confidence(subject), sets)
    return np.array([(own * np.array(signs) > 0).T for own in (drops, drops[:, -1:])], float)


def predictive_power(subject: Subject, removal: Removal, scores: Scores, seed: int) -> Array:
    """How well summed scores track the fall in the logit, over fresh subsets of one size."""
    sets = []
    for example, row in enumerate(scores[0]):
        # Sets of one size, or any positive scores would do well by counting tokens.
        drawn = np.random.default_rng([seed, example, 1]).random((_SUBSETS, len(row))).argsort(1)
        sets.append(drawn >= math.ceil(len(row) / 4))
    drops = _drops(subject, removal, subject.metric().name, sets)
    return np.array(
        [
            [
                correlation(~own @ row, drop)
                for row, own, drop in zip(rows, sets, drops, strict=True)
            ]
            for rows in scores
        ]
    )
