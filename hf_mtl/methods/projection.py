"""Project the primary gradient onto the directions along which no auxiliary loss rises."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .base import GradientMethod, StepTasks
from .checks import require_both_roles
from .solver import minimise_nonnegative


def projection_coefficient(dot: float, auxiliary_norm_squared: float) -> float:
    """The multiple of a single auxiliary gradient to add to the primary one, given their inner product."""
    return max(0.0, -dot) / auxiliary_norm_squared if auxiliary_norm_squared > 0 else 0.0


@dataclass
class Projection(GradientMethod):
    name = "projection"
    citation = "Su Jianlin (2022), Multi-Task Learning Ramblings III"
    uses_roles = True

    def check(self, tasks: StepTasks) -> None:
        require_both_roles(self.name, tasks)

    def weigh(self, gram: Tensor, tasks: StepTasks) -> Tensor:
        products, auxiliary = gram.numpy(), ~np.array(tasks.primary)
        coefficients = np.where(auxiliary, 0.0, tasks.weights)
        conflicts = -products[auxiliary] @ coefficients
        coefficients[auxiliary] = minimise_nonnegative(products[np.ix_(auxiliary, auxiliary)], conflicts)
        return torch.from_numpy(coefficients)
