"""Read the column that scales each row's loss."""

import numpy as np
lazy from datasets import Dataset

from .base import Task
from .cells import number
from .columns import label_cells, require_column
from .scan import LabelColumn

_LARGEST = 1e12  # a batch's weighted losses must stay finite in float32


def row_weights(task: Task, dataset: Dataset) -> np.ndarray:
    """Of the training rows. One without a label may lack a weight too, and then weighs 1. Raises `UserError`."""
    column = LabelColumn(dataset, require_column(task, "row_weight", dataset.column_names))
    cells = column.cells()
    weights = np.array([None if cell is None else number(cell) for cell in cells], dtype=np.float64)
    labelled = np.array([cell is not None for cell in label_cells(task, dataset)])
    weights[np.array([cell is None for cell in cells]) & ~labelled] = 1
    if len(rows := np.flatnonzero(~((weights >= 0) & (weights <= _LARGEST)))):
        found = "is blank or NaN" if cells[rows[0]] is None else f"is {cells[rows[0]]!r:.60}"
        raise task.error(f"{column.place(*rows)}: the weight {found}. Give a number from 0 to {_LARGEST:g}.")
    if labelled.any() and not weights[labelled].any():
        raise task.error(f"column {column.name!r} gives every row the weight 0. Set `row_weight` to the right column.")
    return weights.astype(np.float32)
