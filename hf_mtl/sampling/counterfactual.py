"""Fit a policy to logged draws, by estimating what other policies would have earned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from ..errors import UserError
from .base import Arm, DrawingSampler, Outcome
from .draw_log import read_draws

_PARTS = 3  # of a run, with a refit after each
_LOGIT_BOUND = 10.0  # keeps every chance above zero, so that importance weights exist


def improvement_reward(loss: float, previous: float) -> float:
    """`previous` is the task's loss when it was last drawn, and 0 before that."""
    return -math.expm1(-loss) if 0 < loss < previous else 0.0


def estimated_value(policy: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> float:
    """Weighted importance sampling, from each task's sums of reward / chance and of 1 / chance."""
    return float(policy @ rewards / (policy @ weights))


def best_policy(rewards: np.ndarray, weights: np.ndarray, entropy: float) -> np.ndarray:
    """Maximise `estimated_value` plus `entropy` times the policy's entropy."""

    def negated(logits: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(logits)
        policy = np.exp(logs)
        value = estimated_value(policy, rewards, weights)
        slopes = (rewards - value * weights) / (policy @ weights) - entropy * logs
        return entropy * (policy @ logs) - value, -policy * (slopes - policy @ slopes)

    # The objective is not concave, so the search starts from uniform and from each task's corner.
    arms = len(weights)
    settings = {"jac": True, "bounds": [(-_LOGIT_BOUND, _LOGIT_BOUND)] * arms, "tol": 1e-12}
    searches = [minimize(negated, start, **settings) for start in (np.zeros(arms), *(3 * np.eye(arms)))]
    return softmax(min(searches, key=lambda search: search.fun).x)


@dataclass
class Counterfactual(DrawingSampler):
    run: Path | None = None  # fit this earlier run's draws, and stay fixed
    entropy: float = 0.2
    signal: str | None = "loss"

    name = "counterfactual"
    citation = "Glover and Hokamp (2019), Task Selection Policies for Multitask Learning"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0 < self.entropy < math.inf, "entropy", "above 0")
        self._require(self.signal in ("loss", "learnability"), "signal", "loss or learnability")
        self._require(self.run is None or self.signal == "loss", "signal", "loss if 'run' is given")

    def check(self, arms: Sequence[Arm]) -> None:
        if self.run is None:
            return
        self._logged, self.signal = read_draws(Path(self.run)), None
        drawn = {draw.task for draw in self._logged}
        if missing := [arm.name for arm in arms if arm.name not in drawn]:
            raise UserError(f"The run in {self.run} never drew {', '.join(missing)}. Name a run of the same tasks.")

    def start(self, arms: Sequence[Arm], total_steps: int) -> None:
        super().start(arms, total_steps)
        self._policy = np.full(len(arms), 1 / len(arms))
        self._rewards, self._weights, self._losses = np.zeros((3, len(arms)))
        self._updates, self._period = 0, math.ceil(max(total_steps, 1) / _PARTS)
        if self.run is not None:
            positions = {arm.name: index for index, arm in enumerate(arms)}
            for draw in self._logged:
                if draw.task in positions:
                    self._observe(positions[draw.task], draw.draws / draw.probability, draw.loss)
            self._policy = best_policy(self._rewards, self._weights, self.entropy)

    def probabilities(self) -> np.ndarray:
        return self._policy

    def update(self, outcomes: Sequence[Outcome], shares: np.ndarray) -> None:
        for outcome in outcomes:
            self._observe(outcome.index, outcome.fraction / shares[outcome.index], outcome.progress)
        self._updates += 1
        if self._updates % self._period == 0:
            self._policy = best_policy(self._rewards, self._weights, self.entropy)

    def _observe(self, index: int, weight: float, value: float) -> None:
        reward = value if self.signal == "learnability" else improvement_reward(value, self._losses[index])
        self._rewards[index] += weight * reward
        self._weights[index] += weight
        self._losses[index] = value

    def state_dict(self) -> dict[str, Any]:
        columns = np.stack([self._policy, self._rewards, self._weights, self._losses], axis=1)
        return {"tasks": self._by_name(columns), "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._policy, self._rewards, self._weights, self._losses = self._by_position(state["tasks"]).T.copy()
        self._updates = state["updates"]
