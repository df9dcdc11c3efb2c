"""What the kinds share that tokenise their rows in their own way."""

from collections.abc import Sequence
from enum import Enum
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ..base import BLANK, Task, TaskKind


class Omission(Enum):
    """What of a row was not read or not learned. Each value continues "7 of 40 rows"."""

    CUT = "are cut at max_length, {max_length} tokens. To keep them whole, raise `max_length` or shorten them"
    ANSWER_CUT = "get an answer that is cut at the limit on its length. For longer ones, raise `max_length`"
    NO_TEXT = "have no text, and get no prediction"
    NO_REPLY = "are chats without a reply to learn or score. End each with the assistant's turn"
    UNWRITTEN = (
        "have tools, tool calls or messages that the model's chat template leaves out, so the model never sees them. "
        "Choose a model whose template writes them"
    )


class Example(NamedTuple):
    """One tokenised row: its sequences end to end, and each unit's token and target."""

    input_ids: list[int]
    token_type_ids: list[int]
    lengths: list[int]
    words: list[int]
    targets: Sequence[Any] | None = None  # None leaves them to the kind's `targets`
    omissions: tuple[Omission, ...] = ()


class SequenceKind(TaskKind):
    """Such a kind shares its tokens with no other task."""

    tags_words = False
    optional_columns: tuple[str, ...] = ()  # those that a table has go to `encode` as keywords

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        """`inputs` holds the input columns. Without `cells`, the rows are to be answered. Raises `BadCell`."""
        raise NotImplementedError

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        """Only their shape and type: the real ones need a tokenizer, and come from `encode`."""
        return np.full(sum(units), BLANK)


def cut_if(is_cut: bool) -> tuple[Omission, ...]:
    return (Omission.CUT,) if is_cut else ()


def truncated(tokenizer: Any, max_length: int | None, *texts: list[str], **options: Any) -> tuple[Any, list[bool]]:
    """The tokenised texts or pairs, and which of them were cut."""
    encoded = tokenizer(*texts, truncation=True, max_length=max_length, return_attention_mask=False, **options)
    cut = [len(ids) == max_length for ids in encoded["input_ids"]]
    if encoded.encodings:
        return encoded, [full and bool(row.overflowing) for full, row in zip(cut, encoded.encodings, strict=True)]
    if any(cut):  # a tokenizer written in Python keeps no record, so the rows that fill the limit are measured
        given = dict(zip(("text", "text_pair"), texts, strict=False)) | options
        whole = iter(
            tokenizer(**{key: list(compress(rows, cut)) for key, rows in given.items()}, verbose=False).input_ids
        )
        cut = [full and len(next(whole)) != max_length for full in cut]
    return encoded, cut


def text_of(cell: Any) -> str:
    return "" if cell is None else str(cell)
