"""What a task sampler is handed, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UserError

SIGNALS = (
    "gain",
    "gradient_norm",
    "prediction_gain",
    "self_prediction_gain",
    "target_prediction_gain",
    "mean_prediction_gain",
    "l2_gain",
    "gradient_l2_gain",
    "alignment",
    "magnitude",
    "alignment_and_magnitude",
    "learnability",
    "loss",
)


@dataclass(frozen=True)
class Arm:
    """A task, as a sampler sees it."""

    name: str
    primary: bool
    rows: int | None  # None for a stream of unknown size
    batch_rows: int  # global rows per draw
    source: int  # tasks with the same source read one row stream


@dataclass(frozen=True)
class Outcome:
    """What one drawn task achieved in a step."""

    index: int  # its position in the pool
    fraction: float  # its part of the pool's draws in that step
    progress: float  # the value of the sampler's `signal`
    longest: int  # tokens in its longest sequence


class TaskSampler:
    """One policy over one pool of tasks. A subclass needs only `probabilities`."""

    name = "custom"
    citation = ""  # one plain line for the model card
    takes_all = False  # each task supplies one batch per step, and nothing is drawn
    takes_primaries = False  # each primary does, and only auxiliaries are drawn
    draws: int | None = None  # per step and pool; None is the fewest that the gradient method allows
    signal: str | None = None  # one of SIGNALS, if the policy learns through `update`

    def check(self, arms: Sequence[Arm]) -> None:
        """Raise `UserError` if the run's trained tasks, from all pools, do not suit this policy."""

    def start(self, arms: Sequence[Arm], total_steps: int) -> None:
        """Begin a run over this pool."""
        self.arms = tuple(arms)

    def probabilities(self) -> np.ndarray:
        """Each arm's chance in the next draw, or any multiple of those. Must not change the state."""
        raise NotImplementedError

    def update(self, outcomes: Sequence[Outcome], shares: np.ndarray) -> None:
        """Learn from a step. `shares` is each arm's expected `fraction`, the divisor for importance weights."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold, as JSON-serialisable values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state_dict`. Called after `start`."""


@dataclass(kw_only=True)
class DrawingSampler(TaskSampler):
    """The built-in policies that offer `draws` as an option."""

    draws: int | None = None

    def __post_init__(self) -> None:
        self._require(self.draws is None or self.draws >= 1, "draws", "at least 1")

    def _by_name(self, values: np.ndarray) -> dict[str, Any]:
        return {arm.name: value for arm, value in zip(self.arms, values.tolist(), strict=True)}

    def _by_position(self, values: Mapping[str, Any]) -> np.ndarray:
        return np.array([values[arm.name] for arm in self.arms])

    def _require(self, holds: bool, option: str, expected: str) -> None:
        if not holds:
            given = getattr(self, option)
            raise UserError(f"Option {option!r} of sampler {self.name!r} must be {expected}, not {given!r}.")
