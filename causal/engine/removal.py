"""Runs prompts with some of their tokens removed. No input is run twice."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from causal.data.lines import Array, Ints, Line, Reads, Track, batches, teacher_forced
from causal.data.prompts import as_prompts
from causal.engine.budget import budget_of, sweep_limits
from causal.engine.check import choose, prepared
from causal.engine.jobs import Job, Listed
from causal.engine.passes import Batch, Passes, fetched
from causal.errors import CausalError, check_choice, check_count
from causal.hooks.edits import Zero
from causal.hooks.hiding import blanked, hiding, require_masking
from causal.hooks.sites import Site
from causal.metrics import Metric, Scorer
from causal.model import Model
from causal.progress import progress_bar

WAYS = ("mask", "delete", "token", "background", "infill")
# An example, its prompt's tokens, and the positions that are masked.
Input = tuple[int, tuple[int, ...], tuple[int, ...]]
Request = tuple[int, Array]
_NAMES = ("logit", "logprob", "prob", "logit_diff", "prob_diff", "foil_odds", "prob_share")


def stand_in(model: Model, token: str | int | None = None) -> int:
    """The id of `token`; by default the mask, unknown, end or padding token."""
    if token is not None:
        ids = model.encoder.piece(token if isinstance(token, str) else (token,))
        if len(ids) != 1:
            raise CausalError(f"token={token!r} is {len(ids)} tokens. Give one.")
        return ids[0]
    names = ("mask", "unk", "eos", "pad") if model.tokenizer is not None else ("pad",)
    owner = model.hf.config if model.tokenizer is None else model.tokenizer
    found = (getattr(owner, f"{name}_token_id", None) for name in names)
    return next((own for own in found if isinstance(own, int)), 0)


def special(model: Model, track: Track) -> Array:
    """Which tokens of the prompt are the tokenizer's own. They are never removed."""
    tokenizer = model.tokenizer
    ids = set() if tokenizer is None else set(tokenizer.all_special_ids)
    if tokenizer is not None and tokenizer.unk_token_id not in (
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
    ):
        ids.discard(tokenizer.unk_token_id)
    return np.array([token in ids for token in track.ids[: track.prompt]])


@dataclass
class Removal:
    """A way of taking tokens out of a prompt."""

    model: Model
    way: str = "mask"
    token: str | int | None = None
    over: Any = None
    filler: Model | None = None
    draws: int = 8
    seed: int = 0
    _pool: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_choice("removal", self.way, WAYS)
        check_count("draws", self.draws)
        self._token = stand_in(self.model, self.token)
        needs = {"over": "background", "filler": "infill", "token": "token"}
        for name, way in needs.items():
            if getattr(self, name) is not None and self.way != way:
                raise CausalError(f"{name}= has no use here. Pass removal={way!r} with it.")
        edits = (edit for frame in self.model._network.loan.frames for edit in frame)
        placed = any(s.position is not None or s.key is not None for e in edits for s in e.sites)
        if self.way == "delete" and placed:
            raise CausalError(
                "Deleting tokens would move those that model.edit names. Use removal='token'."
            )
        if self.way == "background":
            if self.over is None:
                raise CausalError(
                    "removal='background' draws tokens from other prompts. Pass over=."
                )
            for line in self.model.encoder.examples(as_prompts(self.over), read=False):
                self._pool += np.array(line.tracks[0].ids)[
                    ~special(self.model, line.tracks[0])
                ].tolist()
        fills = isinstance(self.filler, Model) and self.filler.encoder.task == "masked"
        if self.way == "infill" and not fills:
            raise CausalError(
                "removal='infill' needs a masked language model. Pass filler=causal.load(...)."
            )

    def inputs(self, line: Line, keep: Array) -> list[Input]:
        """The inputs whose mean stands for the prompt with only the tokens `keep`."""
        ids, gone = np.array(line.tracks[0].ids), np.flatnonzero(~keep)
        if self.way == "mask" or not len(gone):
            return [(line.example, line.tracks[0].ids, tuple(gone.tolist()))]
        if self.way == "delete":
            return [(line.example, tuple(ids[keep].tolist()) or (self._token,), ())]
        generator = np.random.default_rng([self.seed, zlib.crc32(ids.tobytes() + keep.tobytes())])
        if self.way == "token":
            fills = np.full((1, len(gone)), self._token)
        elif self.way == "background":
            fills = generator.choice(self._pool, (self.draws, len(gone)))
        else:
            fills = self._infilled(line, gone, generator)
        rows = np.tile(ids, (len(fills), 1))
        rows[:, gone] = fills
        return [(line.example, tuple(row), ()) for row in rows.tolist()]

    def _infilled(self, line: Line, gone: Ints, generator: np.random.Generator) -> Ints:
        """Draws from the filler's likeliest words, among those that are one token of our model."""
        filler, ours, track = self.filler, self.model.encoder, line.tracks[0]
        assert filler is not None
        if filler.tokenizer.name_or_path == ours.tokenizer.name_or_path:
            masked = tuple(
                filler.tokenizer.mask_token_id if i in gone else t for i, t in enumerate(track.ids)
            )
            asked, spaces = replace(track, ids=masked, readout=tuple(gone.tolist())), None
        else:
            words = [
                "" if own else word
                for word, own in zip(ours.show(track.ids), special(self.model, track), strict=True)
            ]
            spaces = [" " * words[i].startswith(" ") for i in gone]
            words = [
                " " + filler.tokenizer.mask_token if i in gone else word
                for i, word in enumerate(words)
            ]
            asked = filler.encoder.examples(as_prompts("".join(words).strip()))[0].tracks[0]
        lines = [Line(0, (asked,), answer=(0,) * len(gone))]
        with filler._network.borrowed(), torch.no_grad():
            logits = filler._network.run(lines, (), Reads(lines))
        assert logits is not None
        columns = []
        for place, (chances, tokens) in enumerate(
            zip(*logits.float().softmax(-1).topk(50), strict=True)
        ):
            options = [(token,) for token in tokens.tolist()]
            if spaces is not None:
                options = [
                    ours.piece(spaces[place] + word.strip())
                    for word in filler.encoder.show(tokens.tolist(), alone=True)
                ]
            weights = fetched(chances) * [len(option) == 1 for option in options]
            ids = [option[0] if len(option) == 1 else self._token for option in options]
            columns.append(
                generator.choice(ids, self.draws, p=(weights + 1e-30) / (weights + 1e-30).sum())
            )
        return np.stack(columns, axis=1)


