import json

import numpy as np
import pytest
from pytest import approx

from hf_mtl.sampling import Arm, Planner, task_sampler
from hf_mtl.sampling.reservoir import CAPACITY, Reservoir

ARMS = [Arm(name, True, 100, 10, source) for source, name in enumerate("abc")]
LONGEST = dict.fromkeys("abc", 10)


def started(steps=100, seed=0, min_distinct=1, history=(), **options):
    sampler = task_sampler({"name": "exp3", **options})
    planner = Planner(sampler, ARMS, by_role=False, min_distinct=min_distinct, seed=seed)
    planner.start(steps)
    if history:
        state = planner.state_dict()
        state["trained"]["history"] = {"values": list(history), "seen": len(history)}
        planner.load_state_dict(state)
    return planner


def play(planner, steps, means):
    plans = []
    for step in steps:
        plans.append(planner.plan(step))
        noise = np.random.default_rng([planner.seed, step])
        planner.feedback(plans[-1], {name: noise.normal(means[name]) for name in plans[-1]}, LONGEST)
    return plans


def chances(planner):
    return list(planner.probabilities().values())


@pytest.mark.parametrize("per_length, unit", [(False, 1), (True, 10)])
def test_worked_example(per_length, unit):
    planner = started(eta=0.1, history=[-1, 1] * 10, per_length=per_length)  # this history leaves rewards unscaled
    planner.feedback({"a": 1}, {"a": unit}, LONGEST)
    assert chances(planner) == approx((0.349870, 0.325065, 0.325065), abs=1e-6)
    planner.feedback({"b": 1}, {"b": -0.5 * unit}, LONGEST)
    assert chances(planner) == approx((0.349686, 0.313631, 0.336682), abs=1e-6)


def test_reward_scaling_worked_example():
    assert Reservoir([0, 1, 2, 3, 4, 5]).rescale(np.array([0, 2, 9])) == approx((-1, -1 / 3, 1))
    assert Reservoir().rescale(np.array([7])) == Reservoir([2, 2]).rescale(np.array([7])) == 0


def test_reservoir_is_a_bounded_fair_sample():
    reservoir = Reservoir()
    for value in range(4000):
        reservoir.add(value)
    assert len(reservoir.values) == CAPACITY
    assert np.quantile(reservoir.values, [0.2, 0.8]) == approx((800, 3200), abs=150)


def test_importance_weights_use_the_true_shares():
    planner = started(eta=0.1, beta=0.2, min_distinct=2, history=[-1, 1] * 10)
    state = planner.state_dict()
    state["trained"].update(log_weights={"a": 3.0, "b": 0.0, "c": 0.0}, updates=10**12)  # too late for any mixing
    planner.load_state_dict(state)
    included = np.mean([[name in plan for name in "abc"] for plan in map(planner.plan, range(3000))], axis=0)
    planner.feedback({"a": 1, "b": 1}, {"a": 1, "b": -1}, LONGEST)
    moved = np.array(list(planner.state_dict()["trained"]["log_weights"].values())) - (3, 0, 0)
    expected = 0.1 * (np.array([1, -1, 0]) + 2 * 0.2) / included
    assert moved - moved[2] == approx(expected - expected[2], abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_beats_uniform_on_a_simulated_bandit(seed):
    plans = play(started(steps=1000, seed=seed), range(1000), {"a": 0, "b": 1, "c": 0})
    assert np.mean(["b" in plan for plan in plans]) > 0.5  # uniform: 1/3


def test_resumes_exactly_with_a_full_reservoir():
    means = {"a": 0, "b": 1, "c": 0}
    planner, resumed = started(draws=3, history=np.linspace(-2, 2, CAPACITY - 10).tolist()), started(draws=3)
    play(planner, range(30), means)
    resumed.load_state_dict(json.loads(json.dumps(planner.state_dict())))
    assert play(resumed, range(30, 60), means) == play(planner, range(30, 60), means)
    assert resumed.state_dict() == planner.state_dict()
    planner.start(100)
    assert planner.state_dict() == started().state_dict()


@pytest.mark.parametrize("progress", [{}, {"a": float("nan")}, {"a": float("inf")}])
def test_missing_progress_teaches_nothing(progress):
    planner = started()
    planner.feedback({"a": 1}, progress, LONGEST)
    assert planner.state_dict() == started().state_dict()


def test_a_huge_rate_stays_finite():
    planner = started(eta=1e6, epsilon=0)
    play(planner, range(50), {"a": 0, "b": 1, "c": 0})
    assert min(chances(planner)) > 0 and sum(chances(planner)) == approx(1)
