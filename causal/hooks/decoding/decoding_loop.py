"""Decodes one batch of rows, each of which is a sample of one variant of one prompt.

A *variant* is one set of edits to compare, compiled into *actions*, which are hook functions.
`generate` is called with `custom_generate=`, so it prepares everything and then hands over to our
loop. Prompts are padded on the left, and a *column* is a position in that padded batch. A *stage*
is a block or the unembedding, and `SharedRows` lets equal rows go through a stage once. A *text* is
a row whose tokens are sampled. A sequence's `lengths` are those of its encoder's input, if it has
one, and of its decoder's.

To measure how far a variant moves the model, each row can have a *reference row* in the second half
of the batch. That row runs without the variant's edits, but is fed the tokens that the first chose.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import TOWER, TokenSequence
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.decoding.compiled.steps import CompiledSteps
from causal.hooks.decoding.options import DecodingOptions
from causal.hooks.decoding.shared_rows import SharedRows, first_edited
from causal.hooks.decoding.token_choice import GumbelNoise
from causal.hooks.interventions.actions import Action, Program
from causal.hooks.interventions.regions import Rows
from causal.hooks.lowlevel import deferred
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.quantised import one_sequence_at_a_time
from causal.hooks.lowlevel.tensors import at_least_float32, to_device
from causal.hooks.runtime.activation_hooks import ActivationHooks
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.inputs import rows_in_step, tower_rows
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError
from causal.support.progress import report

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

# A prompt is run in parts only if it takes no more than this many.
_MOST_PROMPT_PARTS = 4


class Sharing(NamedTuple):
    """How much work the rows of a batch share.

    Attributes:
        rows: Whether rows that are equal in a block go through it once.
        prompt: Whether the prompt may be run in parts, so that its unedited start is shared too.
    """

    rows: bool = False
    prompt: bool = False


@dataclass
class Decoded:
    """Generated texts, as arrays with the same leading axes.

    Attributes:
        ids: The new tokens `[..., token]`, without the end token, and then -1.
        logprobs: Each token's log-probability under the edited model, before any sampling option
            is applied, and then NaN.
        finished: Whether the text ended before the limit on its length cut it off.
        divergence: The KL divergence of the edited model from the unedited one, in nats, as a mean
            over the text's steps.
    """

    ids: Ints
    logprobs: Array
    finished: Array
    divergence: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], width: int, **subclass_fields: object) -> Self:
        """Returns arrays for `shape` texts of up to `width` tokens, with no token in them yet."""
        ids = np.full((*shape, width), -1)
        logprobs = np.full((*shape, width), np.nan)
        return cls(ids, logprobs, np.zeros(shape, bool), np.full(shape, np.nan), **subclass_fields)

    def fill(self, index: tuple[Ints, ...], batch: Decoded) -> None:
        """Writes a batch's texts at `index` of the leading axes."""
        tokens: tuple[Ints | slice, ...] = (*index, slice(batch.ids.shape[1]))
        self.ids[tokens] = batch.ids
        self.logprobs[tokens] = batch.logprobs
        self.finished[index] = batch.finished
        self.divergence[index] = batch.divergence


def new_tokens(ids: Ints) -> tuple[int, ...]:
    """Returns one row of `Decoded.ids`, up to its end."""
    return tuple(ids[ids >= 0].tolist())


class _Step(NamedTuple):
    """What one step gave for each text. `live` marks the texts that had not ended before it."""

    tokens: Ints
    live: Array
    logprobs: Tensor
    divergence: Tensor


