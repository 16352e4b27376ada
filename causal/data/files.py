"""Turns a table's columns into the fields of `Prompts` and `Pairs`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from causal.data import fields
from causal.data.conversations import is_conversation
from causal.data.headers import Table, blank, key, read_table
from causal.errors import CausalError, unknown

_SYNONYMS = {"prompt": "text", "corrupted": "corrupt"}
_SPAN = re.compile(r"(corrupt[ _])?span\s*:\s*(.+)", re.IGNORECASE)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def read_fields(
    source: Any, required: Sequence[str], columns: Mapping[str, str] | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The keyword arguments of `Prompts` or `Pairs`."""
    known = (*required, "answer", "foil", "prefix", "text_pair")
    known += ("corrupt_pair",) * ("corrupt" in required)
    renamed = {key(theirs): ours for ours, theirs in (columns or {}).items()}
    for ours in renamed.values():
        if ours not in known:
            raise unknown("key of columns=", ours, known)

    def role(name: object) -> str:
        usual = _SYNONYMS.get(key(name), key(name))
        return renamed.get(key(name), "" if usual in renamed.values() else usual)

    def prepare(record: dict[str, Any]) -> dict[str, Any]:
        nested = pd.json_normalize(record).iloc[0] if any("." in name for name in renamed) else {}
        if "text" in required and "text" not in (*map(role, record), *renamed.values()):
            record = {_text_if_messages(name, cell): cell for name, cell in record.items()}
        return counterfact(record) | {k: v for k, v in nested.items() if key(k) in renamed} | record

    wanted = list(dict.fromkeys([*required, *renamed.values()]))
    sheet, encoding = options.pop("sheet", None), options.pop("encoding", None)
    table = read_table(source, wanted, role, sheet, encoding, prepare)
    found, data, spans, corrupt_spans = (dict[str, Any]() for _ in range(4))
    for name in map(str, table.cells):
        values = table.cells[name].tolist()
        if role(name) in found:
            raise CausalError(f"{table.origin}: two columns mean {role(name)!r}. Rename one.")
        if role(name) in known:
            if role(name) in required or not all(map(blank, values)):
                found[role(name)] = table.filled(name, may_be_empty=role(name) == "prefix")
        elif match := _SPAN.fullmatch(name):
            cells = [cell or None for cell in table.filled(name, may_be_empty=True)]
            (corrupt_spans if match[1] else spans)[match[2]] = cells
        else:
            data[name] = values if table.typed else _numbers_if_lossless(values)
    for side in required:
        found[side] = list(_with_conversations(table, found[side]))
    for name, cells in corrupt_spans.items():
        both = zip(spans.get(name, [None] * len(cells)), cells, strict=True)
        spans[name] = [(clean, corrupt or clean) for clean, corrupt in both]
    if "text_pair" not in found:
        _check_spans(table, spans, {side: found[side] for side in required})
    found["spans"] = spans | dict(options.pop("spans", None) or {})
    found["data"] = data | dict(options.pop("data", None) or {})
    return found | options


def _text_if_messages(name: str, cell: object) -> str:
    return "text" if key(name) == "messages" and not isinstance(cell, str) else name


def _with_conversations(table: Table, cells: list[Any]) -> Iterator[Any]:
    for number, cell in zip(table.cells.index, cells, strict=True):
        where = f"{table.origin}, row {number}"
        yield fields.as_conversation(where, cell) if is_conversation(cell) else cell


def counterfact(record: dict[str, Any]) -> dict[str, Any]:
    """The columns in a record of CounterFact (Meng et al. 2022); none for any other."""
    try:
        rewrite = record["requested_rewrite"]
        (before, after), subject = rewrite["prompt"].split("{}"), rewrite["subject"]
        answer, foil = (" " + rewrite[f"target_{name}"]["str"] for name in ("true", "new"))
        text, span = before + subject + after, (len(before), len(before) + len(subject))
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
    return {"text": text, "answer": answer, "foil": foil, "span:subject": span}


def _check_spans(table: Table, spans: Mapping[str, list[Any]], sides: Mapping[str, Any]) -> None:
    """Here, so that an error can name the file's row."""
    for name, cells in spans.items():
        for side, texts in sides.items():
            for number, cell, text in zip(table.cells.index, cells, texts, strict=True):
                if (span := fields.side_of(cell, side)) is not None:
                    where = f"{table.origin}, row {number}: span {name!r}"
                    fields.locate_one(where, span, fields.typed(text))


def _numbers_if_lossless(values: list[Any]) -> list[Any]:
    """Numbers, if every cell of the column is one written plainly; "007" keeps it text.

    So do two cells such as "1.1" and "1.10", which are different labels but the same number.
    """
    if all(isinstance(value, str) and _NUMBER.fullmatch(value) for value in values):
        numbers = [json.loads(value) for value in values]
        # A result holds the column in one dtype, in which large integers may be rounded.
        if pd.Series(numbers).nunique() == len(set(values)):
            return numbers
    return [str(value) if isinstance(value, str) else value for value in values]
