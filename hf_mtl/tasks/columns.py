"""Find a task's columns in a table, ignoring case and stray spaces."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
lazy from datasets import Dataset

from ..errors import unknown
from .base import BLANK, Task
from .chats import CHAT_COLUMNS
from .labels import LabelIndex
from .scan import LabelColumn, is_list_type
from .soft_labels import likeliest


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


def with_input_columns(task: Task, column_names: Sequence[str]) -> Task | None:
    """The task as it reads a table that is to be answered, or None if the table lacks its input.

    It reads the columns that it was trained on, or else `text` and `text_pair`.
    """

    def first(*names: str | None, taken: str | None = None) -> str | None:
        found = (find_column(task, name, column_names) for name in names if name)
        return next((name for name in found if name not in (None, taken)), None)

    text = first(task.text, *(CHAT_COLUMNS if task.spec.name == "causal_lm" else ()), "text")
    pair = first(task.text_pair, "text_pair", taken=text) if task.text_pair else None
    lacks_pair = task.text_pair and not pair and not task.spec.language_model  # an instruction's input is optional
    if text is None or lacks_pair or (task.text == "input_ids") != (text == "input_ids"):
        return None
    found = copy.copy(task)  # `replace` would validate it anew on every call
    found.text, found.text_pair, found.question = text, pair, first(task.question)
    found.label = text if task.label == task.text else task.label
    return found


def input_names(task: Task) -> str:
    return " + ".join(filter(None, (task.text, task.question, task.text_pair)))


def column_cells(column: pa.ChunkedArray) -> list[Any]:
    """A cell that holds JSON at any depth comes as one JSON text, in which a null is the user's and not Arrow's."""
    cells = column.to_pylist()
    if "arrow.json" not in str(column.type):
        return cells
    decoded = (_decoded(cell, column.type) for cell in cells)
    return [
        json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else cell for cell in decoded
    ]


def _decoded(value: Any, arrow_type: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_struct(arrow_type):
        return {key: _decoded(item, arrow_type[key].type) for key, item in value.items() if item is not None}
    if is_list_type(arrow_type):
        return [_decoded(item, arrow_type.value_type) for item in value]
    return json.loads(value) if isinstance(arrow_type, pa.JsonType) else value


def label_column(task: Task, column_names: Sequence[str]) -> str | None:
    """The table's name for the task's label column, or None if it has none."""
    return find_column(task, task.label, column_names) if task.label else None


def label_cells(task: Task, dataset: Dataset, start: int = 0, stop: int | None = None) -> list[Any]:
    """These rows' labels, with `ClassLabel` indices as names and blanks as None."""
    name = label_column(task, dataset.column_names)
    if name is None:
        return [None] * len(range(len(dataset))[start:stop])
    if task.spec.language_model and "arrow.json" in str(dataset.data.schema.field(name).type):
        return column_cells(dataset.select_columns([name]).with_format("arrow")[start:stop].column(0))
    cells = LabelColumn(dataset, name).cells(start, stop)
    if not task.labels or not task.spec.categorical or task.spec.per_word:
        return cells
    index = LabelIndex(task)  # which knows whether -1 is a class or a blank
    hard = map(likeliest, cells)
    return [
        None if not isinstance(label, list) and index[label] == BLANK else cell
        for cell, label in zip(cells, hard, strict=True)
    ]
