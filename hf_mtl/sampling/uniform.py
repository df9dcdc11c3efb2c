"""Every task is as likely as any other."""

from dataclasses import dataclass

import numpy as np

from .base import DrawingSampler


@dataclass
class Uniform(DrawingSampler):
    name = "uniform"

    def probabilities(self) -> np.ndarray:
        return np.ones(len(self.arms))
