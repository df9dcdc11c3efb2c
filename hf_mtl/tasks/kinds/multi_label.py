"""Any number of labels for each row."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from ...limits import MAX_TARGETS
from ..base import BLANK, BadCell, Task, TaskKind
from ..cells import as_collection, is_blank, label_key, number
from ..classes import learn_classes, with_class_weights
from ..labels import LabelIndex, label_config, require_flat
from ..metrics import compute, multi_label_scores
from ..scan import LabelColumn
from ..soft_labels import as_mapping, probabilities

_BITS = {0: False, 1: True, "0": False, "1": True}  # 0.0 and False are the same key as 0


def listed_labels(cell: Any) -> list[Any]:
    """The items of a list, or of text that separates them with commas, semicolons or bars."""
    items = as_collection(cell)
    if items is None:
        items = [item.strip() for item in re.split(r"[,;|]", cell)] if isinstance(cell, str) else [cell]
    return [item for item in items if not is_blank(item)]


def is_one_label(cell: Any) -> bool:
    """Whether the cell holds a label on its own, and no list."""
    return as_collection(cell) is None and len(listed_labels(cell)) == 1


def _bits(items: list[Any]) -> list[bool] | None:
    """The items as a multi-hot vector, or None if they are not one."""
    bits = [_BITS.get(item if isinstance(item, int | float) else label_key(item)) for item in items]
    return None if not bits or None in bits else [bool(bit) for bit in bits]


class MultiLabel(TaskKind):
    """An empty list means that no label applies, a blank cell that the row is not labelled."""

    name = "multi_label"
    metric_names = ("f1",)
    auto_model = AutoModelForSequenceClassification

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        sample = [listed_labels(cell) for cell in column.sample.values()]
        if not task.labels and any(isinstance(item, float) and item % 1 for items in sample for item in items):
            raise task.error(f"column {column.name!r} holds lists of scores. Give each score a column and a task.")
        vectors = all(len(items) > 1 and _bits(items) for items in sample)
        if task.label_format == "multi_hot" or (task.label_format is None and vectors):
            task = replace(
                task, labels=task.labels or [str(i) for i in range(len(sample[0]))], label_format="multi_hot"
            )
            counts = self._count_vectors(task, column)
        else:
            listed = task.labels or column.class_names
            task, counts = learn_classes(task, column)
            if not listed and (rows := column.count_labelled()) * len(counts) > MAX_TARGETS:
                raise task.error(
                    f"{rows:,} rows with {len(counts):,} different labels need over {MAX_TARGETS:,} targets, of 4 "
                    "bytes each. Drop rare labels or, if memory allows, list them all in `labels`."
                )

        def negatives_per_positive() -> np.ndarray:
            negatives = column.count_labelled() - counts
            return np.where((counts > 0) & (negatives > 0), negatives / np.maximum(counts, 1), 1.0)

        return with_class_weights(task, negatives_per_positive)

    def _count_vectors(self, task: Task, column: LabelColumn) -> np.ndarray:
        counts = np.zeros(len(task.labels or ()))
        for row, cell in column.labelled():
            items = cell if isinstance(cell, list) else listed_labels(cell)
            bits = items if items.count(0) + items.count(1) == len(items) else _bits(items)
            if bits is None or len(bits) != len(counts):
                raise task.error(f"{column.place(row)}: the label must hold {len(counts)} zeros and ones.")
            counts += bits
        return counts

    def cell_labels(self, task: Task, cell: Any) -> list[Any]:
        if (mapping := as_mapping(cell)) is not None:
            return [label for label, value in mapping.items() if (number(value) or 0) > 0.5]
        items = listed_labels(cell)
        if task.label_format == "multi_hot" and (bits := _bits(items)):
            return list(compress(task.labels or (), bits))
        return items

    def soft_labels(self, task: Task, cell: Any) -> Counter[Any] | None:
        shares = probabilities(cell, exclusive=False)
        return None if shares is None else Counter(shares)

    def head_config(self, task: Task) -> dict[str, Any]:
        return {**label_config(task.labels or ()), "problem_type": "multi_label_classification"}

    def classes(self, task: Task, index: LabelIndex, cell: Any, row: int) -> set[int] | None:
        """The numbers of a cell's labels, or None if it is blank."""
        if is_blank(cell):
            return None
        if task.label_format == "multi_hot" and (bits := _bits(listed_labels(cell))) and len(bits) != index.classes:
            raise BadCell(row, f"the label has {len(bits)} zeros and ones, but the task has {index.classes} labels")
        labels = self.cell_labels(task, cell)
        require_flat(labels, row)
        classes = {index[label] for label in labels}
        return None if classes == {BLANK} else classes - {BLANK}

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        index = LabelIndex(task)
        targets = np.zeros((len(cells), index.classes), dtype=np.float32)
        for row, cell in enumerate(cells):
            try:
                shares = probabilities(cell, exclusive=False)
            except ValueError as error:
                raise BadCell(row, str(error)) from None
            classes = self.classes(task, index, cell, row)
            if classes is None or max(classes, default=0) >= index.classes:
                targets[row] = np.nan
            elif shares is None or task.label_format != "probabilities":
                targets[row, list(classes)] = 1
            else:
                known = [label for label in shares if index.target(label) != BLANK]
                targets[row, [index[label] for label in known]] = [shares[label] for label in known]
        return targets

    def unit_weights(self, task: Task, targets: Tensor) -> Tensor:
        return (~targets[:, 0].isnan()).float()

    def loss(self, task: Task, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        smoothed = targets.nan_to_num() * (1 - label_smoothing) + label_smoothing / 2
        weight = None if task.class_weights is None else logits.new_tensor(task.class_weights)
        losses = functional.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weight, reduction="none")
        return losses.mean(-1) * self.unit_weights(task, targets)

    def prior_loss(self, task: Task, targets: Tensor) -> float:
        rate = targets.nanmean(0)
        mass = torch.stack([rate * targets.new_tensor(task.class_weights or 1.0), 1 - rate])
        return float(-torch.xlogy(mass, mass / mass.sum(0)).sum(0).nan_to_num().mean())

    def starting_bias(self, task: Task, targets: Tensor) -> Tensor:
        present, absent = targets.nansum(0), (1 - targets).nansum(0)
        return ((present + 0.5) * targets.new_tensor(task.class_weights or 1.0) / (absent + 0.5)).clamp(min=1e-6).log()

    def decode(self, task: Task, logits: Tensor, units: Sequence[int]) -> tuple[list[Any], list[Any]]:
        scores = [dict(zip(task.labels or (), row, strict=True)) for row in logits.float().sigmoid().tolist()]
        return [[label for label, probability in row.items() if probability > 0.5] for row in scores], scores

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        index = LabelIndex(task)
        predicted, true = [], []
        for row, (guesses, cell) in enumerate(zip(predictions, cells, strict=True)):
            if (classes := self.classes(task, index, cell, row)) is not None:
                predicted.append({index[label] for label in guesses})
                true.append(classes)

        def multi_hot(rows: list[set[int]]) -> list[Any]:
            return [[int(i in classes) for i in range(len(index.names))] for classes in rows]

        return multi_hot(predicted), multi_hot(true)

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        return compute(multi_label_scores, *self.metric_inputs(task, predictions, cells))
