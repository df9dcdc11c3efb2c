"""CoNLL columns, with one word a line and a blank line after each sentence, to one row a sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from ..errors import UserError
from .files import text_lines
from .grid import FileRows

_CONLL_U = ["tokens", "lemmas", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U numbers contractions as 1-2, and empty nodes as 2.1

_Sentence = list[tuple[int, list[str]]]


def read_conll(path: Path) -> FileRows:
    """The first column is `tokens`, the last `tags`, and those between are named by their place: `column_2`, …"""
    sentences = list(_sentences(path))
    first_line, first = sentences[0][0] if sentences else (0, [])
    for line, cells in (word for sentence in sentences for word in sentence):
        if len(cells) != len(first):
            raise UserError(
                f"{path}, line {line}: {len(cells)} columns, but line {first_line} has {len(first)}. "
                "Give each word one entry in every column, and separate sentences with a blank line."
            )
    numbered = len(first) > 2 and all(_WORD_NUMBER.fullmatch(cells[0]) for words in sentences for _, cells in words)
    if numbered:
        sentences = [[(line, cells) for line, cells in words if cells[0].isdecimal()] for words in sentences]
    names = ["tokens", *(f"column_{place}" for place in range(2 + numbered, len(first))), "tags"]
    if numbered and len(first) == 1 + len(_CONLL_U):
        names = _CONLL_U

    def row(sentence: _Sentence) -> tuple[int, list[Any]]:
        columns = zip(*(cells[numbered:] for _, cells in sentence), strict=True)
        return sentence[0][0], [list(column) for column in columns]

    return FileRows(names[: len(first) - numbered], map(row, filter(None, sentences)))


def _sentences(path: Path) -> Iterator[_Sentence]:
    for blank, lines in groupby(enumerate(text_lines(path), 1), lambda numbered: not numbered[1].strip()):
        words = [(line, _cells(text)) for line, text in lines if not blank and not text.startswith("-DOCSTART-")]
        while words and _is_comment(words[0][1], len(words[-1][1])):
            del words[0]
        if words:
            yield words


def _cells(text: str) -> list[str]:
    """Only tabs and plain spaces separate: a word may be, or hold, any other space."""
    text = text.rstrip("\r\n \t")
    return text.split("\t") if "\t" in text else re.split(" +", text.lstrip(" "))


def _is_comment(cells: list[str], width: int) -> bool:
    """A sentence may also begin with a hashtag or with the word "#"."""
    return cells[0].startswith("# ") or (cells[0] == "#" and (len(cells) != width or "=" in cells))
