"""The ordinary gradient of the weighted sum of the losses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import GradientMethod, StepTasks
from .checks import require_primary


@dataclass
class Sum(GradientMethod):
    name = "sum"
    citation = "The weighted sum of the task losses"
    needs_gram = False

    def check(self, tasks: StepTasks) -> None:
        require_primary(tasks)

    def weigh(self, gram: Tensor | None, tasks: StepTasks) -> Tensor:
        return torch.tensor(tasks.weights, dtype=torch.float64)
