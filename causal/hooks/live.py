"""Applies the edits of `with model.edit(...)` to the user's own forward and `generate` calls."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from causal.data.lines import Ints, Line, Track
from causal.errors import CausalError, warn
from causal.hooks import deferred
from causal.hooks.actions import Program
from causal.hooks.anatomy import Point
from causal.hooks.attention import route
from causal.hooks.changes import Changes
from causal.hooks.edits import Edit, Patch
from causal.hooks.loan import EditBlock, Frames, Loan, uncompiled
from causal.hooks.network import Network
from causal.hooks.plumbing import first_tensor
from causal.hooks.regions import Rows
from causal.hooks.scope import Scope
from causal.hooks.sources import Run, Sources
from causal.hooks.taps import Wires
from causal.interrupts import guarded


@dataclass
class _Prompts:
    """The prompts of a call or a generation. `pads[track][example]` is its left padding."""

    lines: list[Line]
    pads: list[Ints]
    generating: bool = False
    first: Run | None = None
    fired: set[int] = field(default_factory=set)
    # While generating, the columns that have been run.
    run: int = 0


@guarded
def editing(network: Network, edits: tuple[Edit, ...]) -> Iterator[Live]:
    """Blocks may be left in any order, and from any thread."""
    loan, block = network.loan, EditBlock(edits, network)
    with Changes(tracked=False) as changes:
        changes.on_close(partial(_leave, loan, block))
        with network.borrowed():
            for site in (site for edit in edits for site in edit.sites):
                network.anatomy.points(site)
            loan.blocks = [*loan.blocks, block]
        _attach_innermost(loan, block.thread)
        yield block.live


def _leave(loan: Loan, block: EditBlock) -> None:
    with Changes() as turn:
        loan.take_turn(turn)
        loan.blocks = [other for other in loan.blocks if other is not block]
        if block.live is not None:
            block.live.detach()
        _attach_innermost(loan, block.thread)


def _attach_innermost(loan: Loan, thread: threading.Thread) -> None:
    """A thread's innermost block applies the edits of all its blocks."""
    with Changes() as turn:
        loan.take_turn(turn)
        blocks = loan.blocks_of(thread)
        for block in blocks:
            if block.live is not None:
                block.live.detach()
        if blocks:
            top, frames = blocks[-1], tuple(block.edits for block in blocks)
            if top.live is None or top.live.frames != frames:
                top.live = Live(top.network, frames)
            top.live.attach(thread)


