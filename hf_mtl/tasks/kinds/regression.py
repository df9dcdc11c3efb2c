"""One number for each row."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ..base import BadCell, Task, TaskKind
from ..cells import is_blank, number
from ..labels import label_config
from ..metrics import compute, correlations
from ..placeholders import missing_value_codes
from ..scan import LabelColumn, is_list_type

_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2}([.,])\d{3}\s*")
_LARGEST = float(np.finfo(np.float32).max)


def _is_no_score(cell: Any) -> bool:
    value = cell if isinstance(cell, float) else number(cell)
    return value is None or not abs(value) < _LARGEST


def _value(cell: Any, row: int) -> Any:
    if is_blank(cell):
        return np.nan
    if _is_no_score(cell):
        raise BadCell(row, f"the label {cell!r:.60} is not a number; correct it, or leave it blank")
    return cell if isinstance(cell, float) else number(cell)


class Regression(TaskKind):
    name = "regression"
    metric_names = ("pearson", "spearman")
    auto_model = AutoModelForSequenceClassification

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        if task.class_weights is not None or None in map(number, task.labels or ()):
            raise task.error("regression takes no `class_weights`, and only numbers as `labels`. Check `kind`.")
        if is_list_type(column.type):
            raise task.error(f"column {column.name!r} holds lists, but regression takes one number a row.")
        values: set[float] = set()
        for cell, _ in column.distinct():
            try:
                value = _value(cell, 0)
            except BadCell as error:
                raise task.error(f"{column.find(_is_no_score)}: {error}.") from None
            if len(values) < 2:
                values.add(value)
        if len(values) < 2:
            raise task.error(f"column {column.name!r} has only one value. Set `label` to the right column.")
        self.check_column(task, column)
        return task

    def check_column(self, task: Task, column: LabelColumn) -> None:
        if column.is_whole:
            self._refuse_thousands(task, column)
            self._refuse_codes(task, column)

    def _refuse_codes(self, task: Task, column: LabelColumn) -> None:
        """`labels` lists the odd values that are scores all the same."""
        values = {value for cell, _ in column.distinct() if (value := number(cell)) is not None}
        if codes := missing_value_codes(values) - set(map(number, task.labels or ())):
            listing = ", ".join(f"{code:.12g}" for code in sorted(codes))
            raise task.error(
                f'{column.find(lambda cell: number(cell) in codes)}: {listing} may mean "no score". Leave such cells '
                f"blank. To learn them as scores, set `kind: regression` and `labels: [{listing}]`."
            )

    def _refuse_thousands(self, task: Task, column: LabelColumn) -> None:
        """A cell such as 2,125 is a fraction only beside the likes of 3,5, and there 2.125 is in doubt."""
        doubtful: dict[str, str] = {}
        decimal_comma = False
        for cell, _ in column.distinct():
            if not isinstance(cell, str):
                return
            if match := _THOUSANDS.fullmatch(cell):
                doubtful.setdefault(match[1], cell)
            elif cell.rfind(",") > cell.rfind("."):
                decimal_comma = True
        if cell := doubtful.get("." if decimal_comma else ","):
            raise task.error(
                f"{column.find(cell.__eq__)}: {cell!r} may be thousands or a fraction. "
                "Write the numbers with a decimal point and no thousands separator."
            )

    def head_config(self, task: Task) -> dict[str, Any]:
        return {**label_config([task.name]), "problem_type": "regression"}

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        return np.array([_value(cell, row) for row, cell in enumerate(cells)], dtype=np.float32).reshape(-1, 1)

    def unit_weights(self, task: Task, targets: Tensor) -> Tensor:
        return (~targets[:, 0].isnan()).float()

    def loss(self, task: Task, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return (logits - targets.nan_to_num())[:, 0].square() * self.unit_weights(task, targets)

    def prior_loss(self, task: Task, targets: Tensor) -> float:
        return float((targets - targets.nanmean()).square().nanmean().nan_to_num())

    def starting_bias(self, task: Task, targets: Tensor) -> Tensor:
        return targets.nanmean(0).nan_to_num()

    def decode(self, task: Task, logits: Tensor, units: Sequence[int]) -> tuple[list[Any], list[Any]]:
        return logits[:, 0].tolist(), [None] * len(logits)

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        rows = [row for row, cell in enumerate(cells) if not is_blank(cell)]
        return [predictions[row] for row in rows], [_value(cells[row], row) for row in rows]

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        return compute(correlations, *self.metric_inputs(task, predictions, cells))
