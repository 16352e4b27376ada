"""Edits that take a concept out of a representation, or push it to the other side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal.concepts.probes import fit_linear, plain_site
from causal.concepts.samples import Samples
from causal.data.lines import Ints
from causal.engine.training import split
from causal.errors import CausalError, check_choice, check_count, warn
from causal.hooks.edits import Apply, Where
from causal.model import Model
from causal.progress import progress_bar
from causal.results.storage import PathLike

METHODS = ("leace", "inlp", "mean")


@dataclass(frozen=True, eq=False)
class Shift:
    """`x - c @ writes + push * |c| @ writes`, where `c = (x - centre) @ reads.T`."""

    reads: Tensor
    writes: Tensor
    centre: Tensor
    push: float = 0.0

    def __call__(self, rows: Tensor, where: Where | None = None) -> Tensor:
        flat = rows.reshape(len(rows), -1).to(torch.promote_types(rows.dtype, torch.float32))
        if flat.shape[1] != len(self.centre):
            raise CausalError(
                f"This eraser was fitted on {len(self.centre)} units, not {flat.shape[1]}. Fit it "
                "on this model."
            )
        amounts = (flat - self.centre.to(flat)) @ self.reads.to(flat).T
        return (
            (flat + (self.push * amounts.abs() - amounts) @ self.writes.to(flat))
            .view(rows.shape)
            .to(rows)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Eraser(Apply):
    """A fitted edit. `info` says how it was made."""

    function: Shift
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        """The number of dimensions that it takes out."""
        return len(self.function.writes)

    @property
    def directions(self) -> Tensor:
        """`[rank, d]`: those along which it moves a vector."""
        return self.function.writes

    def save(self, path: PathLike) -> None:
        """Write safetensors, which `causal.concepts.load` reads."""
        from causal.concepts.files import save

        save(self, path)

    def __repr__(self) -> str:
        return f"Eraser({self.site}, {self.info.get('method')}, rank {self.rank})"


def erase(
    model: Model,
    prompts: Any,
    site: Any,
    labels: Any,
    method: str = "leace",
    *,
    rounds: int = 20,
    seed: int = 0,
    edits: Any = (),
    memory: Any = None,
    progress: bool | None = None,
) -> Eraser:
    """An edit after which no linear probe reads the labels from one layer's site.

        causal.score(model, prompts, causal.concepts.erase(model, prompts, site, labels))

    Args:
        method: `"leace"` makes the smallest edit that does so (Belrose et al. 2023). `"mean"`
            projects out the differences of class means. `"inlp"` projects out one probe after
            another, `rounds` at most, and holds all vectors in memory; the others stream.
        edits: In force while fitting: to erase from several layers, pass the earlier erasers.
    """
    samples = Samples(model, prompts, plain_site(site), labels, edits, memory, progress)
    (shift,), _ = fit_shifts(samples, None, method, rounds, seed)
    return Eraser(samples.site, shift, samples.info(method=method))


def fit_shifts(
    samples: Samples, examples: Sequence[int] | None, method: str, rounds: int, seed: int
) -> tuple[list[Shift], Tensor]:
    """An eraser for each layer, and the class means `[layer, class, unit]`."""
    from concept_erasure import LeaceFitter

    check_choice("method", method, METHODS)
    check_count("rounds", rounds)
    sums, counts, fitters = torch.zeros(()).double(), np.zeros(len(samples.classes)), list[Any]()
    for rows in [samples.gathered(examples)] if method == "inlp" else samples.batches(examples):
        members = torch.from_numpy(np.arange(len(counts))[:, None] == rows.label).double()
        sums = sums + torch.stack([members @ vectors.double() for vectors in rows.vectors])
        counts += members.sum(1).numpy()
        if method == "leace" and len(rows.label):
            # The package's defaults trade exact erasure for stability; shrinkage alone does not.
            exact = {"constrain_cov_trace": False, "svd_tol": 1e-6, "dtype": torch.float64}
            fitters = fitters or [
                LeaceFitter(sums.shape[-1], len(counts), **exact) for _ in rows.vectors
            ]
            for fitter, vectors in zip(fitters, rows.vectors, strict=True):
                fitter.update(vectors, members.T)
    samples.check_counts(counts, sums.shape[-1])
    means, origin = sums / torch.from_numpy(counts.clip(1))[:, None], torch.zeros(sums.shape[-1])
    if method == "leace":
        erasers = [fitter.eraser for fitter in fitters]
        used = [own.proj_left.any(0) for own in erasers]
        return [
            Shift(e.proj_right[u], e.proj_left.T[u], e.bias)
            for e, u in zip(erasers, used, strict=True)
        ], means
    if method == "mean":
        bases = [_basis(own[1:] - own[0]) for own in means[:, torch.from_numpy(counts > 0)]]
    else:
        bases = [
            _nullspace(own, rows.label, rows.example, rounds, seed, samples.progress)
            for own in rows.vectors
        ]
    return [Shift(basis, basis, origin) for basis in bases], means


def _basis(rows: Tensor) -> Tensor:
    _, sizes, axes = torch.linalg.svd(rows.double(), full_matrices=False)
    return axes[sizes > 1e-5 * sizes[:1].sum()]


def _nullspace(
    vectors: Tensor,
    labels: Ints,
    example: Ints,
    rounds: int,
    seed: int,
    progress: bool | None,
    warns: bool = True,
) -> Tensor:
    """Orthonormal rows, each round's at right angles to the earlier ones."""
    distinct = np.unique(example)
    held = np.isin(example, distinct[split(len(distinct), 0.2, seed)[1]])
    majority, basis = (
        np.bincount(labels[held]).max() / held.sum(),
        vectors.new_zeros(0, vectors.shape[1]),
    )
    with progress_bar(rounds, progress, "INLP", "round") as bar:
        for _ in range(rounds):
            rest = (vectors - vectors @ basis.T @ basis).numpy()
            if len(basis) == vectors.shape[1] or not rest.std():
                return basis
            # One scale for all units, or a unit that was projected out would be blown up again.
            fitted, weights = fit_linear(rest[~held] / rest.std(), labels[~held], standardise=False)
            if (
                len(basis)
                and fitted.score(rest[held] / rest.std(), labels[held]) <= majority + 0.01
            ):
                return basis
            found = torch.from_numpy(weights).to(basis)
            basis = torch.cat([basis, _basis(found - found @ basis.T @ basis).to(basis)])
            bar.update()
    if warns:
        warn(
            f"INLP used all {rounds} rounds, so a probe may still read the labels. Raise rounds=, "
            "or use 'leace'."
        )
    return basis


