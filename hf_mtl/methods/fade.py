"""A weighted sum whose auxiliaries fade out, so that the run ends on the primaries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import UserError
from .base import GradientMethod, StepTasks
from .checks import require_both_roles


def check_until(method: str, until: float) -> None:
    if not 0 < until <= 1:
        raise UserError(f"Option 'until' of {method} must be above 0 and at most 1, not {until}.")


def faded_weights(tasks: StepTasks, until: float) -> Tensor:
    weights = torch.tensor(tasks.weights, dtype=torch.float64)
    return torch.where(torch.tensor(tasks.primary), weights, weights * max(0.0, 1 - tasks.elapsed / until))


@dataclass
class Fade(GradientMethod):
    until: float = 0.7  # the part of the run after which auxiliaries no longer move the backbone

    name = "fade"
    citation = "The weighted sum of the task losses, with auxiliary weights that fall linearly to zero"
    needs_gram = False
    uses_roles = True

    def __post_init__(self) -> None:
        check_until(self.name, self.until)

    def check(self, tasks: StepTasks) -> None:
        require_both_roles(self.name, tasks)

    def weigh(self, gram: Tensor | None, tasks: StepTasks) -> Tensor:
        return faded_weights(tasks, self.until)
