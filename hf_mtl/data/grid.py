"""Rows of text cells, from a delimited file or a sheet, to named columns: find the header and check each row."""

import logging
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from ..errors import UserError
from .header import COMPARED_ROWS, refuse_data_as_names

logger = logging.getLogger("hf_mtl")

SAMPLE_ROWS = 60
_TITLE_ROWS = 20
_USUAL_NAME = re.compile(r"(text|sentence)_?(\d|a|b|pair)?|labels?|tokens|tags|premise|hypothesis|score|id", re.I)
_PLAIN_NAME = re.compile(r"[^\W\d][\w.#()/-]*( [\w.#()/-]+){0,3}")
_TITLE_HINT = "If a title or note stands above the column names, delete it."


class FileRows(NamedTuple):
    """A file's column names, and each row's cells with the line on which it starts."""

    names: list[str]
    rows: Iterator[tuple[int, list[Any]]]


def is_blank(row: Sequence[str | None]) -> bool:
    return not "".join(filter(None, row)).strip()


def usual_names(row: Sequence[str]) -> int:
    """How many cells are names that columns often have."""
    return sum(bool(_USUAL_NAME.fullmatch(cell.strip())) for cell in row)


def header_below_title(sample: Sequence[Sequence[str]]) -> int | None:
    """The header's index among a file's first rows, if what stands above it can only be a title or notes."""
    filled = {index: [cell.strip() for cell in row if cell.strip()] for index, row in enumerate(sample[:_TITLE_ROWS])}
    filled = {index: cells for index, cells in filled.items() if cells}
    first = next(iter(filled.values()), [])
    if usual_names(first) and all(map(_PLAIN_NAME.fullmatch, first)):
        return None
    if certain := [index for index, cells in filled.items() if usual_names(cells) > 1]:
        return None if filled[certain[0]] is first else certain[0]
    widest = len(first)
    for index, cells in list(filled.items())[1:]:
        wider, set_apart = len(cells) > widest, index - 1 not in filled
        likely = (wider or set_apart) if usual_names(cells) else wider and (set_apart or " " in first[0])
        if likely and _heads(sample[index], sample[index + 1 :]):
            return index
        if wider or (widest > 1 and len(cells) == widest):
            break  # the table has begun
    return None


def _heads(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a row reads as column names: short words that do not recur, over rows of the same width."""
    body = [other for other in below if not is_blank(other)]
    named = all(_PLAIN_NAME.fullmatch(cell.strip()) for cell in row if cell.strip())
    recurs = any(name.strip() and name == cell for other in body for name, cell in zip(row, other, strict=False))
    widths = {len(other) for other in body[:-1] or body}  # the sample may end in the middle of its last row
    return named and not recurs and widths == {len(row)}


def under_header(rows: Iterator[tuple[int, list[str]]], where: str, first_line: int = 1) -> FileRows:
    """The first row that is not blank names the columns. Empty cells become None."""
    header_line, header = next(((line, row) for line, row in rows if not is_blank(row)), (0, []))
    if first_line > 1:
        logger.info("%s: the column names are on line %d. What stands above them is skipped.", where, header_line)
    sample = list(islice(rows, COMPARED_ROWS))
    body = [row for _, row in sample if row != header]
    refuse_data_as_names(header, body, f"{where}, line {header_line}", "Add a first row that names the columns.")
    if repeated := [name for name, count in Counter(header).items() if name.strip() and count > 1]:
        raise UserError(
            f"{where}, line {header_line}: two columns are named {repeated[0]!r}. "
            "The first row must give each column a name of its own."
        )
    kept = [index for index, name in enumerate(header) if name.strip()]
    if kept and kept[0] and any(row and row[0] for _, row in sample):
        kept.insert(0, 0)  # pandas leaves the first column, its index, unnamed
    unnamed = sorted(set(range(len(header))) - set(kept))

    def checked() -> Iterator[tuple[int, list[Any]]]:
        for line, row in chain(sample, rows):
            if len(row) != len(header):
                if is_blank(row) and len(header) > 1:
                    continue
                if not is_blank(row[len(header) :]) or 0 < len(row) <= kept[-1]:
                    raise UserError(
                        f"{where}, line {line}: {len(row)} cells, but the header on line {header_line} has "
                        f"{len(header)}. Give each row one cell per column, with double quotes around a text that "
                        f"holds the separator or a line break. {_TITLE_HINT}"
                    )
                row = row or [""]
            elif row == header and len(header) > 1:
                raise UserError(f"{where}, line {line}: the column names appear again. Delete this line.")
            for index in unnamed[: bisect_left(unnamed, len(row))]:
                if row[index].strip():
                    raise UserError(
                        f"{where}, line {header_line}: column {index + 1} has no name, but line {line} fills it. "
                        f"Name it. {_TITLE_HINT}"
                    )
            yield line, [row[index] or None for index in kept]

    return FileRows([header[index] if header[index].strip() else "" for index in kept], checked())
