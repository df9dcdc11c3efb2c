"""EXP3-FLAD: every primary in every step, and a bandit over the auxiliaries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from ..errors import UserError
from .base import Arm, DrawingSampler, Outcome

_SIGNALS = ("alignment", "magnitude", "alignment_and_magnitude", "learnability")


def exploration(arms: int, step: int) -> float:
    """Each arm's least chance at this step, counted from 1. It is also the next step's learning rate."""
    return min(1 / arms, math.sqrt(math.log(arms) / (arms * step)))


def policy(rewards: np.ndarray, rate: float, floor: float) -> np.ndarray:
    return (1 - len(rewards) * floor) * softmax(rate * rewards) + floor


@dataclass
class Flad(DrawingSampler):
    signal: str = "alignment"

    name = "flad"
    citation = "Albalak, Raffel and Wang (2023), EXP3-FLAD"
    takes_primaries = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.signal in _SIGNALS, "signal", f"one of {', '.join(_SIGNALS)}")

    def check(self, arms: Sequence[Arm]) -> None:
        if all(arm.primary for arm in arms):
            raise UserError(
                "Sampler 'flad' chooses among auxiliary tasks. Give a task role 'auxiliary', or use 'exp3'."
            )

    def start(self, arms: Sequence[Arm], total_steps: int) -> None:
        super().start(arms, total_steps)
        self._rewards = np.zeros(len(arms))
        self._updates = 0

    def probabilities(self) -> np.ndarray:
        arms, done = len(self.arms), self._updates
        return policy(self._rewards, exploration(arms, max(done, 1)), exploration(arms, done + 1))

    def update(self, outcomes: Sequence[Outcome], shares: np.ndarray) -> None:
        for outcome in outcomes:
            self._rewards[outcome.index] += outcome.fraction * outcome.progress / shares[outcome.index]
        self._updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"rewards": self._by_name(self._rewards), "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rewards, self._updates = self._by_position(state["rewards"]), state["updates"]
