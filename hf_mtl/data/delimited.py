"""CSV and TSV files to rows of strings, each cell as written."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from ..errors import UserError
from ..limits import CELL_TOO_LONG, MAX_CELL, TOO_MANY_COLUMNS
from .files import text_lines
from .formulas import restore
from .grid import SAMPLE_ROWS, FileRows, header_below_title, under_header

_SEPARATORS = ("\t", ";", ",", "|")
_SHEET_COLUMNS = 16_384  # a spreadsheet may write them all, most of them empty
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]++|"")*+"(?![^\t\r\n])')


def read_delimited(path: Path, usual_separator: str) -> FileRows:
    """`usual_separator` is the one that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    skipped, separator = _layout(path, usual_separator)
    literal_quotes = separator == "\t" and _quotes_are_text(path, skipped)
    reader = csv.reader(
        islice(text_lines(path), skipped, None),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL,
        strict=True,
    )

    def rows() -> Iterator[tuple[int, list[str]]]:
        line = skipped + 1
        try:
            for row in reader:
                if len(row) > _SHEET_COLUMNS:
                    raise UserError(f"{path}, line {line}: the row has {TOO_MANY_COLUMNS}")
                yield line, [restore(cell) for cell in row]
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            problem = (
                "a cell opens with a double quote but does not end with one. "
                'Put the whole text in double quotes, and write each quote inside it twice ("").'
            )
            if "field limit" in str(error):
                problem = f"{CELL_TOO_LONG} If it opens with a double quote, check that it ends with one."
            raise UserError(f"{path}, line {line}: {problem}") from None

    return under_header(rows(), str(path), skipped + 1)


def _layout(path: Path, usual: str) -> tuple[int, str]:
    """How many lines stand above the header, and the separator."""
    lines = [line[:50_000] for line in islice(text_lines(path), SAMPLE_ROWS)]
    hint = int(bool(lines and re.fullmatch(r"sep=.\s*", lines[0])))  # for Excel
    lines = lines[hint:]
    first = _separator(next((line for line in lines if line.strip()), ""), usual)
    for separator in dict.fromkeys([first, usual, *_SEPARATORS]):
        reader = csv.reader(lines, delimiter=separator)
        sample = [(row, reader.line_num) for row in reader]
        if index := header_below_title([row for row, _ in sample]):
            skipped = sample[index - 1][1]
            if _separator(lines[skipped], usual) == separator and (separator == first or len(sample[index][0]) > 1):
                return hint + skipped, separator
    return hint, first


def _separator(header: str, usual: str) -> str:
    """The header decides: texts are full of commas and semicolons, and column names are not."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    return usual if usual in unquoted else max([usual, *_SEPARATORS], key=unquoted.count)


def _quotes_are_text(path: Path, skipped: int) -> bool:
    """Whether a TSV file is unquoted, as GLUE's are. A program that quotes leaves no quote outside a quoted cell."""
    tab_counts: set[int] = set()
    spanning: tuple[int, str] | None = None  # the first quoted cell that holds a tab
    line = skipped + 1
    try:
        for record in _quoted_records(islice(text_lines(path), skipped, None)):
            tab_counts.update(part.count("\t") for part in record if part.strip("\r\n"))
            if '"' in (text := "".join(record)):
                if '"' in _QUOTED_TSV_CELL.sub("", text):
                    return True
                cells = _QUOTED_TSV_CELL.findall(text)
                spanning = spanning or next(((line, cell) for cell in cells if "\t" in cell), None)
            line += len(record)
    except csv.Error:
        return True
    if spanning is None or len(tab_counts) > 1:
        return False
    if not re.search(r"[\r\n]", spanning[1]):
        return True
    raise UserError(
        f"{path}, line {spanning[0]}: a double quote opens here and closes on a later line, so this may be one row or "
        "several. Save the file as CSV or JSON Lines."
    )


def _quoted_records(lines: Iterable[str]) -> Iterator[list[str]]:
    """The lines that make up each row, if the file is a quoted TSV file."""
    record: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    for _ in csv.reader(noted(), delimiter="\t", strict=True):
        yield record
        record = []
