"""Attribution by removing tokens. Special tokens always stay, and score 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import comb

from causal.data.lines import Array
from causal.engine.jobs import Job, Listed
from causal.engine.measure import measure
from causal.engine.removal import Removal
from causal.errors import CausalError, check_count
from causal.hooks.edits import Block
from causal.hooks.hiding import only_attention_mixes
from causal.hooks.sites import Site
from causal.metrics import Metric
from causal.progress import progress_bar
from causal.subjects import Subject

# From this length on, reusing each prefix saves more than a sweep of its own costs.
_LONG = 24
_MOST_EXACT = 16


class Game:
    """One example's metric as a function of which of its `n` ordinary tokens are present."""

    def __init__(
        self, subject: Subject, removal: Removal, example: int, metric: Metric | str
    ) -> None:
        self.subject, self.removal, self.example = subject, removal, example
        self.name = (
            metric if isinstance(metric, str) else "custom" if metric.function else metric.name
        )
        self.players = np.flatnonzero(~subject.special[example])
        self.n = len(self.players)

    def requests(self, present: Array) -> list[tuple[int, Array]]:
        return [(self.example, self.spread(row, True)) for row in present]

    def __call__(self, present: Array) -> Array:
        return self.subject.reruns.values(self.removal, self.requests(present), self.name)

    def spread(self, values: Array, fill: Any = 0.0) -> Array:
        """One value per player, as one per token."""
        row = np.full(self.subject.lengths[self.example], fill)
        row[self.players] = values
        return row

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(
            [self.removal.seed, *self.subject.examples[self.example].tracks[0].ids]
        )


def each_game(
    subject: Subject, removal: Removal, metric: Metric | str, play: Callable[[Game], Any]
) -> list[Any]:
    found = []
    with progress_bar(len(subject.examples), subject.progress, unit="example") as bar:
        for example in range(len(subject.examples)):
            found.append(play(Game(subject, removal, example, metric)))
            bar.update()
    return found


def erasure(subject: Subject, removal: Removal) -> Sequence[Array]:
    metric, network = subject.metric("prob", "prob_diff"), subject.network
    games = [Game(subject, removal, example, metric) for example in range(len(subject.examples))]
    sweeps = network.anatomy.causal and removal.way == "mask" and not network.loan.frames
    longest = max(games, key=lambda game: game.n)
    sweeps = (
        sweeps
        and longest.n >= _LONG
        and only_attention_mixes(network, subject.lengths[longest.example])
    )
    short = [game for game in games if not sweeps or game.n < _LONG]
    requests = [
        r for game in short for r in game.requests(~np.eye(game.n + 1, game.n, -1, dtype=bool))
    ]
    values = iter(subject.reruns.values(removal, requests, games[0].name, subject.progress))
    rows = {}
    for game in short:
        whole, *without = (next(values) for _ in range(game.n + 1))
        rows[game.example] = game.spread(whole - np.array(without))
    with progress_bar(
        len(games) - len(short), subject.progress and len(games) > len(short), unit="example"
    ) as bar:
        for game in (game for game in games if game.example not in rows):
            rows[game.example] = game.spread(_drops_when_blocked(game, metric))
            subject.cost += game.n + 1
            bar.update()
    return [rows[game.example] for game in games]


def _drops_when_blocked(game: Game, metric: Metric) -> Array:
    """The fall in the metric with each token hidden from attention in turn."""
    subject, line = game.subject, game.subject.examples[game.example]
    last, forced = line.lengths[0] - 1, max(len(line.answer), len(line.foil)) - 1
    # No later token sees a hidden one, so its own row matters only if it is read.
    sites = (
        Site("pattern", key=i, position=range(min(i + 1, last), last + 1 + forced))
        for i in game.players.tolist()
    )
    blocks, name = Listed([[Block(site)] for site in sites]), metric.function or metric.name
    job = Job(subject.prompts[game.example], blocks, name, advise=False)
    (measured,) = measure(subject.model, [job], progress=False, memory=subject.memory)
    return measured.baseline - measured.edited[:, 0]


def shapley(
    subject: Subject, removal: Removal, samples: int = 16, exact_up_to: int = 10
) -> Sequence[Array]:
    check_count("samples", samples)
    if exact_up_to > _MOST_EXACT:
        raise CausalError(f"Exact values take 2^n runs, so exact_up_to is at most {_MOST_EXACT}.")

    def play(game: Game) -> Array:
        return game.spread(_exact(game) if game.n <= exact_up_to else _sampled(game, samples))

    return _complete(subject, removal, play)


def _exact(game: Game) -> Array:
    present = (np.arange(2**game.n)[:, None] >> np.arange(game.n) & 1).astype(bool)
    others = present.sum(1, keepdims=True) - present
    weights = np.where(present, 1, -1) / (game.n * comb(game.n - 1, others))
    return game(present) @ weights


def _sampled(game: Game, samples: int) -> Array:
    """Each order is followed by its reverse, which cancels the error from pairs of tokens."""
    ranks = game.generator().random((samples, game.n)).argsort(1)
    ranks[1::2] = game.n - 1 - ranks[: samples - samples % 2 : 2]
    present = ranks[:, None] < np.arange(game.n + 1)[:, None]
    gains = np.diff(game(present.reshape(-1, game.n)).reshape(samples, -1))
    return np.take_along_axis(gains, ranks, 1).mean(0)


def _complete(subject: Subject, removal: Removal, play: Callable[[Game], Array]) -> Sequence[Array]:
    metric = subject.metric()
    rows = each_game(subject, removal, metric, play)
    games = (Game(subject, removal, example, metric) for example in range(len(rows)))
    gaps = np.array(
        [np.diff(game(np.arange(2).repeat(game.n).reshape(2, game.n) > 0))[0] for game in games]
    )
    subject.extras = {"completeness_error": [row.sum() for row in rows] - gaps, "difference": gaps}
    return rows


def _surrogate(game: Game, explainer: Callable[[Any], Any], samples: int) -> Array:
    check_count("samples", samples, least=game.n + 2)
    if game.n < 2:
        return game.spread(_exact(game))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(game.generator().integers(2**31)))
        fitted = explainer(lambda present: torch.from_numpy(game(present.numpy() > 0.5)))
        scores = fitted.attribute(
            torch.ones(1, game.n), n_samples=samples, perturbations_per_eval=samples
        )
    return game.spread(scores[0].numpy())


def kernel_shap(subject: Subject, removal: Removal, samples: int | None = None) -> Sequence[Array]:
    from captum.attr import KernelShap

    return _complete(
        subject, removal, lambda game: _surrogate(game, KernelShap, samples or 64 + 8 * game.n)
    )


def lime(subject: Subject, removal: Removal, samples: int | None = None) -> Sequence[Array]:
    from captum._utils.models.linear_model import SkLearnRidge
    from captum.attr import Lime

    def play(game: Game) -> Array:
        return _surrogate(
            game,
            lambda function: Lime(function, SkLearnRidge(alpha=1.0)),
            samples or 64 + 8 * game.n,
        )

    return each_game(subject, removal, subject.metric(), play)
