"""The methods under audit, whether ours, the user's functions, or scores made earlier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from causal.attribution.methods import METHODS, run_method
from causal.data.fields import plain
from causal.data.lines import Array
from causal.errors import CausalError, check_choice
from causal.masking import DiffMask
from causal.results.attribution import Attribution
from causal.subjects import Subject


@dataclass
class Entrant:
    """`source` is one of our methods with its options, a function, scores, or `None` for chance."""

    name: str
    source: Any

    @property
    def method(self) -> str | None:
        if isinstance(self.source, Attribution):
            return str(self.source.info["method"])
        return self.source[0] if _named(self.source) else None

    @property
    def reruns(self) -> bool:
        """Whether it can explain another model."""
        return self.source is None or _named(self.source) or callable(self.source)

    def scores(self, subject: Subject, seed: int) -> list[Array]:
        """For each example, the scores of its ordinary tokens."""
        subject.extras, subject.cost = {}, 0 if self.source is None else np.nan
        if self.source is None:
            ids = (line.tracks[0].ids for line in subject.examples)
            rows: Any = [
                np.random.default_rng([seed, i, *own]).normal(size=len(own))
                for i, own in enumerate(ids)
            ]
        elif _named(self.source):
            method, options = self.source
            rows = run_method(subject, method, {"seed": seed} | options)
        else:
            rows = (
                self.source(subject.model, subject.prompts)
                if callable(self.source)
                else self.source
            )
        return [
            row[~special]
            for row, special in zip(self._checked(rows, subject), subject.special, strict=True)
        ]

    def _checked(self, rows: Any, subject: Subject) -> list[Array]:
        if isinstance(rows, Attribution):
            ours = subject.dataset()
            if not np.array_equal(rows.tokens, ours["tokens"]):
                raise CausalError(
                    f"{self.name!r} scores other tokens than these prompts have. Give raw scores "
                    "of the same prompts."
                )
            if not rows.info.get("untargeted") and not np.array_equal(
                rows.dataset["target"], ours["target"]
            ):
                raise CausalError(
                    f"{self.name!r} explains other answers than the model's own predictions, which "
                    "the audit tests. Make it without answers, or pass the method itself."
                )
            subject.extras = {
                n: rows.dataset[n].to_numpy() for n in ("completeness_error",) if n in rows.dataset
            }
            rows = rows.scores
        rows = [
            np.array(plain(row), float)
            for row in plain(rows.to_numpy() if hasattr(rows, "dims") else rows)
        ]
        if len(rows) != len(subject.lengths):
            raise CausalError(
                f"{self.name!r} gave {len(rows)} rows for {len(subject.lengths)} examples. Give "
                "one each."
            )
        for example, (row, length) in enumerate(zip(rows, subject.lengths, strict=True)):
            if (
                row.ndim != 1
                or len(row) < length
                or not np.isfinite(row[:length]).all()
                or np.nan_to_num(row[length:]).any()
            ):
                raise CausalError(
                    f"{self.name!r}, example {example}: give a finite score for each of the "
                    f"{length} "
                    "tokens that model.tokens shows, special ones too, padded with 0 or NaN."
                )
        return [row[:length] for row, length in zip(rows, subject.lengths, strict=True)]


def _named(source: Any) -> TypeGuard[tuple[str, dict[str, Any]]]:
    return (
        isinstance(source, tuple)
        and len(source) == 2
        and [type(own) for own in source] == [str, dict]
    )


def entrants(methods: Any, prompts: Any) -> list[Entrant]:
    if not isinstance(methods, Mapping):
        listed = (
            list(methods)
            if isinstance(methods, list | tuple) and not _named(methods)
            else [methods]
        )
        names = [_name(method) for method in listed]
        methods = {
            n if names.count(n) == 1 else f"{n} #{i}": m
            for i, (n, m) in enumerate(zip(names, listed, strict=True))
        }
    found = []
    for name, source in methods.items():
        if isinstance(source, str) and source == "random":
            continue
        source = (source, {}) if isinstance(source, str) else source
        source = source.explain(prompts) if isinstance(source, DiffMask) else source
        if _named(source):
            check_choice("method", source[0], METHODS)
        if name == "random":
            raise CausalError(
                "The name 'random' belongs to the row that every audit has. Choose another."
            )
        found.append(Entrant(str(name), source))
    return [*found, Entrant("random", None)]


def _name(method: Any) -> str:
    if isinstance(method, DiffMask):
        return "DiffMask"
    if isinstance(method, Attribution):
        return str(method.info["method"])
    return (
        method
        if isinstance(method, str)
        else method[0]
        if _named(method)
        else getattr(method, "__name__", "scores")
    )
