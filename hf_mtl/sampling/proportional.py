"""Draw tasks by their number of batches, so that all get through their rows at the same pace."""

from dataclasses import dataclass

import numpy as np

from .base import DrawingSampler


@dataclass
class Proportional(DrawingSampler):
    name = "proportional"

    def probabilities(self) -> np.ndarray:
        return np.array([arm.rows / arm.batch_rows for arm in self.arms])
