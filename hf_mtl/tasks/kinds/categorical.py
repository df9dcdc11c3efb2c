"""What the kinds with one class per unit share: cross-entropy on hard or soft targets."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base import BLANK, Task, TaskKind, entropy
from ..classes import learn_classes, with_class_weights
from ..scan import LabelColumn


class CategoricalKind(TaskKind):
    """Targets are class indices [units], or distributions [units, classes] where a row of zeros is blank."""

    categorical = True

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        if task.label_format == "multi_hot":
            raise task.error("`label_format: multi_hot` needs `kind: multi_label`.")
        task, counts = learn_classes(task, column)
        even_share = counts.sum() / np.count_nonzero(counts)
        return with_class_weights(task, lambda: even_share / np.where(counts > 0, counts, even_share))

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
        probabilities, indices = logits.float().softmax(-1).max(-1)
        names = task.labels or []
        return [names[index] for index in indices.tolist()], probabilities.tolist()


def _class_weights(task: Task, targets: Tensor) -> Tensor:
    if task.class_weights is None:
        return torch.ones(len(task.labels or ()), device=targets.device)
    return torch.tensor(task.class_weights, device=targets.device)
