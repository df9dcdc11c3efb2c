"""JSON text and Python records to Arrow columns, with no value retyped."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, Json

from ..errors import UserError
from ..limits import CELL_BYTES, MAX_COLUMNS, MAX_DEPTH, MAX_EXPANSION, unpacked_limit
from .files import text_lines
from .grid import FileRows
from .row_numbers import remember_lines, row_names

_NEXT_VALUE = re.compile(r"[^ \t\r\n]")
_UNCONVERTIBLE = (pa.ArrowException, OverflowError, RecursionError, TypeError, ValueError)
_CONTAINERS = list | tuple | dict | np.ndarray
_LIST_DEPTH = 4  # lists within lists that stay Arrow lists
_TOO_DEEP = f"a value is nested too deeply (over {MAX_DEPTH} levels) or too long. Delete it."


def read_json(path: Path, *, one_per_line: bool) -> FileRows:
    """One object per line, or a document with a list of rows or a mapping of columns, whose rows all have line 0."""
    values = json_values(path, one_per_line=one_per_line)
    first = list(islice(values, 2))
    if len(first) == 1 and not (one_per_line and isinstance(first[0][1], dict)):
        records = _document_rows(first[0][1], str(path))
        names = _keys(((0, record) for record in records), str(path))
        return FileRows(names, ((0, [record.get(name) for name in names]) for record in records))
    names = _keys(chain(first, values), str(path))  # any line may bring a new key, so the file is read twice
    values = json_values(path, one_per_line=one_per_line)
    return FileRows(names, ((line, [record.get(name) for name in names]) for line, record in values))


def from_records(records: Sequence[Any], where: str, lines: Sequence[int] | None = None) -> Dataset:
    """A table over the keys of all records. A missing key is a blank cell."""
    names = _keys(zip(lines or repeat(0), records, strict=False), where)
    dataset = to_dataset(((name, [row.get(name) for row in records]) for name in names), where, lines)
    if lines:
        remember_lines(dataset, lines)
    return dataset


def _keys(records: Iterable[tuple[int, Any]], where: str) -> list[Any]:
    keys: dict[Any, Any] = {}
    filled = row = 0
    for row, (line, record) in enumerate(records):
        if not isinstance(record, Mapping):
            raise UserError(
                f"{where}, {row_names([row], [line] if line else None)}: found {record!r:.60} instead of a row. "
                'Write each row as an object, such as {"text": "…", "label": "…"}.'
            )
        keys.update(record)
        filled += len(record)
        if len(keys) > MAX_COLUMNS:
            raise UserError(f"{where} has more than {MAX_COLUMNS:,} different keys. Give every row the same keys.")
    if CELL_BYTES * (row + 1) * len(keys) > unpacked_limit(CELL_BYTES * filled):
        raise UserError(
            f"{where} has {row + 1:,} rows and {len(keys):,} different keys, and fills fewer than one cell in "
            f"{MAX_EXPANSION}. Put the keys that few rows have into one object."
        )
    return list(keys)


def to_dataset(columns: Iterable[tuple[str, list[Any]]], where: str, lines: Sequence[int] | None = None) -> Dataset:
    """Named columns of Python values. Those that hold mappings are stored as JSON text."""
    table = pa.table({str(name): _column(cells, name, where, lines) for name, cells in columns})
    features = Features.from_arrow_schema(table.schema)
    features.update({name: _ExactJson() for name, feature in features.items() if isinstance(feature, Json)})
    return Dataset(table, DatasetInfo(features=features))


class _ExactJson(Json):
    """The stock decoder rounds fractions and refuses long whole numbers."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def _column(cells: list[Any], name: str, where: str, lines: Sequence[int] | None) -> pa.Array:
    """NaN is blank, and so is an empty string among values that are not strings."""
    try:
        return _array(cells)
    except _UNCONVERTIBLE:
        cells = [None if isinstance(cell, str) and not cell else cell for cell in cells]
    try:
        return _array(cells)
    except _UNCONVERTIBLE:
        index = _first_misfit(cells)
    earlier = next((f" after {reprlib.repr(cell):.60}" for cell in cells[:index] if cell is not None), "")
    place = row_names([index], [lines[index]] if lines else None)
    raise UserError(
        f"{where}, {place}: column {name!r} cannot hold {reprlib.repr(cells[index]):.60}{earlier}. Its values "
        "must all be of one type: valid text, numbers of at most 64 bits, true/false, lists of one of these, or "
        "objects. Put every text in quotes, and write a blank as null."
    )