class DecodingLoop:
    """One batch of decoding. `run` may be called once.

    Args:
        held: The actions that apply to every row.
        variants: Each variant's actions.
        seq: For each text, the index of its prompt in `seqs`.
        variant: For each text, its index in `variants`.
        sample: For each text, which of its prompt's samples it is.
        compares: Whether to add the reference rows, and measure `Decoded.divergence`.
        compiles: Whether to compile the steps after the prompt. Rows then share no work.

    Attributes:
        n_texts: The number of rows, without the reference rows.
        live: Whether each row is still being continued.
        columns: The columns that the model is now running.
        n_columns: The number of columns so far, with all new tokens.
    """

    def __init__(
        self,
        hooked: HookedModel,
        options: DecodingOptions,
        seqs: Sequence[TokenSequence],
        held: Sequence[Action],
        variants: Sequence[Sequence[Action]],
        seq: Ints,
        variant: Ints,
        sample: Ints,
        sharing: Sharing,
        compares: bool = False,
        compiles: bool = False,
    ) -> None:
        self.hooked = hooked
        self.options = options
        self.seqs = seqs
        self.variants = variants
        self.sharing = sharing
        self.compares = compares
        self.compiles = compiles
        self.n_texts = len(seq)
        # Each sample of a prompt has a random stream of its own, which all variants share.
        self.noise = GumbelNoise(options.seed, seqs, seq, sample, options.hashes_noise)
        if compares:
            # The reference rows belong to a further variant, which has no actions.
            variant = np.concatenate([variant, np.full(self.n_texts, len(variants))])
            seq = np.tile(seq, 2)
        self.seq = seq
        self.variant = variant
        self.prompts = [seqs[index] for index in seq.tolist()]
        self.encoder_lengths = np.array([prompt.lengths[0] for prompt in self.prompts])
        lengths = np.array([prompt.lengths[-1] for prompt in self.prompts])
        self.prompt_width = int(lengths.max())
        self.pads = self.prompt_width - lengths
        self.live = np.ones(len(seq), bool)
        self.columns = range(0)
        self.n_columns = 0
        self.shared: SharedRows | None = None
        # The hooks apply `held` to all tokens, and a variant's actions to those that `_layout`
        # assigns to it.
        self.hooks = ActivationHooks(hooked.arch, Program(held, variants), self._layout)

    def run(self) -> Decoded:
        """Decodes the batch. The arrays are `[text, ...]`."""
        from transformers import GenerationMixin

        hooked = self.hooked
        arguments = self.options.for_generate(hooked.encoder.tokenizer)
        with Changes() as changes, torch.no_grad():
            hooked.keep_shards(changes, hooked.may_keep_shards(self.hooks.program))
            self.hooks.attach(changes)
            # Options that match earlier tokens, such as `no_repeat_ngram_size`, must skip padding.
            self.options.hide_padding(changes, hooked)
            # This `owner` is the module that runs the decoder's blocks.
            changes.before(hooked.arch.stacks[-1].owner, self._count_columns, first=True)
            # A quantised layer that rounds its inputs would let the rows affect each other.
            one_sequence_at_a_time(changes, hooked.quantised.rounding, len(self.prompts))
            if self.sharing.rows and len(self.prompts) > 1:
                arguments |= self._share_rows(changes)
            generate = hooked.hf.generate
            if hooked.encoder.medium:
                # A speech model's own `generate` cuts the sound up, and hides its first tokens.
                generate = partial(GenerationMixin.generate, hooked.hf)
            inputs = self.options.inputs(hooked, self.prompts)
            generate(**inputs, **arguments, custom_generate=self._loop)
        # An edit whose hook point the model never reached is refused.
        self.hooks.require_visits(self.hooks.program.points)
        return self.decoded

    def _share_rows(self, changes: Changes) -> dict[str, int]:
        """Makes each block run equal rows once.

        Returns any options that make `generate` run the prompt's unedited start apart.
        """
        arch = self.hooked.arch
        variants = (*self.variants, ())  # The last is that of the reference rows.
        in_batch, variant_of_row = np.unique(self.variant, return_inverse=True)
        # `first_edited` gives the first position that a variant may have changed by the end of each
        # stage, or a huge number if there is none.
        first_positions = np.stack(  # [variant, stage, seq]
            [first_edited(arch, variants[index], len(self.seqs)) for index in in_batch.tolist()]
        )
        first_columns = first_positions[variant_of_row, :, self.seq].T + self.pads  # [stage, row]
        self.shared = SharedRows(self.seq, self.variant, first_columns)
        self.shared.attach(changes, arch, self.hooked.hf.get_output_embeddings())

        n_unedited = int(first_columns.min())
        width = self.prompt_width
        # Past a window, such as that of a long rotary embedding, a part is not run as the whole is.
        within_windows = all(width <= window for window in self.hooked.capabilities.windows)
        # The first part must hold a token of every prompt, and the parts must be few.
        worthwhile = self.pads.max() < n_unedited < width <= _MOST_PROMPT_PARTS * n_unedited
        if self.sharing.prompt and within_windows and worthwhile:
            return {"prefill_chunk_size": n_unedited}
        return {}

    def _count_columns(
        self, stack: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> None:
        """Is a hook that notes which columns the decoder is about to run."""
        report()  # This refreshes the time on any progress bar.
        candidates = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1])
        width = next(tensor for tensor in candidates if tensor is not None).shape[1]
        # Without a cache, each step runs all the columns again.
        past = min(self.columns.stop, self.n_columns - width)
        self.columns = range(past, past + width)
        if self.shared is not None:
            # `SharedRows` compares this with each row's first edited column.
            self.shared.n_columns = self.columns.stop

    def _layout(self, point: HookPoint, count: int) -> Rows:
        """Returns the sequence, position and variant of each of `count` tokens at a hook point."""
        # Inside a stage that shares work, the tensor holds only the batch rows in `running`.
        if self.shared is not None and self.shared.running is not None:
            running = self.shared.running
        else:
            running = np.arange(len(self.seq))
        seq = self.seq[running]
        width = count // len(running)
        if point.input_index == TOWER:  # The point is in an image or sound encoder.
            rows = tower_rows(self.hooked.arch, point, count, self.seqs, seq)
        elif point.input_index == 0:  # An encoder runs all its columns, padded on the right.
            no_pads = np.zeros_like(running)
            lengths = self.encoder_lengths[running]
            rows = rows_in_step(point, width, seq, range(width), no_pads, lengths)
        else:  # The decoder runs `columns`, and each row's position 0 comes after its padding.
            pads = self.pads[running]
            rows = rows_in_step(point, width, seq, self.columns, pads, self.columns.stop - pads)
        # `rows` has an entry for each token, and not for each batch row. The tokens of an ended
        # text get the position of padding, -1, so that no action touches them.
        rows.position[~self.live[running].repeat(width)] = -1
        return replace(rows, variant=self.variant[running].repeat(width))

    def _loop(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: Iterable[Callable[..., Tensor]],
        generation_config: GenerationConfig,
        **model_kwargs: object,
    ) -> None:
        """Stands in for the loop of `generate`, and leaves its result in `decoded`."""
        from transformers.generation.utils import ALL_CACHE_NAMES

        # `SharedRows` must copy the cache's rows when a group of equal rows splits.
        if self.shared is not None:
            caches = (model_kwargs[name] for name in ALL_CACHE_NAMES if name in model_kwargs)
            self.shared.cache = next(caches, None)
        copies = 2 if self.compares else 1
        live = np.ones(self.n_texts, bool)
        steps: list[_Step] = []
        self.n_columns = input_ids.shape[1]
        compiled = None
        if self.compiles:
            compiled = CompiledSteps(self.hooked, self.hooks, generation_config)
        # This private method of transformers runs the prompt.
        outputs = model._prefill(input_ids, generation_config, model_kwargs)
        while True:
            logits = at_least_float32(outputs.logits[:, -1]).to(input_ids.device)
            step = self._choose(logits, input_ids, logits_processor, generation_config, live)
            steps.append(step)
            tokens = np.tile(step.tokens, copies)  # A reference row gets its text's token.
            input_ids = torch.cat([input_ids, to_device(tokens, input_ids.device)[:, None]], 1)
            self.n_columns += 1
            live = live & ~self._has_ended(stopping_criteria, input_ids[: self.n_texts])
            if not live.any() or self.n_columns >= generation_config.max_length:
                break

            self.live = np.tile(live, copies)
            if self.shared is not None:
                self.shared.advance(tokens, self.live)
            model_kwargs = model._update_model_kwargs_for_generation(
                outputs, model_kwargs, model.config.is_encoder_decoder
            )
            width = 1 if model_kwargs["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(
                input_ids, next_sequence_length=width, **model_kwargs
            )
            if compiled is None:
                outputs = model(**inputs, return_dict=True)
            else:
                compiled.live = self.live
                outputs = compiled(**inputs, return_dict=True)
        self.decoded = self._join_steps(steps, finished=~live)

    def _choose(
        self,
        logits: Tensor,
        input_ids: Tensor,
        processors: LogitsProcessorList,
        generation_config: GenerationConfig,
        live: Array,
    ) -> _Step:
        """Chooses each text's next token from `logits`, shaped `[row, token]`.

        A text that has ended gets padding.
        """
        self.hooked.watch_for_nan(logits)  # This queues a check, which `_require_tokens` settles.
        logprobs = logits[: self.n_texts].log_softmax(-1)
        divergence = self._divergence(logprobs, reference_logits=logits[self.n_texts :])
        # A processor may hold something for each row of the batch, so it gets them all.
        scores = processors(input_ids, logits.clone()) if processors else logits
        scores = scores[: self.n_texts]
        if generation_config.do_sample:
            # With Gumbel noise added, the largest score is a sample from the softmax.
            scores = self.noise.added_to(scores, live)
        best_scores, chosen = scores.max(-1)
        tokens = torch.where(best_scores.isfinite(), chosen, -1).cpu().numpy()
        self._require_tokens(tokens, live)
        tokens = np.where(live, tokens, self.options.pad)
        return _Step(tokens, live, logprobs.gather(1, chosen[:, None])[:, 0], divergence)

    def _divergence(self, logprobs: Tensor, reference_logits: Tensor) -> Tensor:
        """Returns each text's KL divergence from its reference row, or NaN if there is none."""
        if not self.compares:
            return logprobs.new_full((self.n_texts,), torch.nan)
        log_ratios = logprobs - reference_logits.log_softmax(-1)
        log_ratios.masked_fill_(logprobs.isneginf(), 0)  # A forbidden token adds 0, and not NaN.
        return log_ratios.mul_(logprobs.exp()).sum(-1)

    def _has_ended(self, criteria: Iterable[Callable[..., Tensor]], input_ids: Tensor) -> Array:
        """Returns which texts a criterion ends, other than the limit on their length."""
        ended = np.zeros(self.n_texts, bool)
        for criterion in criteria:
            if not hasattr(criterion, "max_length"):
                ended |= torch.as_tensor(criterion(input_ids, None)).cpu().numpy() > 0
        return ended

    def _require_tokens(self, tokens: Ints, live: Array) -> None:
        """Refuses a step in which a live text has the token -1, for lack of a finite score."""
        # Checks that were queued during the pass raise first, as they may name the cause.
        deferred.settle()
        faulty = live & (tokens < 0)
        if faulty.any():
            raise CausalError(
                f"Example {self.prompts[faulty.argmax()].example}: the logits are not "
                "finite, or the options forbid every token. Check the edit's size; in float16, "
                "load the model in bfloat16 or float32."
            )

    def _join_steps(self, steps: list[_Step], finished: Array) -> Decoded:
        """Stacks the steps into arrays `[text, step]`, which are blank from each text's end on."""
        tokens = np.stack([step.tokens for step in steps], 1)
        live = np.stack([step.live for step in steps], 1)
        logprobs = torch.stack([step.logprobs for step in steps], 1).cpu().numpy()
        divergences = torch.stack([step.divergence for step in steps], 1).cpu().numpy()
        # `ends` has the tokens that end a text.
        in_text = live & ~np.isin(tokens, self.options.ends)
        return Decoded(
            ids=np.where(in_text, tokens, -1),
            logprobs=np.where(in_text, logprobs, np.nan),
            finished=finished,
            divergence=np.where(live, divergences, 0).sum(1) / live.sum(1),
        )
