import json

import pytest
import torch
from pytest import approx

from hf_mtl.methods import StepTasks, gradient_method
from tests.methods.problems import tasks


def step(method, tensors, present):
    """`tensors` is [tensor, task, element]; returns each tensor's update."""
    gradients = torch.as_tensor(tensors, dtype=torch.float64)
    return torch.einsum("tk,tke->te", method.weigh(gradients @ gradients.mT, present), gradients).numpy()


@pytest.mark.parametrize(
    "strategy, first, second", [("A", (3, 10.5), (1, 10)), ("B", (3, 14), (1.315, 10)), ("C", (3, 10.5), (1.315, 10))]
)
def test_worked_example(strategy, first, second):
    method = gradient_method({"name": "metabalance", "strategy": strategy})
    assert step(method, [[(3, 4), (0, 10)]], tasks("pa"))[0] == approx(first)
    assert step(method, [[(0, 10), (1, 0)]], tasks("pa"))[0] == approx(second)


def test_matches_the_plain_recurrence_with_weights_and_a_resume():
    generator = torch.Generator().manual_seed(0)
    options = {"name": "metabalance", "relax": 0.4, "beta": 0.8}
    method, averages = gradient_method(options), torch.zeros(3, 2, dtype=torch.float64)
    for _ in range(6):
        gradients = torch.randn(3, 3, 5, generator=generator, dtype=torch.float64)
        target, auxiliary = 2 * gradients[:, 0] + 0.5 * gradients[:, 2], gradients[:, 1]
        averages = 0.8 * averages + 0.2 * torch.stack([target, auxiliary], dim=1).norm(dim=2)
        expected = target + 3 * (1 + 0.4 * (averages[:, :1] / averages[:, 1:] - 1)) * auxiliary
        assert step(method, gradients, tasks("pap", [2, 3, 0.5])) == approx(expected.numpy())
        state, method = json.dumps(method.state_dict()), gradient_method(options)
        method.load_state_dict(json.loads(state))


def test_a_task_first_drawn_late_is_not_inflated_and_absent_tasks_keep_their_average():
    method = gradient_method("metabalance")
    for _ in range(30):
        step(method, [[(1, 0), (0, 2)]], tasks("pa"))
    early = method.state_dict()["auxiliaries"]["t1"]
    assert step(method, [[(1, 0), (0, 1)]], StepTasks(("t0", "late"), (True, False), (1, 1)))[0] == approx((1, 1))
    assert method.state_dict()["auxiliaries"]["t1"] == early


def test_steps_without_a_primary_use_the_last_target():
    method, alone = gradient_method("metabalance"), StepTasks(("t1",), (False,), (1,))
    assert step(method, [[(0, 10)]], alone)[0] == approx((0, 10))
    step(method, [[(3, 4), (0, 10)]], tasks("pa"))
    assert step(method, [[(0, 10)]], alone)[0] == approx((0, 6.5))


def test_zero_gradients_stay_finite():
    updates = step(gradient_method("metabalance"), [[(3, 4), (0, 0)], [(0, 0), (0, 0)]], tasks("pa"))
    assert updates.tolist() == [[3, 4], [0, 0]]
