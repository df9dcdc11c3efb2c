"""The built-in loss scalings."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ..errors import UserError
from .base import LossScaling

CITATION = "Su Jianlin (2022), Multi-Task Learning Ramblings I"
SMALLEST_LOSS = 1e-8


def _floored(loss: float) -> float:
    return max(abs(loss), SMALLEST_LOSS)


def _lasting_factor(scale: float) -> float:
    """A scale of zero says nothing about a task, and flooring it would inflate that task for the whole run."""
    return 1 / abs(scale) if abs(scale) > SMALLEST_LOSS else 1.0


@dataclass
class NoScaling(LossScaling):
    name = "none"

    def factors(self, names: tuple[str, ...], losses: list[float] | None) -> list[float]:
        return [1.0] * len(names)


@dataclass
class InitialScaling(LossScaling):
    """Divide by the mean loss of the task's first `batches` steps."""

    batches: int = 10
    _losses: dict[str, list[float]] = field(default_factory=dict, init=False, repr=False)

    name = "initial"
    citation = CITATION

    def __post_init__(self) -> None:
        if self.batches < 1:
            raise UserError(f"Option 'batches' of loss_scaling 'initial' must be at least 1, not {self.batches}.")

    def needs_losses(self, names: tuple[str, ...]) -> bool:
        return any(len(self._losses.get(name, ())) < self.batches for name in names)

    def factors(self, names: tuple[str, ...], losses: list[float] | None) -> list[float]:
        if losses is not None:
            for name, loss in zip(names, losses, strict=True):
                self._losses[name] = [*self._losses.get(name, ()), loss][: self.batches]
        return [_lasting_factor(fmean(self._losses[name])) for name in names]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._losses)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = dict(state)


@dataclass
class PriorScaling(LossScaling):
    """Divide by the loss of the best prediction that ignores the text."""

    _priors: dict[str, float] = field(default_factory=dict, init=False, repr=False)

    name = "prior"
    citation = CITATION
    needs_priors = True

    def start(self, priors: dict[str, float]) -> None:
        self._priors = dict(priors)

    def factors(self, names: tuple[str, ...], losses: list[float] | None) -> list[float]:
        return [_lasting_factor(self._priors[name]) for name in names]


@dataclass
class CurrentScaling(LossScaling):
    """Divide by this step's loss: the gradient of the sum of the losses' logarithms."""

    name = "current"
    citation = CITATION

    def needs_losses(self, names: tuple[str, ...]) -> bool:
        return True

    def factors(self, names: tuple[str, ...], losses: list[float] | None) -> list[float]:
        assert losses is not None
        return [1 / _floored(loss) for loss in losses]


@dataclass
class PowerMeanScaling(LossScaling):
    """Follow the gradient of (mean Lᵞ)^(1/γ), which is the geometric mean at γ = 0."""

    gamma: float = 0.5

    name = "power_mean"
    citation = CITATION

    def __post_init__(self) -> None:
        if not math.isfinite(self.gamma):
            raise UserError(f"Option 'gamma' of loss_scaling 'power_mean' must be a finite number, not {self.gamma}.")

    def needs_losses(self, names: tuple[str, ...]) -> bool:
        return True

    def factors(self, names: tuple[str, ...], losses: list[float] | None) -> list[float]:
        assert losses is not None
        logs = np.log([_floored(loss) for loss in losses])
        log_mean = logsumexp(self.gamma * logs, b=1 / len(logs)) / self.gamma if self.gamma else logs.mean()
        return (np.exp((self.gamma - 1) * (logs - log_mean)) / len(logs)).tolist()
