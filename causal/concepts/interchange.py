"""Interchange interventions on a model and on a bare module: what `align` trains and measures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from causal.data.fields import plain
from causal.data.prompts import Pairs, require_one_answer
from causal.data.sequences import Array, Ints
from causal.data.splits import held_apart, hold_out
from causal.engine.batch import to_numpy
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Identity
from causal.engine.minibatches import Minibatches, numbered
from causal.engine.options import RunOptions
from causal.engine.passes import Passes
from causal.engine.sweep import measure
from causal.engine.training_batch import TrainingBatch, training_batches
from causal.engine.variants import Listed, Sweep
from causal.errors import CausalError, warn
from causal.hooks.edits import Edit, Patch, Set
from causal.hooks.manager import HookManager, class_logits
from causal.hooks.sites import Site
from causal.results.columns import with_columns

# A bare module's input, or a tuple of them, with examples first.
ModuleInputs: TypeAlias = Tensor | tuple[Tensor, ...]
# Its clean inputs, its corrupt ones, and each pair's counterfactual class.
ModulePairs: TypeAlias = tuple[ModuleInputs, ModuleInputs, Tensor | Array | Sequence[int]]
# The batches, the loss of one under a basis `[rank, unit]`, and what a checkpoint knows them by.
Objective: TypeAlias = tuple[Minibatches[Any], Callable[[Any, Tensor], Tensor], Identity | None]


@dataclass
class ModelInterchange:
    options: Call
    site: Site
    held: tuple[Edit, ...]
    pairs: Pairs
    info: dict[str, Any] = field(default_factory=dict)

    def checked_width(self) -> int:
        call = self.options
        if self.pairs.foil is None:
            raise CausalError("align needs each pair's counterfactual label. Give it as foil=.")
        require_one_answer(self.pairs.clean, "align")
        if any(
            seq.answer == seq.foil for seq in call.encoder.examples(self.pairs.clean, advise=False)
        ):
            warn(
                "In some pairs the foil is the answer, so doing nothing is right. They inflate the "
                "accuracy."
            )
        return call.arch.locations[call.arch.points(self.site)[0]].width

    def split(self, held_out: Any, seed: int) -> list[Self]:
        return [replace(self, pairs=own) for own in hold_out(self.pairs, held_out, seed)]

    def arbitrary(self, seed: int) -> Self:
        """Each token stands for an unrelated one; a classifier's labels are swapped at random."""
        encoder, pairs = self.options.encoder, self.pairs
        seqs = encoder.examples(pairs.clean, advise=False)
        if encoder.labels:
            generator = np.random.default_rng([seed, len(pairs)])
            targets = [generator.permutation([s.answer[0], s.foil[0]]).tolist() for s in seqs]
        else:
            other = np.random.default_rng(seed).permutation(encoder.vocabulary).tolist()
            targets = [[other[seq.answer[0]], other[seq.foil[0]]] for seq in seqs]
        answers, foils = map(list, zip(*targets, strict=True))
        return replace(self, pairs=Pairs(pairs.clean, pairs.corrupt, answers, foils))

    def objective(self, batch_size: int, key: list[object]) -> Objective:
        site, pairs = self.site, self.pairs
        targets = pairs.clean.replace(answer=pairs.foil, foil=None)
        passes = Passes(self.options, targets, "logprob", self.held)
        batches = training_batches(passes, batch_size, Patch(site, pairs.corrupt), lambda b: b)

        def loss(batch: TrainingBatch, basis: Tensor) -> Tensor:
            patch = Patch(site._narrow(directions=basis), pairs.corrupt)
            values = batch.values(batch.edited(batch.run.compile([patch])))
            # Twins that are alike up to the site leave no path to the basis.
            return 0 * basis.sum() - values.mean().to(basis.device)

        return batches, loss, passes.identity(["align", pairs.corrupt, site, *key])

    def measured(self, bases: Sequence[Tensor | None], real: bool) -> Array:
        """`[basis, example]`, where `None` is the whole site. If `real`, then with no edit."""
        variants = [[Patch(self.site.replace(directions=own), self.pairs.corrupt)] for own in bases]
        # A control may well do nothing, which needs no warning.
        listed = Listed(variants + [[]] * real)
        sweep = Sweep(self.pairs.clean, listed, "logit_diff", self.held, advise=real)
        (found,) = measure(self.options.replace(checkpoint=None), sweep)
        self.info = found.info
        return found.edited

    def labelled(self, dataset: xr.Dataset) -> xr.Dataset:
        return with_columns(dataset, self.pairs.clean)


