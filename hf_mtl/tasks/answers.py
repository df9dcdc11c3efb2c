"""Read who answered what: from a column of mappings or lists, a column for each source, or a row for each answer."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from datasets import Dataset

from ..data.row_numbers import rows_in, source_name
from ..errors import UserError, unknown
from .base import Task
from .cells import as_collection, as_list, as_nested, is_blank, label_name, words
from .columns import column_cells, find_column, input_columns, require_column
from .scan import LabelColumn, python_values

TALLIED = "__votes__"  # the column in which a tallied dataset keeps each row's answers, as a JSON mapping

_BATCH_ROWS = 4096
_ABSTAIN = re.compile(r"\s*abstain(ed)?\s*", re.IGNORECASE)


class Answer(NamedTuple):
    row: int
    source: str
    label: str  # as a CSV cell would hold it


def vote_columns(task: Task, dataset: Dataset, *, required: bool = False) -> list[str]:
    """Those of the task's `votes` columns that the table has."""
    if TALLIED in dataset.column_names:
        return [TALLIED]
    names, present = [task.votes] if isinstance(task.votes, str) else task.votes or [], dataset.column_names
    exact = set(present)
    found = {name: name if name in exact else find_column(task, name, present) for name in names}
    if required and (missing := [name for name in found if found[name] is None]):
        advice = "Write several as a list: [ann, bob]." if "," in missing[0] else "Rename the column, or set `votes`."
        raise task.error(f"{unknown('`votes` column', missing[0], present)} {advice}")
    return list(dict.fromkeys(filter(None, found.values())))


def answers_in_columns(task: Task, dataset: Dataset, columns: list[str]) -> list[Answer]:
    """By row, then by source. A source that abstains has no answer."""
    found = []
    for name in columns:
        column = LabelColumn(dataset, name)
        if name != TALLIED and not isinstance(task.votes, str):
            cells: Iterator[tuple[int, Any, Any]] = ((row, name, cell) for row, cell in column.labelled())
        else:
            cells = _fields(column) if pa.types.is_struct(column.type) else _items(task, dataset, column)
        for row, source, cell in cells:
            if not _abstains(task, cell):
                found.append(_answer(task, dataset, row, source, cell))
    return sorted(found)


def _abstains(task: Task, cell: Any) -> bool:
    return is_blank(cell) or (
        isinstance(cell, str) and bool(_ABSTAIN.fullmatch(cell)) and cell not in (task.labels or ())
    )


def _fields(column: LabelColumn) -> Iterator[tuple[int, Any, Any]]:
    """Arrow gives every mapping the keys of all the others, so only those that are filled are read."""
    start = 0
    for batch in column.batches():
        for field, values in zip(column.type, batch.flatten(), strict=True):
            rows = pc.indices_nonzero(values.is_valid()).to_pylist()
            for row, cell in zip(rows, python_values(values.drop_null()), strict=True):
                yield start + row, field.name, cell
        start += len(batch)


def _items(task: Task, dataset: Dataset, column: LabelColumn) -> Iterator[tuple[int, Any, Any]]:
    # Beside another separator, a comma is part of a vote.
    has_marks = any(isinstance(cell, str) and re.search("[;|]", cell) for cell in column.sample.values())
    for row, cell in column.labelled():
        votes = cell
        if isinstance(cell, str):
            if (votes := _parsed(cell, "[;|]" if has_marks else "[,;|]")) is None:
                problem = f"the votes {cell!r:.80} cannot be read. Write them as JSON, with all texts in quotes."
                raise answer_error(task, dataset, row, problem)
        elif not isinstance(votes, dict | list):
            votes = [votes]
        for source, label in votes.items() if isinstance(votes, dict) else enumerate(votes):
            if is_blank(source) and not is_blank(label):
                raise answer_error(task, dataset, row, "a vote has no source. Name it.")
            yield row, source, label


def _parsed(text: str, separators: str) -> Any:
    if not text.lstrip().startswith(("{", "[", "(")):
        return re.split(separators, text)
    if isinstance(votes := as_list(text) or as_nested(text), dict | list):
        return votes
    if isinstance(votes := as_nested(re.sub(r"(?<=[\[,:]) ?nan(?=[,\]}])", "None", text)), dict | list):
        return votes  # as pandas prints an abstention
    return as_collection(text) if text.lstrip().startswith("(") else None


def _answer(task: Task, dataset: Dataset, row: int, source: Any, cell: Any) -> Answer:
    parsed = as_nested(cell) if isinstance(cell, str) and "{" in cell and ":" in cell else cell
    items = parsed if isinstance(parsed, list) else [parsed]
    if any(isinstance(item, dict | list | tuple | set) for item in items):
        problem = f"the vote {cell!r:.80} is a nested value. Map each source to a label, or to a flat list of them."
        raise answer_error(task, dataset, row, problem)
    label = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list) else label_name(cell)
    return Answer(row, unicodedata.normalize("NFKC", label_name(source)), label)  # ids may differ in case alone


def answers_in_rows(task: Task, dataset: Dataset) -> list[Answer]:
    """Of a table with one row for each answer."""
    annotators = LabelColumn(dataset, require_column(task, "annotator", dataset.column_names)).cells()
    found = []
    for row, cell in LabelColumn(dataset, require_column(task, "label", dataset.column_names)).labelled():
        if annotators[row] is None:
            raise answer_error(task, dataset, row, f"there is a label but no {task.annotator!r}. Fill it in.")
        found.append(_answer(task, dataset, row, annotators[row], cell))
    return found


def input_texts(task: Task, dataset: Dataset) -> Iterator[tuple[list[str], ...]]:
    """The words in each row's input columns."""
    rows = dataset.select_columns(input_columns(task, dataset.column_names)).with_format("arrow")
    for start in range(0, len(dataset), _BATCH_ROWS):
        columns = map(column_cells, rows[start : start + _BATCH_ROWS].columns)
        yield from zip(*(map(words, column) for column in columns), strict=True)


def has_answer_rows(task: Task, dataset: Dataset) -> bool:
    """Checked rows may keep the training file's columns, and name no annotator."""
    name = task.annotator and find_column(task, task.annotator, dataset.column_names)
    return bool(name and LabelColumn(dataset, name).sample)


def item_numbers(task: Task, dataset: Dataset) -> np.ndarray:
    """Each row's item, counted in the order of first appearance. Only answers that have a text share one."""
    if not has_answer_rows(task, dataset):
        return np.arange(len(dataset))
    items: dict[str | int, int] = {}
    inputs = enumerate(input_texts(task, dataset))
    keys = (json.dumps(texts, ensure_ascii=False) if any(texts) else row for row, texts in inputs)
    return np.fromiter((items.setdefault(key, len(items)) for key in keys), np.int64, len(dataset))


def answer_error(task: Task, dataset: Dataset, row: int, problem: str) -> UserError:
    where = source_name(dataset, "the data")
    return UserError(f"{where}, {rows_in(dataset, [row])}: {task.error(problem)}")
