"""The methods in which the trusted rows' gradient masks or projects that of each step, without being trained on."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from .base import NoiseMethod


@dataclass
class Projection(NoiseMethod):
    """Remove from the noisy gradient what would raise the trusted loss."""

    name = "projection"
    citation = "Su (2022), Multi-Task Learning Ramblings III"
    finishes = True

    batch_size: PositiveInt = 32

    def uses_gradient(self, step: int, steps: int) -> bool:
        return True


@dataclass
class Masking(NoiseMethod):
    """Drop the losses whose gradient does not agree with the trusted rows'."""

    name = "masking"
    citation = "Wang, Bapna, Johnson and Firat (2021), Gradient-guided Loss Masking for Neural Machine Translation"

    batch_size: PositiveInt = 32
    unit: Literal["token", "row"] = "token"  # the same thing unless a row has several losses
    start: Annotated[float, Field(ge=0, le=1)] = 0.2  # as a share of the schedule
    every: PositiveInt = 1
    normaliser: Literal["batch", "kept"] = "batch"

    def uses_gradient(self, step: int, steps: int) -> bool:
        first = int(self.start * steps)
        return step >= first and (step - first) % self.every == 0
