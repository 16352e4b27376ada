"""Runs the source prompts of a `Patch`, and pairs their tokens with those that are patched.

The source run is what TransformerLens calls the clean cache. The sequences that are patched are
called the *targets* here, and a target token's *partner* is the source's token whose value it gets.

A *call* is one use of the library, and its `context` holds what its runs share. A sequence has one
*input*, or two on an encoder-decoder. `input_index` picks one, with -1 for the last, and an input's
`prompt` is its prompt's length.

A `Recorder` is a hook function that keeps an activation, and a *region* is a site looked up at one
hook point. With `fill`, as in resampling, tokens that the alignment leaves unpaired get a partner
too.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from causal.data.alignment import align, align_every_token, first_difference
from causal.data.prompts import PromptsLike
from causal.data.sequences import Reads, TokenSequence, numbering
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.edits import Patch
from causal.hooks.interventions.actions import Recorder
from causal.hooks.interventions.regions import Region
from causal.hooks.interventions.resolver import SiteResolver
from causal.hooks.interventions.shard_visits import RecorderForEdits
from causal.hooks.interventions.site_readout import Outputs
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.protocols import Context
from causal.hooks.runtime.source_models import require_same_shape
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError, warn


def prompts_key(prompts: PromptsLike) -> Hashable:
    """Returns a key for prompts within one call: a single text itself, or else their identity."""
    return prompts if isinstance(prompts, str) else id(prompts)


class SourceRun:
    """The run of one set of source prompts, with a sequence for each target.

    Args:
        n_examples: The number of examples in the call, of which the targets may be one batch.
        hooked: The model that runs the source, which need not be the context's.

    Attributes:
        seqs: Each target, with its prompt replaced by its source's.
        points: The hook points that `run` is to record.
    """

    def __init__(
        self,
        context: Context,
        source: PromptsLike,
        targets: Sequence[TokenSequence],
        n_examples: int,
        hooked: HookedModel,
    ) -> None:
        examples = context.examples(source)
        # A sequence has an `origin`, its number among the user's examples, if only some are run.
        if targets[0].origin is not None and examples[0].origin is None:
            # The source was given for all the user's examples, so their numbers index it.
            numbers, count = numbering(targets, n_examples)
        else:
            numbers = [target.example for target in targets]
            count = n_examples
        if len(examples) not in (1, count):
            raise CausalError(
                f"The source has {len(examples)} prompts, but {count} are run. Give one source "
                "prompt, or one per example."
            )
        self.context = context
        self.hooked = hooked
        self.key = prompts_key(source)
        self.targets = targets
        self.n_examples = n_examples
        # The modulo lets a single source prompt serve every target.
        self.seqs = [
            target.with_prompt_of(examples[number % len(examples)])
            for target, number in zip(targets, numbers, strict=True)
        ]
        self.points: set[HookPoint] = set()
        self._recorders: dict[HookPoint, Recorder] = {}
        self._partners: dict[tuple[int, bool], Ints] = {}
        self._divergences: dict[bool, Ints] = {}
        self._reached: dict[HookPoint, Array] = {}

    @cached_property
    def resolver(self) -> SiteResolver:
        return self.context.resolver(self.seqs)

    def run(self, only_first: bool | None = None, outputs: Outputs = None) -> Tensor:
        """Records the points that have no values yet.

        With `only_first=None` the result is empty. Otherwise it is the logits that predict the
        answer: its first token if `only_first` is true, and each of its tokens if it is false.
        `outputs` may narrow them, such as to a few token ids.
        """
        points = self.points - self._recorders.keys()
        if not points and only_first is None:
            return torch.empty(0)
        target_model = self.context.hooked
        if self.hooked is target_model:
            return self._record(self.context, points, only_first, outputs)
        # The other model may be unable to compute a few tokens' logits alone, so it computes all.
        tokens = outputs if isinstance(outputs, np.ndarray) else None
        # Borrowing locks the other model, and gives a context for runs on it.
        with self.context.borrowing(self.hooked) as context:
            for point in points:
                require_same_shape(target_model, self.hooked, point, self.seqs)
            logits = self._record(context, points, only_first, outputs if tokens is None else None)
        device = target_model.device
        for point in points:
            self._recorders[point].move_to(device)
        if tokens is not None:
            logits = logits[:, tokens]
        return logits.to(device)

    def _record(
        self, context: Context, points: set[HookPoint], only_first: bool | None, outputs: Outputs
    ) -> Tensor:
        """Does the work of `run` on the context's model."""
        # A lenient run passes over a position that a sequence lacks, instead of refusing it.
        run = context.prepare(self.seqs, self.n_examples, lenient=True)
        # Open `model.edit` blocks edit this run too, so the named parts of the prompt (*spans*)
        # that they act on must be there.
        run.require_spans()
        # The shards of another model need not be this one's, so its activations are kept whole.
        recorder = RecorderForEdits if self.hooked is self.context.hooked else Recorder
        recorders = [recorder(run.resolver.region(point.site, point)) for point in points]
        # `Reads` lists the positions whose logits predict the answer.
        reads = None if only_first is None else Reads(self.seqs, only_first)
        logits = run.execute(recorders, reads, outputs)
        self._recorders |= {recorder.point: recorder for recorder in recorders}
        return logits

    def values(self, point: HookPoint) -> Tensor:
        """Returns what was recorded, `[seq, position, head, unit]`, at the source's positions."""
        return self._recorders[point].values

    def reached(self, point: HookPoint) -> Array:
        """Returns `[seq, position, expert]`: which tokens were sent to which experts."""
        if point not in self._reached:
            # An expert's tensor is all zero at a token that was not sent to it.
            self._reached[point] = self.values(point).any(-1).cpu().numpy()
        return self._reached[point]

    def partner(self, input_index: int, seq: Ints, positions: Ints, fill: bool = False) -> Ints:
        """Returns the position of each token's partner, or -1 where it has none.

        `positions` has the shape `[row, n]`, as the result has, and `seq` gives each row's target.
        """
        key = (input_index, fill)
        if key not in self._partners:
            self._partners[key] = self._partner_table(input_index, fill)
        table = self._partners[key]
        return table[seq[:, None], np.minimum(positions, table.shape[1] - 1)]

    def _partner_table(self, input_index: int, fill: bool) -> Ints:
        """Returns the partners `[seq, position]`, with a last column of -1 for any other token."""
        pair_up = align_every_token if fill else align
        partners = [
            pair_up(target.input(input_index), source.input(input_index))
            for target, source in zip(self.targets, self.seqs, strict=True)
        ]
        table = np.full((len(partners), max(map(len, partners)) + 1), -1)
        for index, seq_partners in enumerate(partners):
            table[index, : len(seq_partners)] = seq_partners
        return table

    def divergence(self, fill: bool) -> Ints:
        """Returns each target's first position at which its activations may not be the source's."""
        if fill not in self._divergences:
            self._divergences[fill] = self._first_differences(fill)
        return self._divergences[fill]

    def _first_differences(self, fill: bool) -> Ints:
        """Computes `divergence`. It is 0 wherever equal tokens do not ensure equal activations."""
        model = self.context.hooked
        first = np.zeros(len(self.seqs), dtype=np.int64)
        # With an image a token may see later ones, and in 8 bits it is rounded by them.
        has_media = self.seqs[0].media or self.targets[0].media
        sees_later_tokens = not model.arch.causal or has_media or model.quantised.rounding
        if self.hooked is not model or sees_later_tokens:
            return first
        for index, (target, source) in enumerate(zip(self.targets, self.seqs, strict=True)):
            # A model that may be padded computes the same for a prefix, whatever the length.
            if model.may_pad or target.lengths == source.lengths:
                # A causal model has one input. `partner` takes this target as a batch of one row.
                positions = np.arange(target.lengths[0])[None]
                partners = self.partner(-1, np.array([index]), positions, fill)[0]
                first[index] = first_difference(target.inputs[0], source.inputs[0], partners)
        return first

    def check(self, edit: Patch, region: Region) -> None:
        """Refuses a source model of another shape, and warns once of prompts of unequal length."""
        point = region.point
        if self.hooked is not self.context.hooked:
            require_same_shape(self.context.hooked, self.hooked, point, self.seqs)
        # The lengths below are the encoder's, which do not matter to a site in the decoder.
        if self.key in self.context.warned or point.stack == "decoder":
            return
        for target, source in zip(self.targets, self.seqs, strict=True):
            if target.inputs[0].prompt != source.inputs[0].prompt:
                self.context.warned.add(self.key)
                self._warn_of_unequal_lengths(target, source, region)
                return

    def _warn_of_unequal_lengths(
        self, target: TokenSequence, source: TokenSequence, region: Region
    ) -> None:
        positions = region.positions.table  # [seq, selected token], padded with -1
        partners = self.partner(region.point.input_index, np.arange(len(self.seqs)), positions)
        n_unpaired = int(((positions >= 0) & (partners < 0)).sum())
        warn(
            f"Example {target.example} has {target.inputs[0].prompt} tokens and "
            f"its source {source.inputs[0].prompt}. Prompts of unequal length are "
            "aligned by their first tokens, spans and common prefix, and then from the right; "
            f"unpaired tokens ({n_unpaired} selected here) are left as they are, and "
            "positions are those of the prompt that is run. pairs.alignment(model) shows the "
            "pairing."
        )
