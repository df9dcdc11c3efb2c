"""Exp3.S: a bandit that favours the tasks whose batches bring the most progress."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .base import SIGNALS, Arm, DrawingSampler, Outcome
from .reservoir import Reservoir


@dataclass
class Exp3(DrawingSampler):
    eta: float | None = None  # None: √(2 ln N / (N · steps))
    beta: float = 0.0
    epsilon: float = 0.05
    signal: str = "gain"
    per_length: bool = False

    name = "exp3"
    citation = "Graves et al. (2017), Automated Curriculum Learning"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.eta is None or 0 < self.eta < math.inf, "eta", "above 0")
        self._require(0 <= self.beta < math.inf, "beta", "at least 0")
        self._require(0 <= self.epsilon <= 1, "epsilon", "between 0 and 1")
        self._require(self.signal in SIGNALS, "signal", f"one of {', '.join(SIGNALS)}")

    def start(self, arms: Sequence[Arm], total_steps: int) -> None:
        super().start(arms, total_steps)
        self._rate = self.eta or math.sqrt(2 * math.log(len(arms)) / (len(arms) * max(total_steps, 1)))
        self._log_weights = np.zeros(len(arms))
        self._updates = 0
        self._history = Reservoir()

    def probabilities(self) -> np.ndarray:
        weights = np.exp(self._log_weights - self._log_weights.max())
        return (1 - self.epsilon) * weights / weights.sum() + self.epsilon / len(weights)

    def update(self, outcomes: Sequence[Outcome], shares: np.ndarray) -> None:
        raw = np.array([outcome.progress / (outcome.longest if self.per_length else 1) for outcome in outcomes])
        rewards = np.zeros(len(shares))
        for outcome, reward in zip(outcomes, self._history.rescale(raw), strict=True):
            rewards[outcome.index] = outcome.fraction * reward
        for value in raw.tolist():
            self._history.add(value)
        self._updates += 1
        logits = self._log_weights + self._rate * (rewards + self.beta) / shares
        weights = np.exp(logits - logits.max())
        # Each arm hands part of its weight to the others, so that a task which turns useful later can recover.
        alpha = 1 / (self._updates + 1)
        self._log_weights = np.log((1 - alpha) * weights + alpha * (weights.sum() - weights) / (len(weights) - 1))

    def state_dict(self) -> dict[str, Any]:
        log_weights = self._by_name(self._log_weights)
        return {"log_weights": log_weights, "updates": self._updates, "history": asdict(self._history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._log_weights = self._by_position(state["log_weights"])
        self._updates = state["updates"]
        self._history = Reservoir(list(state["history"]["values"]), state["history"]["seen"])
