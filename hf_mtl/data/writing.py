"""Write a table as CSV, TSV or JSON Lines: whole or not at all, and never over an input."""

import csv
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from ..errors import UserError
from ..storage.atomic_write import atomic_path
from .files import JSON_LINES, SEPARATORS
from .formulas import protect

Batches = Iterable[dict[str, list[Any]]]


def check_output(
    path: str | Path, inputs: Sequence[str | Path], *, overwrite: bool = False, beside: Sequence[Path] = ()
) -> None:
    """Refuse a table, or files `beside` it, that cannot or must not be written, before the work of filling them."""
    path = Path(path)
    if path.suffix.lower() not in (*SEPARATORS, *JSON_LINES):
        raise UserError(f"Cannot tell which format to write to {path}. End its name with .csv, .tsv or .jsonl.")
    for file in filter(os.path.exists, map(Path.resolve, (path, *beside))):
        if file.is_dir():
            raise UserError(f"{file} is a folder. Name a file to write.")
        if any(os.path.exists(source) and file.samefile(source) for source in inputs):
            raise UserError(f"Writing {file} would overwrite an input. Choose another output file.")
        if not overwrite:
            raise UserError(f"{file} exists. Name another output, or pass --overwrite (in Python, overwrite=True).")
    check_folder(path.resolve().parent)


def check_folder(folder: str | Path) -> None:
    """Refuse a folder that can be neither written to nor made."""
    target = Path(folder).resolve()
    nearest = next(path for path in (target, *target.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another place.")


def write_table(path: str | Path, batches: Batches, *, inputs: Sequence[str | Path]) -> int:
    """Write batches of columns, all with the same names, in the format that `path` ends with. Returns the row count.

    It replaces a file that is there, so ask `check_output` first.
    """
    check_output(path, inputs, overwrite=True)
    separator = SEPARATORS.get(Path(path).suffix.lower())
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_path(path) as draft, draft.open("x", encoding="utf-8", newline="") as file:
            return _write_delimited(file, batches, separator) if separator else _write_json_lines(file, batches)
    except UnicodeEncodeError as error:  # JSON can spell a lone surrogate
        raise UserError(f"The text {error.object!r:.80} holds half a character. Correct it in the input.") from None


def _write_delimited(file: TextIO, batches: Batches, separator: str) -> int:
    writer = csv.writer(file, delimiter=separator)
    names, rows = None, 0
    for batch in batches:
        if names is None:
            names = list(batch)
            writer.writerow(map(_cell, names))
        writer.writerows(zip(*(map(_cell, batch[name]) for name in names), strict=True))
        rows += len(batch[names[0]])
    return rows


def _write_json_lines(file: TextIO, batches: Batches) -> int:
    rows = 0
    for batch in batches:
        for row in zip(*batch.values(), strict=True):
            file.write(_json(dict(zip(batch, map(_without_nan, row), strict=True))) + "\n")
            rows += 1
    return rows


def _cell(value: Any) -> str:
    if _without_nan(value) is None:
        return ""
    return protect(_json(value) if isinstance(value, list | tuple | dict | bool) else str(value))


def _without_nan(value: Any) -> Any:
    return None if value != value else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # Parquet brings dates and decimals
