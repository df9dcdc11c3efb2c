"""How far the estimated noise rate may be from the true one."""

import numpy as np
from scipy.stats import norm

from .base import Labels

_Z = float(norm.ppf(0.975))


def noise_rate_interval(labels: Labels, estimate: float) -> tuple[float, float] | None:
    """Wilson's 95% interval for the share of checked labels that were wrong, widened to hold `estimate`.

    None unless training rows were checked: nothing else bounds the mistakes that are made consistently.
    """
    units, wrong = labels.overturned()
    if not len(units):
        return None
    _, rows, sizes = np.unique(labels.unit_rows[units], return_inverse=True, return_counts=True)
    share, count = wrong.mean(), float(len(rows))
    # A row's words are right or wrong together, so they count for fewer than their number.
    if variance := np.square(np.bincount(rows, wrong) - share * sizes).sum() / count**2:
        count = min(count, share * (1 - share) / variance)
    else:
        count = len(sizes)
    centre = (share * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * np.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return max(min(float(centre - half), estimate), 0.0), min(max(float(centre + half), estimate), 1.0)
