"""Merges the user's options for `generate` with our defaults, and says what may share a batch.

A prompt must get the same text in a batch as alone. Some options rule that out
(`batched_options.py`), and so do some models, which is found by generating two tokens both ways.

`hooked.encoder` tokenises prompts and knows the model's task, of which `"seq2seq"` is an
encoder-decoder's. It has a `medium` if the model reads images or sound in place of text. A sequence
has one of its `inputs` and `lengths` for the encoder and one for the decoder, or just one. The
model is *borrowed* while a call of the library holds it, and `hooked.verified` remembers the
trials. A *row* is one prompt of a batch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from causal.data.sequences import StackInput, TokenSequence
from causal.hooks.architecture.config import probe_tokens
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.runtime import batched_options
from causal.hooks.runtime.checks.comparison import allowed_error, most_exact
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.inputs import media_arguments
from causal.support.errors import CausalError, check_choice
from causal.support.ranks import agreed, attempt_together

if TYPE_CHECKING:
    from transformers import GenerationConfig

# The number of new tokens, unless the user gives one.
LENGTH = 20

# The trial of batching runs prompts of this length, for this many steps, with this much padding.
_TRIAL_LENGTH = 10
_TRIAL_STEPS = 2
_TRIAL_PADDING = 5


class GenerationOptions:
    """The options of one generation: greedy and `length` tokens long, unless the user's differ.

    Attributes:
        arguments: The keyword arguments for the model's `generate`.
        settings: The model's generation config, overridden by `arguments`.
        ends: The tokens that end a text.
        pad: The token that pads prompts.
        skip_special_tokens: Whether texts leave them out. It is an option of the tokenizer's.
        compile: Whether the steps after the prompt are to be compiled. It is an option of ours.
    """

    def __init__(
        self, hooked: HookedModel, user_options: Mapping[str, object], length: int = LENGTH
    ) -> None:
        # `current_encoder` first renews `encoder`, in case the user has changed the model.
        if not hooked.current_encoder().generates or not hasattr(hooked.hf, "generate"):
            raise CausalError(f"{hooked.arch.name} does not generate text. Use model.run.")
        config = hooked.hf.generation_config
        options = _with_length(user_options, length)
        self.skip_special_tokens = options.pop("skip_special_tokens", True)
        check_choice("skip_special_tokens", self.skip_special_tokens, (True, False))
        self.compile = options.pop("compile", False)
        check_choice("compile", self.compile, (True, False))
        ends = options.get("eos_token_id", config.eos_token_id)
        self.ends: list[int] = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
        # The padding token is the first of these that the model has an embedding for, or else 0.
        self.pad = next(filter(hooked.encoder.embeds, (config.pad_token_id, *self.ends)), 0)

        defaults = {"do_sample": False, "pad_token_id": self.pad, "max_length": None}
        self.arguments: dict[str, Any] = defaults | options
        if not hooked.encoder.embeds(self.arguments["pad_token_id"]):
            self.arguments["pad_token_id"] = self.pad  # Rows that have ended are fed this token.
        self.arguments["return_dict_in_generate"] = False
        merged = _stated_settings(config) | self.arguments
        self.settings = {name: value for name, value in merged.items() if value is not None}
        if hooked.ranks is not None and "max_time" in self.settings:
            raise CausalError(
                "With max_time, each rank would stop by its own clock. Use max_new_tokens."
            )

    @property
    def _in_force(self) -> set[str]:
        """The names of the settings that do something."""
        return batched_options.in_force(self.settings, self.arguments)

    def started(
        self, hooked: HookedModel, seqs: Sequence[TokenSequence], unrun: int = 1
    ) -> list[TokenSequence]:
        """Returns the sequences with the decoder's start tokens that these options ask for.

        It refuses a sequence that would outgrow the context. The last `unrun` new tokens are never
        fed to the model, so they need no room there.
        """
        encoder = hooked.encoder
        if encoder.task == "seq2seq":
            seqs = [_with_decoder_start(seq, encoder.decoder_start, self.arguments) for seq in seqs]
        for seq in seqs:
            needed = seq.lengths[-1] + self.arguments.get("max_new_tokens", 0) - unrun
            if encoder.context is not None and needed > encoder.context:
                raise CausalError(
                    f"Example {seq.example} would run {needed} tokens, past the context length of "
                    f"{encoder.context}. Lower max_new_tokens, or shorten the prompt."
                )
        return list(seqs)

    def may_batch(self, hooked: HookedModel, harmless: Sequence[str] = ()) -> bool:
        """Returns whether different prompts may share a batch. `harmless` options allow it too."""
        safe = batched_options.KEEP_ROWS_APART.union(harmless)
        # A quantised layer that rounds its inputs lets the rows of a batch affect each other.
        return self._in_force <= safe and not hooked.quantised.rounding

    def keeps_rows_apart(self, hooked: HookedModel) -> bool:
        """Returns whether the borrowed model gives each row of a batch what it gets alone."""
        # The trial needs prompts of text, so a model that reads images or sound is not tried.
        return hooked.encoder.medium is not None or _generates_as_alone(hooked, self.pad, padding=0)

    def may_pad(self, hooked: HookedModel, seqs: Sequence[TokenSequence]) -> bool:
        """Returns whether both the options and the borrowed model let `seqs` be padded."""
        misled = self._in_force & batched_options.misled_by_padding(hooked.hf)
        return not misled and self.model_may_pad(hooked, seqs)

    def model_may_pad(self, hooked: HookedModel, seqs: Sequence[TokenSequence]) -> bool:
        """Returns whether the borrowed model generates the same for `seqs` when they are padded."""
        # Without `max_new_tokens` the limit is `max_length`, which would count the padding.
        # `hooked.may_pad` is false if the model cannot take padding, or has hooks of the user's.
        if not hooked.may_pad or "max_new_tokens" not in self.arguments:
            return False
        # Neither a prompt with an image or a sound nor a decoder's input is ever padded here.
        decoder_lengths = {seq.lengths[1:] for seq in seqs}
        if seqs[0].media is not None or len(decoder_lengths) > 1:
            return False
        if hooked.encoder.task == "seq2seq" or len({seq.lengths for seq in seqs}) == 1:
            return True  # There is no padding on the left.
        return _generates_as_alone(hooked, self.pad, _TRIAL_PADDING)

    def hide_padding(self, changes: Changes, hooked: HookedModel) -> None:
        """Hides padding from the options that would read it, until `changes` closes."""
        # `MATCH_TOKENS` are options such as `bad_words_ids`, which match the tokens so far. An
        # encoder-decoder's text has no padding.
        if self._in_force & batched_options.MATCH_TOKENS and hooked.encoder.task != "seq2seq":
            batched_options.hide_padding(changes, hooked.hf)

    def inputs(self, hooked: HookedModel, seqs: Sequence[TokenSequence]) -> dict[str, Tensor]:
        """Returns the tensors that `generate` takes for a batch of prompts."""
        seq2seq = hooked.encoder.task == "seq2seq"
        inputs: dict[str, Tensor] = {}
        if not hooked.encoder.medium:
            side = "right" if seq2seq else "left"
            inputs |= _padded([seq.inputs[0].ids for seq in seqs], self.pad, side)
        media = [seq.media for seq in seqs if seq.media is not None]
        # These are the tensors of any images or sound, joined into a batch.
        inputs |= media_arguments(media, seqs[0].lengths[0], hooked.hf.dtype, hooked.device)
        if seq2seq:
            inputs["decoder_input_ids"] = torch.tensor([seq.inputs[1].ids for seq in seqs])
        return {name: tensor.to(hooked.device) for name, tensor in inputs.items()}


def _with_length(user_options: Mapping[str, Any], default_length: int) -> dict[str, Any]:
    """Returns the options with a limit on the length, and any `generation_config` spread out.

    Left whole, that config would be overridden by our defaults.
    """
    options = dict(user_options)
    for name in ("max_new_tokens", "max_length"):
        if options.get(name) is None:
            options.pop(name, None)
    config = options.pop("generation_config", None)
    if config is not None:
        options = _stated_settings(config) | options
    if "max_length" in options:
        return options
    return {"max_new_tokens": default_length} | options


def _stated_settings(config: GenerationConfig) -> dict[str, Any]:
    """Returns the settings in which a generation config differs from transformers' defaults."""
    return {
        name: value
        for name, value in config.to_diff_dict().items()
        if not name.startswith("_") and name != "transformers_version"
    }


