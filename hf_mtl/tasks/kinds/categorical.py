"""What the kinds with one class per unit share: cross-entropy on hard or soft targets."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base import BLANK, BadCell, Task, TaskKind, entropy
from ..classes import learn_classes, with_class_weights
from ..labels import LabelIndex
from ..scan import LabelColumn
from ..soft_labels import likeliest, probabilities


class CategoricalKind(TaskKind):
    """Targets are class indices [units], or distributions [units, classes] where a row of zeros is blank."""

    categorical = True

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        if task.label_format == "multi_hot":
            raise task.error("`label_format: multi_hot` needs `kind: multi_label`.")
        task, counts = learn_classes(task, column)
        even_share = counts.sum() / np.count_nonzero(counts)
        return with_class_weights(task, lambda: even_share / np.where(counts > 0, counts, even_share))

    def unit_labels(self, cell: Any) -> list[Any]:
        """The label of each unit of a cell, hard or soft."""
        return []

    def cell_labels(self, task: Task, cell: Any) -> list[Any]:
        labels = self.unit_labels(cell)
        return list(map(likeliest, labels)) if _may_be_soft(cell) else labels

    def soft_labels(self, task: Task, cell: Any) -> Counter[Any] | None:
        labels = self.unit_labels(cell) if _may_be_soft(cell) else []
        found = [probabilities(label, exclusive=True) for label in labels]
        if all(shares is None for shares in found):
            return None
        total: Counter[Any] = Counter()
        for label, shares in zip(labels, found, strict=True):
            total.update([label] if shares is None else shares)
        return total

    def unit_targets(self, task: Task, cells: Iterable[Any], labels: Iterable[list[Any]]) -> np.ndarray:
        """`labels` holds each cell's `unit_labels`. Unless the task learns from soft ones, they count as hard."""
        index, hard, soft = LabelIndex(task), list[Any](), {}
        for row, (cell, units) in enumerate(zip(cells, labels, strict=True)):
            if _may_be_soft(cell):
                try:
                    found = (probabilities(label, exclusive=True) for label in units)
                    soft.update({unit: shares for unit, shares in enumerate(found, len(hard)) if shares})
                except ValueError as error:
                    raise BadCell(row, str(error)) from None
                units = list(map(likeliest, units))
            hard += units
        classes = np.fromiter(map(index.__getitem__, hard), np.int64)
        classes[classes >= index.classes] = BLANK
        if task.label_format != "probabilities":
            return classes
        targets = (classes[:, None] == np.arange(index.classes)).astype(np.float32)
        for unit in (unit for unit in soft if classes[unit] != BLANK):
            targets[unit] = 0
            for label, share in soft[unit].items():
                if index.target(label) != BLANK:
                    targets[unit, index[label]] += share
            targets[unit] /= targets[unit].sum()
        return targets

    def unit_weights(self, task: Task, targets: Tensor) -> Tensor:
        weights = _class_weights(task, targets)
        if targets.is_floating_point():
            return (targets * weights).sum(-1)
        return weights[targets.clamp(min=0)] * (targets != BLANK)

    def loss(self, task: Task, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        weight = None if task.class_weights is None else logits.new_tensor(task.class_weights)
        mass = targets.sum(-1) if targets.is_floating_point() else None
        if mass is not None:  # smoothing must not give a loss to a blank, or a full one to a target that counts little
            targets = targets / mass.clamp(min=1e-12)[:, None]
        losses = functional.cross_entropy(
            logits, targets, weight, ignore_index=BLANK, reduction="none", label_smoothing=label_smoothing
        )
        return losses if mass is None else losses * mass

    def class_masses(self, task: Task, targets: Tensor) -> Tensor:
        """Each class's units, times its weight."""
        weights = _class_weights(task, targets)
        if targets.is_floating_point():
            return weights * targets.sum(0)
        return weights * torch.bincount(targets[targets != BLANK], minlength=len(weights))

    def prior_loss(self, task: Task, targets: Tensor) -> float:
        mass = self.class_masses(task, targets)
        return float(entropy(mass)) if mass.any() else 0.0

    def best_classes(self, task: Task, logits: Tensor) -> tuple[list[str], list[float]]:
        """Each unit's likeliest class and its probability."""
        highest, indices = logits.float().softmax(-1).max(-1)
        names = task.labels or []
        return [names[index] for index in indices.tolist()], highest.tolist()


def _may_be_soft(cell: Any) -> bool:
    """A quick test, which spares hard labels the parsing."""
    if isinstance(cell, list):
        return dict in map(type, cell)
    return "{" in cell if isinstance(cell, str) else isinstance(cell, dict)


def _class_weights(task: Task, targets: Tensor) -> Tensor:
    if task.class_weights is None:
        return torch.ones(len(task.labels or ()), device=targets.device)
    return torch.tensor(task.class_weights, device=targets.device)