class Reruns:
    """Metrics of perturbed prompts. Use it while the model is borrowed.

    Attributes:
        asked: The distinct inputs wanted since it was last cleared, run anew or not.
    """

    def __init__(self, runs: Passes, examples: Sequence[Line], memory: Any) -> None:
        self.runs, self.examples, self.network = runs, examples, runs.network
        self.limits = sweep_limits(
            self.network, runs.lines, (), budget_of(memory, self.network.device)
        )
        self.known: dict[Input, dict[str, float]] = {}
        self.asked: set[Input] = set()

    def values(
        self,
        removal: Removal,
        requests: Sequence[Request],
        name: str,
        progress: bool | None = False,
    ) -> Array:
        """A metric by name; `"custom"` is the call's function and `"wins"` whether the answer
        leads.
        """
        inputs = [removal.inputs(self.examples[example], keep) for example, keep in requests]
        wanted = dict.fromkeys(one for own in inputs for one in own)
        self.asked.update(wanted)
        if fresh := [one for one in wanted if one not in self.known]:
            self._run(fresh, progress)
        return np.array([np.mean([self.known[one][name] for one in own]) for own in inputs])

    @torch.no_grad()
    def _run(self, inputs: list[Input], progress: bool | None) -> None:
        runs, network = self.runs, self.network
        groups = [teacher_forced([self._line(*one)], network.encoder.generates) for one in inputs]
        sizes = [max(line.lengths for line in own) for own in groups]
        trial = Job(
            runs.prompts,
            Listed([[Zero(Site("resid_pre", 0, stack=network.anatomy.stacks[0].name))]]),
        )
        strategy = choose(network, trial, runs.metric, runs.lines, "auto")
        if any(hidden for *_, hidden in inputs):
            require_masking(network)
        reorder = self.limits.reorder and sum(map(sum, sizes)) > 5000
        with prepared(network, strategy, reorder), progress_bar(len(inputs), progress) as bar:
            for chosen in batches(
                sizes, self.limits.rows, network.may_pad, [len(own) for own in groups]
            ):
                lines = [line for index in chosen for line in groups[index]]
                batch = Batch(runs.sources, lines, len(runs.prompts), Metric("logprob", None, {}))
                hidden = np.zeros((len(chosen), max(line.lengths[0] for line in lines)), bool)
                for marks, index in zip(hidden, chosen, strict=True):
                    marks[list(inputs[index][2])] = True
                hides = hiding(network, hidden[batch.example], batch.scorer.reads)
                found = self._metrics(batch, batch.logits(hides))
                for row, index in enumerate(chosen):
                    self.known[inputs[index]] = {
                        name: column[row] for name, column in found.items()
                    }
                bar.update(len(chosen))

    def _metrics(self, batch: Batch, logits: torch.Tensor) -> dict[str, Array]:
        reads, contrasts = batch.scorer.reads, self.runs.prompts.foil is not None
        names = _NAMES if contrasts else _NAMES[:3]
        found = {
            name: fetched(Scorer(Metric(name, None, {}), batch.lines)(logits)) for name in names
        }
        missed = (fetched(logits.argmax(-1)) != reads.answer) & (reads.answer >= 0)
        found["wins"] = (
            found["logit_diff"] > 0 if contrasts else np.bincount(reads.example, missed) == 0
        )
        if self.runs.metric.function is not None:
            firsts = torch.from_numpy(np.unique(reads.line, return_index=True)[1])
            found["custom"] = fetched(Scorer(self.runs.metric, batch.lines)(logits[firsts]))
        return found

    def _line(self, example: int, ids: tuple[int, ...], hidden: tuple[int, ...]) -> Line:
        line, encoder = self.examples[example], self.network.encoder
        track = replace(line.tracks[0], ids=ids)
        if len(ids) != track.prompt:
            segments = encoder.segments(ids) if track.segments else ()
            track = Track(ids, len(ids), encoder.readout(ids, read=True), segments=segments)
        return replace(line, tracks=(blanked(track, hidden, encoder.blank), *line.tracks[1:]))