@dataclass
class ModuleInterchange:
    options: RunOptions
    site: Site
    held: Sequence[Edit]
    hooks: HookManager
    clean: tuple[Tensor, ...]
    corrupt: tuple[Tensor, ...]
    labels: Tensor

    @staticmethod
    def unpacked(pairs: object) -> dict[str, Any]:
        if isinstance(pairs, tuple) and len(pairs) == 3:
            clean, corrupt = (own if isinstance(own, tuple) else (own,) for own in pairs[:2])
            labels = np.array(plain(pairs[2]))
            rows = {own.shape[:1] if isinstance(own, Tensor) else None for own in clean + corrupt}
            whole = labels.dtype.kind in "biuf" and (labels % 1 == 0).all()
            if rows == {labels.shape} and labels.size and whole:
                return {"clean": clean, "corrupt": corrupt, "labels": torch.tensor(labels).long()}
        raise CausalError(
            "A bare module's pairs are (clean, corrupt, labels): its input tensor or a tuple of "
            "them, twice, and the number of the class that each interchange should give, all with "
            "a row a pair."
        )

    @property
    def info(self) -> dict[str, Any]:
        name, edits = type(self.hooks.module).__name__, list(map(repr, self.held))
        return {"model": name, "metric": "logit_diff", "edits": edits}

    @torch.no_grad()
    def checked_width(self) -> int:
        run = self.hooks.run(*(own[:2] for own in self.clean), record=self.site)
        classes = class_logits(run.output).shape[1]
        if not 0 <= self.labels.min() <= self.labels.max() < classes:
            raise CausalError(
                f"The module has {classes} classes. Give labels from 0 to {classes - 1}."
            )
        return run[self.site].shape[-1]

    def _part(self, rows: Ints) -> Self:
        clean, corrupt = (tuple(own[rows] for own in side) for side in (self.clean, self.corrupt))
        return replace(self, clean=clean, corrupt=corrupt, labels=self.labels[rows])

    def split(self, held_out: Any, seed: int) -> list[Self]:
        if isinstance(held_out, tuple):
            return [self, replace(self, **self.unpacked(held_out))]
        rows = np.concatenate([to_numpy(own.reshape(len(own), -1)) for own in self.clean], 1)
        return list(map(self._part, held_apart([row.tobytes() for row in rows], held_out, seed)))

    def arbitrary(self, seed: int) -> Self:
        order = np.random.default_rng([seed, len(self.labels)]).permutation(len(self.labels))
        return replace(self, labels=self.labels[order])

    def _logits(self, basis: Tensor | None, edited: bool = True) -> Tensor:
        site, run = self.site, self.hooks.run
        with torch.no_grad():
            here = run(*self.clean, edits=self.held, record=site)[site]
            there = run(*self.corrupt, record=site)[site]
        if here.shape != there.shape:
            raise CausalError(
                f"{site} is {list(here.shape[1:])} on the clean inputs and {list(there.shape[1:])} "
                "on the corrupt ones. Pad them alike, or select with position=."
            )
        if basis is not None:
            there = here + (there - here) @ basis.T.to(here) @ basis.to(here)
        edits = [*self.held, *[Set(site, there)] * edited]
        return class_logits(run(*self.clean, edits=edits).output).float().cpu()

    def objective(self, batch_size: int, key: list[object]) -> Objective:
        def loss(part: Self, basis: Tensor) -> Tensor:
            return torch.nn.functional.cross_entropy(part._logits(basis), part.labels)

        return numbered(len(self.labels), batch_size, self._part), loss, None

    @torch.no_grad()
    def measured(self, bases: Sequence[Tensor | None], real: bool) -> Array:
        """The best other class's logit less the label's."""

        def leads(rows: Ints) -> Array:
            part = self._part(rows)
            runs = [*map(part._logits, bases), *([part._logits(None, False)] if real else [])]
            logits, own = torch.stack(runs), part.labels.expand(len(runs), -1)[..., None]
            others = logits.scatter(2, own, -torch.inf).amax(2)
            return np.vstack([rows, to_numpy(others - logits.gather(2, own)[..., 0])])

        found = np.hstack(numbered(len(self.labels), 256, lambda rows: rows).map(leads))
        return found[1:, found[0].argsort()]

    def labelled(self, dataset: xr.Dataset) -> xr.Dataset:
        return dataset
