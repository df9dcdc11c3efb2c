import math

import numpy as np
import pytest
import torch
from pytest import approx

from hf_mtl import UserError
from hf_mtl.sampling.flad import exploration, policy
from hf_mtl.step.rewards import similarity
from tests.sampling import bandits


def test_worked_examples():
    gradients, target = torch.tensor([[1.0, 0], [3, 4], [0, 0]]), torch.tensor([1.0, 0, 0])
    for signal, expected in {"alignment": 0.6, "magnitude": 0.384615, "alignment_and_magnitude": 1.184615}.items():
        rewards = similarity(signal, gradients @ gradients.T, target)
        assert rewards[1] == approx(expected, abs=1e-6) and rewards.isfinite().all()
    assert policy(np.array([1.2, 0]), 0.5, exploration(2, 11)) == approx((0.593948, 0.406052), abs=1e-6)


def test_a_reward_is_divided_by_its_chance():
    planner = bandits.started("flad", primary="ab")
    planner.feedback({"a": 1, "b": 1, "c": 1}, {"a": 1.0, "b": 1.0, "c": 0.6}, dict.fromkeys("abc", 1))
    floor = math.sqrt(math.log(2) / 4)
    assert planner.probabilities()["c"] == approx((1 - 2 * floor) / (1 + math.exp(-0.5 * 1.2)) + floor)


@pytest.mark.parametrize("min_distinct", [1, 2])
def test_takes_every_primary_and_favours_the_aligned_auxiliary(min_distinct):
    planner, noise = bandits.started("flad", primary="a", min_distinct=min_distinct), np.random.default_rng(0)
    assert planner.steps_per_epoch == 10
    for step in range(500):
        plan = planner.plan(step)
        assert plan["a"] == 1 and sum(plan.values()) == 2
        planner.feedback(plan, {name: noise.normal(0.2 * (name == "c"), 0.2) for name in plan}, dict.fromkeys(plan, 1))
    assert planner.probabilities()["c"] > 0.7


def test_needs_an_auxiliary():
    with pytest.raises(UserError, match="role 'auxiliary'"):
        bandits.started("flad")
