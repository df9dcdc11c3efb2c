"""One tag for each word."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification

from ...data.tag_schemes import marks_entities
from ..base import BLANK, BadCell, Task
from ..cells import as_list, as_nested, is_blank
from ..labels import LabelIndex, label_config, require_flat
from ..metrics import compute, tag_scores
from ..soft_labels import likeliest
from .categorical import CategoricalKind


class TokenClassification(CategoricalKind):
    name = "token_classification"
    per_word = True
    metric_names = ("f1", "accuracy")
    auto_model = AutoModelForTokenClassification

    def unit_labels(self, cell: Any) -> list[Any]:
        if is_blank(cell):
            return []
        tags = as_list(cell)
        if tags is None and isinstance(cell, str) and cell.lstrip().startswith("[") and "{" in cell:
            tags = as_list(as_nested(cell))
        return str(cell).split() if tags is None else tags

    def head_config(self, task: Task) -> dict[str, Any]:
        return {**label_config(task.labels or ()), "problem_type": None}

    def starting_bias(self, task: Task, targets: Tensor) -> Tensor:
        every_tag = torch.arange(len(task.labels or ()))  # once more each: a sample may lack a rare one
        logits = (self.class_masses(task, targets) + self.class_masses(task, every_tag)).clamp(min=1e-6).log()
        return logits - logits.mean()

    def _tags(self, cell: Any, row: int, words: int) -> list[Any]:
        if is_blank(cell):
            return [None] * words
        tags = self.unit_labels(cell)
        if list in map(type, tags):
            require_flat(tags, row)
        if len(tags) != words:
            raise BadCell(row, f"there are {words} words but {len(tags)} tags; give each word one tag")
        return tags

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        return self.unit_targets(task, cells, (self._tags(cell, row, units[row]) for row, cell in enumerate(cells)))

    def decode(self, task: Task, logits: Tensor, units: Sequence[int]) -> tuple[list[Any], list[Any]]:
        tags, probabilities = self.best_classes(task, logits)
        spans = list(pairwise(accumulate(units, initial=0)))
        return [tags[start:stop] for start, stop in spans], [probabilities[start:stop] for start, stop in spans]

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        index = LabelIndex(task)
        predicted, true = [], []
        for row, (guesses, cell) in enumerate(zip(predictions, cells, strict=True)):
            tags = list(map(likeliest, self._tags(cell, row, len(guesses))))
            if labelled := [word for word, tag in enumerate(tags) if index[tag] != BLANK]:
                predicted.append([guesses[word] for word in labelled])
                true.append([index.names[index[tags[word]]] for word in labelled])
        if feature is not None and not hasattr(feature, "feature"):  # a metric of classes, so score word by word
            return [index[tag] for tags in predicted for tag in tags], [index[tag] for tags in true for tag in tags]
        return predicted, true

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        inputs = self.metric_inputs(task, predictions, cells)
        return compute(tag_scores, *inputs, by_entity=marks_entities(task.labels or ()))
