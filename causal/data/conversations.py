"""`Conversation`: a prompt that is a list of messages, and the names of its turns."""

from __future__ import annotations

import copy
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

from causal.errors import CausalError

Span = tuple[int, int]
# Whether a text is a user's turn, or else options for the chat template.
Chat: TypeAlias = bool | Mapping[str, Any]
# Stands between two messages in the characters that spans count.
BETWEEN_TURNS = "\n"


@dataclass(frozen=True, repr=False)
class Conversation:
    """Attributes:
    messages: Each has a `role` and a `content`, and any further keys that its template reads.
    """

    messages: tuple[dict[str, Any], ...]

    @classmethod
    def of(cls, messages: Iterable[object]) -> Conversation:
        return cls(tuple(_checked(number, own) for number, own in enumerate(messages)))

    @property
    def contents(self) -> list[str]:
        return [message["content"] or "" for message in self.messages]

    @property
    def typed(self) -> str:
        """The characters that spans count."""
        return BETWEEN_TURNS.join(self.contents)

    @property
    def turns(self) -> dict[str, Span]:
        """Each message's name, such as `user.0`, and its part of `typed`."""
        starts = accumulate((len(own) + len(BETWEEN_TURNS) for own in self.contents), initial=0)
        seen, turns = Counter[str](), {}
        for message, content, start in zip(self.messages, self.contents, starts, strict=False):
            turns[f"{message['role']}.{seen[message['role']]}"] = (start, start + len(content))
            seen[message["role"]] += 1
        return turns

    def saying(self, contents: Sequence[str]) -> Conversation:
        """The same turns with other contents."""
        both = zip(self.messages, contents, strict=True)
        return Conversation(tuple(m | {"content": new} if m["content"] else m for m, new in both))

    def __hash__(self) -> int:
        return hash(self.typed)

    def __len__(self) -> int:
        return len(self.messages)

    def __repr__(self) -> str:
        return repr(list(self.messages))


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


def _checked(number: int, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        hint = "Write {'role': 'user', 'content': 'Hello'}."
        if isinstance(message, Mapping) and "messages" in message:
            hint = "Pass each record's 'messages', or use Prompts.read."
        raise CausalError(f"message {number} has no role: {message!r:.80}. {hint}")
    # Many templates write any role as it comes, though the model has never seen it.
    usual = re.sub(r"\W", "", unicodedata.normalize("NFKC", message["role"])).lower()
    if usual != message["role"] and usual in ("system", "user", "assistant", "tool"):
        raise CausalError(f"message {number} has the role {message['role']!r}. Write {usual!r}.")
    # Arrow tables fill in the keys that only other messages have.
    kept = copy.deepcopy({key: value for key, value in message.items() if value is not None})
    content = kept.get("content")
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], Mapping):
        content = content[0].get("text", content)
    if not isinstance(content, str) and not (content is None and "tool_calls" in kept):
        raise CausalError(
            f"the content of message {number} is {content!r:.80}. Give one text; an image or a "
            "sound goes in images= or audio=."
        )
    return kept | {"content": content}


def spans_named(name: str, spans: Mapping[str, Span]) -> list[Span]:
    """The span of that name, a turn counted from the end (`user.-1`), or all of a role's turns."""
    if name in spans:
        return [spans[name]]
    role, back = found.groups() if (found := re.fullmatch(r"(.+)\.(-\d+)", name)) else (name, None)
    turns = [span for own, span in spans.items() if re.fullmatch(re.escape(role) + r"\.\d+", own)]
    return turns if back is None else turns[int(back) :][: len(turns) >= -int(back) > 0]
