"""Rescale rewards by the quantiles of a bounded sample of the earlier ones."""

from dataclasses import dataclass, field

import numpy as np

CAPACITY = 1000


@dataclass
class Reservoir:
    values: list[float] = field(default_factory=list)
    seen: int = 0

    def add(self, value: float) -> None:
        self.seen += 1
        if len(self.values) < CAPACITY:
            self.values.append(value)
        # Seeded by the count, so that a checkpoint needs no generator state.
        elif (slot := np.random.default_rng(self.seen).integers(self.seen)) < CAPACITY:
            self.values[slot] = value

    def rescale(self, rewards: np.ndarray) -> np.ndarray:
        """Map the 20th percentile to −1 and the 80th to 1, and clip. Without a spread, all rewards are 0."""
        low, high = np.quantile(self.values or [0.0], [0.2, 0.8])
        if high <= low:
            return np.zeros(len(rewards))
        return np.clip(2 * (rewards - low) / (high - low) - 1, -1, 1)
