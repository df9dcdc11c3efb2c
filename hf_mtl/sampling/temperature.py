"""Proportional sampling, flattened towards uniform."""

from dataclasses import dataclass

import numpy as np

from .proportional import Proportional


@dataclass
class Temperature(Proportional):
    temperature: float = 2.0

    name = "temperature"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.temperature > 0, "temperature", "above 0")

    def probabilities(self) -> np.ndarray:
        sizes = super().probabilities()
        return (sizes / sizes.max()) ** (1 / self.temperature)
