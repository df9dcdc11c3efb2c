import itertools
import math
from collections import Counter

import numpy as np
import pytest
from pytest import approx

from hf_mtl.errors import UserError
from hf_mtl.sampling import Arm, Planner, TaskSampler, task_sampler

ARMS = [Arm("a", True, 900, 10, 0), Arm("x", False, 400, 10, 1), Arm("b", True, 100, 10, 2)]


def planner(choice, arms=ARMS, by_role=False, min_distinct=1, seed=0):
    return Planner(task_sampler(choice), arms, by_role=by_role, min_distinct=min_distinct, seed=seed)


def test_all_lists_each_task_once():
    every = planner("all", by_role=True, min_distinct=2)
    assert list(every.plan(7).items()) == [("a", 1), ("x", 1), ("b", 1)]
    assert (every.probabilities(), every.signal, every.notes, every.steps_per_epoch) == ({}, None, [], 50)


@pytest.mark.parametrize(
    "choice, ratios, steps",
    [
        ("uniform", (1, 1, 1), 150),
        ("proportional", (9, 4, 1), 140),
        ("temperature", (3, 2, 1), 150),
        ({"name": "fixed", "shares": {"b": 3, "a": 1, "x": 4}}, (1, 4, 3), 200),
        ("exp3", (1, 1, 1), 150),
    ],
)
def test_initial_policies_and_epoch_lengths(choice, ratios, steps):
    assert list(planner(choice).probabilities().values()) == approx(np.divide(ratios, sum(ratios)))
    assert planner(choice).steps_per_epoch == steps


def test_a_shared_source_counts_once():
    arms = [Arm("a", True, 101, 10, 0), Arm("b", True, 101, 10, 0)]
    assert planner("all", arms).steps_per_epoch == planner("uniform", arms).steps_per_epoch == 11


def enumerate_plans(chances, draws, distinct):
    for sequence in itertools.product(chances, repeat=draws):
        chance, first = math.prod(chances[name] for name in sequence), sequence[0]
        if distinct and len(set(sequence)) == 1:
            for other in chances.keys() - {first}:
                yield Counter([*sequence[1:], other]), chance * chances[other] / (1 - chances[first])
        else:
            yield Counter(sequence), chance


@pytest.mark.parametrize("draws, min_distinct", [(1, 1), (3, 1), (2, 2), (4, 2)])
def test_expectations_match_enumeration_and_the_plans(draws, min_distinct):
    chances = {"a": 0.7, "b": 0.15, "c": 0.1, "x": 0.05}
    arms = [
        Arm("a", True, 10**6, 8, 0),
        Arm("b", True, 10**6, 8, 0),
        Arm("c", True, 99, 3, 1),
        Arm("x", False, 5, 8, 2),
    ]
    fixed = planner({"name": "fixed", "shares": chances, "draws": draws}, arms, min_distinct=min_distinct)
    possible = list(enumerate_plans(chances, draws, min_distinct == 2))
    shares = {name: sum(plan[name] * chance for plan, chance in possible) / draws for name in chances}
    rows = sum((8 * max(plan["a"], plan["b"]) + 3 * plan["c"]) * chance for plan, chance in possible)
    assert fixed.probabilities() == approx(shares)
    assert fixed.steps_per_epoch == math.ceil((10**6 + 99) / rows)
    plans = [fixed.plan(step) for step in range(2000)]
    assert all(sum(plan.values()) == draws and len(plan) >= min_distinct for plan in plans)
    assert {name: np.mean([plan.get(name, 0) for plan in plans]) / draws for name in chances} == approx(
        shares, abs=0.03
    )


def test_plans_depend_on_seed_and_step_alone():
    forwards, backwards, other = (planner("uniform", seed=seed) for seed in (1, 1, 2))
    plans = [forwards.plan(step) for step in range(30)]
    assert plans == [backwards.plan(step) for step in reversed(range(30))][::-1]
    assert plans != [other.plan(step) for step in range(30)]


def test_roles_draw_and_learn_separately():
    roles = planner("exp3", by_role=True, min_distinct=2)
    assert {tuple(roles.plan(step)) for step in range(30)} == {("a", "x"), ("x", "b")}
    assert (roles.signal, roles.steps_per_epoch) == ("gain", 100)
    assert len(roles.notes) == 1 and "auxiliary tasks: every step takes x" in roles.notes[0]
    for step in range(30):
        plan = roles.plan(step)
        roles.feedback(plan, {name: float(name == "a") for name in plan}, dict.fromkeys(plan, 5))
    assert roles.probabilities()["a"] > 0.7 and roles.probabilities()["x"] == 1


@pytest.mark.parametrize("arms, by_role", [(ARMS[:2], True), (ARMS[:2], False), (ARMS[::2], True)])
def test_no_signal_when_nothing_is_left_to_choose(arms, by_role):
    forced = planner("exp3", arms, by_role=by_role, min_distinct=2)
    assert forced.signal is None and forced.notes
    assert forced.plan(0) == {arm.name: 1 for arm in arms}


def test_a_custom_sampler_needs_only_probabilities():
    class Smallest(TaskSampler):
        def probabilities(self):
            return [arm.rows == 100 for arm in self.arms]

    assert planner(Smallest()).plan(0) == {"b": 1}
    with pytest.raises(UserError, match="at least 2 above"):
        planner(Smallest(), min_distinct=2)
    with pytest.raises(UserError, match="never draws a primary"):
        planner(Smallest(), [ARMS[0], Arm("x", False, 100, 10, 1)])


@pytest.mark.parametrize(
    "choice, message",
    [
        ("fixed", "'shares'"),
        ({"name": "fixed", "shares": {"a": 1, "b": 0, "x": 1}}, "above 0"),
        ({"name": "fixed", "shares": {"a": 1, "b": 1}}, "no share for x"),
        ({"name": "fixed", "shares": {"a": 1, "b": 1, "xx": 1}}, "Did you mean 'x'"),
        ({"name": "uniform", "draws": 0}, "at least 1"),
        ({"name": "uniform", "draws": 1}, "Raise 'draws'"),
        ({"name": "all", "draws": 2}, "'draws'"),
        ({"name": "temperature", "temperature": 0}, "'temperature'"),
        ({"name": "exp3", "signal": "luck"}, "prediction_gain"),
        ({"name": "exp3", "eta": 0}, "'eta'"),
        ({"name": "exp3", "epsilon": 2}, "'epsilon'"),
        ({"name": "exp3", "beta": -1}, "'beta'"),
    ],
)
def test_refusals(choice, message):
    with pytest.raises(UserError, match=message):
        planner(choice, min_distinct=2)


def test_rounding_between_equal_chances_does_not_change_the_draws():
    tipped = [planner({"name": "fixed", "shares": {"a": 1, "x": 1 + error, "b": 1}}) for error in (-1e-9, 1e-9)]
    assert all(tipped[0].plan(step) == tipped[1].plan(step) for step in range(100))
