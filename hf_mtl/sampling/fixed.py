"""Draw tasks in the shares that the user gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import UserError, unknown
from .base import Arm, DrawingSampler


@dataclass
class Fixed(DrawingSampler):
    shares: dict[str, float] = field(default_factory=dict)

    name = "fixed"

    def __post_init__(self) -> None:
        super().__post_init__()
        positive = bool(self.shares) and all(0 < share < math.inf for share in self.shares.values())
        self._require(positive, "shares", "a number above 0 for each task, such as {intent: 3, slots: 1}")

    def check(self, arms: Sequence[Arm]) -> None:
        names = [arm.name for arm in arms]
        for name in self.shares:
            if name not in names:
                raise unknown("trained task in the sampler's 'shares':", name, names)
        if missing := [name for name in names if name not in self.shares]:
            raise UserError(f"Sampler 'fixed' has no share for {', '.join(missing)}. Add each task to 'shares'.")

    def probabilities(self) -> np.ndarray:
        return np.array([self.shares[arm.name] for arm in self.arms])