def _with_decoder_start(
    seq: TokenSequence, default_start: tuple[int, ...], options: dict[str, Any]
) -> TokenSequence:
    """Replaces the model's start tokens in the decoder's input by those that the options give."""
    encoder_input, decoder_input = seq.inputs
    # The prefix is any text that the user has given the decoder to continue.
    prefix = decoder_input.ids[len(default_start) :]
    first_token = options.get("decoder_start_token_id")
    if first_token is None:
        first_token = default_start[0]
    if "forced_bos_token_id" not in options:
        start = (first_token, *default_start[1:])
    elif prefix and options["forced_bos_token_id"] is not None:
        start = (first_token, options["forced_bos_token_id"])
    else:
        start = (first_token,)  # Without a prefix, `generate` writes the forced token itself.
    ids = start + prefix
    # The new input is all prompt, and its logits are read at its last token.
    return replace(seq, inputs=(encoder_input, StackInput(ids, len(ids), (len(ids) - 1,))))


def _generates_as_alone(hooked: HookedModel, pad: int, padding: int) -> bool:
    """Returns whether a prompt with this much left padding gets the same logits in a batch.

    Some families count the padding as positions, and RWKV mixes the rows' states.
    """

    def logits_of_last_prompt(prompts: list[tuple[int, ...]]) -> Tensor:
        inputs = _padded(prompts, pad, "left")
        output = hooked.hf.generate(
            **{name: tensor.to(hooked.device) for name, tensor in inputs.items()},
            max_new_tokens=_TRIAL_STEPS,
            max_length=None,
            num_beams=1,
            do_sample=False,
            num_return_sequences=1,
            pad_token_id=pad,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        # The logits are `[step, prompt, token]`, and the batch's last prompt is the one under test.
        return torch.stack(output.logits)[:, -1]

    key = ("left padding", pad, padding)
    if key not in hooked.verified:
        length = _TRIAL_LENGTH
        if hooked.encoder.context:
            length = min(length, hooked.encoder.context - _TRIAL_STEPS)
        # These are two made-up prompts, of which the second is `padding` tokens shorter.
        neighbour = probe_tokens(hooked.encoder, length, 1)
        prompt = probe_tokens(hooked.encoder, length)[padding:]
        # The trial runs without the user's hooks, and in float32 if it can. An error fails it.
        with hooked.unhooked(), most_exact(hooked):
            error = attempt_together(
                lambda: relative_error(
                    logits_of_last_prompt([neighbour, prompt]), logits_of_last_prompt([prompt])
                )
            )
            is_close = isinstance(error, float) and error <= allowed_error(hooked)
            hooked.verified[key] = agreed(is_close)
    return bool(hooked.verified[key])


def _padded(prompts: list[tuple[int, ...]], pad: int, side: str) -> dict[str, Tensor]:
    """Returns the `input_ids` and `attention_mask` of prompts that are padded on one side."""
    ids = [torch.tensor(prompt) for prompt in prompts]
    masks = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad, padding_side=side),
        "attention_mask": pad_sequence(masks, batch_first=True, padding_value=0, padding_side=side),
    }
