"""Makes whole forward passes with actions hooked in, and reads their logits.

`ForwardRunner.run` cuts sequences into batches, and `forward` runs one batch. The model's own code
does all the computing. Where `Capabilities` says that it is safe, the pass saves work: it pads
sequences into one batch, and gives the unembedding only the positions and tokens that are wanted.
A pass that only records ends early, by raising `StopForward` from a hook.

An *action* is a hook function, and a `Program` holds those of one pass. An action sees a *row* for
each token, and `Rows` says which sequence and position each row is. A *read* is one position of one
sequence whose logits are wanted. A *variant* is a run with one of a sweep's edits. A *call* is one
use of the library, which *borrows* the model for its duration, and a *fast runner* is the engine's
way of running many variants without a whole pass for each. A `Changes` undoes the hooks and
attributes that were set through it when it closes. `at` indexes a tensor with NumPy arrays.

A *stack* is a list of blocks. A sequence has an *input* for each stack, so two on an
encoder-decoder, and a *tower* is a further stack that encodes an image or a sound. `encoder` is not
a stack: it tokenises prompts, and knows the model's task. An *extractor* is a question-answering
model, and a model with a `medium` reads images or sound in place of text. To *widen* is to compute
in float32 with half-precision weights.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.batches import BatchSize, in_batches
from causal.data.sequences import TOWER, Reads, StackInput, TokenSequence
from causal.data.tokenising.processing import Processing
from causal.hooks.architecture.config import (
    PROBE_LENGTH,
    call_model,
    call_options,
    probe_tokens,
    refuse_nan_weights,
    token_table,
)
from causal.hooks.architecture.encoder import make_encoder
from causal.hooks.architecture.hook_points import Architecture, HookPoint, Layer
from causal.hooks.edits import Composite
from causal.hooks.interventions.actions import Action, AttentionAction, Program
from causal.hooks.interventions.regions import Rows
from causal.hooks.interventions.resolver import SiteResolver
from causal.hooks.interventions.site_readout import FinalStream, Outputs, SiteReader, SiteReadout
from causal.hooks.lowlevel import deferred
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.dequantised import QuantisedLayers
from causal.hooks.lowlevel.float32 import HALVES, is_widening, without_widening
from causal.hooks.lowlevel.quantised import one_sequence_at_a_time
from causal.hooks.lowlevel.sharding.model import ShardedModel
from causal.hooks.lowlevel.tensors import StopForward, at, first_tensor, sharded_layer, to_device
from causal.hooks.runtime.activation_hooks import ActivationHooks
from causal.hooks.runtime.inputs import layout, rows_of, stack_arguments
from causal.hooks.runtime.known_products import KnownProducts
from causal.hooks.runtime.large_layers import LargeLayer, large_layers
from causal.support.arrays import Ints
from causal.support.errors import CausalError
from causal.support.ranks import Ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

T = TypeVar("T")

_LONGEST_DECODER_PROBE = 64
# An extractor whose config gives no context length has logits for this many positions.
_EXTRACTOR_POSITIONS = 4096


@dataclass
class Capabilities:
    """The shortcuts that `checks/` has shown to leave the model's logits as they are.

    Attributes:
        routes: Whether attention may be sent through our attention function.
        trims: Whether the unembedding may be given only the positions that are read.
        narrows: Whether the unembedding may be cut down to a few tokens.
        reads: Whether the logits can be computed from the last block's output alone.
        pads: Whether sequences may be padded on the right.
        tolerance: The relative error in the logits that the model's rounding can explain.
        length: The length of the longest prompt on which the shortcuts have been tried.
        windows: The sizes in the model's config that may change how longer prompts are computed.
        batch_rows: For each fast runner, the most rows it got right, and the fewest it did not.
        rounding: The engine's measurements of how far rounding moves this model's results.
        inner_step: The relative step to which some module of a float32 model rounds inside, or 0.
    """

    routes: bool = False
    trims: bool = False
    narrows: bool = False
    reads: bool = False
    pads: bool = False
    tolerance: float = 0.0
    length: int = 0
    windows: tuple[int, ...] = ()
    batch_rows: dict[str, tuple[int, int]] = field(default_factory=dict)
    rounding: dict[Hashable, float] = field(default_factory=dict)
    inner_step: float = 0.0

    def covers(self, length: int) -> bool:
        """Returns whether a prompt of this length needs no further check.

        Each window is tried once a prompt is longer than it, and again at twice its size.
        """
        thresholds = (size for window in self.windows for size in (window, 2 * window))
        return not any(self.length <= threshold < length for threshold in thresholds)


class ForwardRunner:
    """A Hugging Face model with its hook points, and the ways of running it.

    Attributes:
        hf: The user's model.
        encoder: Turns prompts into the model's tokens.
        arch: The model's blocks, and where each hook point is.
        capabilities: The shortcuts that are safe on this model.
        quantised: The model's quantised layers. Those in `quantised.rounding` round their inputs,
            so that no row of a sequence can be skipped.
        verified: What the self-checks have found. It is emptied when the model or a weight changes.
        user_hooks: Whether the user's torch hooks were on the model when it was borrowed.
            They may index positions, so they must see whole, unpadded sequences.
        is_widened: Whether `precision.widened` is in force.
        batch_tokens: How many tokens `run` takes at a time.
        padding: The token to pad with, if it is not the model's padding token.
        known_products: The large layers' outputs for unedited rows, which whole passes share.
        sharded: The stand-ins for its layers, if its weights are split between processes.
        ranks: The processes that run the model together, or `None` if this one runs it alone.
    """

    def __init__(
        self, hf: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, processing: Processing
    ) -> None:
        self.hf = hf
        self.encoder = make_encoder(hf, tokenizer, processing)
        self.arch = Architecture(type(hf).__name__)
        self.capabilities = Capabilities()
        self.quantised = QuantisedLayers()
        self.verified: dict[Hashable, Any] = {}
        self.user_hooks = False
        self.is_widened = False
        self.batch_tokens = 2048
        self.padding: int | None = None
        self.known_products = KnownProducts(hf)
        self.sharded: ShardedModel | None = None
        self.ranks: Ranks | None = None
        self._weights_scanned = False
        self._large_layers: list[LargeLayer] | None = None
        self._current_pass: tuple[Sequence[TokenSequence], dict[int, Rows]] = ((), {})

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model now computes in, which may be wider than its weights'."""
        stored: torch.dtype = self.hf.dtype
        return torch.float32 if stored in HALVES and is_widening() else stored

    @property
    def device(self) -> torch.device:
        """The device for inputs. An offloaded model takes them on the CPU, and moves them."""
        embedding = None if self.encoder.medium else token_table(self.hf)
        first_module = self.hf if embedding is None else embedding
        device: torch.device = next(first_module.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def large_layers(self) -> list[LargeLayer]:
        """The large linear layers. Each call finds them anew, as weights may have been replaced."""
        # The subclass `HookedModel` resets this to `None`.
        if self._large_layers is None:
            self._large_layers = large_layers(self.arch)
        return self._large_layers

    @property
    def may_pad(self) -> bool:
        """Whether sequences of different lengths may share a batch in this call."""
        return self.capabilities.pads and not self.user_hooks

    @property
    def narrows(self) -> bool:
        """Whether this call may ask for the logits of a few tokens alone."""
        return self.capabilities.narrows and not self.user_hooks

    def begin_pass(
        self, changes: Changes, seqs: Sequence[TokenSequence], rows: dict[int, Rows]
    ) -> None:
        """Notes, until `changes` closes, which sequences are running and each input's rows."""
        changes.set(self, "_current_pass", (seqs, rows))

    def rows_running(self, seqs: Sequence[TokenSequence]) -> dict[int, Rows]:
        """Returns each input's rows in the current forward pass, if that pass is over `seqs`."""
        current_seqs, rows = self._current_pass
        return rows if current_seqs is seqs else {}

    def set_rows_running(self, rows: Rows) -> None:
        """Notes that the first stack now runs just these rows, as a fast runner may make it."""
        _, rows_by_input = self._current_pass
        rows_by_input[0] = rows

    def may_keep_shards(self, program: Program) -> bool:
        """Returns whether a pass may leave each process with its own heads and neurons.

        Only the hooks at sites can work on those. Anything else that looks inside a block, such as
        a circuit or a method's own hook, needs the whole tensors.
        """
        if self.sharded is None or not self.sharded.may_keep_apart:
            return False
        has_only_sites = all(point in self.arch.locations for point in program.points)
        has_circuit = any(
            isinstance(action, AttentionAction) or isinstance(action.edit, Composite)
            for action in program.writes
        )
        return has_only_sites and not has_circuit and not self.sharded.is_watched()

    def keep_shards(self, changes: Changes, keeps: bool) -> None:
        """Says whether passes leave each process with its own heads, while `changes` applies."""
        if self.sharded is not None:
            self.sharded.keep_apart(changes, keeps)

    # Probes, which are short passes on made-up tokens

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """Sets aside the user's hooks, gradients, mixed precision and stored products.

        Probes run inside it, since they test the model itself.
        """
        with Changes() as changes, torch.no_grad(), without_widening():
            changes.without_user_hooks(self.hf.modules())
            changes.set(self, "user_hooks", False)
            # With no room for them, no layer's outputs are stored or looked up.
            changes.set(self.known_products, "room", 0)
            yield

    def probe_sequence(self, length: int, shift: int = 0) -> TokenSequence:
        """Returns a made-up sequence for the model. Each `shift` gives other tokens."""
        encoder = self.encoder
        length = min(length, encoder.context or length)  # `context` is the context length, if any.
        token_ids = [probe_tokens(encoder, length, shift)]
        if encoder.task == "seq2seq":
            # The decoder gets another length, which tells its tensors from the encoder's.
            decoder_length = max(2, min(length - 2, _LONGEST_DECODER_PROBE))
            token_ids.append(probe_tokens(encoder, decoder_length, shift + 3))
        # The second argument is the prompt's length, so all the tokens count as prompt.
        inputs = [StackInput(ids, len(ids)) for ids in token_ids]
        if encoder.medium is not None:
            # The first stack gets a made-up image or sound in place of tokens.
            inputs[0] = encoder.processing.alone(encoder.processing.probe(encoder.medium, shift))
        return TokenSequence(0, tuple(inputs))

    def probe_inputs(self, copies: int = 1) -> dict[str, object]:
        """Returns the arguments of a short forward pass, for tracing."""
        seq = self.probe_sequence(PROBE_LENGTH)
        # `call_options` asks for named outputs and no cache.
        return self.arguments_for(seq, copies) | call_options(self.hf)

    def run_probe(
        self, seq: TokenSequence, actions: Iterable[Action] = (), copies: int = 1
    ) -> None:
        """Runs a batch of copies of one sequence, for the sake of its actions or of hooks."""
        zeros = np.zeros(copies, np.int64)
        # The batch is sequence 0 repeated, and only its very first token is read.
        self.forward([seq], zeros, Program(actions), (zeros[:1], zeros[:1]))

    def watch_for_nan(self, values: Tensor) -> None:
        """Has the weights searched for NaN if `values` has one, without waiting for the device."""
        if not self._weights_scanned:
            # `deferred.settle` reads this verdict later, and calls `_scan_weights` if it is true.
            deferred.check_later(values.detach().sum().isnan(), self._scan_weights)

    def _scan_weights(self) -> None:
        self._weights_scanned = True
        refuse_nan_weights(self.hf)

    # Many sequences

    @contextmanager
    def batching(self, tokens: int) -> Iterator[None]:
        """Sets the number of tokens that `run` takes at a time."""
        with Changes() as changes:
            changes.set(self, "batch_tokens", tokens)
            yield

    def in_batches(
        self, seqs: Sequence[TokenSequence], run: Callable[[list[int]], Iterable[T]]
    ) -> Iterator[T]:
        """Calls `run` with the indices of each batch of `seqs`, and chains what it returns."""
        longest = max(sum(seq.lengths) for seq in seqs)
        # Each sequence is a group of its own, so the batches may be cut anywhere.
        size = BatchSize(min(self.batch_tokens, longest * len(seqs)), self.ranks)
        return in_batches([[seq] for seq in seqs], size, self.may_pad, run)

    def run(
        self,
        seqs: Sequence[TokenSequence],
        actions: Sequence[Action],
        reads: Reads | None = None,
        outputs: Outputs = None,
    ) -> Tensor:
        """Runs `seqs` in batches under `actions`, and returns the logits `[read, output]`.

        Without `reads` the result is empty, and each pass stops after its last action.
        """
        # The user's hooks must see a whole pass, so with those no pass stops early.
        stop = None
        if reads is None and actions and not self.user_hooks:
            stop = max((action.point for action in actions), key=self.arch.order)
        program = Program(actions, stop=stop)

        def run_batch(batch: list[int]) -> list[tuple[Ints, Tensor]]:
            chosen = np.sort(batch)
            if reads is None:  # A pass needs a read, so it gets the very first token.
                first = np.zeros(1, np.int64)
                with suppress(StopForward):
                    self.forward(seqs, chosen, program, (first, first))
                return []
            read_indices = np.flatnonzero(np.isin(reads.seq, chosen))
            # A read names its sequence by the index in `seqs`, and `forward` by the batch row.
            where = (np.searchsorted(chosen, reads.seq[read_indices]), reads.position[read_indices])
            return [(read_indices, self.forward(seqs, chosen, program, where, outputs=outputs))]

        batches = list(self.in_batches(seqs, run_batch))
        if not batches:
            return torch.empty(0)
        read_indices, logits = zip(*batches, strict=True)
        if len(logits) == 1:
            return cast("Tensor", logits[0])
        original_order = np.concatenate(read_indices).argsort()
        return torch.cat(logits)[to_device(original_order, logits[0].device)]

    # One batch

    def forward(
        self,
        seqs: Sequence[TokenSequence],
        chosen: Ints,
        program: Program,
        where: tuple[Ints, Ints],
        *,
        row_variants: Ints | None = None,
        outputs: Outputs = None,
        widths: Sequence[int] | None = None,
        around: Callable[[ActivationHooks], AbstractContextManager[object]] = nullcontext,
        since: HookPoint | None = None,
        keeps_shards: bool | None = None,
    ) -> Tensor:
        """Makes one whole pass over `seqs[chosen]`, and returns the logits `[read, output]`.

        It raises `StopForward` if the program ends the pass early.

        Args:
            where: The batch row and the position of each read.
            row_variants: For each batch row, the program's variant that applies to it.
            outputs: What to return instead of all logits: those of some tokens, the final residual
                stream, or a site's value.
            widths: The width to pad each input to, if not that of its longest sequence.
            around: Makes a context manager that is entered once the hooks are in place.
            since: The first point that the pass must reach. The caller may skip what is before it.
            keeps_shards: What `may_keep_shards` said, if several passes must be alike in that.
        """
        if isinstance(outputs, SiteReadout):
            forward = partial(
                self.forward,
                row_variants=row_variants,
                widths=widths,
                around=around,
                since=since,
                keeps_shards=keeps_shards,
            )
            return self._read_site(forward, seqs, chosen, program, where, outputs)
        inputs, rows = self.inputs(seqs, chosen, row_variants, widths)
        # `layout` tells the hooks which token each row at a hook point is.
        hooks = ActivationHooks(self.arch, program, partial(layout, self.arch, rows, len(chosen)))
        locations = self.arch.locations
        program.visited.clear()  # The hooks add each point that this pass reaches.
        # The pass must visit each of the program's points from `since` on, or else an edit would be
        # lost. A location's `time` is its place in the order of execution.
        start_time = -np.inf if since is None else locations[since].time
        expected = [point for point in program.points if locations[point].time >= start_time]
        if keeps_shards is None:
            keeps_shards = around is nullcontext and self.may_keep_shards(program)
        with Changes() as changes:
            self.keep_shards(changes, keeps_shards)
            if row_variants is None and self._may_share_rows(seqs):
                # A model that may be padded computes the same for a prefix, whatever follows it.
                by_prefix = self.arch.causal and self.may_pad
                # The large layers then look up their outputs for rows that no edit has reached.
                # `reaches` gives each action's time, and the first position that it may write to.
                self.known_products.attach(
                    changes, self.large_layers, program.reaches(locations), seqs, rows[0], by_prefix
                )
            hooks.attach(changes)
            self.begin_pass(changes, seqs, rows)
            # A layer that rounds its inputs would let the sequences of a batch affect each other.
            one_sequence_at_a_time(changes, self.quantised.rounding, len(chosen))
            try:
                with around(hooks):
                    if isinstance(outputs, FinalStream):
                        logits = self._final_stream(inputs, where)
                    else:
                        logits = self._logits(inputs, where, outputs)
            except StopForward as stop:
                # When the program stops the pass, the exception carries the last activation.
                if stop.args and program.stop is not None:
                    self.watch_for_nan(stop.args[0])
                    stop_time = locations[program.stop].time
                    hooks.require_visits(
                        point for point in expected if locations[point].time < stop_time
                    )
                raise
        hooks.require_visits(expected)
        return logits

    def _read_site(
        self,
        forward: Callable[[Sequence[TokenSequence], Ints, Program, tuple[Ints, Ints]], Tensor],
        seqs: Sequence[TokenSequence],
        chosen: Ints,
        program: Program,
        where: tuple[Ints, Ints],
        readout: SiteReadout,
    ) -> Tensor:
        """Runs `forward` as far as a site, and returns the site's value as `[read, 1]`."""
        # The reader is an action that reduces the site to one number for each batch row. Being
        # lenient, its resolver passes over a position that a sequence lacks.
        reader = SiteReader(readout, SiteResolver(self.arch, seqs, lenient=True), len(chosen))
        last_point = max({*program.points, reader.point}, key=self.arch.order)
        with_reader = program.followed_by(reader, None if self.user_hooks else last_point)
        try:
            forward(seqs, chosen, with_reader, where)
        except StopForward:
            if program.stop is not None:  # The caller asked for a stop, and expects to hear of it.
                raise
        # The caller may have skipped the blocks below its edits, and the site with them.
        if reader.values is None:
            raise CausalError(f"{readout.site} comes before all that this method changes.")
        batch_rows, _ = where
        return at(reader.values, batch_rows)[:, None]

    def _may_share_rows(self, seqs: Sequence[TokenSequence]) -> bool:
        """Returns whether each row of a pass follows from its tokens, and needs no gradient.

        Only then may `known_products` reuse a layer's output for a row from an earlier pass. Its
        `room` is the memory that the call allows it, and `HALVES` are float16 and bfloat16.
        """
        if not self.known_products.room or torch.is_grad_enabled() or self.dtype in HALVES:
            return False
        is_one_text = len(self.arch.stacks) == 1 and seqs[0].media is None
        rounds = self.quantised.rounding or torch.is_autocast_enabled(self.device.type)
        return is_one_text and not rounds and not self.user_hooks

    def inputs(
        self,
        seqs: Sequence[TokenSequence],
        chosen: Ints,
        row_variants: Ints | None = None,
        widths: Sequence[int] | None = None,
    ) -> tuple[dict[str, Any], dict[int, Rows]]:
        """Returns the model's arguments for `seqs[chosen]`, and the token in each row.

        The rows are keyed by `HookPoint.input_index`, in which -1 means the last input. Any rows of
        a tower, one for each patch or frame, are under `TOWER`.
        """
        batch = [seqs[index] for index in chosen.tolist()]
        arguments: dict[str, object] = {}
        rows: dict[int, Rows] = {}
        for input_index in range(len(seqs[0].inputs)):
            stack_inputs = [seq.inputs[input_index] for seq in batch]
            if widths is None:
                width = max(len(stack_input.ids) for stack_input in stack_inputs)
            else:
                width = widths[input_index]
            prefix = "" if input_index == 0 else "decoder_"
            arguments |= stack_arguments(
                stack_inputs, prefix, width, self._pad_id, self.hf, self.device
            )
            rows[input_index] = rows[-1] = rows_of(stack_inputs, width, chosen, row_variants)
        media = batch[0].media
        if media is not None and media.tower_rows:
            tower_inputs = [seq.input(TOWER) for seq in batch]
            rows[TOWER] = rows_of(tower_inputs, media.tower_rows, chosen, row_variants)
        return arguments, rows

    def arguments_for(self, seq: TokenSequence, copies: int = 1) -> dict[str, Any]:
        """Returns the model's arguments for a batch of copies of one sequence."""
        arguments, _ = self.inputs([seq], np.zeros(copies, np.int64))
        return arguments

    @property
    def _pad_id(self) -> int:
        """The token to pad with, or 0 if the model has no embedding for its padding token."""
        pad = self.encoder.pad_id if self.padding is None else self.padding
        return pad if isinstance(pad, int) and 0 <= pad < self.encoder.vocabulary else 0

    # The readout

    def read(self, stream: Tensor, outputs: Ints | FinalStream | None = None) -> Tensor:
        """Returns the logits `[row, output]` for a final residual stream `[row, d_model]`.

        The model runs on blank tokens with every block skipped, so that its own code applies the
        final norm, the unembedding and any softcap.
        """
        # A `FinalStream` asks for the stream itself, in place of logits.
        if isinstance(outputs, FinalStream):
            return stream
        # `blank` is an arbitrary, ordinary token.
        ids = torch.full((len(stream), 1), self.encoder.blank, device=self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.encoder.medium is not None:
            # One image or sound serves any number of rows, as no block looks at it.
            if "blank media" not in self.verified:
                media_alone = TokenSequence(0, self.probe_sequence(1).inputs[:1])
                self.verified["blank media"] = self.arguments_for(media_alone)
            inputs = dict(self.verified["blank media"])
        if self.encoder.task == "seq2seq":
            inputs["decoder_input_ids"] = ids

        # Each row of the stream runs as a sequence of one token.
        with self.skipping(len(self.arch.layers), stream[:, None]):
            rows = np.arange(len(stream))
            return self._logits(inputs, (rows, np.zeros_like(rows)), outputs)

    @contextmanager
    def skipping(self, count: int, stream: Tensor | None = None) -> Iterator[None]:
        """Skips the first `count` blocks. The last of them returns `stream`, if that is given.

        Without a `stream`, nothing is skipped if a later block needs state from one of them.
        """
        layers = self.arch.layers[: max(0, count)]
        if stream is None and any(layer.shares_state for layer in layers):
            layers = []
        with Changes() as changes:
            pass_through(changes, layers, stream)
            yield

    def all_logits(self, inputs: dict[str, Any]) -> Tensor:
        """Runs the model, and returns its logits as `[seq, position, output]`.

        A classifier has one position. An extractor has two, for the answer's start and end.
        """
        output = call_model(self.hf, inputs)
        if self.encoder.task == "classifier":
            return cast("Tensor", output.logits[:, None])
        if self.encoder.task != "extractor":
            return cast("Tensor", output.logits)
        # An extractor's outputs are the prompt's positions. Every batch gets the same number of
        # them, and those past a prompt's end have no probability.
        logits = torch.stack([output.start_logits, output.end_logits], 1)
        logits = logits.masked_fill(inputs["attention_mask"][:, None] == 0, -torch.inf)
        missing = max(0, (self.encoder.context or _EXTRACTOR_POSITIONS) - logits.shape[2])
        return nn.functional.pad(logits, (0, missing), value=-torch.inf)

    def _final_stream(self, inputs: dict[str, object], where: tuple[Ints, Ints]) -> Tensor:
        """Runs the blocks alone, and returns the last one's output `[read, d_model]`."""
        streams: list[Tensor] = []

        def keep_and_stop(module: nn.Module, args: object, output: object) -> None:
            streams.append(at(cast("Tensor", first_tensor(output)), *where))
            raise StopForward

        with Changes() as changes, suppress(StopForward):
            changes.after(self.arch.layers[-1].module, keep_and_stop)
            call_model(self.hf, inputs)
        if not streams:  # The program stopped the pass earlier.
            raise StopForward
        return streams[0]

    def _logits(
        self, inputs: dict[str, Any], where: tuple[Ints, Ints], tokens: Ints | None
    ) -> Tensor:
        """Runs the model, and returns the logits `[read, output]` of `tokens`, or of all."""
        unembedding = self.hf.get_output_embeddings() if self.encoder.predicts_tokens else None
        trims = self.capabilities.trims and not self.user_hooks

        def keep_read_positions(
            module: nn.Module, args: tuple[Tensor, ...], kwargs: object
        ) -> object:
            # `[seq, position, d_model]` becomes `[read, 1, d_model]`.
            return (at(args[0], *where)[:, None],), kwargs

        with Changes() as changes:
            if unembedding is not None and trims:
                changes.before(unembedding, keep_read_positions)
            if unembedding is not None and tokens is not None:
                index = to_device(tokens, unembedding.weight.device)
                bias = None if unembedding.bias is None else unembedding.bias[index]
                sharded = sharded_layer(unembedding)
                weight = (
                    unembedding.weight[index] if sharded is None else sharded.rows_of_weight(index)
                )
                narrow = partial(nn.functional.linear, weight=weight, bias=bias)
                changes.override(unembedding, narrow)
            logits = self.all_logits(inputs)
        if self.encoder.task == "classifier":
            batch_rows, _ = where
            logits = at(logits[:, 0], batch_rows)  # A classifier's logits are `[seq, 1, class]`.
        elif trims:  # The unembedding was given one position for each read.
            logits = logits.squeeze(1)
        else:
            logits = at(logits, *where)
        self.watch_for_nan(logits)
        return logits


def pass_through(changes: Changes, layers: Sequence[Layer], stream: Tensor | None = None) -> None:
    """Makes these blocks return their input. The last returns `stream` instead, if it is given."""

    def skip(layer: Layer, *args: object, **kwargs: object) -> object:
        if stream is not None and layer is layers[-1]:
            output: Tensor | None = stream
        else:
            output = first_tensor((args, kwargs))
        tuple_length = layer.returns_tuple  # It is 0 for a block that returns a tensor.
        if not tuple_length:
            return output
        return (output, *[None] * (tuple_length - 1))

    for layer in layers:
        changes.override(layer.module, partial(skip, layer))