class Live:
    """Works out whose tokens each of the user's forward passes holds, and edits them."""

    def __init__(self, network: Network, frames: Frames) -> None:
        self.network, self.frames = network, frames
        self.edits = [edit for frame in self.frames for edit in frame]
        self.sites = [site for edit in self.edits for site in edit.sites]
        self.points = {point for site in self.sites for point in network.anatomy.points(site)}
        self.wires = Wires(network.anatomy, Program(), self._layout)
        self.prompts: _Prompts | None = None
        # What `model.generate` knows beyond the ids: spans and templates.
        self.known: Sequence[Line] | None = None
        self.n_examples = 0
        # For each cache that was filled here, whose it is and how many columns it holds.
        self._caches = WeakIdKeyDictionary()
        self._columns: dict[int, tuple[int, int, int]] = {}
        self._hooks = Changes()
        self._continuing = False

    def detach(self) -> None:
        self._hooks.close()

    def attach(self, thread: threading.Thread) -> None:
        """Our own runs apply the frames themselves, with what they know of each line."""
        hf, loan = self.network.hf, self.network.loan
        self._hooks = changes = Changes(thread, when=loan.outside_own_runs)
        uncompiled(changes)
        self.wires.program.points = set(self.points)
        if any(self.network.anatomy.taps[point].side == "attention" for point in self.points):
            route(changes, list(hf.modules()))
        self.wires.attach(changes)
        for track, stack in enumerate(self.network.anatomy.stacks):
            changes.before(stack.owner, partial(self._before, track), first=True)
            changes.before(stack.owner, self._elsewhere, others=True)
            changes.after(stack.owner, partial(self._after, track))
        if hasattr(hf, "generate"):
            changes.override(hf, partial(self._generate, hf.generate), "generate")

    def _elsewhere(self, *_: Any) -> None:
        if self.network.loan.outside_own_runs():
            self.network.loan.warn_if_left_out()

    def _generate(self, generate: Any, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        if not isinstance(ids, Tensor):
            raise CausalError(
                "Inside model.edit, generate needs input_ids to count positions from."
            )
        mask = kwargs.get("attention_mask")
        pad = kwargs.get("pad_token_id", self.network.hf.generation_config.pad_token_id)
        if mask is None and pad is not None and len(ids) > 1 and bool((ids == pad).any()):
            raise CausalError("The batch may be padded. Pass attention_mask= to generate.")
        tracks = [self._tracks(ids, mask)]
        if self.network.encoder.task == "seq2seq":
            start = kwargs.get("decoder_input_ids")
            start = (
                ids.new_tensor([self.network.encoder.decoder_start] * len(ids))
                if start is None
                else start
            )
            tracks.append(self._tracks(start, kwargs.get("decoder_attention_mask")))
        prompts = self._begin(tracks, generating=True)
        try:
            output = generate(*args, **kwargs)
        finally:
            self.prompts = None
            deferred.settle()
        if prompts.first is not None:
            writes = prompts.first.ambient
            edited = {id(writes[index].edit) for index in prompts.fired}
            for edit in self.edits:
                if id(edit) not in edited:
                    warn(f"{edit} changed nothing: generation ended before its position was run.")
        return output

    def _tracks(self, ids: Tensor, mask: Tensor | None) -> tuple[list[Track], Ints]:
        """`ids` may be embeddings, whose tokens are then unknown."""
        if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 2):
            raise CausalError("Inside model.edit, pass a 2-D attention_mask, so padding is known.")
        tokens = ids.cpu().numpy() if ids.ndim == 2 else np.zeros(ids.shape[:2], dtype=np.int64)
        real = np.ones(tokens.shape, bool) if mask is None else mask.cpu().numpy().astype(bool)
        tokens = np.pad(tokens, ((0, 0), (real.shape[1] - tokens.shape[1], 0)))
        pads, stops = real.argmax(1), real.shape[1] - real[:, ::-1].argmax(1)
        rows = [tuple(row[a:b].tolist()) for row, a, b in zip(tokens, pads, stops, strict=True)]
        encoder = self.network.encoder
        if encoder.task == "seq2seq":
            return [Track(row, len(row), (len(row) - 1,)) for row in rows], pads
        return [Track(row, len(row), encoder.readout(row, read=False)) for row in rows], pads

    def _begin(self, tracks: list[tuple[list[Track], Ints]], generating: bool = False) -> _Prompts:
        seen: Counter[tuple[int, ...]] = Counter()
        lines = []
        for example, own in enumerate(zip(*(found for found, _ in tracks), strict=True)):
            lines.append(Line(example, own, repeat=seen[own[0].ids]))
            seen[own[0].ids] += 1
        self.prompts = _Prompts(list(self.known or lines), [p for _, p in tracks], generating)
        return self.prompts

    def _before(self, track: int, owner: Any, args: Any, kwargs: Any) -> None:
        given = inspect.signature(owner.forward).bind_partial(*args, **kwargs).arguments
        ids = given["input_ids"] if given.get("input_ids") is not None else given["inputs_embeds"]
        if given.get("input_ids") is None and any(point.kind == "embed" for point in self.points):
            raise CausalError("inputs_embeds skips the embedding, so its edit would do nothing.")
        trains = owner.training and torch.is_grad_enabled()
        if trains and self.network.hf.is_activation_checkpointing:
            raise CausalError(
                "Activation checkpointing reruns layers later, when their edits may have changed. "
                "Call activation_checkpointing_disable() or eval() on the model."
            )
        cache = _cache_in(given)
        past = self._past(track, cache, ids.shape[1])
        if self.prompts is None or not self.prompts.generating:
            self._follow(track, ids, given.get("attention_mask"), cache if past else None)
        assert self.prompts is not None
        if track == len(self.network.anatomy.stacks) - 1:
            self.prompts.run = past + ids.shape[1]
        self._columns[track] = (len(ids), past, ids.shape[1])
        self._bind(track, past + ids.shape[1])

    def _past(self, track: int, cache: Any, width: int) -> int:
        """The columns before this call's. Recurrent states do not count theirs, so we do."""
        with suppress(AttributeError, ValueError):
            if length := int(cache.get_seq_length()):
                return length
        if self.prompts is not None and self.prompts.generating:
            # Without a cache, each step is longer than all that was run before it.
            decodes = track == len(self.network.anatomy.stacks) - 1
            return self.prompts.run if decodes and width <= self.prompts.run else 0
        if not _is_filled(cache):
            return 0
        return int(self._caches[cache][1]) if cache in self._caches else 1

    def _follow(self, track: int, ids: Tensor, mask: Any, cache: Any) -> None:
        """A forward call outside `generate`: new prompts, or those that filled its cache."""
        if cache is not None:
            if cache not in self._caches:
                raise CausalError(
                    "This cache was filled outside the model.edit block, so its prompts are "
                    "unknown and unedited. Run the prompt inside the block."
                )
            self.prompts = self._caches[cache][0]
            self._continuing = True
            return
        self._continuing = False
        found = self._tracks(ids, mask)
        if len(self.network.anatomy.stacks) == 1:
            self._begin([found])
        elif track == 0:
            start = self.network.encoder.decoder_start
            self._begin([found, ([Track(start, len(start))] * len(ids), np.zeros(len(ids), int))])
        elif self.prompts is None or len(self.prompts.lines) != len(ids):
            raise CausalError("Run the encoder inside the same model.edit block as the decoder.")
        else:
            self._begin(
                [([line.tracks[0] for line in self.prompts.lines], self.prompts.pads[0]), found]
            )

    def _after(self, track: int, owner: Any, args: Any, output: Any) -> None:
        assert self.prompts is not None
        encodes = track < len(self.network.anatomy.stacks) - 1
        points = self.wires.program.points
        self.wires.require_visits(p for p in points if (p.stack == "encoder") == encodes)
        if (stream := first_tensor(output)) is not None:
            self.network.watch_for_nan(stream)
        if not self.prompts.generating:
            deferred.settle()
        self.prompts.fired |= {i for i, action in enumerate(self._actions) if action.fired}
        if isinstance(output, dict) and (cache := _cache_in(output)) is not None:
            self._caches[cache] = (self.prompts, self.prompts.run)

    def _bind(self, track: int, columns: int) -> None:
        prompts, anatomy = self.prompts, self.network.anatomy
        assert prompts is not None
        lines, last = prompts.lines, track == len(anatomy.stacks) - 1
        n = self.n_examples or len(lines)
        if prompts.first is None:
            self._check(prompts, last)
            prompts.first = Sources(self.network, self.frames).open(lines, n, lenient=True)
            self._prepare(prompts.first)
        if last and (prompts.generating or self._continuing):
            lengths = (columns - prompts.pads[-1]).tolist()
            lines = [
                line.continued((0,) * (length - line.tracks[-1].prompt))
                for line, length in zip(lines, lengths, strict=True)
            ]
        run = Run(prompts.first.donors.sources, Scope(anatomy, lines, True), n, prompts.first)
        self._lengths = [np.array([line.lengths[t] for line in lines]) for t in (0, -1)]
        self._actions = run.ambient
        self.wires.program = Program(run.ambient)

    def _check(self, prompts: _Prompts, last: bool) -> None:
        """Positions within the prompt must exist now; later ones may still come."""
        scope = Scope(self.network.anatomy, prompts.lines)
        for edit in self.edits:
            for site in edit.sites:
                point = self.network.anatomy.points(site)[0]
                if isinstance(edit, Patch) and site.position == "generated":
                    raise CausalError(f"{edit}: a source has no generated tokens. Use Set or Mean.")
                for selector, track in ((site.position, point.track), (site.key, point.key_track)):
                    open_ended = track == -1 and (prompts.generating or not last)
                    for item in selector if isinstance(selector, tuple) else (selector,):
                        ahead = isinstance(item, int) and item >= 0 and open_ended
                        if item != "generated" and not ahead and (last or track == 0):
                            scope.positions(item, track)

    def _prepare(self, run: Run) -> None:
        """Source runs need the model, so they happen before its forward pass gets going."""
        if any(hasattr(edit, name) for edit in self.edits for name in ("source", "over")):
            with self.network.borrowed():
                run.prefetch()

    def _layout(self, point: Point, count: int) -> Rows:
        assert self.prompts is not None
        track = point.track % len(self.prompts.pads)
        # Beams and samples repeat each prompt; cross-attention has the decoder's batch.
        active = track if point.stack != "cross" else len(self.prompts.pads) - 1
        batch, past, width = self._columns[active]
        line = np.arange(batch) // (batch // len(self.prompts.lines))
        steps, first = count // batch, past
        if point.kind in ("k", "v"):
            # A sliding cache holds the latest keys; a static one has room to spare.
            first = 0 if point.stack == "cross" else max(past + width - steps, 0)
        offset = self.prompts.pads[track][line] - first
        position = np.arange(steps) - offset[:, None]
        real = (position >= 0) & (position < self._lengths[point.track][line, None])
        return Rows(
            line.repeat(steps), np.where(real, position, -1).ravel(), None, offset.repeat(steps)
        )


def _cache_in(values: dict[str, Any]) -> Any:
    """A list of tensors is known by its first."""
    from transformers.generation.utils import ALL_CACHE_NAMES

    cache = next((own for name in ALL_CACHE_NAMES if (own := values.get(name)) is not None), None)
    return first_tensor(cache) if isinstance(cache, list | tuple) else cache


def _is_filled(cache: Any) -> bool:
    """For a cache that reports no length."""
    if not hasattr(cache, "has_previous_state"):
        return cache is not None and not hasattr(cache, "get_seq_length")
    with suppress(ValueError):
        return bool(cache.has_previous_state())
    return False
