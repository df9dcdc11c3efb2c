"""The answer that ignores the text: the commonest class, tag, label or choice, or the mean."""

import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .base import BLANK, Task
from .kinds.classification import Classification
from .kinds.multi_label import MultiLabel
from .kinds.multiple_choice import MultipleChoice
from .kinds.regression import Regression
from .kinds.token_classification import TokenClassification
from .scoring import score

_CORRELATION = re.compile("pearson|spearman|corr", re.I)


def constant_answer(task: Task, batches: Iterable[Tensor]) -> float | None:
    """From the training targets: an index into the labels, or a regression's mean. None for other kinds."""
    kind = task.spec
    if isinstance(kind, Regression) and kind.outputs(task) == 1:
        mean = float(torch.cat(list(batches)).double().nanmean())
        return mean if math.isfinite(mean) else None
    if not isinstance(kind, Classification | TokenClassification | MultipleChoice | MultiLabel):
        return None
    counts = torch.zeros(len(task.labels or ()), dtype=torch.float64)
    for targets in batches:
        counts += targets.nansum(0) if targets.ndim > 1 else targets[targets != BLANK].bincount(minlength=len(counts))
    return int(counts.argmax()) if counts.any() else None


def constant_scores(task: Task, answer: float, cells: Sequence[Any]) -> dict[str, float]:
    """The task's metrics for giving this answer in every row. An undefined correlation counts as 0."""
    kind, predictions = task.spec, list[Any]()
    if isinstance(kind, Regression | MultipleChoice):
        predictions = [answer if isinstance(kind, Regression) else int(answer)] * len(cells)
    else:
        label = task.output_names[int(answer)]
        if kind.per_word:
            predictions = [[label] * len(kind.cell_labels(task, cell)) for cell in cells]
        else:
            predictions = [[label] if isinstance(kind, MultiLabel) else label] * len(cells)
    with warnings.catch_warnings(action="ignore"):  # metrics complain of constant predictions
        scores = score(task, predictions, cells)
    return {
        name: value if math.isfinite(value) else 0.0
        for name, value in scores.items()
        if math.isfinite(value) or _CORRELATION.search(name)
    }
