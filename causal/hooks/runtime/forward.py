"""Whole forward passes with actions hooked in, and the readout."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.batches import BatchSize, in_batches
from causal.data.sequences import Ints, Reads, StackInput, TokenSequence
from causal.hooks.architecture.config import (
    PROBE_LENGTH,
    call_model,
    call_options,
    make_encoder,
    probe_tokens,
    refuse_nan_weights,
)
from causal.hooks.architecture.hook_points import Architecture, HookPoint, Layer
from causal.hooks.interventions.actions import Action, Program
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel import deferred
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.tensors import StopForward, at, first_tensor, to_device
from causal.hooks.runtime.activation_hooks import ActivationHooks

T = TypeVar("T")


@dataclass
class Capabilities:
    """What has been shown to leave the model's logits as they are.

    Attributes:
        routes: Sending attention through our backend.
        trims: Giving the unembedding only the rows that are read.
        narrows: Using only a few rows of the unembedding.
        reads: Running the model from its last block's output.
        pads: Padding on the right.
        slack: The `gap` that its own rounding can make.
        length: Of the longest prompt compared so far.
        windows: The sizes in its config that may change how longer prompts are computed.
        batch_rows: For each fast runner, the most rows it got right, and the fewest it did not.
    """

    routes: bool = False
    trims: bool = False
    narrows: bool = False
    reads: bool = False
    pads: bool = False
    slack: float = 0.0
    length: int = 0
    windows: tuple[int, ...] = ()
    batch_rows: dict[str, tuple[int, int]] = field(default_factory=dict)

    def covers(self, length: int) -> bool:
        """A window is tried once a prompt is past it, and again at twice its size."""
        return not any(self.length <= n < length for w in self.windows for n in (w, 2 * w))


class ForwardRunner:
    """Attributes:
    user_hooks: Whether the user's torch hooks were on the model when it was borrowed.
        They may index positions, so they must see whole, unpadded sequences.
    batch_tokens: How many tokens `run` takes at a time.
    verified: What the self-checks have found, which holds until the model or its weights change.
    padding: The token under the mask, if not the model's padding token.
    """

    def __init__(self, hf: Any, tokenizer: Any) -> None:
        self.hf, self.encoder = hf, make_encoder(hf, tokenizer)
        self.arch, self.capabilities = Architecture(type(hf).__name__), Capabilities()
        self.user_hooks = self._weights_scanned = False
        self.batch_tokens = 2048
        self.padding: int | None = None
        self.verified: dict[Hashable, Any] = {}

    @property
    def may_pad(self) -> bool:
        return self.capabilities.pads and not self.user_hooks

    @property
    def narrows(self) -> bool:
        return self.capabilities.narrows and not self.user_hooks

    @property
    def device(self) -> torch.device:
        """Where inputs go. An offloaded model moves them itself."""
        device: torch.device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """For probes of the model itself, which the user's hooks should neither see nor sway."""
        with Changes() as changes, torch.no_grad():
            changes.without_user_hooks(self.hf.modules())
            changes.set(self, "user_hooks", False)
            yield

    def probe_sequence(self, length: int, shift: int = 0) -> TokenSequence:
        """The two stacks of an encoder-decoder get different lengths, which tells them apart."""
        encoder = self.encoder
        length = min(length, encoder.context or length)
        lengths = (length, max(2, min(length - 2, 64)))[: 1 + (encoder.task == "seq2seq")]
        ids = (
            probe_tokens(encoder, n, shift + 3 * input_index)
            for input_index, n in enumerate(lengths)
        )
        return TokenSequence(0, tuple(StackInput(row, len(row)) for row in ids))

    def probe_inputs(self, copies: int = 1) -> dict[str, Any]:
        """The arguments of a short forward pass, for tracing."""
        seq = self.probe_sequence(PROBE_LENGTH)
        return self.inputs([seq], np.zeros(copies, np.int64))[0] | call_options(self.hf)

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

    def in_batches(
        self, seqs: Sequence[TokenSequence], run: Callable[[list[int]], Iterable[T]]
    ) -> Iterator[T]:
        longest = max(sum(seq.lengths) for seq in seqs)
        size = BatchSize(min(self.batch_tokens, longest * len(seqs)))
        return in_batches([[seq] for seq in seqs], size, self.may_pad, run)

    def run(
        self,
        seqs: Sequence[TokenSequence],
        actions: Sequence[Action],
        reads: Reads | None = None,
        vocabulary: Ints | None = None,
    ) -> Tensor:
        """The logits at the reads. Without `reads` there are none: it stops after the actions."""
        stop = None
        if reads is None and actions and not self.user_hooks:
            stop = max((action.point for action in actions), key=self.arch.order)
        program = Program(actions, stop=stop)

        def logits(batch: list[int]) -> list[tuple[Ints, Tensor]]:
            chosen = np.sort(batch)
            if reads is None:
                with suppress(StopForward):
                    self.forward(seqs, chosen, program, (chosen[:1] * 0, chosen[:1] * 0))
                return []
            wanted = np.flatnonzero(np.isin(reads.seq, chosen))
            where = (np.searchsorted(chosen, reads.seq[wanted]), reads.position[wanted])
            return [(wanted, self.forward(seqs, chosen, program, where, vocabulary=vocabulary))]

        found = list(self.in_batches(seqs, logits))
        if len(found) <= 1:
            return found[0][1] if found else torch.empty(0)
        order, pieces = zip(*found, strict=True)
        return torch.cat(pieces)[to_device(np.concatenate(order).argsort(), pieces[0].device)]

    def forward(
        self,
        seqs: Sequence[TokenSequence],
        chosen: Ints,
        program: Program,
        where: tuple[Ints, Ints],
        *,
        owners: Ints | None = None,
        vocabulary: Ints | None = None,
        widths: Sequence[int] | None = None,
        around: Callable[[ActivationHooks], AbstractContextManager[object]] = nullcontext,
        since: HookPoint | None = None,
    ) -> Tensor:
        """One whole pass over `seqs[chosen]`. The logits at `where`: batch rows and positions.

        The caller may have stubbed out what comes before the point `since`.
        """
        inputs, rows = self.inputs(seqs, chosen, owners, widths)
        hooks = ActivationHooks(self.arch, program, partial(_layout, rows, len(chosen)))
        locations = self.arch.locations
        program.visited.clear()
        first = 0 if since is None else locations[since].time
        due = [point for point in program.points if locations[point].time >= first]
        with Changes() as changes:
            hooks.attach(changes)
            try:
                with around(hooks):
                    logits = self._logits(inputs, where, vocabulary)
            except StopForward as stop:
                if stop.args and program.stop is not None:
                    self.watch_for_nan(stop.args[0])
                    hooks.require_visits(
                        p for p in due if locations[p].time < locations[program.stop].time
                    )
                raise
        hooks.require_visits(due)
        return logits

    def inputs(
        self,
        seqs: Sequence[TokenSequence],
        chosen: Ints,
        owners: Ints | None = None,
        widths: Sequence[int] | None = None,
    ) -> tuple[dict[str, Any], list[Rows]]:
        """The model's arguments for `seqs[chosen]`, and whose each row of each input is."""
        inputs: dict[str, Any] = {}
        rows, pad = [], self._pad_id
        for number, prefix in enumerate(("", "decoder_")[: len(seqs[0].inputs)]):
            stack_inputs = [seqs[index].inputs[number] for index in chosen.tolist()]
            lengths = np.array([len(stack_input.ids) for stack_input in stack_inputs])
            width = int(lengths.max()) if widths is None else widths[number]
            real = np.arange(width) < lengths[:, None]
            columns = {
                f"{prefix}input_ids": [t.ids + (pad,) * (width - len(t.ids)) for t in stack_inputs],
                f"{prefix}attention_mask": real,
            }
            if any(stack_input.segments for stack_input in stack_inputs):
                columns["token_type_ids"] = [
                    (t.segments + (0,) * width)[:width] for t in stack_inputs
                ]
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

        with self.skipping(len(self.arch.layers), stream[:, None]):
            rows = np.arange(len(stream))
            return self._logits(inputs, (rows, np.zeros_like(rows)), vocabulary)

    @contextmanager
    def skipping(self, count: int, stream: Tensor | None = None) -> Iterator[None]:
        """The first `count` blocks pass their input on; the last of them gives `stream`, if any."""
        layers = self.arch.layers[: max(0, count)]
        if stream is None and any(layer.shares_state for layer in layers):
            layers = []

        def skip(layer: Layer, *args: Any, **kwargs: Any) -> Any:
            given = stream is not None and layer is layers[-1]
            output = stream if given else first_tensor((args, kwargs))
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
        trims = self.capabilities.trims and not self.user_hooks

        with Changes() as changes:
            if head is not None and trims:
                changes.before(
                    head, lambda _, args, kwargs: ((at(args[0], *where)[:, None],), kwargs)
                )
            if head is not None and vocabulary is not None:
                tokens = to_device(vocabulary, head.weight.device)
                bias = None if head.bias is None else head.bias[tokens]
                narrow = partial(nn.functional.linear, weight=head.weight[tokens], bias=bias)
                changes.override(head, narrow)
            logits: Tensor = call_model(self.hf, inputs).logits
        if self.encoder.task == "classifier":
            logits = at(logits, where[0])
        else:
            logits = logits.squeeze(1) if trims else at(logits, *where)
        self.watch_for_nan(logits)
        return logits


def _layout(rows: list[Rows], batch: int, point: HookPoint, count: int) -> Rows:
    """A model may pad its stream further, to a multiple of its window."""
    given = rows[point.input_index]
    if count <= len(given):
        return given
    width, steps = len(given) // batch, np.arange(count // batch)
    wider = given[(np.arange(batch)[:, None] * width + steps.clip(max=width - 1)).ravel()]
    wider.position = np.where(np.tile(steps, batch) < width, wider.position, -1)
    return wider


def _repeated(owners: Ints | None, width: int) -> Ints | None:
    return None if owners is None else owners.repeat(width)