def _array(cells: list[Any]) -> pa.Array:
    # Arrow would give every mapping the keys of all the others, in memory that grows with rows times keys.
    for depth, values in enumerate(_levels(cells)):
        if depth > _LIST_DEPTH or any(issubclass(kind, Mapping) for kind in set(map(type, values))):
            soft = all(_is_soft_label(cell) for cell in cells if isinstance(cell, _CONTAINERS | Mapping))
            return pa.array((_json_text(cell, may_be_plain=soft) for cell in cells), pa.json_())
    array = pa.array(cells, from_pandas=True)
    if pa.types.is_floating(array.type) and bool in set(map(type, cells)):
        raise pa.ArrowTypeError("true or false among numbers")  # which Arrow has just turned into 1.0 or 0.0
    return array


def _levels(values: list[Any]) -> Iterator[list[Any]]:
    """The values, then all that they hold, and so on."""
    while values:
        yield values
        if not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, values))):
            return
        values = list(chain.from_iterable(map(_contents, values)))


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()


def _is_soft_label(cell: Any) -> bool:
    """The only mappings that may stand among plain values, which are then hard labels."""
    return isinstance(cell, Mapping) and all(isinstance(value, Real | None) for value in cell.values())


def _json_text(cell: Any, *, may_be_plain: bool) -> str | None:
    if isinstance(cell, _CONTAINERS | Mapping):
        return json.dumps(cell, ensure_ascii=False, default=_jsonable)
    if pd.isna(cell) or cell == "":
        return None
    if may_be_plain:
        return json.dumps(cell, ensure_ascii=False, default=_jsonable)
    raise pa.ArrowTypeError("a plain value among nested ones")


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


def _first_misfit(cells: list[Any]) -> int:
    """Arrow does not say which value it refused, so bisect for the shortest prefix that it refuses."""
    fits, fails = 0, len(cells)
    while fails - fits > 1:
        middle = (fits + fails) // 2
        try:
            _array(cells[:middle])
            fits = middle
        except _UNCONVERTIBLE:
            fails = middle
    return fits


def json_values(path: Path, *, one_per_line: bool, may_spread: bool = True) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value, with the line on which it starts. While each fills one line, memory stays flat."""
    lines = text_lines(path, any_length=not one_per_line)
    for line, text in enumerate(lines, 1):
        if not text.isspace():
            try:
                value = json.loads(text)
            except RecursionError, ValueError:
                if not may_spread and text.strip() in ("[", "{"):
                    raise UserError(
                        f"{path}, line {line}: a value goes on over several lines, so the file cannot be streamed. "
                        "Write one object on each line."
                    ) from None
                yield from _spread_values(text + "".join(lines) if may_spread else text.rstrip(), line, path)
            else:
                if text.count("{") + text.count("[") > MAX_DEPTH:
                    _check_depth(value, line, path)
                yield line, value


def _check_depth(value: Any, line: int, path: Path) -> None:
    if any(islice(_levels([value]), MAX_DEPTH + 1, None)):
        raise UserError(f"{path}, line {line}: {_TOO_DEEP}")


def _spread_values(text: str, first_line: int, path: Path) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder()
    line, start, end = first_line, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            faulty = first_line + error.lineno - 1
            began = f" in the value that starts on line {line}" if faulty != line else ""
            raise UserError(
                f"{path}, line {faulty}, character {error.colno}: invalid JSON{began} ({error.msg}). "
                "Correct or delete it."
            ) from None
        except RecursionError, ValueError:
            raise UserError(f"{path}, line {line}: {_TOO_DEEP}") from None
        _check_depth(value, line, path)
        yield line, value


def _document_rows(document: Any, where: str) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    wrapped = [
        key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    columns = list(document.values())
    if len(wrapped) == 1 and sum(isinstance(column, list) for column in columns) == 1:  # {"data": [rows]}
        return document[wrapped[0]]
    if len(wrapped) > 1:
        raise UserError(f"{where} holds several tables ({', '.join(wrapped)}). Save each as a file of its own.")
    if columns and all(isinstance(column, dict) for column in columns):
        keys = dict.fromkeys(chain.from_iterable(columns))
        if all(map(str.isdecimal, document)) and not all(map(str.isdecimal, keys)):  # rows under their numbers
            return columns
        rows: dict[str, dict[str, Any]] = {key: {} for key in keys}  # pandas' default layout
        for name, column in document.items():
            for key, cell in column.items():
                rows[key][name] = cell
        return list(rows.values())
    if _is_split(document):
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if not all(isinstance(column, list) for column in columns):
        return [document]
    if len({len(column) for column in columns}) > 1:
        lengths = ", ".join(f"{name}: {len(column)}" for name, column in document.items())
        raise UserError(f"{where}: the columns differ in length ({lengths}). Give each one value per row.")
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_split(document: dict[str, Any]) -> bool:
    """Whether it is what pandas writes with `orient="split"`."""
    names, rows = document.get("columns"), document.get("data")
    return (
        document.keys() <= {"columns", "index", "data"}
        and isinstance(names, list)
        and isinstance(rows, list)
        and len({name for name in names if isinstance(name, str)}) == len(names)
        and all(isinstance(row, list) and len(row) == len(names) for row in rows)
    )
