"""Renders a conversation with the model's own chat template, and finds its turns in the text."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from causal.data.conversations import Chat, Conversation, Span
from causal.data.media import Medium
from causal.data.tokenised import Tokenised
from causal.errors import CausalError, attempt

# Letters alone, which no template escapes or trims.
_MARK = "WHERETHISTURNGOES"
# transformers reads these, and not the template.
_OWN_OPTIONS = ("chat_template", "continue_final_message", "add_generation_prompt")


class ChatTemplate:
    """That of a tokenizer or a processor, with the user's options.

    An image or a sound goes at the start of the first user's turn.
    """

    def __init__(self, owner: Any, chat: Chat, medium: Medium | None = None) -> None:
        self.owner, self.medium = owner, medium
        self.options = dict(chat) if isinstance(chat, Mapping) else {}
        source = getattr(owner, "chat_template", None)
        if not (source := source or self.options.get("chat_template")):
            raise CausalError(
                "the tokenizer has no chat template. Drop chat=True and give plain text, load the "
                "model's chat version, or pass chat={'chat_template': ...}."
            )
        code = f"{source} {self.options.get('chat_template')}"
        for name in self.options:
            if name not in _OWN_OPTIONS and not re.search(rf"\b{re.escape(name)}\b", code):
                raise CausalError(
                    f"the chat template has no option {name!r}, and would ignore it. Drop it from "
                    "chat=, or check its spelling in tokenizer.chat_template."
                )

    def tokenise(self, conversation: Conversation, cut: Callable[[str], Tokenised]) -> Tokenised:
        """Its tokens, whose offsets count in `conversation.typed`."""
        rendered = self._render(conversation)
        tokens = cut(rendered)
        offsets, turns, rewritten = [(0, 0)] * len(tokens.ids), conversation.turns, []
        for number, (start, stop) in enumerate(turns.values()):
            if not (content := conversation.typed[start:stop]).strip():
                continue
            first, last = self._place(conversation, number, rendered)
            # A template may trim a turn, or leave out an earlier turn's thinking.
            kept = content.rfind(rendered[first:last])
            rewritten += [(start, stop)] * (kept < 0)
            shift = start + kept - first
            for index, (a, b) in enumerate(tokens.offsets or ()):
                if a < last and b > first and first < last:
                    inside = (max(a, first) + shift, min(b, last) + shift)
                    offsets[index] = (start, stop) if kept < 0 else inside
        return replace(tokens, offsets=tokens.offsets and offsets, turns=turns, rewritten=rewritten)

    def _place(self, conversation: Conversation, number: int, rendered: str) -> Span:
        """What changes in the text when that message does."""
        contents = conversation.contents
        contents[number] = _MARK
        marked = self._render(conversation.saying(contents))
        if _MARK not in marked:
            role = conversation.messages[number]["role"]
            raise CausalError(
                f"the chat template leaves out message {number}, of the role {role!r}, so the "
                "model would never see it. Move its text into a user's turn."
            )
        before, after = marked.partition(_MARK)[0], marked.rpartition(_MARK)[2]
        first = len(os.path.commonprefix([before, rendered]))
        shared = len(os.path.commonprefix([after[::-1], rendered[first:][::-1]]))
        return first, len(rendered) - shared

    def _render(self, conversation: Conversation) -> str:
        messages = list(conversation.messages)
        roles = [message["role"] for message in messages]
        if self.medium is not None:
            shown = roles.index("user") if "user" in roles else 0
            for number, said in enumerate(conversation.contents):
                parts = [{"type": self.medium}] * (number == shown)
                content = [*parts, {"type": "text", "text": said}]
                messages[number] = messages[number] | {"content": content}
        answering = roles[-1] == "assistant"
        options = {
            "continue_final_message": answering and not self.options.get("add_generation_prompt"),
            "add_generation_prompt": not answering
            and not self.options.get("continue_final_message"),
        } | self.options
        text = attempt(lambda: self.owner.apply_chat_template(messages, tokenize=False, **options))
        if isinstance(text, Exception):
            raise CausalError(
                f"the chat template rejects the roles {roles}: {str(text).rstrip('.'):.300}. "
                "Change the turns to suit it; a system message can go into the first user's turn."
            ) from text
        return str(text)
