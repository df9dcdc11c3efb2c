import itertools

import numpy as np
import pytest

from hf_mtl import UserError
from hf_mtl.analysis import selection
from hf_mtl.analysis.networks import choose_estimated, group_means
from hf_mtl.analysis.selection import select


def brute_force(costs, losses, budget):
    sizes = range(1, losses.shape[1] + 1)
    choices = (list(c) for size in sizes for c in itertools.combinations(range(len(costs)), size))
    return min((losses[c].min(0).sum() for c in choices if costs[c].sum() <= budget), default=np.inf)


def random_table(seed):
    random = np.random.default_rng(seed)
    losses = random.normal(size=(11, 4)).round(random.choice([0, 6])) * 10.0 ** random.integers(-7, 4)  # some tie
    losses[1:][random.random((10, 4)) < 0.4] = np.inf
    return random.choice([0.5, 0.7, 1, 2], 11), losses, random.choice([0.5, 1, 1.5, 2.2, 3])


@pytest.mark.parametrize("per_round", [1, 40])
def test_equals_brute_force(monkeypatch, per_round):
    monkeypatch.setattr(selection, "_PER_ROUND", per_round)
    for seed in range(30):
        costs, losses, budget = random_table(seed)
        if np.isinf(best := brute_force(costs, losses, budget)):
            with pytest.raises(UserError, match="Raise the budget"):
                select(costs, losses, budget)
            continue
        found = select(costs, losses, budget)
        assert found.total == pytest.approx(best, rel=1e-9, abs=1e-18) and found.gap == 0
        assert losses[found.serving, range(4)].sum() == pytest.approx(found.total, abs=1e-18)
        assert costs[list(set(found.serving))].sum() <= budget


def test_the_gap_bounds_what_a_search_cut_short_may_miss(monkeypatch):
    monkeypatch.setattr(selection, "_MOST_CANDIDATES", 1)
    monkeypatch.setattr(selection, "_PER_ROUND", 1)
    gaps = []
    for seed in range(30):
        costs, losses, _ = random_table(seed)
        costs[0] = 1
        found = select(costs, np.minimum(losses, 2 * np.abs(losses[np.isfinite(losses)]).max()), 2.2)
        assert found.total - found.gap <= brute_force(costs, losses, 2.2) + 1e-9 * abs(found.total)
        gaps.append(found.gap)
    assert any(gaps)


def test_group_means_follow_the_worked_example():
    pairwise = np.array([[0, 0.2, 0.6], [0.1, 0, 0.4], [0.5, 0.3, 0]])  # [partner, task]
    means = group_means(pairwise, [0, 1, 2])
    assert means[0b111] == pytest.approx([0.30, 0.25, 0.50])
    assert means[0b101] == pytest.approx([0.5, np.inf, 0.6])
    assert np.isinf(means[[0, 1, 2, 4]]).all()


def test_twenty_tasks_fall_into_their_planted_groups():
    family = np.arange(20) % 4
    pairwise = (family[:, None] != family) + np.random.default_rng(0).normal(0, 0.02, (20, 20))
    names = [f"t{number}" for number in range(20)]
    choice = choose_estimated(names, names, group_means(pairwise, range(len(names))), [], 4)
    assert choice.gap == 0
    assert all(choice.serving[name].tasks == names[number % 4 :: 4] for number, name in enumerate(names))
