"""What the kinds share that tokenise their rows in their own way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .base import BLANK, TaskKind
lazy from .task import Task


class Example(NamedTuple):
    """One tokenised row: its sequences end to end, and each unit's token and target."""

    input_ids: list[int]
    token_type_ids: list[int]
    lengths: list[int]
    words: list[int]
    targets: Sequence[Any] | None = None  # None leaves them to the kind's `targets`


class SequenceKind(TaskKind):
    """Such a kind shares its tokens with no other task."""

    tags_words = False

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        """`inputs` holds the input columns. Without `cells`, the rows are to be answered. Raises `BadCell`."""
        raise NotImplementedError

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        """Only their shape and type: the real ones need a tokenizer, and come from `encode`."""
        return np.full(sum(units), BLANK)


def text_of(cell: Any) -> str:
    return "" if cell is None else str(cell)
