"""Reads the fields of `Prompts` and `Pairs` from tables as people save them."""

import csv
import datetime
import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from causal.data import fields
from causal.errors import CausalError, unknown

_SYNONYMS = {"prompt": "text", "corrupted": "corrupt"}
_OPTIONAL = ("answer", "foil", "prefix")
_SPAN = re.compile(r"(corrupt[ _])?span\s*:\s*(.+)", re.IGNORECASE)

Row = tuple[int, list[Any]]


@dataclass
class Table:
    """A header and the rows under it, each with its number in the file."""

    origin: str
    header: list[str]
    rows: list[Row]
    typed: bool = True

    def column(self, index: int) -> list[Any]:
        return [cells[index] for _, cells in self.rows]

    def texts(self, name: str) -> list[str]:
        """A column of a public data set: filled, and without spaces at its ends."""
        index = [_key(own) for own in self.header].index(_key(name))
        return [str(value).strip() for value in _filled(self, name, self.column(index), False)]

    def error(self, number: int, cause: str) -> CausalError:
        return CausalError(f"{self.origin}, row {number}: {cause}")


def read_fields(
    source: Any, required: Sequence[str], columns: Mapping[str, str] | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The keyword arguments of `Prompts` or `Pairs`."""
    renamed = {_key(theirs): ours for ours, theirs in (columns or {}).items()}
    for ours in renamed.values():
        if ours not in (*required, *_OPTIONAL):
            raise unknown("key of columns=", ours, (*required, *_OPTIONAL))

    def role(name: Any) -> str:
        key = _key(name)
        usual = _SYNONYMS.get(key, key)
        return renamed.get(key, "" if usual in renamed.values() else usual)

    wanted = list(dict.fromkeys([*required, *renamed.values()]))
    table = read_table(
        source, wanted, role, options.pop("sheet", None), options.pop("encoding", None)
    )
    found: dict[str, Any] = {}
    data: dict[str, Any] = {}
    spans: dict[str, list[Any]] = {}
    corrupt_spans: dict[str, list[Any]] = {}
    for index, name in enumerate(table.header):
        values = table.column(index)
        if role(name) in (*required, *_OPTIONAL):
            if role(name) in found:
                raise CausalError(f"{table.origin}: two columns mean {role(name)!r}. Rename one.")
            if role(name) in required or not all(map(_blank, values)):
                found[role(name)] = _filled(table, name, values, role(name) == "prefix")
        elif match := _SPAN.fullmatch(name):
            cells = [None if _blank(value) else value for value in values]
            (corrupt_spans if match[1] else spans)[match[2]] = cells
        else:
            data[name] = values if table.typed else _numbers_if_lossless(values)
    for name, cells in corrupt_spans.items():
        both = zip(spans.get(name, [None] * len(cells)), cells, strict=True)
        spans[name] = [(clean, corrupt or clean) for clean, corrupt in both]
    for name, cells in spans.items():
        _check_spans(table, name, cells, {side: found[side] for side in required})
    found["spans"] = spans | dict(options.pop("spans", None) or {})
    found["data"] = data | dict(options.pop("data", None) or {})
    return found | options


def read_table(
    source: Any,
    wanted: Sequence[str],
    role: Callable[[Any], str],
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """The table whose header has a column in each `wanted` role."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        candidates = _candidates(path, sheet, encoding)
    else:
        if not isinstance(source, pd.DataFrame) and not hasattr(source, "to_pandas"):
            raise CausalError(
                f"Cannot read a {type(source).__name__}. Give a path, a DataFrame, or one split "
                "of a dataset."
            )
        frame = source if isinstance(source, pd.DataFrame) else source.to_pandas()
        cells = [[fields.plain(cell) for cell in row] for row in frame.itertuples(index=False)]
        candidates = [Table("The table", [], [(-1, list(frame.columns)), *enumerate(cells)])]
    headed = [
        (table, at) for table in candidates if (at := _header_row(table, wanted, role)) is not None
    ]
    if not headed:
        first = next((cells for _, cells in candidates[0].rows if not all(map(_blank, cells))), [])
        raise CausalError(
            f"{candidates[0].origin}: no header row has the columns {list(wanted)}; the first row "
            f"is {first!r:.200}. Rename the columns, or pass columns={{{wanted[0]!r}: 'yours'}}."
        )
    if len({table.origin for table, _ in headed}) > 1:
        origins = "; ".join(table.origin for table, _ in headed)
        raise CausalError(f"Several sheets hold such a table ({origins}). Pick one with sheet=.")
    # Of several delimiters that fit, the right one splits the header furthest.
    return _below_header(*max(headed, key=lambda found: len(found[0].rows[found[1]][1])))


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        text = path.read_bytes().decode(encoding or "utf-8-sig")
    except OSError as error:
        raise CausalError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        row = error.object[: error.start].count(b"\n") + 1
        raise CausalError(
            f"{path}, row {row}: not {encoding or 'UTF-8'} text. Save the file as UTF-8, or pass "
            "encoding= (such as 'cp1252' or 'utf-16')."
        ) from None
    return text


def read_json(path: str | os.PathLike[str], kind: type = list) -> Any:
    try:
        content = json.loads(read_text(Path(path).expanduser()))
    except json.JSONDecodeError as error:
        raise CausalError(
            f"{path}, row {error.lineno}: not JSON ({error.msg}). Correct it."
        ) from None
    if not isinstance(content, kind) or not content:
        raise CausalError(f"{path} must hold a JSON {kind.__name__} with content. Check the file.")
    return content


def read_records(path: str | os.PathLike[str], names: Sequence[str]) -> list[dict[str, Any]]:
    """A JSON list of objects, each of which has text under these names."""
    records: list[dict[str, Any]] = read_json(path)
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict) or not all(isinstance(record.get(n), str) for n in names):
            raise CausalError(f"{path}, record {number}: give it the text fields {list(names)}.")
    return records


