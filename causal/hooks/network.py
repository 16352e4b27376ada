"""A Hugging Face model on loan: whole forward passes, and the readout."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.lines import Ints, Line, Reads, batches
from causal.errors import CausalError
from causal.hooks import plumbing
from causal.hooks.actions import Action, Program
from causal.hooks.anatomy import Anatomy, Layer, Point
from causal.hooks.attention import our_backend
from causal.hooks.edits import Edit
from causal.hooks.plumbing import Stop, override, to_device
from causal.hooks.regions import Rows
from causal.hooks.taps import Wires
from causal.hooks.traits import call_model, make_encoder, probe_inputs, stretches_positions
from causal.hooks.wiring import discover


@dataclass
class Loan:
    """State that every `Network` around the same model shares."""

    lock: Any = field(default_factory=threading.RLock)
    depth: int = 0
    # The edits of each open `with model.edit(...)`, and how to take its hooks off and put them on.
    frames: tuple[tuple[Edit, ...], ...] = ()
    pause: Callable[[], Any] | None = None


_loans: WeakKeyDictionary[nn.Module, Loan] = WeakKeyDictionary()


class Network:
    """Attributes:
    user_hooks: Whether the user's own torch hooks were on the model when it was borrowed.
        They may index positions, so they must see whole, unpadded sequences.
    batch_tokens: How many tokens a whole forward pass takes at a time.
    verified: What the engines' self-check has found, which holds until the modules change.
    """

    def __init__(self, hf: Any, tokenizer: Any, guard: Callable[[], None] | None = None) -> None:
        self.hf, self.guard = hf, guard
        self.loan = _loans.setdefault(hf, Loan())
        self.encoder = make_encoder(hf, tokenizer)
        self.user_hooks, self.batch_tokens = False, 2048
        self.verified: dict[Any, Any] = {}
        self._modules: list[nn.Module] = []
        self._pads = True
        self.anatomy = Anatomy(type(hf).__name__)
        with self.borrowed():
            pass

    @property
    def may_pad(self) -> bool:
        return self._pads and not self.user_hooks

    @property
    def device(self) -> torch.device:
        """Where inputs go. An offloaded model moves them itself."""
        device: torch.device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Everything that runs the model does so inside this."""
        with self.loan.lock, ExitStack() as stack:
            modules = list(self.hf.modules())
            if not self.loan.depth:
                if self.guard is not None:
                    self.guard()
                if self.loan.pause is not None:
                    stack.enter_context(self.loan.pause())
                self.user_hooks = plumbing.has_user_hooks(modules)
                stack.enter_context(plumbing.frozen(modules))
                stack.enter_context(our_backend(modules))
            try:
                self.loan.depth += 1
                if modules != self._modules:
                    self._examine(modules)
                yield
            finally:
                self.loan.depth -= 1

    @contextmanager
    def reframed(self, change: Callable[[Any], Any]) -> Iterator[None]:
        """Change each edit of `model.edit`, for a method that runs other examples than given."""
        before = self.loan.frames
        try:
            self.loan.frames = tuple(tuple(map(change, frame)) for frame in before)
            yield
        finally:
            self.loan.frames = before

    @contextmanager
    def batching(self, tokens: int) -> Iterator[None]:
        before, self.batch_tokens = self.batch_tokens, tokens
        try:
            yield
        finally:
            self.batch_tokens = before

    def use_tokenizer(self, tokenizer: Any) -> None:
        self.encoder = make_encoder(self.hf, tokenizer)
        self._tell_encoder()

    def _tell_encoder(self) -> None:
        self.encoder.pools_last = self.anatomy.causal
        self.encoder.pad_id = getattr(self.hf.config, "pad_token_id", None)

    def _examine(self, modules: list[nn.Module]) -> None:
        with plumbing.without_hooks(modules), torch.no_grad():
            inputs = probe_inputs(self.hf, self.encoder, self.device)
            self.anatomy = discover(self.hf, inputs)
            self.anatomy.causal = self.encoder.task != "seq2seq" and self._looks_left(inputs)
        self._tell_encoder()
        config = self.hf.config
        pools_by_pad = self.encoder.task == "classifier" and self.anatomy.causal
        unpadded = pools_by_pad and getattr(config, "pad_token_id", None) is None
        self._pads = not (stretches_positions(config) or unpadded)
        self._modules, self.verified = modules, {}

    def _looks_left(self, inputs: dict[str, Any]) -> bool:
        """Whether changing the last token leaves the stream before it exactly as it was."""
        seen: list[Tensor | None] = []
        ids = inputs["input_ids"]
        changed = torch.cat([ids[:, :-1], ids[:, :1]], dim=1)
        last = self.anatomy.layers[-1].module
        with last.register_forward_hook(lambda m, a, out: seen.append(plumbing.first_tensor(out))):
            for tokens in (ids, changed):
                self.hf(**inputs | {"input_ids": tokens})
        before, after = (tensor[:, :-1].float() for tensor in seen if tensor is not None)
        # Routing to experts regroups rows, which moves the last bits.
        rounding = 8 * torch.finfo(self.hf.dtype).eps * before.abs().amax(-1, keepdim=True)
        close = bool(((before - after).abs() <= rounding).all())
        return torch.equal(before, after) or (close and self.encoder.task == "decoder")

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
    ) -> Tensor:
        """One whole pass over `lines[chosen]`. The logits at `where`: batch rows and positions."""
        inputs: dict[str, Any] = {}
        rows = []
        for track, prefix in enumerate(("", "decoder_")[: len(lines[0].tracks)]):
            tokens = [lines[index].tracks[track].ids for index in chosen.tolist()]
            width = max(map(len, tokens)) if widths is None else widths[track]
            ids = np.array([row + (self._pad_id,) * (width - len(row)) for row in tokens])
            real = np.arange(width) < np.array([len(row) for row in tokens])[:, None]
            inputs[f"{prefix}input_ids"] = to_device(ids, self.device)
            inputs[f"{prefix}attention_mask"] = to_device(real.astype(np.int64), self.device)
            positions = np.where(real, np.arange(width), -1).ravel()
            rows.append(Rows(chosen.repeat(width), positions, _repeated(owners, width)))

        def layout(point: Point, count: int) -> Rows:
            return rows[point.track]

        wires = Wires(self.anatomy, program, layout)
        with wires.attached(), around(wires):
            return self._logits(inputs, where, vocabulary)

    def read(self, stream: Tensor, vocabulary: Ints | None = None) -> Tensor:
        """The logits for rows of the final stream, by the model's own norm, head and cap."""
        ids = torch.full((len(stream), 1), int(self._pad_id == 0), device=self.device)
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

        def skip(layer: Layer, *args: Any, **kwargs: Any) -> Any:
            given = stream is not None and layer is layers[-1]
            output = stream if given else plumbing.first_tensor((args, kwargs))
            return (output, *[None] * (layer.returns_tuple - 1)) if layer.returns_tuple else output

        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(override(layer.module, partial(skip, layer)))
            yield

    @property
    def narrows(self) -> bool:
        """Whether a few rows of the unembedding can stand in for all of it."""
        head = self.hf.get_output_embeddings()
        bare = type(head) is nn.Linear and not hasattr(head, "_hf_hook")
        return bare and not self.user_hooks and not hasattr(self.hf, "final_logits_bias")

    @property
    def _pad_id(self) -> int:
        pad = getattr(self.hf.config, "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < self.encoder.vocabulary else 0

    def _logits(
        self, inputs: dict[str, Any], where: tuple[Ints, Ints], vocabulary: Ints | None
    ) -> Tensor:
        head = None if self.encoder.task == "classifier" else self.hf.get_output_embeddings()
        trims = head is not None and not self.user_hooks

        def pick(tensor: Tensor) -> Tensor:
            return tensor[tuple(to_device(index, tensor.device) for index in where)]

        with ExitStack() as stack:
            if head is not None and trims:
                hook = head.register_forward_pre_hook(lambda _, args: pick(args[0])[:, None])
                stack.enter_context(hook)
            if head is not None and vocabulary is not None:
                tokens = to_device(vocabulary, head.weight.device)
                bias = None if head.bias is None else head.bias[tokens]
                narrow = partial(nn.functional.linear, weight=head.weight[tokens], bias=bias)
                stack.enter_context(override(head, narrow))
            logits: Tensor = call_model(self.hf, inputs).logits
        if self.encoder.task == "classifier":
            return logits[to_device(where[0], logits.device)]
        if not trims:
            return pick(logits)
        if logits.shape[:2] != (len(where[0]), 1):
            raise CausalError(
                f"{self.anatomy.name} does not get its logits from its output embedding."
            )
        return logits[:, 0]


def _repeated(owners: Ints | None, width: int) -> Ints | None:
    return None if owners is None else owners.repeat(width)
