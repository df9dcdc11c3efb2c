"""Estimate from one joint run how fast each task would learn in any group.

Adam's steps have a fixed length, so a task advances by the part of that length that points its way: ⟨g, s⟩ / ‖s‖,
where s is the sum of the group's gradients. Its loss is taken to fall exponentially at that pace.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..step.combining import GradientCombiner, StepResult
from .networks import subset_sums
from .probe import Probe

_FIRST_SHARE, _LAST_SHARE = 0.05, 0.15  # of the steps, over which the first and the last loss are averaged


@dataclass
class Pace(Probe):
    """`means()` is the mean Gram matrix of the weighted gradients, then a row each of first and last losses."""

    def start(self, steps: int) -> None:
        self._steps = steps
        self._weights = np.array([task.weight for task in self.trainer.tasks])
        self._sums, self._counts = np.zeros((2, len(self.names) + 2, len(self.names)))

    def observe(self, combiner: GradientCombiner, result: StepResult, gram: np.ndarray, present: list[int]) -> None:
        early = bool(self._counts[-2, present].min() < _FIRST_SHARE * self._steps)  # the first steps may be skipped
        late = result.number + 1 > (1 - _LAST_SHARE) * self._steps
        losses, weights = [result.losses[name] for name in result.units], self._weights[present]
        indices = np.ix_(present + [-2] * early + [-1] * late, present)
        self._sums[indices] += np.vstack([gram * np.outer(weights, weights), *[losses] * (early + late)])
        self._counts[indices] += 1


def group_losses(measured: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """[group, j]: the loss expected of each task in `columns`. The bits of a row's number are the group's members."""
    gram, first, last = measured[:-2], measured[-2], measured[-1]
    groups = np.arange(2 ** len(gram))
    squares = sum(subset_sums(row) * (groups >> i & 1) for i, row in enumerate(gram))
    lengths = np.sqrt(np.maximum(squares, 1e-30))
    losses = np.full((len(groups), len(columns)), np.inf, order="F")
    for index, j in enumerate(columns):
        paces = np.maximum(subset_sums(gram[j]), 0) / lengths
        remaining = last[j] / first[j] if 0 < last[j] < first[j] and paces[-1] > 0 else 1.0
        member = groups >> j & 1 == 1
        losses[member, index] = first[j] * remaining ** (paces[member] / max(paces[-1], 1e-30))
    return losses
