"""An Excel workbook's table to rows of strings, as the same sheet saved as CSV would give."""

import datetime
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from ..errors import UserError
from .files import open_bytes
from .grid import SAMPLE_ROWS, FileRows, header_below_title, is_blank, under_header, usual_names


def read_workbook(path: Path) -> FileRows:
    # SyntaxError is what XML parsers derive their errors from.
    with open_bytes(path, BadZipFile, KeyError, ValueError, SyntaxError) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and features that it would not save
        data = file.read()
        values, formulas = (load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (True, False))
        visible = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
        name = _table_sheet(path, {name: list(islice(_texts(values[name]), SAMPLE_ROWS)) for name in visible})
        where = f"{path} (sheet {name!r})"
        rows = list(_texts(values[name]))
        _refuse_uncalculated(values[name], formulas[name], where)
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    skipped = header_below_title(rows[:SAMPLE_ROWS]) or 0
    return under_header(enumerate(rows[skipped:], skipped + 1), where, skipped + 1)


def _table_sheet(path: Path, samples: dict[str, list[list[str]]]) -> str:
    """The only sheet with data, or else the only one with usual column names."""
    filled = [name for name, rows in samples.items() if not all(map(is_blank, rows))]
    if not filled:
        raise UserError(f"{path} has no rows. It needs column names and at least one row of data.")
    tables = [name for name in filled if any(map(usual_names, samples[name]))] or filled
    if len(tables) > 1:
        raise UserError(f"{path} has tables on several sheets ({', '.join(tables)}). Hide or delete all but one.")
    return tables[0]


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    return sheet.iter_rows()


def _texts(sheet: Any) -> Iterator[list[str]]:
    return ([_text(cell) for cell in row] for row in _cells(sheet))


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # a code that the sheet shows as 007
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)


def _refuse_uncalculated(values: Any, formulas: Any, where: str) -> None:
    """A formula that no spreadsheet has run has no stored result, and would be read as a blank."""
    for results, written in zip(_cells(values), _cells(formulas), strict=True):
        for result, cell in zip(results, written, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                raise UserError(
                    f"{where}, cell {cell.coordinate}: the formula has no stored result. "
                    "Open and save the workbook in a spreadsheet program, or store the cell as text."
                )
