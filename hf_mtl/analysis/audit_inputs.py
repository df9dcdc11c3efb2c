"""A file as `audit` and `clean` judge it: one row and one hard label for each item."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from ..checks import check_data, enforce
from ..checks.scan import InputScan, LabelScan
from ..data.row_numbers import with_columns
from ..modeling.loading import saved_model
from ..tasks import Task, input_columns, label_cells, label_column
from ..tasks.answers import TALLIED, item_numbers
from ..tasks.votes import tallied
from ..training.task_data import declared_tasks, resolved_tasks, trusted_by_task


@dataclass
class AuditInputs:
    model: Any
    task: Task
    file: Dataset  # as it was given
    items: Dataset
    trusted: Dataset | None

    @classmethod
    def read(cls, file: Dataset, model: Any, task: Task | None, trusted: Any) -> AuditInputs:
        model = saved_model(model, [task] if task else ())
        declared = declared_tasks([task or Task("task")], None, getattr(model, "tasks", ()))
        [task] = resolved_tasks(declared, {declared[0].name: file}, {})
        items = tallied(task, file, training=True)
        enforce([problem for problem in check_data([task], {task.name: items}) if problem.is_error])
        if task.label_format == "probabilities":
            items, task = _with_hard_labels(task, items), replace(task, label_format=None)
        return cls(model, task, file, items, trusted_by_task({task.name: trusted}, [task]).get(task.name))

    def item_of_rows(self) -> np.ndarray:
        return item_numbers(self.task, self.file)

    def first_rows(self) -> np.ndarray:
        """Where each item first stands in the file."""
        return np.unique(self.item_of_rows(), return_index=True)[1]

    def keys(self, dataset: Dataset) -> np.ndarray:
        """Equal for rows with the same input."""
        return InputScan(dataset, input_columns(self.task, dataset.column_names)).keys

    def trusted_rows(self) -> np.ndarray:
        """For each item, the trusted row that labels it, or -1."""
        if self.trusted is None:
            return np.full(len(self.items), -1)
        labelled = np.flatnonzero(LabelScan(self.task, self.trusted).labelled)
        rows = dict(zip(self.keys(self.trusted)[labelled].tolist(), labelled.tolist(), strict=True))
        return np.array([rows.get(key, -1) for key in self.keys(self.items).tolist()])

    def shown(self) -> Dataset:
        """The items in the file's own columns, with a label to correct. Answers in rows become a column of votes."""
        task = self.task
        if task.annotator:
            return with_columns(self.items, {}, renamed={TALLIED: f"{task.label}_by_{task.annotator}"})
        if not task.votes:
            return self.file
        own = label_column(task, self.file.column_names)  # which was not judged
        file = with_columns(self.file, {}, renamed={own: f"{own}_in_file"}) if own else self.file
        return with_columns(file, {str(task.label): self.items.with_format("arrow")[:][own or str(task.label)]})


def _with_hard_labels(task: Task, items: Dataset) -> Dataset:
    cells = (None if cell is None else task.spec.cell_labels(task, cell) for cell in label_cells(task, items))
    names = [labels and [None if label is None else str(label) for label in labels] for labels in cells]
    if task.spec.name == "classification":
        return with_columns(items, {str(task.label): pa.array([row and row[0] for row in names], pa.string())})
    return with_columns(items, {str(task.label): pa.array(names, pa.list_(pa.string()))})
