"""CSV and TSV text to columns of strings, each cell as written."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from ..errors import UserError
from .formulas import restore

_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]++|"")*+"(?![^\t\r\n])')
_TITLE_HINT = "If a title or note stands above the column names, delete it."


def parse_delimited(text: str, where: str, usual_separator: str) -> dict[str, list[str | None]]:
    """Columns by name, with None for an empty cell. `usual_separator` is the one that the file's name suggests."""
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # a hint for Excel; its line stays, to keep the line numbers
    rows = _rows(text, where, _separator(text, usual_separator))
    header_line, header = next(((line, row) for line, row in rows if not _is_blank(row)), (0, []))
    names = [restore(cell) if cell.strip() else "" for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(
            f"{where}, line {header_line}: two columns are named {repeated[0]!r}. "
            "The first row must give each column a name of its own."
        )

    columns: list[list[str | None]] = [[] for _ in names]
    for line, row in rows:
        if len(row) != len(names):
            if _is_blank(row) and len(names) > 1:
                continue
            if not _is_blank(row[len(names) :]) or 0 < len(row) < len(names):
                raise UserError(
                    f"{where}, line {line}: {len(row)} cells, but the header on line {header_line} has {len(names)}. "
                    "Give each row one cell per column, with double quotes around a text that holds the separator "
                    f"or a line break. {_TITLE_HINT}"
                )
        elif row == header and len(names) > 1:
            raise UserError(f"{where}, line {line}: the column names appear again. Delete this line.")
        for column, cell in zip(columns, row or [""], strict=False):
            column.append(restore(cell) or None)

    table = {}
    for position, (name, column) in enumerate(zip(names, columns, strict=True)):
        if not name and not any(column):
            continue
        if not name and position > 0:  # pandas leaves the first column, its index, unnamed
            raise UserError(f"{where}, line {header_line}: column {position + 1} has no name. Name it. {_TITLE_HINT}")
        table[name] = column
    return table


def _is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()


def _separator(text: str, usual: str) -> str:
    """The header decides: texts are full of commas and semicolons, and column names are not."""
    header = re.search(r"[^\r\n]*", text.lstrip("\r\n "))
    unquoted = re.sub(r'"[^"]*"', "", header[0] if header else "")
    return usual if usual in unquoted else max([usual, "\t", ";", ",", "|"], key=unquoted.count)


def _rows(text: str, where: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    literal_quotes = separator == "\t" and _quotes_are_text(text, where)
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL,
        strict=True,
    )
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{where}, line {line}: a cell opens with a double quote but does not end with one. "
            'Put the whole text in double quotes, and write each quote inside it twice ("").'
        ) from None


def _quotes_are_text(text: str, where: str) -> bool:
    """Whether a TSV file is unquoted, as GLUE's are. A program that quotes leaves no quote outside a quoted cell."""
    if '"' in _QUOTED_TSV_CELL.sub("", text):
        return True
    spanning = next((cell for cell in _QUOTED_TSV_CELL.finditer(text) if "\t" in cell[0]), None)
    if spanning is None or len({line.count("\t") for line in re.split(r"[\r\n]+", text) if line}) > 1:
        return False
    if "\n" not in spanning[0]:
        return True
    line = text.count("\n", 0, spanning.start()) + 1
    raise UserError(
        f"{where}, line {line}: a double quote opens here and closes on a later line, so this may be one row or "
        "several. Save the file as CSV or JSON Lines."
    )
