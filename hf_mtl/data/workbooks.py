"""An Excel workbook's table to rows of strings, as the same sheet saved as CSV would give."""

import datetime
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from openpyxl import load_workbook
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape

from ..errors import UserError
from ..limits import CELL_BYTES
from .files import SizeBudget, open_bytes
from .grid import SAMPLE_ROWS, FileRows, header_below_title, is_blank, under_header, usual_names

_SHEET_ROWS = 1_048_576
_REMEDY = "Copy the table alone to a new workbook, or save it as CSV."


def read_workbook(path: Path) -> FileRows:
    # SyntaxError is what XML parsers derive their errors from.
    with open_bytes(path, BadZipFile, KeyError, ValueError, SyntaxError) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and features that it would not save
        data = file.read()
        SizeBudget(path, _REMEDY).spend(sum(part.file_size for part in ZipFile(io.BytesIO(data)).infolist()), path)
        values, formulas = (load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (True, False))
        budget = SizeBudget(path, _REMEDY)  # shared texts and skipped cells take no room in the archive
        visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
        samples = {sheet.title: list(islice(_texts(sheet, path, budget), SAMPLE_ROWS)) for sheet in visible}
        name = _table_sheet(path, samples)
        where = f"{path} (sheet {name!r})"
        rows = list(_texts(values[name], path, budget))
        skipped = header_below_title(list(_padded(samples[name], max(map(len, samples[name]))))) or 0
        del rows[:skipped]
        width = _table_width(rows, where, skipped + 1)
        budget.spend(CELL_BYTES * sum(width - len(row) for row in rows), f"{where}, row {skipped + len(rows)}")
        _refuse_uncalculated(values[name], formulas[name], where)
    return under_header(enumerate(_padded(rows, width), skipped + 1), where, skipped + 1)


def _padded(rows: list[list[str]], width: int) -> Iterator[list[str]]:
    return (row + [""] * (width - len(row)) for row in rows)


def _table_width(rows: list[list[str]], where: str, first_line: int) -> int:
    width = next(filter(None, map(len, rows)))
    for line, row in enumerate(rows, first_line):
        if len(row) > width:
            raise UserError(
                f"{where}, cell {get_column_letter(len(row))}{line}: its column has no name. Name the column, or "
                "clear the cell. If a title or note stands above the column names, delete it."
            )
    return width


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


def _texts(sheet: Any, path: Path, budget: SizeBudget) -> Iterator[list[str]]:
    """Each row, up to its last filled cell."""
    where = f"{path} (sheet {sheet.title!r})"
    for line, cells in enumerate(_cells(sheet), 1):
        if line > _SHEET_ROWS:
            raise UserError(f"{where} goes on beyond row {_SHEET_ROWS:,}, a sheet's last. {_REMEDY}")
        if cells:
            size = CELL_BYTES * len(cells) + sum(len(cell.value) for cell in cells if isinstance(cell.value, str))
            budget.spend(size, f"{where}, cell {get_column_letter(len(cells))}{line}")
        row = list(map(_text, cells))
        while row and not row[-1].strip():
            row.pop()
        yield row


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value) if value else ""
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
