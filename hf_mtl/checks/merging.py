"""Join the trusted files of several rounds of checking."""

import json
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset

from ..batching.tokenizing import input_cells
from ..data.records import to_dataset
from ..data.row_numbers import source_name, with_columns
from ..errors import UserError
from ..tasks import Task, input_columns, label_cells
from ..tasks.columns import column_cells, find_column, require_column
from ..tasks.votes import tallied
from .scan import InputScan

_parts: WeakKeyDictionary[Dataset, list[Dataset]] = WeakKeyDictionary()


def parts_of(dataset: Dataset) -> list[Dataset]:
    """The files that `merged` joined, so that a message can name the right one. Empty for any other dataset."""
    return _parts.get(dataset, [])


def merged(task: Task, datasets: Sequence[Dataset]) -> Dataset:
    """The resolved task's labelled rows in all of them. Where several label the same input, the last one wins."""
    parts = [tallied(task, dataset) for dataset in datasets]
    if len(parts) == 1:
        return parts[0]
    columns: dict[str, list[Any]] = {}
    later = np.zeros(0, np.int64)
    for number, part in reversed(list(enumerate(parts))):
        if source_name(part, "") == "":
            part = parts[number] = with_columns(part, {})
            part.info.description = f"trusted dataset {number + 1} of {len(parts)}"
        try:
            keys = InputScan(part, input_columns(task, part.column_names)).keys
            cells = _cells(task, part)
        except UserError as error:
            raise UserError(f"{source_name(part)}: {error}") from None
        labelled = np.array([cell is not None for cell in cells[str(task.label)]], bool)
        kept = np.flatnonzero(labelled & ~np.isin(keys, later)).tolist()
        later = np.concatenate([later, keys[labelled]])
        columns = {name: [cells[name][row] for row in kept] + columns.get(name, []) for name in cells}
    where = " + ".join(map(source_name, parts))
    joined = to_dataset(((name, _of_one_type(cells)) for name, cells in columns.items()), where)
    joined.info.description, _parts[joined] = where, parts
    return joined


def _cells(task: Task, dataset: Dataset) -> dict[str, list[Any]]:
    """The columns that the task reads, under its own names for them."""
    require_column(task, "label", dataset.column_names)
    names = map(str, filter(None, (task.text, task.text_pair, task.question)))
    cells = dict(zip(names, input_cells(task, dataset), strict=True))
    masks = ("attention_mask", "token_type_ids") if task.text == "input_ids" else ()
    for name in (*getattr(task.spec, "optional_columns", ()), *masks):
        if found := find_column(task, name, dataset.column_names):
            cells[name] = column_cells(dataset.with_format("arrow")[:][found])
        elif name not in masks:
            cells[name] = [None] * len(dataset)
    return cells | {str(task.label): label_cells(task, dataset)}


def _of_one_type(cells: list[Any]) -> list[Any]:
    """What one file holds as a list or a number, another may hold as text, from which every kind can read it."""
    items = (item for cell in cells if isinstance(cell, list) for item in cell)
    if all(len({type(value) for value in values if value is not None}) < 2 for values in (cells, items)):
        return cells
    return [
        cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False, default=str) for cell in cells
    ]
