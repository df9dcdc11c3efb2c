"""Find a task's columns in a table, ignoring case and stray spaces."""

from collections.abc import Sequence
from typing import Any

lazy from datasets import Dataset

from ..errors import unknown
from .base import BLANK
from .labels import LabelIndex
from .scan import LabelColumn
from .task import Task


def column_key(name: str) -> str:
    return "_".join(name.casefold().split())


def find_column(task: Task, name: str, column_names: Sequence[str]) -> str | None:
    """The table's spelling of `name`, or None."""
    if name in column_names:
        return name
    matches = [column for column in column_names if column_key(column) == column_key(name)]
    if len(matches) > 1:
        raise task.error(f"the columns {matches} all match {name!r}. Rename all but one.")
    return matches[0] if matches else None


def require_column(task: Task, key: str, column_names: Sequence[str]) -> str:
    """The table's spelling of the column that the task's setting `key` names."""
    name = getattr(task, key)
    found = find_column(task, name, column_names)
    if found is None:
        raise task.error(f"{unknown(f'`{key}` column', name, column_names)} Rename the column, or set `{key}`.")
    return found


def input_columns(task: Task, column_names: Sequence[str]) -> list[str]:
    """The table's names for the task's text column and, if it has them, its pair and its question."""
    return [require_column(task, key, column_names) for key in ("text", "text_pair", "question") if getattr(task, key)]


def label_column(task: Task, column_names: Sequence[str]) -> str | None:
    """The table's name for the task's label column, or None if it has none."""
    return find_column(task, task.label, column_names) if task.label else None


def label_cells(task: Task, dataset: Dataset, start: int = 0, stop: int | None = None) -> list[Any]:
    """These rows' labels, with `ClassLabel` indices as names and blanks as None."""
    name = label_column(task, dataset.column_names)
    if name is None:
        return [None] * len(range(len(dataset))[start:stop])
    cells = LabelColumn(dataset, name).cells(start, stop)
    if not task.labels or not task.spec.categorical or task.spec.per_word:
        return cells
    index = LabelIndex(task)  # which knows whether -1 is a class or a blank
    return [None if not isinstance(cell, list | dict) and index[cell] == BLANK else cell for cell in cells]
