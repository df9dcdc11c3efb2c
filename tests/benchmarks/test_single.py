import numpy as np
import pytest

from benchmarks.single import row_orders
from benchmarks.timing import Schedule


@pytest.mark.parametrize("seed", range(5))
def test_grouping_changes_the_padding_but_not_the_timed_rows(seed):
    lengths = np.random.default_rng(seed).integers(5, 100, (2 + 50) * 4)
    shuffled, grouped = (order[2 * 4 :] for order in row_orders(lengths, 4, Schedule(2, 5)))
    assert sorted(shuffled) == sorted(set(grouped))
    assert len(grouped) == 5 * 4
    assert lengths[grouped].mean() == pytest.approx(lengths.mean(), rel=0.05)
    slots = [4 * lengths[order].reshape(5, 4).max(1).sum() for order in (grouped, shuffled)]
    assert slots[0] < 1.05 * lengths[grouped].sum() < slots[1]
