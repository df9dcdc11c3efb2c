"""One class for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ..base import BLANK, BadCell, Task
from ..labels import LabelIndex, label_config
from ..metrics import class_scores, compute
from ..scan import LabelColumn, is_list_type
from ..soft_labels import likeliest
from .categorical import CategoricalKind


class Classification(CategoricalKind):
    name = "classification"
    metric_names = ("accuracy", "macro_f1")
    auto_model = AutoModelForSequenceClassification

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        if is_list_type(column.type):
            raise task.error(f"column {column.name!r} holds lists. Set `kind` to multi_label or token_classification.")
        return super().resolve(task, column)

    def unit_labels(self, cell: Any) -> list[Any]:
        return [] if cell is None or isinstance(cell, list) else [cell]

    def head_config(self, task: Task) -> dict[str, Any]:
        return {**label_config(task.labels or ()), "problem_type": "single_label_classification"}

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        for row, cell in enumerate(cells):
            if isinstance(cell, list):
                raise BadCell(row, "the label holds several values, but classification takes one")
        return self.unit_targets(task, cells, ([cell] for cell in cells))

    def decode(self, task: Task, logits: Tensor, units: Sequence[int]) -> tuple[list[Any], list[Any]]:
        return self.best_classes(task, logits)

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        index, cells = LabelIndex(task), list(map(likeliest, cells))
        rows = [row for row, cell in enumerate(cells) if index[cell] != BLANK]
        predicted, true = [index[predictions[row]] for row in rows], [index[cells[row]] for row in rows]
        if getattr(feature, "dtype", None) == "string":
            return [index.names[i] for i in predicted], [index.names[i] for i in true]
        return predicted, true

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        return compute(class_scores, *self.metric_inputs(task, predictions, cells))