def alter(
    model: Model,
    prompts: Any,
    site: Any,
    labels: Any,
    toward: Any,
    *,
    strength: float = 4.0,
    rounds: int = 8,
    seed: int = 0,
    edits: Any = (),
    memory: Any = None,
    progress: bool | None = None,
) -> Eraser:
    """An edit that puts every vector on the side of `toward` (AlterRep, Ravfogel et al. 2021).

    Along each of up to `rounds` INLP directions, a vector's distance from the midpoint of the
    two sides is multiplied by `strength` and turned towards that class.
    """
    samples = Samples(model, prompts, plain_site(site), labels, edits, memory, progress)
    check_count("rounds", rounds)
    check_choice("class", toward, samples.classes)
    rows = samples.gathered()
    wanted, vectors = rows.label == samples.classes.index(toward), rows.vectors[0]
    samples.check_counts(np.bincount(wanted), vectors.shape[1])
    basis = _nullspace(
        vectors, wanted.astype(np.int64), rows.example, rounds, seed, progress, warns=False
    )
    there, here = vectors[wanted].mean(0), vectors[~wanted].mean(0)
    basis = basis * torch.where(basis @ (there - here) < 0, -1, 1)[:, None]
    return Eraser(
        samples.site,
        Shift(basis, basis, (there + here) / 2, strength),
        samples.info(method="alterrep", toward=toward),
    )
