"""Tokens that matter together: pairwise interactions, and the smallest sets that decide."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from causal.attribution.interventions import Game, each_game
from causal.attribution.methods import REMOVAL_OPTIONS
from causal.data.lines import Array
from causal.engine.removal import Removal
from causal.errors import CausalError, check_choice, check_count, warn
from causal.metrics import require_distribution
from causal.model import Model, require_model
from causal.results.attribution import Attribution
from causal.results.interactions import Interactions
from causal.subjects import subject_of

_MOST_TOKENS = 128


def _removal(model: Model, way: str, options: dict[str, Any]) -> Removal:
    for name in options:
        check_choice("argument", name, REMOVAL_OPTIONS)
    return Removal(model, way, **options)


def interactions(
    model: Model,
    prompts: Any,
    *,
    removal: str = "mask",
    metric: Any = None,
    memory: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Interactions:
    """Which pairs of tokens do not add up (Archipelago, Tsang et al. 2020).

        causal.interactions(model, "mediocre, maybe even bad").top(3)

    It takes about n^2 runs for n tokens. `removal` and the options are those of erasure.
    """
    way = _removal(model, removal, options)
    with subject_of(model, prompts, metric, memory, progress) as subject:
        if (longest := max(subject.lengths)) > _MOST_TOKENS:
            raise CausalError(
                f"A prompt has {longest} tokens, and interactions takes {_MOST_TOKENS}. Shorten it."
            )
        found = np.full((len(subject.lengths), 2, longest, longest), np.nan)

        def play(game: Game) -> None:
            single, (i, j) = np.eye(game.n, dtype=bool), np.triu_indices(game.n, 1)
            sets = np.concatenate([np.zeros((1, game.n), bool), single, single[i] | single[j]])
            for table, values in zip(
                found[game.example], game(np.concatenate([sets, ~sets])).reshape(2, -1), strict=True
            ):
                joint = values[game.n + 1 :] - values[1 + i] - values[1 + j] + values[0]
                table[game.players[i], game.players[j]] = table[
                    game.players[j], game.players[i]
                ] = joint

        each_game(subject, way, subject.metric(), play)
    dims = ("example", "position", "other")
    dataset = subject.dataset().assign(alone=(dims, found[:, 0]), in_context=(dims, found[:, 1]))
    own = {
        "title": "Pairwise interactions",
        "method": "archipelago",
        "removal": removal,
    } | subject.notes
    return Interactions(dataset, model._describe(subject.prompts, subject.examples) | own)


def smallest_set(
    model: Model,
    prompts: Any,
    goal: str = "keep",
    *,
    beam: int = 4,
    precision: float = 0.95,
    samples: int = 32,
    removal: str = "token",
    memory: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Attribution:
    """The fewest tokens, by beam search, that decide the prediction. They score 1 and the rest 0.

    The prediction holds while the answer beats the foil or, without one, all else.

    Args:
        goal: `"keep"`: with only these tokens it holds. `"flip"`: without them it fails.
            `"anchor"`: with these it holds in a share `precision` of `samples` runs that each
            remove a random half of the rest (Ribeiro et al. 2018). `"reduce"`: what is left
            after dropping tokens one at a time while it holds (Feng et al. 2018).
        beam: How many sets of each size are grown further.
        removal: As for erasure. The default replaces tokens, as masking cannot take away a
            decoder's last one.
    """
    check_choice("goal", goal, ("keep", "flip", "anchor", "reduce"))
    check_count("beam", beam)
    check_count("samples", samples)
    require_distribution(require_model(model).encoder, "smallest_set")
    way = _removal(model, removal, options)

    def play(game: Game) -> Array:
        wins = Game(game.subject, way, game.example, "wins")
        if wins(np.ones((1, game.n), bool))[0] < 0.5:
            return game.spread(np.nan, np.nan)  # type: ignore[arg-type]
        others = game.generator().random((samples, game.n)) < 0.5

        def judge(sets: Array) -> tuple[Array, Array]:
            if goal in ("flip", "reduce"):
                sign = 1 if goal == "reduce" else -1
                return sign * game(~sets), (wins(~sets) >= 0.5) == (goal == "reduce")
            rows = sets if goal == "keep" else (sets[:, None] | others).reshape(-1, game.n)
            strength, share = (own(rows).reshape(len(sets), -1).mean(1) for own in (game, wins))
            return strength, share >= (0.5 if goal == "keep" else precision)

        chosen = (
            ~_largest(game.n, judge, beam) if goal == "reduce" else _smallest(game.n, judge, beam)
        )
        return game.spread(np.nan, np.nan) if chosen is None else game.spread(chosen)  # type: ignore[arg-type]

    with subject_of(model, prompts, None, memory, progress) as subject:
        rows = each_game(subject, way, subject.metric("logprob"), play)
    if lacking := [index for index, row in enumerate(rows) if np.isnan(row).all()]:
        warn(
            f"{len(lacking)} example(s), first {lacking[0]}, have no such set and are NaN: the "
            "model "
            "does not give the answer to begin with, or no removal changes that."
        )
    result = subject.attribution(rows, goal, removal=removal)
    result.info["title"] = f"Smallest set of tokens: {goal}"
    return result


# From sets `[set, token]` to how promising each is, and whether it meets the goal.
Judge = Callable[[Array], tuple[Array, Array]]


def _grown(sets: Array) -> Array:
    larger = (sets[:, None] | np.eye(sets.shape[1], dtype=bool))[~sets]
    return np.unique(larger, axis=0)


def _smallest(n: int, judge: Judge, beam: int) -> Array | None:
    sets = np.zeros((1, n), bool)
    while len(sets):
        promise, met = judge(sets)
        if met.any():
            return sets[met][promise[met].argmax()]
        sets = _grown(sets[np.argsort(-promise)[:beam]])
    return None


def _largest(n: int, judge: Judge, beam: int) -> Array:
    """The most tokens that can go, one at a time. One always stays."""
    sets = np.zeros((1, n), bool)
    for _ in range(n - 1):
        larger = _grown(sets)
        promise, met = judge(larger)
        if not met.any():
            break
        sets = larger[met][np.argsort(-promise[met])[:beam]]
    return sets[0]
