"""A Hugging Face model on loan: whole forward passes, and the readout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.encoding import Encoder
from causal.data.lines import Ints, Line, Reads, batches
from causal.errors import CausalError, is_out_of_memory
from causal.hooks import deferred, plumbing
from causal.hooks.actions import Action, Program
from causal.hooks.anatomy import Anatomy, Layer, Point
from causal.hooks.attention import route
from causal.hooks.behaviour import (
    Behaviour,
    compare_at,
    compare_backends,
    compare_shortcuts,
    probe_line,
)
from causal.hooks.changes import Changes, has_user_hooks
from causal.hooks.confirmation import confirm_sites
from causal.hooks.loan import loan_of
from causal.hooks.plumbing import Stop, to_device
from causal.hooks.regions import Rows
from causal.hooks.taps import Wires
from causal.hooks.traits import (
    PROBE_LENGTH,
    call_model,
    make_encoder,
    probe_inputs,
    refuse_nan_weights,
    structure,
)
from causal.hooks.wiring import discover
from causal.interrupts import guarded


class Network:
    """Attributes:
    user_hooks: Whether the user's own torch hooks were on the model when it was borrowed.
        They may index positions, so they must see whole, unpadded sequences.
    batch_tokens: How many tokens a whole forward pass takes at a time.
    verified: What the self-checks have found, which holds until the model or its weights change.
    padding: The token under the mask, if not the model's own.
    """

    def __init__(self, hf: Any, tokenizer: Any, guard: Callable[[], None] | None = None) -> None:
        self.hf, self.guard, self.loan = hf, guard, loan_of(hf)
        self.encoder = make_encoder(hf, tokenizer)
        self.user_hooks, self.batch_tokens = False, 2048
        self.padding: int | None = None
        self.verified: dict[Any, Any] = {}
        self.anatomy, self.behaviour = Anatomy(type(hf).__name__), Behaviour()
        self._structure: list[Any] = []
        self._writes = 0
        self._in_use = self._weights_scanned = False
        with self.borrowed():
            pass

    @property
    def may_pad(self) -> bool:
        return self.behaviour.pads and not self.user_hooks

    @property
    def narrows(self) -> bool:
        return self.behaviour.narrows and not self.user_hooks

    @property
    def device(self) -> torch.device:
        """Where inputs go. An offloaded model moves them itself."""
        device: torch.device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    def current_encoder(self) -> Encoder:
        """The vocabulary, labels and start tokens may have changed since the last call."""
        if not self._in_use:
            encoder = make_encoder(self.hf, self.encoder.tokenizer)
            encoder.causal = self.anatomy.causal
            self.encoder = self.encoder if encoder == self.encoder else encoder
        return self.encoder

    @guarded
    def borrowed(self) -> Iterator[None]:
        """Everything that runs the model does so inside this."""
        modules = list(self.hf.modules())
        with self.loan.held(modules), Changes() as changes:
            changes.set(self.loan, "in_own_run", True)
            if not self._in_use:
                changes.on_close(deferred.discard)
                self._prepare(changes, modules)
            try:
                yield
            except Exception:
                # A NaN weight or an empty row of attention may be what caused the error.
                deferred.settle()
                raise
            deferred.settle()

    def _prepare(self, changes: Changes, modules: list[nn.Module]) -> None:
        if self.guard is not None:
            self.guard()
        self.current_encoder()
        changes.set(self, "_in_use", True)
        self._weights_scanned = False
        if structure(self.hf, modules) != self._structure:
            self._structure = []
            with self.unhooked():
                self._examine()
            modules = list(self.hf.modules())
            self._structure = structure(self.hf, modules)
        writes = sum(p._version for m in modules for p in m._parameters.values() if p is not None)
        if writes != self._writes:
            # A branch that was all zeros may have hidden a fault from the self-checks.
            self._writes, self.verified, self.behaviour.batch_rows = writes, {}, {}
        self.user_hooks = has_user_hooks(modules)
        if self.behaviour.routes:
            route(changes, modules)

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """For probes of the model itself, which the user's hooks should neither see nor sway."""
        with Changes() as changes, torch.no_grad():
            changes.without_user_hooks(self.hf.modules())
            changes.set(self, "user_hooks", False)
            yield

    def _examine(self) -> None:
        name = type(self.hf).__name__
        self.anatomy, self.behaviour, self.verified = Anatomy(name), Behaviour(), {}
        try:
            self._probe()
        except Exception as error:
            if isinstance(error, CausalError) or is_out_of_memory(error):
                raise
            raise CausalError(
                f"{name} does not run on a few token ids alone ({type(error).__name__}: {error}). "
                "Make model(input_ids) work at any length first, or use causal.hooks.HookManager."
            ) from error

    def _probe(self) -> None:
        hf, name = self.hf, type(self.hf).__name__
        comparison = compare_backends(self)
        deferred.settle()
        if not self.behaviour.slack:
            raise CausalError(f"{name}'s logits are not finite. Load it in bfloat16 or float32.")
        with Changes() as changes:
            if self.behaviour.routes:
                route(changes, list(hf.modules()))
            self.anatomy = discover(hf, probe_inputs(hf, self.encoder, self.device))
            confirm_sites(self, probe_line(self, PROBE_LENGTH))
            compare_shortcuts(comparison)
        self.encoder.causal = self.anatomy.causal

    def confirm_length(self, length: int) -> None:
        if not self.behaviour.covers(length):
            with self.borrowed(), self.unhooked():
                compare_at(self, length)

    def watch_for_nan(self, values: Tensor) -> None:
        if not self._weights_scanned:
            deferred.check_later(values.detach().sum().isnan(), self._scan_weights)

    def _scan_weights(self) -> None:
        self._weights_scanned = True
        refuse_nan_weights(self.hf)

    @contextmanager
    def batching(self, tokens: int) -> Iterator[None]:
        with Changes() as changes:
            changes.set(self, "batch_tokens", tokens)
            yield

    def run(
        self,
        lines: Sequence[Line],
        actions: Sequence[Action],
        reads: Reads | None = None,
        vocabulary: Ints | None = None,
    ) -> Tensor | None:
        """Run all the lines, in batches. Without `reads`, stop after the last action."""
        stop = None
        if reads is None and actions and not self.user_hooks:
            taps = self.anatomy.taps
            stop = max((a.point for a in actions), key=lambda p: (taps[p].time, p.kind != "module"))
        program, pieces, order = Program(actions, stop=stop), [], []
        for group in batches([line.lengths for line in lines], self.batch_tokens, self.may_pad):
            chosen = np.sort(group)
            if reads is None:
                with suppress(Stop):
                    self.forward(lines, chosen, program, (chosen[:1] * 0, chosen[:1] * 0))
                continue
            wanted = np.flatnonzero(np.isin(reads.line, chosen))
            where = (np.searchsorted(chosen, reads.line[wanted]), reads.position[wanted])
            pieces.append(self.forward(lines, chosen, program, where, vocabulary=vocabulary))
            order.append(wanted)
        if len(pieces) <= 1:
            return pieces[0] if pieces else None
        return torch.cat(pieces)[to_device(np.concatenate(order).argsort(), pieces[0].device)]

    def forward(
        self,
        lines: Sequence[Line],
        chosen: Ints,
        program: Program,
        where: tuple[Ints, Ints],
        *,
        owners: Ints | None = None,
        vocabulary: Ints | None = None,
        widths: Sequence[int] | None = None,
        around: Callable[[Wires], AbstractContextManager[Any]] = nullcontext,
        since: Point | None = None,
    ) -> Tensor:
        """One whole pass over `lines[chosen]`. The logits at `where`: batch rows and positions.

        The caller may have stubbed out what comes before the point `since`.
        """
        inputs, rows = self.inputs(lines, chosen, owners, widths)
        wires = Wires(self.anatomy, program, partial(_layout, rows, len(chosen)))
        taps = self.anatomy.taps
        program.visited.clear()
        first = 0 if since is None else taps[since].time
        due = [point for point in program.points if taps[point].time >= first]
        with Changes() as changes:
            wires.attach(changes)
            try:
                with around(wires):
                    logits = self._logits(inputs, where, vocabulary)
            except Stop as stop:
                if stop.args and program.stop is not None:
                    self.watch_for_nan(stop.args[0])
                    wires.require_visits(p for p in due if taps[p].time < taps[program.stop].time)
                raise
        wires.require_visits(due)
        return logits

    def inputs(
        self,
        lines: Sequence[Line],
        chosen: Ints,
        owners: Ints | None = None,
        widths: Sequence[int] | None = None,
    ) -> tuple[dict[str, Any], list[Rows]]:
        """The model's arguments for `lines[chosen]`, and whose each row of each track is."""
        inputs: dict[str, Any] = {}
        rows, pad = [], self._pad_id
        for number, prefix in enumerate(("", "decoder_")[: len(lines[0].tracks)]):
            tracks = [lines[index].tracks[number] for index in chosen.tolist()]
            lengths = np.array([len(track.ids) for track in tracks])
            width = int(lengths.max()) if widths is None else widths[number]
            real = np.arange(width) < lengths[:, None]
            columns = {
                f"{prefix}input_ids": [t.ids + (pad,) * (width - len(t.ids)) for t in tracks],
                f"{prefix}attention_mask": real,
            }
            if any(track.segments for track in tracks):
                columns["token_type_ids"] = [(t.segments + (0,) * width)[:width] for t in tracks]
            for name, column in columns.items():
                inputs[name] = to_device(np.array(column, np.int64), self.device)
            positions = np.where(real, np.arange(width), -1).ravel()
            rows.append(Rows(chosen.repeat(width), positions, _repeated(owners, width)))
        return inputs, rows

    def read(self, stream: Tensor, vocabulary: Ints | None = None) -> Tensor:
        """The logits for rows of the final stream, by the model's own norm, head and cap."""
        ids = torch.full((len(stream), 1), self.encoder.blank, device=self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.encoder.task == "seq2seq":
            inputs["decoder_input_ids"] = ids

        with self.skipping(len(self.anatomy.layers), stream[:, None]):
            rows = np.arange(len(stream))
            return self._logits(inputs, (rows, np.zeros_like(rows)), vocabulary)

    @contextmanager
    def skipping(self, count: int, stream: Tensor | None = None) -> Iterator[None]:
        """The first `count` blocks pass their input on; the last of them gives `stream`, if any."""
        layers = self.anatomy.layers[: max(0, count)]
        if stream is None and any(layer.shares_state for layer in layers):
            layers = []

        def skip(layer: Layer, *args: Any, **kwargs: Any) -> Any:
            given = stream is not None and layer is layers[-1]
            output = stream if given else plumbing.first_tensor((args, kwargs))
            return (output, *[None] * (layer.returns_tuple - 1)) if layer.returns_tuple else output

        with Changes() as changes:
            for layer in layers:
                changes.override(layer.module, partial(skip, layer))
            yield

    @property
    def _pad_id(self) -> int:
        pad = self.encoder.pad_id if self.padding is None else self.padding
        return pad if isinstance(pad, int) and 0 <= pad < self.encoder.vocabulary else 0

    def _logits(
        self, inputs: dict[str, Any], where: tuple[Ints, Ints], vocabulary: Ints | None
    ) -> Tensor:
        head = None if self.encoder.task == "classifier" else self.hf.get_output_embeddings()
        trims = self.behaviour.trims and not self.user_hooks

        def pick(tensor: Tensor) -> Tensor:
            return tensor[tuple(to_device(index, tensor.device) for index in where)]

        with Changes() as changes:
            if head is not None and trims:
                changes.before(head, lambda _, args, kwargs: ((pick(args[0])[:, None],), kwargs))
            if head is not None and vocabulary is not None:
                tokens = to_device(vocabulary, head.weight.device)
                bias = None if head.bias is None else head.bias[tokens]
                narrow = partial(nn.functional.linear, weight=head.weight[tokens], bias=bias)
                changes.override(head, narrow)
            logits: Tensor = call_model(self.hf, inputs).logits
        if self.encoder.task == "classifier":
            logits = logits[to_device(where[0], logits.device)]
        else:
            logits = logits.squeeze(1) if trims else pick(logits)
        self.watch_for_nan(logits)
        return logits


def _layout(rows: list[Rows], batch: int, point: Point, count: int) -> Rows:
    """A model may pad its stream further, to a multiple of its window."""
    own = rows[point.track]
    if count <= len(own):
        return own
    width, steps = len(own) // batch, np.arange(count // batch)
    wider = own[(np.arange(batch)[:, None] * width + steps.clip(max=width - 1)).ravel()]
    wider.position = np.where(np.tile(steps, batch) < width, wider.position, -1)
    return wider


def _repeated(owners: Ints | None, width: int) -> Ints | None:
    return None if owners is None else owners.repeat(width)
