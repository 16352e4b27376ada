"""Fills in the fields of `from_template`, each of which becomes a span."""

from __future__ import annotations

from collections.abc import Mapping
from string import Formatter
from typing import Any

from causal.data import fields
from causal.data.conversations import BETWEEN_TURNS, Conversation, Span
from causal.errors import CausalError


def checked(template: Any) -> Any:
    """One template or one for each example, as `fields.broadcast` takes them."""
    return template if isinstance(template, str) else fields.texts(template, may_be_empty=True)


def _pieces(template: Any) -> list[str]:
    return template.contents if isinstance(template, Conversation) else [template]


def names(template: Any) -> list[str]:
    """The fields of one template or several."""
    templates = dict.fromkeys(fields.broadcast({"template": checked(template)})["template"])
    texts = (piece for own in templates for piece in _pieces(own))
    found = (name for text in texts for _, name, _, _ in Formatter().parse(text))
    return [name for name in dict.fromkeys(found) if name is not None]


def fill(template: Any, values: Mapping[str, Any]) -> tuple[list[str], Any, dict[str, Any]]:
    """Templates, filled texts and spans. A field's second use is the span `name2`, and so on."""
    wanted = names(template)
    if set(wanted) != set(values):
        raise CausalError(
            f"The template has the fields {wanted}, but values came for {list(values)}. "
            "Name every field, as in '{subject}', and give each a value."
        )
    full = fields.broadcast({"": checked(template), **values})
    templates = full.pop("")
    rows = [_filled(own, {n: full[n][i] for n in wanted}) for i, own in enumerate(templates)]
    filled, labels = [text for text, _ in rows], (name for _, spans in rows for name in spans)
    found = {name: [spans.get(name) for _, spans in rows] for name in dict.fromkeys(labels)}
    if len(filled) == 1:
        return [str(templates[0])], filled[0], rows[0][1]
    return list(map(str, templates)), filled, found


def _filled(template: Any, values: Mapping[str, Any]) -> tuple[Any, dict[str, Span | None]]:
    texts, uses, done = [], dict.fromkeys(values, 0), 0
    spans: dict[str, Span | None] = {}
    for pattern in _pieces(template):
        text = ""
        for literal, name, spec, _ in Formatter().parse(pattern):
            text += literal
            if name is None:
                continue
            piece, start = format(values[name], spec or ""), done + len(text)
            uses[name] += 1
            label = name if uses[name] == 1 else f"{name}{uses[name]}"
            if label != name and label in values:
                raise CausalError(f"The repeat of {name!r} clashes with {label!r}. Rename one.")
            spans[label] = (start, start + len(piece)) if piece else None
            text += piece
        texts.append(text)
        done += len(text) + len(BETWEEN_TURNS)
    return template.saying(texts) if isinstance(template, Conversation) else texts[0], spans
