"""Means over a few seeds, with intervals that allow for how few they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

CONFIDENCE = 0.95


@dataclass
class Estimate:
    mean: float
    low: float
    high: float


def estimate(values: Sequence[float] | np.ndarray, resolution: float = 0.0) -> Estimate:
    """Student's interval, which is unbounded for one value.

    A score moves in steps, so a few seeds can agree exactly by chance. Their spread counts as at least `resolution`.
    """
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return Estimate(mean, -math.inf, math.inf)
    spread = max(float(np.std(values, ddof=1)), resolution)
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * spread / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)


def verdict(difference: Estimate, *, higher_is_better: bool) -> str:
    if difference.low > 0 or difference.high < 0:
        return "helped" if (difference.mean > 0) == higher_is_better else "hurt"
    return "no clear difference"
