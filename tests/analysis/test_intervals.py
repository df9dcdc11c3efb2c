import numpy as np
import pytest
from scipy import stats

from hf_mtl.analysis.intervals import estimate, verdict


def test_equals_the_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 4))
    found = estimate(first - second)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(first, second).confidence_interval())


@pytest.mark.parametrize("seeds", [1, 2, 3])
def test_equal_models_are_seldom_told_apart_even_on_twenty_rows(seeds):
    accuracies = np.random.default_rng(0).binomial(20, 0.9, (2, 500, seeds)) / 20
    verdicts = [verdict(estimate(gain, 1 / 20), higher_is_better=True) for gain in accuracies[0] - accuracies[1]]
    assert verdicts.count("no clear difference") >= 475


def test_a_lower_error_helps():
    fall = estimate([-1.0, -1.1, -0.9])
    assert (verdict(fall, higher_is_better=False), verdict(fall, higher_is_better=True)) == ("helped", "hurt")
