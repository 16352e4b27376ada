"""Checks that our decoding loop can follow the user's options for `generate`, and adds a seed.

`GenerationOptions` has the `arguments` for `generate`, and the `settings` that result when those
override the model's config. A sequence's last input is its decoder's, and that input's `prompt` is
the prompt's length. `length` is how many tokens are generated if the user sets no limit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from causal.data.prompts import Prompts
from causal.data.sequences import TokenSequence
from causal.hooks.decoding.token_choice import hashing_pays
from causal.hooks.runtime.generation_options import LENGTH, GenerationOptions
from causal.hooks.runtime.hooked_model import HookedModel
from causal.support.errors import CausalError, check_choice, check_count

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Each of these options needs another loop, another cache or further passes of the model.
_REFUSED = (
    "num_beams num_return_sequences penalty_alpha dola_layers guidance_scale token_healing "
    "prompt_lookup_num_tokens assistant_early_exit force_words_ids constraints "
    "cache_implementation prefill_chunk_size max_time"
).split()
_NEUTRAL = dict.fromkeys(_REFUSED) | {"num_beams": 1, "num_return_sequences": 1}
_FUNCTIONS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


class DecodingOptions(GenerationOptions):
    """The options of seeded decoding, which picks one token at a time.

    Attributes:
        n: The number of samples of each prompt.
        seed: The seed that every row's random stream derives from.
        hashes_noise: Whether sampling makes its noise by hashing, which is quicker on a GPU but
            gives other draws. The caller's model decides, so that all worker processes draw alike.
    """

    def __init__(
        self,
        hooked: HookedModel,
        user_options: Mapping[str, Any],
        n: int = 1,
        seed: int = 0,
        length: int = LENGTH,
    ) -> None:
        from transformers import GenerationConfig

        check_count("n", n)
        check_count("seed", seed, least=0)
        known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
        known += [*_FUNCTIONS, "generation_config", "skip_special_tokens", "compile"]
        for name in user_options:
            check_choice("option of generate", name, known)
        super().__init__(hooked, user_options, length)
        self._refuse_other_loops()
        check_count("max_new_tokens", self.arguments.get("max_new_tokens", 1))
        if n > 1 and not self.arguments["do_sample"]:
            raise CausalError(f"n={n} greedy texts would all be the same. Pass do_sample=True.")
        # The model's config may ask for a refused option too, and is overridden in silence.
        self.arguments |= {name: _NEUTRAL[name] for name in _REFUSED if name in self.settings}
        self.settings = {
            name: value for name, value in self.settings.items() if name not in _REFUSED
        }
        if "stop_strings" in self.settings and hooked.encoder.tokenizer is None:
            raise CausalError("stop_strings needs a tokenizer. Use causal.load(..., tokenizer=).")
        self.n = n
        self.seed = seed
        samples = bool(self.arguments["do_sample"])
        self.hashes_noise = samples and hashing_pays(hooked.device, hooked.encoder.vocabulary)

    def _refuse_other_loops(self) -> None:
        """Refuses an option of the user's that our loop cannot follow, such as beam search."""
        # `_in_force` has the names of the settings that do something.
        for name in sorted(self._in_force.intersection(_REFUSED)):
            if self.arguments.get(name) not in (None, False, _NEUTRAL[name]):
                fix = "Pass n=." if name == "num_return_sequences" else "Use model.generate."
                raise CausalError(
                    f"Seeded decoding picks one token at a time, without {name}. {fix}"
                )

    def may_batch(self, hooked: HookedModel, harmless: Sequence[str] = ("stop_strings",)) -> bool:
        """Returns whether different prompts may share a batch, as they may with stop strings."""
        return super().may_batch(hooked, harmless)

    def prompts(self, hooked: HookedModel, prompts: Prompts) -> list[TokenSequence]:
        """Tokenises the prompts as generation starts them. Their answers play no part."""
        # `started` adds a decoder's start tokens, and refuses a text that would outgrow the
        # context. Edits are compiled for every new token, so even the last needs room (`unrun=0`).
        return self.started(hooked, hooked.encoder.examples(prompts, read=False), unrun=0)

    def new_tokens(self, seq: TokenSequence) -> int:
        """Returns the most tokens that may be generated after a prompt."""
        count = self.arguments.get("max_new_tokens")
        if count is None:
            count = self.arguments["max_length"] - seq.inputs[-1].prompt
        if count < 1:
            raise CausalError(f"Example {seq.example} fills max_length. Pass max_new_tokens=.")
        return int(count)

    def at_full_length(self, seqs: Sequence[TokenSequence], blank: int) -> list[TokenSequence]:
        """Returns the prompts with a `blank` for every token that may be generated after them."""
        return [seq.continued((blank,) * self.new_tokens(seq)) for seq in seqs]

    def for_generate(self, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, object]:
        """Returns the keyword arguments for `generate`, with any stop strings as a criterion.

        `generate` cannot make that criterion, as it drops its tokenizer when given another loop.
        """
        from transformers import StoppingCriteriaList, StopStringCriteria

        if "stop_strings" not in self.settings:
            return dict(self.arguments)
        stop = StopStringCriteria(tokenizer, self.settings["stop_strings"])
        criteria = StoppingCriteriaList([*(self.arguments.get("stopping_criteria") or ()), stop])
        return self.arguments | {"stop_strings": None, "stopping_criteria": criteria}

    @property
    def identity(self) -> object:
        """All that decides the tokens, for a checkpoint's key.

        `skip_special_tokens` is left out, as a checkpoint stores tokens and not their text.
        So is `compile`, which like the engine changes only the rounding.
        """
        identity = [sorted(self.settings.items(), key=lambda item: item[0]), self.n, self.seed]
        return [*identity, "hashed noise"] if self.hashes_noise else identity
