"""Tell a row of column names from a row of data, whose words must not become names in a model's card."""

import re
from collections.abc import Sequence

from ..errors import UserError
from .word_counts import reads_as_prose, word_count

COMPARED_ROWS = 1_000  # enough for one of many classes to recur
_NAME_WORD = re.compile(
    r"(^|_)(text|sentence|label|token|tag|premise|hypothesis|score|id|index|review|comment|message|tweet|body|"
    r"content|email|title|description|utterance|question|answer|query|prompt|response|source|target|input|output|"
    r"class|category|intent|topic|sentiment|rating|timestamp|date)s?\d*(_|$)",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[+-]?[\d.,]*\d(e[+-]?\d+)?%?", re.IGNORECASE)
_SENTENCE_WORDS = 5


def refuse_data_as_names(names: Sequence[str], rows: Sequence[Sequence[str]], where: str, remedy: str) -> None:
    """Refuse if some name is like the cells below it, and none stands out from them. `rows` is a sample."""
    names = [name.strip() for name in names]
    filled = [name for name in names if name]
    if filled == list(map(str, range(len(filled)))):  # as pandas names columns
        return
    alike = None
    for index, name in enumerate(names):
        cells = [cell for row in rows if index < len(row) and (cell := row[index].strip())]
        if name and cells:
            recurs = len(names) > 1 and _pattern(name) in map(_pattern, cells) and not reads_as_prose(cells)
            if not recurs and _stands_out(name, cells):
                return
            if recurs or _is_sentence(name) or _NUMBER.fullmatch(name) or name[0] == cells[0][0] == "[":
                alike = alike or name
    if alike:
        raise UserError(
            f"{where}: this is data, not a header: {alike!r:.60} is like the cells below it. {remedy} "
            "If these are the column names, give one of them a usual name, such as `text` or `label`."
        )


def _pattern(text: str) -> str:
    """The same for all of a column's ids or dates."""
    return re.sub(r"\d+", "0", text[:200].casefold())


def _is_sentence(text: str) -> bool:
    return word_count(text) >= _SENTENCE_WORDS or text[-1] in ".!?。！？"


def _stands_out(name: str, cells: Sequence[str]) -> bool:
    if " " not in name and _NAME_WORD.search(name):
        return True
    if all(map(_NUMBER.fullmatch, cells)):
        return word_count(name) > 0
    # A survey's question above its few short answers.
    return _is_sentence(name) and 2 * len(set(cells)) <= len(cells) and not any(map(_is_sentence, cells))
