"""CoNLL columns, with one word a line and a blank line after each sentence, to one row a sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..limits import MAX_COLUMNS, TOO_MANY_COLUMNS
from .files import text_lines
from .grid import FileRows
from .tag_schemes import entity_types, is_outside, marks_entities
from .word_counts import word_count

_CONLL_U = ["tokens", "lemmas", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U numbers contractions as 1-2, and empty nodes as 2.1
_FEW_VALUES = 10  # a difference in variety that means nothing

_Sentence = list[tuple[int, list[str]]]


def read_conll(path: Path) -> FileRows:
    """Columns other than `tokens` and `tags` are named by their index: `column_2`, …"""
    values = _column_values(path)
    numbered = len(values) > 2 and all(map(_WORD_NUMBER.fullmatch, values[0]))
    names = [f"column_{index}" for index in range(1 + numbered, len(values) + 1)]
    if numbered and len(names) == len(_CONLL_U):
        names = _CONLL_U
    elif names:
        words, tags = _words_and_tags(values[numbered:])
        names[tags], names[words] = "tags", "tokens"

    def rows() -> Iterator[tuple[int, list[Any]]]:
        for sentence in _sentences(path):
            if kept := [(line, cells[numbered:]) for line, cells in sentence if not numbered or cells[0].isdecimal()]:
                yield kept[0][0], [list(column) for column in zip(*(cells for _, cells in kept), strict=True)]

    return FileRows(names, rows())


def _column_values(path: Path) -> list[set[str]]:
    values: list[set[str]] = []
    for line, cells in (word for sentence in _sentences(path) for word in sentence):
        if not values:
            if len(cells) > MAX_COLUMNS:
                raise UserError(f"{path}, line {line}: the word has {TOO_MANY_COLUMNS}")
            first_line, values = line, [set() for _ in cells]
        if len(cells) != len(values):
            raise UserError(
                f"{path}, line {line}: {len(cells)} columns, but line {first_line} has {len(values)}. "
                "Give each word one entry in every column, and separate sentences with a blank line."
            )
        for seen, cell in zip(values, cells, strict=True):
            seen.add(cell)
    return values


def _words_and_tags(values: list[set[str]]) -> tuple[int, int]:
    """Their indices: the first column and the last, unless the columns' values say otherwise."""
    indices = range(len(values))
    marking = [index for index in indices if marks_entities(values[index]) or all(map(is_outside, values[index]))]
    others = [index for index in indices if index not in marking] or [0]
    variety = {index: sum(word_count(value) > 0 for value in values[index]) for index in others}
    words = next(index for index in others if 2 * variety[index] + _FEW_VALUES >= max(variety.values()))
    *earlier, tags = [index for index in marking or indices if index != words] or [words]
    # Further tags of the same types are nested entities, as in GermEval, or a tagger's guesses.
    while marking and earlier:
        types = entity_types(values[tags])
        if types and types.isdisjoint(entity_types(values[earlier[-1]])):
            break
        tags = earlier.pop()
    return words, tags


def _sentences(path: Path) -> Iterator[_Sentence]:
    for blank, lines in groupby(enumerate(text_lines(path), 1), lambda numbered: not numbered[1].strip()):
        words = [(line, _cells(text)) for line, text in lines if not blank and not text.startswith("-DOCSTART-")]
        for start, (_, cells) in enumerate(words):
            if not _is_comment(cells, len(words[-1][1])):
                yield words[start:]
                break


def _cells(text: str) -> list[str]:
    """Only tabs and plain spaces separate: a word may be, or hold, any other space."""
    text = text.rstrip("\r\n \t")
    return text.split("\t") if "\t" in text else re.split(" +", text.lstrip(" "))


def _is_comment(cells: list[str], width: int) -> bool:
    """A sentence may also begin with a hashtag or with the word "#"."""
    return cells[0].startswith("# ") or (cells[0] == "#" and (len(cells) != width or "=" in cells))
