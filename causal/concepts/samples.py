"""A site's vectors with their labels, a batch at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal.data.fields import plain
from causal.data.lines import Array, Ints, Line
from causal.data.prompts import as_prompts
from causal.engine.budget import budget_of, chunks, require_room, sweep_limits
from causal.engine.removal import special
from causal.errors import CausalError, check_choice, warn
from causal.hooks.edits import as_edits
from causal.hooks.sites import Site, as_sites
from causal.model import Model, require_model
from causal.progress import progress_bar


@dataclass
class Rows:
    """`vectors[layer, row, unit]`, and each row's example, position, token and class."""

    vectors: Tensor
    example: Ints
    position: Ints
    token: Ints
    label: Ints


def one_site(site: Any, layers: bool = False) -> Site:
    own, *others = as_sites(site)
    if others or own.kind == "pattern" or own.without:
        raise CausalError(f"Give one site with a vector at each token, not {site!r:.100}.")
    if not layers and own.kind not in ("embed", "module") and not isinstance(own.layer, int):
        raise CausalError(
            f"{own} spans several layers, each with a space of its own. Give one layer, as an int."
        )
    return own


class Samples:
    """Without labels, every selected token is in class 0.

    Attributes:
        classes: The distinct labels, sorted.
        by_word: Whether labels are given per word. Every token of a word then has its label.
        table: For each example, each token's class, or -1.
    """

    def __init__(
        self,
        model: Model,
        prompts: Any,
        site: Site,
        labels: Any,
        edits: Any = (),
        memory: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.model, self.prompts, self.site = require_model(model), as_prompts(prompts), site
        self.edits, self.memory, self.progress = as_edits(edits), memory, progress
        self.lines = model.encoder.examples(self.prompts, read=False)
        self.points = model._network.anatomy.points(site)
        self.track = self.points[0].track
        given: list[Any] = [0] * len(self.lines) if labels is None else self._listed(labels)
        self.by_word = isinstance(given[0], list | tuple)
        flat = [label for own in given for label in own] if self.by_word else given
        if pd.isna(pd.Series(flat)).any() or any(isinstance(own, list | tuple) for own in flat):
            raise CausalError(
                "Some labels are missing, or nested unevenly. Give every example or word one label."
            )
        if any(isinstance(own, float) and not own.is_integer() for own in flat):
            raise CausalError(
                "The labels are measurements, and each would be a class. Bin them first."
            )
        if len({isinstance(own, str) for own in flat}) > 1:
            raise CausalError("The labels mix text and numbers. Make them all one or the other.")
        self.classes = pd.Series(flat).drop_duplicates().sort_values().tolist()
        if labels is not None and len(self.classes) < 2:
            raise CausalError(
                f"Every label is {self.classes[0]!r}, so there is no concept to find. Add another "
                "class."
            )
        numbers = {label: number for number, label in enumerate(self.classes)}
        self.table = [
            self._classes(line, own, numbers) for line, own in zip(self.lines, given, strict=True)
        ]

    def _listed(self, labels: Any) -> list[Any]:
        if isinstance(labels, str):
            check_choice("data column", labels, self.prompts.data)
            labels = self.prompts.data[labels]
        if isinstance(labels, Mapping | Set):
            raise CausalError("Give the labels as a list, in the order of the examples.")
        given = list(plain(labels))
        if len(given) != len(self.lines):
            raise CausalError(
                f"There are {len(given)} labels for {len(self.lines)} examples. Give one, or one "
                "list, for each."
            )
        return given

    def _classes(self, line: Line, labels: Any, numbers: dict[Any, int]) -> Ints:
        track, text = line.tracks[self.track], self.prompts._typed(line.example)
        if not self.by_word:
            return np.full(track.prompt, numbers[labels], np.int32)
        if track is not line.tracks[0]:
            raise CausalError(
                "Words belong to the prompt. Use a site of the encoder, or label whole examples."
            )
        words = (
            [m.span() for m in re.finditer(r"\S+", text)]
            if isinstance(text, str)
            else [(i, i + 1) for i in range(len(text))]
        )
        if len(words) != len(labels):
            raise CausalError(
                f"Example {line.example} has {len(words)} words and {len(labels)} labels. Words "
                "are "
                "what text.split() gives, so put spaces around punctuation that has a label."
            )
        offsets = self.model.encoder.tokenise(self.prompts, line.example).offsets
        if offsets is None:
            raise CausalError(
                "Labels per word need character offsets, which only a fast tokenizer gives."
            )
        found, (starts, stops) = np.full(track.prompt, -1, np.int32), np.array(offsets).T
        for (start, stop), label in zip(words, labels, strict=True):
            found[(starts < stop) & (stops > start)] = numbers[label]
        return np.where(special(self.model, track) & (starts == stops), -1, found)

    def batches(self, examples: Sequence[int] | None = None) -> Iterator[Rows]:
        network, sources = self.model._network, self.model._sources()
        lines = self.lines if examples is None else [self.lines[example] for example in examples]
        with network.borrowed():
            whole = sources.open(self.lines, len(self.lines))
            whole.bind(self.edits)
            if self.site.position is not None:
                whole.scope.region(self.site, self.points[0])
            tokens = sweep_limits(
                network, lines, self.points, budget_of(self.memory, network.device)
            ).tokens
            groups = chunks(lines, tokens, network.may_pad)
        with progress_bar(len(lines), self.progress, unit="example") as bar:
            for own in groups:
                with network.borrowed(), torch.no_grad():
                    run = sources.open(own, len(self.lines), lenient=True)
                    actions, recorders = run.bind(self.edits), run.scope.recorders(self.site)
                    run.prefetch()
                    run.execute([*actions, *recorders])
                row, slot = np.nonzero(recorders[0].filled)
                position, example = (
                    recorders[0].region.positions.table[row, slot],
                    run.scope.examples[row],
                )
                label = np.array(
                    [self.table[e][p] for e, p in zip(example, position, strict=True)], np.int64
                )
                token = np.array(
                    [own[r].tracks[self.track].ids[p] for r, p in zip(row, position, strict=True)],
                    np.int64,
                )
                kept = label >= 0
                vectors = torch.stack(
                    [r.values[row[kept], slot[kept]].flatten(1).cpu() for r in recorders]
                )
                yield Rows(
                    vectors.to(torch.promote_types(vectors.dtype, torch.float32)),
                    example[kept],
                    position[kept],
                    token[kept],
                    label[kept],
                )
                bar.update(len(own))

    def gathered(self, examples: Sequence[int] | None = None) -> Rows:
        """All rows at once, for methods that cannot stream."""
        parts: list[Rows] = []
        for rows in self.batches(examples):
            parts.append(rows)
            if len(parts) == 1:
                numbers = rows.vectors.numel() * len(self.lines) // max(1, len(set(rows.example)))
                require_room(
                    numbers // 2, "these activations", "Use fewer layers or examples at a time."
                )
        columns = (
            np.concatenate([getattr(p, name) for p in parts])
            for name in ("example", "position", "token", "label")
        )
        return Rows(torch.cat([part.vectors for part in parts], 1), *columns)

    def check_counts(self, counts: Array, width: int) -> None:
        """`counts` is the number of vectors in each class."""
        if (counts > 0).sum() < 2:
            raise CausalError(
                "The tokens that are fitted on all have one label. Add examples, or widen the site."
            )
        if counts.sum() <= width:
            warn(
                f"There are {int(counts.sum())} vectors for {width} dimensions, so any labels at "
                "all "
                "can be fitted. Trust only held-out results, or add examples."
            )

    def info(self, **more: Any) -> dict[str, Any]:
        own = {
            "site": repr(self.site),
            "classes": self.classes,
            "examples": len(self.lines),
            "edits": list(map(repr, self.edits)),
        }
        return self.model._describe(self.prompts, self.lines) | own | more
