"""Learns a sparse set of heads, neurons or features that keeps a behaviour, or flips it."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Array
from causal.data.prompts import Pairs, require_pairs
from causal.engine.budget import Sizes, budget_of, chunks
from causal.engine.jobs import Job, Listed
from causal.engine.measure import measure
from causal.engine.passes import Batch, Passes, fetched, passes
from causal.engine.training import Rationed, endlessly, fewest, hold_out, shrinking, train
from causal.errors import CausalError, check_choice, check_count, warn
from causal.hooks.cells import Grid
from causal.hooks.edits import Edit, Set
from causal.hooks.gates import gated
from causal.hooks.sites import SiteLike
from causal.masking.learned import LearnedMask, replacement
from causal.metrics import Scorer, divergence, require_distribution
from causal.model import Model
from causal.results.effects import grid_to_json
from causal.sweeps import Layout


def learn_mask(
    model: Model,
    pairs: Pairs,
    site: SiteLike,
    *,
    goal: str = "keep",
    size: int | None = None,
    divergence: float | None = None,
    by: Any = None,
    to: str = "resample",
    held_out: float | Pairs = 0.25,
    steps: int = 200,
    batch_size: int = 8,
    seed: int = 0,
    metric: Any = None,
    memory: Any = None,
    progress: bool | None = None,
) -> LearnedMask:
    """Learn which cells of a site matter together.

        causal.learn_mask(model, pairs, "head", size=20).sites()

    Args:
        goal: `"keep"`: the clean behaviour survives when all other cells are replaced.
            `"flip"`: replacing these cells gives the corrupt one (De Cao et al. 2022).
        size: A budget of cells, within which the metric is brought as near its goal as can be.
        divergence: Or a budget of KL, in nats, from the run to be matched, within which the set
            is made as small as can be. By default a tenth of the KL between the twins.
        by: The axes that cut the site into cells, as in `patch`.
        to: What replaces a cell: its corrupt value (`"resample"`), its `"mean"` over the corrupt
            prompts, `"zero"`, or, to flip with units, one `"learned"` value for all examples.
        held_out: The share of the pairs on which the hard mask is measured, or other pairs.
    """
    check_choice("goal", goal, ("keep", "flip"))
    check_choice("to=", to, ("resample", "mean", "zero", "learned"))
    for name, count in (
        ("steps", steps),
        ("batch_size", batch_size),
        ("size", 1 if size is None else size),
    ):
        check_count(name, count)
    if divergence is not None and (size is not None or not divergence > 0):
        raise CausalError("Give one budget: size=, or a divergence= above 0.")
    fitted, unseen = hold_out(require_pairs(pairs, "learn_mask"), held_out, seed)
    layout = Layout(model, pairs.clean, site, by)
    if size is not None and size > len(layout.grid):
        raise CausalError(f"size={size}, but the site has {len(layout.grid)} cells. Lower it.")
    if size is None:
        require_distribution(model.encoder, "learn_mask without size=")
    _require_right_angles(layout)
    with passes(model, fitted.clean, metric, memory=memory) as runs:
        trainer = _Trainer(
            runs,
            fitted,
            layout.grid,
            goal,
            to,
            batch_size,
            budget_of(memory, runs.network.device),
            seed,
        )
        budget = (
            None if size is not None else divergence or trainer.mean(trainer.everything_wrong) / 10
        )
        history = trainer.fit(size, budget, steps, seed, progress)
        order = np.argsort(-fetched(trainer.gates.logits).ravel(), kind="stable")
        if size is None:
            assert budget is not None
            size = fewest(
                lambda n: trainer.mean(np.isin(np.arange(len(order)), order[:n])) <= budget,
                len(order),
                1,
            )
        chosen = np.isin(np.arange(len(order)), order[:size])
        own = {
            "goal": goal,
            "to": to,
            "seed": seed,
            "budget": budget,
            "divergence": trainer.mean(chosen),
        }
        info = runs.info(
            **own,
            grid=grid_to_json(layout.grid),
            history=history.to_dict("list"),
            method="learn_mask",
        )
        values = None if trainer.shifts is None else fetched(trainer.values())
    if to == "mean":
        names = ("text", "bos", "chat", "prefix", "text_pair", "template")
        info["over"] = {name: getattr(fitted.corrupt, name) for name in names}
        info["over"]["spans"] = fitted.corrupt._named_spans
    title = f"Learned mask over {layout.name} that {goal}s the behaviour"
    tensors = {
        "probability": fetched(trainer.gates.chances(trainer.size.value)),
        "order": order[:size],
    }
    mask = LearnedMask(
        tensors | ({} if values is None else {"values": values}),
        info | {"title": title},
        layout.grid,
    )
    for name, prompts, edits in (
        ("baseline", unseen.clean, ()),
        ("source", unseen.corrupt, ()),
        ("edited", unseen.clean, mask.edits(unseen)),
    ):
        job = Job(prompts, Listed([]), metric, tuple(edits), advise=False)
        mask._arrays[name] = measure(model, [job], "plain", False, memory=memory)[0].baseline
    if runs.metric.needs_reference:
        mask._arrays["source"] = np.full(len(unseen), np.nan)
    if budget is not None and info["divergence"] > budget:
        warn(
            f"Even all cells leave a divergence of {info['divergence']:.3g}, past {budget:.3g}. "
            "Mask a wider site."
        )
    elif budget is not None and size == len(order):
        warn(
            "Every gate is open, so the mask explains nothing. Raise divergence=, or train for "
            "more steps."
        )
    return mask


def _require_right_angles(layout: Layout) -> None:
    """Gates act one after another, which gives the edit of their span only at right angles."""
    grid, places = layout.grid, defaultdict[Any, list[Tensor]](list)
    for site in grid.sites:
        if site.directions is not None:
            rows = torch.nn.functional.normalize(torch.atleast_2d(site.directions).cpu().double())
            gates = rows.split(1) if "direction" in grid.by else [rows]
            for point in layout.scope.anatomy.points(site):
                places[point, site.position, site.head] += gates
    for gates in places.values():
        if any((a @ b.T).abs().max() > 1e-4 for a, b in itertools.combinations(gates, 2)):
            raise CausalError(
                "Directions with gates of their own must be at right angles. Use "
                "torch.linalg.qr(directions.T).Q.T, or an autoencoder as features=."
            )


class _Trainer:
    def __init__(
        self,
        runs: Passes,
        pairs: Pairs,
        grid: Grid,
        goal: str,
        to: str,
        batch_size: int,
        budget: int,
        seed: int,
    ) -> None:
        self.runs, self.pairs, self.grid, self.flips = runs, pairs, grid, goal == "flip"
        self.to, sizes = to, Sizes(runs.network, runs.lines)
        tokens = min(runs.tokens, batch_size * sizes.longest)
        self.groups = chunks(runs.lines, tokens, runs.network.may_pad)
        points = [point for site in grid.sites for point in runs.network.anatomy.points(site)]
        size = tokens * (sum(map(sizes.of, points)) + 2 * sizes.logits_per_token)
        self.prepared = functools.lru_cache(int(budget // 2 // size))(self._prepare)
        self.gates = Rationed(grid.shape, seed)
        self.everything_wrong = np.zeros(len(grid), bool)
        self.shifts: Tensor | None = None
        if to == "learned":
            self._start_values()
        runs.check([self._edit()])

    def _start_values(self) -> None:
        (site, *others), lines = self.grid.sites, self.groups[len(self.groups) // 2]
        if not self.flips or others or site.head is not None or self.grid.by != ("layer", "unit"):
            raise CausalError(
                "to='learned' needs goal='flip', and one site cut by=('layer', 'unit')."
            )
        run = self.runs.sources.open(lines, len(self.pairs), lenient=True)
        recorders = run.scope.recorders(site)
        run.execute(recorders)
        seen = torch.stack(
            [own.values.cpu()[torch.from_numpy(own.filled)].flatten(1) for own in recorders]
        ).float()
        self.centre, self.spread = (
            seen.mean(1),
            (seen.std(1, correction=0) + 0.1 * seen.abs().mean((1, 2))[:, None]),
        )
        self.shifts = torch.zeros_like(self.centre, requires_grad=True)

    def values(self) -> Tensor:
        assert self.shifts is not None
        return self.centre + self.spread * self.shifts

    def _edit(self) -> Edit:
        if self.shifts is None:
            return replacement(self.to, self.grid.sites, self.pairs)
        site = self.grid.sites[0]._narrow(
            layer=tuple(self.grid.parts["layer"]), unit=tuple(self.grid.parts["unit"])
        )
        single = self.runs.batch(self.groups[0]).run.scope.positions(site.position, -1).single
        return Set(site, self.values() if single else self.values()[:, None])

    @torch.no_grad()
    def _prepare(self, number: int) -> tuple[Batch, Tensor]:
        """A batch, and the logits of the run that it should match."""
        batch = self.runs.batch(self.groups[number])
        batch.scorer = Scorer(self.runs.metric, batch.lines)
        batch.run.bind([self._edit()])
        first = not self.runs.metric.scores_tokens
        wanted = (
            batch.run.donors.of(self.pairs.corrupt).run(first) if self.flips else batch.logits()
        )
        assert wanted is not None
        batch.scorer.reference = wanted
        return batch, wanted

    def _losses(self, number: int, inside: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's divergence from the wanted run, and its distance from that run's
        metric.
        """
        batch, wanted = self.prepared(number)
        gates = (
            (inside if self.flips else 1 - inside)
            .to(wanted.device)
            .expand(len(batch.lines), *self.grid.shape)
        )
        logits = batch.logits(gated(batch.run, self.grid, self._edit(), gates))
        first, (got,) = torch.from_numpy(batch.scorer.reads.first), batch.values(logits)
        distance = (got - batch.values(wanted)[0]).abs()
        if self.flips and self.runs.metric.name == "logit_diff":
            distance = torch.nn.functional.softplus(got)
        if self.runs.network.encoder.independent:
            return (wanted - logits).square().mean(-1).cpu(), distance.cpu()
        return divergence(wanted[first], logits[first]).cpu(), distance.cpu()

    @torch.no_grad()
    def mean(self, chosen: Array) -> float:
        """The divergence with a hard mask."""
        inside = torch.from_numpy(chosen).float().view(self.grid.shape)
        return float(
            torch.cat([self._losses(n, inside)[0] for n in range(len(self.groups))]).mean()
        )

    def fit(
        self, size: int | None, budget: float | None, steps: int, seed: int, progress: bool | None
    ) -> Any:
        if budget is not None and not budget > 1e-9:
            raise CausalError(
                "Replacing these cells does not change the output, so there is nothing to learn."
            )
        learned = [self.gates.logits, *([] if self.shifts is None else [self.shifts])]
        optimiser, cells = torch.optim.Adam(learned, 30 / steps, (0.9, 0.99)), len(self.grid)
        order = endlessly(range(len(self.groups)), seed)

        def step(number: int) -> dict[str, float]:
            if size is not None:
                # The allowance falls to the budget by degrees, so that gates can regroup.
                self.size.value = size * (cells / size) ** max(0, 1 - 1.5 * number / steps)
            gaps, distance = (
                own.mean() for own in self._losses(next(order), self.gates.sample(self.size.value))
            )
            optimiser.zero_grad()
            (distance if budget is None else gaps).backward()
            optimiser.step()
            if budget is not None:
                self.size.update(gaps.item() / budget - 1)
            return {"divergence": gaps.item(), "cells": self.size.value}

        self.size = shrinking(cells, steps)
        return train(steps, step, progress)
