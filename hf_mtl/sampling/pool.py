"""Draw from one policy, and say exactly what to expect of those draws."""

import copy
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import UserError
from .base import Arm, Outcome, TaskSampler


class TaskPool:
    """Draws with replacement. If `distinct` and all draws hit one task, the last is redrawn among the others."""

    def __init__(self, sampler: TaskSampler, arms: Sequence[Arm], distinct: bool, total_steps: int) -> None:
        self.names = [arm.name for arm in arms]
        self.distinct = distinct
        fewest = 2 if distinct else 1
        self.draws = fewest if sampler.draws is None else sampler.draws
        if min(self.draws, len(arms)) < fewest:
            raise UserError(
                f"The gradient method needs {fewest} or more distinct tasks in each step, but sampler {sampler.name!r} "
                f"makes {self.draws} draw(s) among {len(arms)} task(s). Raise 'draws', or use gradient_method 'sum'."
            )
        self.has_choice = len(arms) > 1 and not (distinct and len(arms) == self.draws == 2)
        self.policy = copy.deepcopy(sampler)
        self.policy.start(arms, total_steps)

    def draw(self, generator: np.random.Generator) -> dict[str, int]:
        chances = self._chances()
        counts = _counts(generator, self.draws, chances)
        if self.distinct and counts.max() == self.draws:
            others = np.where(counts, 0.0, chances)
            counts[counts.argmax()] -= 1
            counts += _counts(generator, 1, others / others.sum())
        return {name: count for name, count in zip(self.names, counts.tolist(), strict=True) if count}

    def shares(self) -> np.ndarray:
        """Each task's expected part of the draws, redraws included."""
        chances = self._chances()
        if not self.distinct:
            return chances
        redraws = self._redraws(chances)
        return chances + (redraws.sum(axis=0) - redraws.sum(axis=1)) / self.draws

    def expected_batches(self, names: Sequence[str]) -> float:
        """The expected largest count among `names`: the batches that a step takes from the stream they share."""
        chances, inside = self._chances(), np.isin(self.names, names)
        batches = _expected_maximum(self.draws, chances[inside], chances[~inside].sum())
        if self.distinct:
            redraws = self._redraws(chances)
            batches += redraws[np.ix_(~inside, inside)].sum() - redraws[inside].sum()
        return batches

    def feedback(self, plan: Mapping[str, int], progress: Mapping[str, float], longest: Mapping[str, int]) -> None:
        outcomes = [
            Outcome(index, plan[name] / self.draws, progress[name], longest[name])
            for index, name in enumerate(self.names)
            if name in plan and math.isfinite(progress.get(name, math.nan))
        ]
        if outcomes and self.has_choice:
            self.policy.update(outcomes, self.shares())

    def _chances(self) -> np.ndarray:
        values = np.asarray(self.policy.probabilities(), dtype=float)
        valid = values.shape == (len(self.names),) and np.isfinite(values).all() and values.min() >= 0
        if not valid or np.count_nonzero(values) < 1 + self.distinct:
            raise UserError(
                f"Sampler {self.policy.name!r} gave probabilities {values.tolist()} for {', '.join(self.names)}. "
                f"Each task needs a finite number, none below 0 and at least {1 + self.distinct} above."
            )
        return values / values.sum()

    def _redraws(self, chances: np.ndarray) -> np.ndarray:
        """[i, j] is the probability that all draws hit task i and that the redraw then hits task j."""
        others = chances * (1 - np.eye(len(chances)))
        return chances[:, None] ** self.draws * others / others.sum(axis=1, keepdims=True)


def _counts(generator: np.random.Generator, draws: int, chances: np.ndarray) -> np.ndarray:
    """Not `multinomial`, whose result jumps when rounding tips two equal chances either way."""
    return np.bincount(generator.choice(len(chances), draws, p=chances), minlength=len(chances))


def _expected_maximum(draws: int, chances: np.ndarray, elsewhere: float) -> float:
    """The expected largest count among some cells of a multinomial, whose other cells have chance `elsewhere`."""

    def poisson(chance: float) -> np.ndarray:
        mean = draws * chance
        return np.cumprod([math.exp(-mean), *(mean / np.arange(1, draws + 1))])

    # Multinomial counts are independent Poisson counts, conditioned on their total.
    expected = 0.0
    for limit in range(draws):
        totals = poisson(elsewhere)
        for chance in chances:
            totals = np.convolve(totals, poisson(chance)[: limit + 1])[: draws + 1]
        expected += 1 - totals[draws] / poisson(1.0)[draws]
    return expected
