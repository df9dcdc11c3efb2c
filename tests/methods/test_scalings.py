import json

import numpy as np
import pytest
import torch
from pytest import approx

from hf_mtl.methods import loss_scaling

NAMES = ("a", "b")


@pytest.mark.parametrize("gamma, mean", [(-1, 1.6), (0, 2), (1, 2.5), (2, 2.915476)])
def test_power_mean_worked_example_and_gradient(gamma, mean):
    factors = loss_scaling({"name": "power_mean", "gamma": gamma}).factors(NAMES, [1, 4])
    assert np.dot(factors, [1, 4]) == approx(mean)
    losses = torch.tensor([1.0, 4.0], requires_grad=True)
    ((losses**gamma).mean() ** (1 / gamma) if gamma else losses.prod().sqrt()).backward()
    assert factors == approx(losses.grad.tolist())


@pytest.mark.parametrize("gamma, expected", [(1e4, [0, 1]), (-1e4, [1, 0])])
def test_power_mean_tends_to_the_extremes(gamma, expected):
    assert loss_scaling({"name": "power_mean", "gamma": gamma}).factors(NAMES, [1, 4]) == approx(expected, abs=1e-3)


def test_none_current_and_prior():
    none, current, prior = map(loss_scaling, ["none", "current", "prior"])
    prior.start({"b": 0.0, "a": 2.0})
    assert [scaling.needs_losses(NAMES) for scaling in (none, current, prior)] == [False, True, False]
    assert none.factors(NAMES, None) == [1, 1]
    assert current.factors(NAMES, [0.5, 4]) == [2, 0.25]
    assert prior.factors(NAMES, None) == [0.5, 1]


def test_initial_freezes_each_task_after_its_own_first_steps_and_resumes():
    first, scaling = (loss_scaling({"name": "initial", "batches": 2}) for _ in range(2))
    assert first.factors(("a",), [1]) == [1]
    scaling.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert scaling.factors(NAMES, [3, 4]) == [0.5, 0.25]
    assert scaling.needs_losses(NAMES) and not scaling.needs_losses(("a",))
    assert scaling.factors(NAMES, [100, 6]) == [0.5, 0.2]
    assert not scaling.needs_losses(NAMES)
    assert scaling.factors(NAMES, None) == [0.5, 0.2]


@pytest.mark.parametrize("choice", ["initial", "current", *({"name": "power_mean", "gamma": g} for g in (-9, 0, 0.5))])
@pytest.mark.parametrize("losses", [[0, 0], [0, 5], [1e-40, 5], [-1, 5]])
def test_degenerate_losses_give_finite_factors(choice, losses):
    assert all(0 <= factor <= 1e8 for factor in loss_scaling(choice).factors(NAMES, losses))
