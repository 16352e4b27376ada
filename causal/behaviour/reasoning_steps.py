"""Reasoning as tokens cut into steps, and the cue that asks for the answer after them.

Reasoning stays as token ids throughout, because decoding a text and encoding it again may change
its tokens. Regular expressions are matched on the decoded text, and their offsets are mapped back
to the boundaries of tokens. A model without a tokenizer works too, with ids for separator and cue.

The `Encoder` is the model's tokeniser: `piece` gives the ids of a text with no special tokens, and
`show` gives each token's text. A *foil* is the rival that an answer is contrasted with, and an
`AnyOf` is a set of alternatives. A `Plain` is a text or a tuple of token ids.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import regex

from causal.data.fields import AnyOf, Plain
from causal.data.prompts import Prompts
from causal.data.sequences import TokenSequence
from causal.data.tokenising.encoding import Encoder
from causal.support.errors import CausalError, attempt
from causal.support.ranks import current_ranks

Tokens: TypeAlias = tuple[int, ...]
# The user's function from a step to a wrong version: a text, or ids if there is no tokenizer.
Corrupt: TypeAlias = Callable[[Any], object]
# A step is a line or a sentence. The full stop after the number of a list's item ends none.
SEPARATOR = r"\n\s*|(?<=[.!?])(?<!(?:^|\n)\s*\d+\.)\s+"
CUE = "\nThe answer is"
_LETTER_OR_DIGIT = r"[\p{L}\p{N}]"
# A number may have commas and a decimal point inside it.
_WORD_OR_NUMBER = _LETTER_OR_DIGIT + r"+(?:[.,]\d+)*"
# The answer and the foil of each example, as token ids, under `Prompts`' names for them.
Answers: TypeAlias = dict[str, list[Tokens | AnyOf] | None]


class _TokenKind(NamedTuple):
    """What a corrupted token keeps if it can, so that the wrong step still reads like a step."""

    is_number: bool
    starts_word: bool


def joined(steps: Sequence[Tokens]) -> Tokens:
    """Returns the tokens of the steps, one step after another."""
    return tuple(chain.from_iterable(steps))


class StepCutter:
    """Cuts reasoning into steps, finds the cue and the answer in it, and corrupts its steps.

    Attributes:
        separator: A regular expression for what ends a step, or the id of the token that does.
        typed_cue: The cue as the user gave it: a text, or token ids.
        cue: The cue's token ids.
    """

    def __init__(self, encoder: Encoder, separator: str | int, cue: str | Sequence[int]) -> None:
        if encoder.tokenizer is None and (isinstance(separator, str) or isinstance(cue, str)):
            raise CausalError(
                "The model has no tokenizer. Give cue= as token ids, and separator= as one."
            )
        if isinstance(separator, str):
            # `attempt` returns an error in place of raising it.
            outcome = attempt(lambda: regex.compile(separator))
            if isinstance(outcome, Exception):
                raise CausalError(
                    f"separator is a regular expression, unlike {separator!r}: {outcome}."
                )
        self.encoder = encoder
        self.separator = separator
        self.typed_cue: Plain = cue if isinstance(cue, str) else tuple(cue)
        self.cue = self.encode(self.typed_cue)
        if not self.cue:
            raise CausalError("cue is empty. Give the words that lead to the answer.")

    def encode(self, text: Plain) -> Tokens:
        """Returns the tokens that the text has in the midst of a longer one.

        Some tokenizers put a space at the start of a text. So this encodes it after a character
        that it will not merge with, and drops that character's tokens.
        """
        if not isinstance(text, str):
            return self.encoder.piece(text)
        context = "a" if text[:1].isspace() else "\n"
        context_ids = self.encoder.piece(context)
        ids = self.encoder.piece(context + text)
        if ids[: len(context_ids)] == context_ids:
            return ids[len(context_ids) :]
        return self.encoder.piece(text)

    def decode(self, tokens: Tokens) -> str:
        """Returns the tokens' text, or without a tokenizer their ids with spaces between."""
        gap = "" if self.encoder.tokenizer else " "
        return gap.join(self.encoder.show(tokens))

    def split(self, tokens: Tokens) -> list[Tokens]:
        """Cuts the tokens into steps, each of which keeps the separator that ends it."""
        if isinstance(self.separator, str):
            cuts = _cuts_at_matches(self.separator, self.encoder.show(tokens))
        else:
            cuts = [index + 1 for index, token in enumerate(tokens) if token == self.separator]
        bounds = sorted({0, *cuts, len(tokens)})
        return [tokens[start:stop] for start, stop in pairwise(bounds)]

    def before_the_cue(self, tokens: Tokens) -> Tokens:
        """Returns the tokens up to any cue. A model that writes the cue has ended its reasoning."""
        if isinstance(self.typed_cue, str):
            pieces = self.encoder.show(tokens)
            cue_start = "".join(pieces).find(self.typed_cue.strip() or self.typed_cue)
            if cue_start < 0:
                return tokens
            token_ends = list(accumulate(map(len, pieces)))
            return tokens[: np.searchsorted(token_ends, cue_start, "right")]
        for start in range(len(tokens)):
            if tokens[start : start + len(self.cue)] == self.cue:
                return tokens[:start]
        return tokens

    def first_word(self, tokens: Tokens) -> Tokens:
        """Returns an answer's tokens up to the end of its first word or number."""
        if self.encoder.tokenizer is None:
            return tokens[:1]
        pieces = self.encoder.show(tokens)
        word = regex.search(_WORD_OR_NUMBER, "".join(pieces))
        if word is None:
            return tokens
        return tokens[: np.searchsorted(_start_offsets(pieces), word.end())]

    def encode_answers(self, prompts: Prompts) -> Answers:
        """Returns the prompts' `answer` and `foil` as the tokens that they have after the cue."""
        # The cue alone serves as each prompt, as only the answers' tokens are wanted.
        cued = Prompts([self.typed_cue] * len(prompts), prompts.answer, prompts.foil)
        seqs = self.encoder.examples(cued)
        answers = [_scored_tokens(seq, foil=False) for seq in seqs]
        foils = [_scored_tokens(seq, foil=True) for seq in seqs] if prompts.foil else None
        return {"answer": answers, "foil": foils}

    def corrupt_step(
        self,
        steps: Sequence[Tokens],
        index: int,
        generator: np.random.Generator,
        corrupt: Corrupt | None,
    ) -> Tokens:
        """Returns a wrong version of `steps[index]`, made by the user's `corrupt` if there is one.

        By default, each token of its words becomes another from the same reasoning. In a step with
        numbers only those change, as a slip in arithmetic would change them.
        """
        step = steps[index]
        if corrupt is not None:
            return self._apply_corruption(corrupt, step)
        kinds = self._swappable_tokens(joined(steps))
        has_numbers = any(token in kinds and kinds[token].is_number for token in step)

        def swap(token: int) -> int:
            if token not in kinds or (has_numbers and not kinds[token].is_number):
                return token
            others = [other for other in kinds if other != token]
            same_kind = [other for other in others if kinds[other] == kinds[token]]
            # If the reasoning has no other token, the encoder's `blank` is an ordinary one to use.
            return int(generator.choice(same_kind or others or [self.encoder.blank]))

        return tuple(swap(token) for token in step)

    def _apply_corruption(self, corrupt: Corrupt, step: Tokens) -> Tokens:
        """Hands the step to the user's function, and returns the tokens of its result."""
        new_step = corrupt(self.decode(step) if self.encoder.tokenizer else list(step))
        new_step = current_ranks().first(new_step)  # The function may ask a service, or a clock.
        if not isinstance(new_step, str | list | tuple):
            raise CausalError(f"corrupt returned {new_step!r:.60}. Return the step's new text.")
        return self.encode(new_step if isinstance(new_step, str) else tuple(new_step))

    def _swappable_tokens(self, tokens: Tokens) -> dict[int, _TokenKind]:
        """Returns the kind of each token that has a letter or a digit, in order of appearance.

        Without a tokenizer, all tokens but the separator are of one kind.
        """
        if self.encoder.tokenizer is None:
            kind = _TokenKind(is_number=False, starts_word=False)
            return {token: kind for token in tokens if token != self.separator}
        # With `alone`, a token's text does not depend on its neighbours.
        pieces = self.encoder.show(list(tokens), alone=True)
        return {
            token: _TokenKind(is_number=piece.strip().isdigit(), starts_word=piece[:1].isspace())
            for token, piece in zip(tokens, pieces, strict=True)
            if regex.search(_LETTER_OR_DIGIT, piece)
        }


def _start_offsets(pieces: Sequence[str]) -> list[int]:
    """Returns the character at which each token's text starts, once they are joined."""
    return list(accumulate(map(len, pieces), initial=0))[:-1]


def _cuts_at_matches(separator: str, pieces: Sequence[str]) -> list[int]:
    """Returns the index of the token after each match, unless all on one side of it is blank."""
    token_starts = _start_offsets(pieces)
    cuts = []
    for match in regex.finditer(separator, "".join(pieces)):
        # A space belongs to the word after it.
        end = match.start() + len(match[0].rstrip(" "))
        cut = int(np.searchsorted(token_starts, end))
        if "".join(pieces[:cut]).strip() and "".join(pieces[cut:]).strip():
            cuts.append(cut)
    return cuts


def _scored_tokens(seq: TokenSequence, foil: bool) -> Tokens | AnyOf:
    """Returns the ids of the sequence's answer or foil, or an `AnyOf` if it has several."""
    # `scored` numbers each alternative's ids, with even columns for answers and odd ones for foils.
    parity = 1 if foil else 0
    members = [ids for column, ids in seq.scored.items() if column % 2 == parity]
    return members[0] if len(members) == 1 else AnyOf(members)
