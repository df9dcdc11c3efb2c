"""JSON text and Python records to Arrow columns, with no value retyped."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..errors import UserError

_NEXT_VALUE = re.compile(r"[^ \t\r\n]")
_UNCONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeEncodeError)


def parse_json(text: str, where: str, *, one_per_line: bool) -> pa.Table:
    """A table from one object per line, or from a document that holds a list of rows or a mapping of columns."""
    numbered = list(_values(text, where))
    values = [value for _, value in numbered]
    if len(values) == 1 and not (one_per_line and isinstance(values[0], dict)):
        return from_records(_document_rows(values[0], where), where)
    return from_records(values, where, [line for line, _ in numbered])


def from_records(records: Sequence[Any], where: str, lines: Sequence[int] | None = None) -> pa.Table:
    """A table over the keys of all records. A missing key is a blank cell."""
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise UserError(
                f"{where}, {_place(index, lines)}: found {record!r:.60} instead of a row. "
                'Write each row as an object, such as {"text": "…", "label": "…"}.'
            )
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({str(name): to_column([row.get(name) for row in records], name, where, lines) for name in names})


def to_column(cells: list[Any], name: str, where: str, lines: Sequence[int] | None = None) -> pa.Array:
    """One column. NaN is blank, and so is an empty string among values that are not strings."""
    try:
        return _array(cells)
    except _UNCONVERTIBLE:
        cells = [None if isinstance(cell, str) and not cell else cell for cell in cells]
    try:
        return _array(cells)
    except _UNCONVERTIBLE:
        index = _first_misfit(cells)
    earlier = next((f" after {cell!r:.60}" for cell in cells[:index] if cell is not None), "")
    raise UserError(
        f"{where}, {_place(index, lines)}: column {name!r} cannot hold {cells[index]!r:.60}{earlier}. Its values "
        "must all be of one type: valid text, numbers of at most 64 bits, true/false, or lists of one of these. "
        "Put every text in quotes, and write a blank as null."
    )


def _array(cells: list[Any]) -> pa.Array:
    array = pa.array(cells, from_pandas=True)
    if pa.types.is_floating(array.type) and bool in set(map(type, cells)):
        raise pa.ArrowTypeError("true or false among numbers")  # which Arrow has just turned into 1.0 or 0.0
    return array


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


def _place(index: int, lines: Sequence[int] | None) -> str:
    return f"line {lines[index]}" if lines else f"row {index + 1}"


def _values(text: str, where: str) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value, with the line on which it starts."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            began = f" in the value that starts on line {line}" if error.lineno != line else ""
            raise UserError(
                f"{where}, line {error.lineno}, character {error.colno}: invalid JSON{began} ({error.msg}). "
                "Correct or delete it."
            ) from None
        except (RecursionError, ValueError):
            raise UserError(f"{where}, line {line}: a value is nested too deeply or too long. Delete it.") from None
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
    if columns and all(isinstance(column, dict) for column in columns):  # the default of pandas' `to_json`
        return [{name: column.get(key) for name, column in document.items()} for key in columns[0]]
    if not all(isinstance(column, list) for column in columns):
        return [document]
    if len({len(column) for column in columns}) > 1:
        lengths = ", ".join(f"{name}: {len(column)}" for name, column in document.items())
        raise UserError(f"{where}: the columns differ in length ({lengths}). Give each one value per row.")
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
