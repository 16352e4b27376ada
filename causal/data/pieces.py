"""The text that each token stands for, as the user typed it."""

from __future__ import annotations

from collections.abc import Sequence

from causal.data.encoding import Encoder
from causal.data.prompts import Prompts


def pieces(encoder: Encoder, prompts: Prompts, index: int) -> list[str]:
    """One per token. Where several tokens make one character, the first has it and the rest ""."""
    text = prompts.text[index]
    tokens = encoder.tokenise(text, prompts.bos, prompts.chat)
    if not isinstance(text, str) or prompts.chat or tokens.offsets is None:
        return decoded(encoder, tokens.ids)
    found, done = [], 0
    for shown, (_, stop) in zip(encoder.show(tokens.ids), tokens.offsets, strict=True):
        found.append(text[done:stop] if stop else shown)
        done = max(done, stop)
    return found


def decoded(encoder: Encoder, ids: Sequence[int]) -> list[str]:
    found, start = encoder.show(ids), 0
    while start < len(ids):
        stop = start + 1
        if "\ufffd" in found[start]:
            ends = range(stop, min(start + 8, len(ids)) + 1)
            whole = {end: encoder.tokenizer.decode(ids[start:end]) for end in ends}
            stop = next((end for end in ends if "\ufffd" not in whole[end]), stop)
            found[start:stop] = [whole[stop], *[""] * (stop - start - 1)]
        start = stop
    return found


def word_numbers(found: Sequence[str], special: Sequence[bool]) -> list[int]:
    """Words end at spaces, punctuation and special tokens; an apostrophe stays inside one."""
    numbers, number, last, goes_on = [], -1, "", False
    for piece, after, alone in zip(found, [*found[1:], ""], special, strict=True):
        # Scripts from U+0E00 on (Thai, CJK) mark no words, so their tokens stay apart.
        letter = (
            piece[:1].isalnum() and not "\u0e00" <= piece[:1] < "\u1e00" and piece[:1] < "\u2e80"
        )
        inside = letter or (piece[:1] in "'’" and (piece + after)[1:2].isalnum())
        open_ended = last[-1:].isalnum() or last.isspace() or (last in ("'", "’") and goes_on)
        goes_on = not piece or (inside and open_ended and not alone)
        number += number < 0 or not goes_on
        numbers.append(number)
        last = "" if alone else piece or last
    return numbers
