"""Give every task's gradient length 1 before weighting it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import GradientMethod, StepTasks
from .checks import require_peers


@dataclass
class UnitNorm(GradientMethod):
    name = "unit_norm"
    citation = "Su Jianlin (2022), Multi-Task Learning Ramblings I"
    compares_peers = True

    def check(self, tasks: StepTasks) -> None:
        require_peers(self.name, tasks)

    def weigh(self, gram: Tensor, tasks: StepTasks) -> Tensor:
        norms = gram.diagonal().sqrt()
        return torch.where(norms > 0, gram.new_tensor(tasks.weights) / norms, 0.0)