def _candidates(path: Path, sheet: str | None, encoding: str | None) -> list[Table]:
    """Each way of cutting the file into rows: one per delimiter, or one per sheet."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        return _sheets(path, sheet)
    if suffix in (".jsonl", ".ndjson"):
        return [_json_lines(path, read_text(path, encoding))]
    if suffix not in (".csv", ".tsv", ".txt"):
        raise CausalError(f"Cannot read {path}. Save it as .csv, .tsv, .jsonl or .xlsx.")
    text = read_text(path, encoding)
    return [_delimited(path, text, delimiter) for delimiter in ",;\t|"]


def _delimited(path: Path, text: str, delimiter: str) -> Table:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows: list[Row] = []
    try:
        for number, cells in enumerate(reader, 1):
            rows.append((number, cells))
    except csv.Error as error:
        # Only an error if this turns out to be the file's delimiter.
        cause = f"broken quoting ({error}). Quote the whole cell and double the quotes inside it."
        rows.append((len(rows) + 1, [CausalError(cause)]))
    return Table(str(path), [], rows, typed=False)


def _json_lines(path: Path, text: str) -> Table:
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise CausalError(
                f"{path}, row {number}: not JSON ({error.msg}). Correct it."
            ) from None
        if not isinstance(record, dict):
            raise CausalError(f"{path}, row {number}: write one JSON object per line.")
        records.append((number, record))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(number, [record.get(key) for key in header]) for number, record in records]
    return Table(str(path), [], [(0, list(header)), *rows])


def _sheets(path: Path, sheet: str | None) -> list[Table]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise CausalError(f"Cannot read {path} as a workbook: {error}. Save it as .xlsx.") from None
    if sheet is not None and sheet not in book.sheetnames:
        raise unknown(f"sheet of {path}", sheet, book.sheetnames)
    return [
        Table(
            f"{path}, sheet {page.title!r}",
            [],
            [(number, [_shown(cell) for cell in row]) for number, row in enumerate(page.rows, 1)],
            typed=False,
        )
        for page in book.worksheets
        if sheet in (None, page.title)
    ]


def _shown(cell: Any) -> Any:
    """A cell as the text that was typed; a number must not become a token id."""
    if cell.value is None:
        return ""
    if isinstance(cell.value, bool | datetime.date | datetime.time):
        return cell.value
    if isinstance(cell.value, int) and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value)


def _key(name: Any) -> str:
    return str(name).strip().lower()


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return value == ""
    return bool(pd.api.types.is_scalar(value) and pd.isna(value))


def _header_row(table: Table, wanted: Sequence[str], role: Callable[[Any], str]) -> int | None:
    rows = table.rows[:1] if table.typed else table.rows
    hits = (at for at, (_, cells) in enumerate(rows) if set(wanted) <= set(map(role, cells)))
    first = next(hits, None)
    if first is not None and sum(not _blank(cell) for cell in rows[first][1]) == 1:
        filled = (at for at in range(first + 1, len(rows)) if not all(map(_blank, rows[at][1])))
        below = next(filled, None)
        for at in hits:
            if at == below or rows[at][1] == rows[first][1]:
                raise table.error(
                    rows[at][0],
                    f"both this and row {rows[first][0]} could be the header. Delete the one that "
                    "is not; or if this is a prompt, rename the column and name it in columns=.",
                )
    return first


def _below_header(table: Table, at: int) -> Table:
    raw = table.rows[at][1]
    names = [str(name).strip() for name in raw]
    if not table.typed and len(raw) > 1 and all(str(name)[:1] == " " for name in raw[1:]):
        raise table.error(
            table.rows[at][0],
            "a space follows each delimiter, so it is unclear which leading spaces belong to the "
            "text. Remove those that do not, in the header too.",
        )
    named = [index for index, name in enumerate(names) if name]
    header = [names[index] for index in named]
    if len(set(header)) < len(header):
        raise table.error(table.rows[at][0], f"a column name repeats in {header}. Rename it.")
    rows = []
    for number, cells in table.rows[at + 1 :]:
        if cells and isinstance(cells[0], CausalError):
            raise table.error(number, str(cells[0]))
        # Files that were joined repeat their header.
        if (cells == raw and not table.typed) or all(
            _blank(cell) or not str(cell).strip() for cell in cells
        ):
            continue
        # Cells left of the first name are an index, as pandas writes one.
        stray = [
            c for i, c in enumerate(cells) if i > named[0] and i not in named and not _blank(c)
        ]
        if stray:
            raise table.error(
                number,
                f"more cells than the header has names: {cells!r:.200}. Put text that contains "
                "the delimiter in double quotes, or name the column.",
            )
        rows.append((number, [cells[index] if index < len(cells) else "" for index in named]))
    if not rows:
        raise CausalError(f"{table.origin} has a header but no examples. Add rows under it.")
    return Table(table.origin, header, rows, table.typed)


def _filled(table: Table, name: str, values: list[Any], may_be_empty: bool) -> list[Any]:
    for (number, _), value in zip(table.rows, values, strict=True):
        if _blank(value) and not may_be_empty:
            raise table.error(number, f"{name!r} is empty. Fill it in, or delete the row.")
        if not _blank(value) and (
            isinstance(value, bool) or not isinstance(value, str | int | list | tuple)
        ):
            raise table.error(
                number, f"{name!r} holds {value!r}, which is not text. Store the column as text."
            )
    return ["" if _blank(value) else value for value in values]


def _check_spans(table: Table, name: str, cells: list[Any], sides: Mapping[str, Any]) -> None:
    for side, texts in sides.items():
        for (number, _), cell, text in zip(table.rows, cells, texts, strict=True):
            if (span := fields.side_of(cell, side)) is not None:
                fields.locate_one(f"{table.origin}, row {number}: span {name!r}", span, text)


def _numbers_if_lossless(values: list[Any]) -> list[Any]:
    """Numbers, if every cell of the column is one written plainly; "007" keeps it text."""
    plain = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
    if all(isinstance(value, str) and plain.fullmatch(value) for value in values):
        return [json.loads(value) for value in values]
    return values
