"""How much a step on one task lowers another's loss, measured during one joint run (TAG, Fifty et al. 2021)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..step.combining import GradientCombiner, StepResult
from .probe import Probe

LOOK_AHEAD_EVERY = 10


def look_ahead(losses: Callable[[], np.ndarray], gradient: Mapping[Tensor, Tensor], rate: float) -> np.ndarray:
    """The losses after a plain gradient step, which is then undone exactly."""
    with torch.no_grad():
        kept = {parameter: parameter.clone() for parameter in gradient}
        for parameter, values in gradient.items():
            parameter.sub_(values.to(parameter.dtype), alpha=rate)
        after = losses()
        for parameter, values in kept.items():
            parameter.copy_(values)
    return after


@dataclass
class Affinities(Probe):
    """`means()[i, j]` is the share of task j's loss that a step on task i removes, over the learning rate.

    The first-order form reads ⟨gᵢ, gⱼ⟩ / Lⱼ off every step's Gram matrix. The other takes the trial steps.
    """

    first_order: bool

    def start(self, steps: int) -> None:
        self._sums, self._counts = np.zeros((2, len(self.names), len(self.names)))

    def observe(self, combiner: GradientCombiner, result: StepResult, gram: np.ndarray, present: list[int]) -> None:
        if self.first_order:
            affinities = gram / [result.losses[name] for name in result.units]
        elif result.number % LOOK_AHEAD_EVERY == 0:
            affinities = self._try_steps(combiner, result)
        else:
            return
        self._sums[np.ix_(present, present)] += affinities
        self._counts[np.ix_(present, present)] += 1

    def _try_steps(self, combiner: GradientCombiner, result: StepResult) -> np.ndarray:
        def losses() -> np.ndarray:  # on the step's own rows, under its own dropout
            sums = combiner.objective.losses(result.micro_batches, result.loss_weights, [result.number])
            return np.array([sums[name] for name in result.units])

        rate, before, rows = self.trainer.args.learning_rate, losses(), []
        for name in result.units:
            gradient = combiner.store.gradient(result.loss_weights[name].slot)
            shared = {parameter: gradient[parameter] for parameter in combiner.store.shared if parameter in gradient}
            rows.append(1 - look_ahead(losses, shared, rate / result.loss_scale) / before)
        return np.array(rows) / rate
