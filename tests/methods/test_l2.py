import pytest
import torch
from pytest import approx

from hf_mtl.errors import UserError
from hf_mtl.methods import cancel_growth_in_gradients, cancel_growth_in_update, tuning_free_l2


def split(*values):
    return [torch.tensor([float(value)]) for value in values]


def test_coupled_worked_example():
    parameters, gradients = [tensor.requires_grad_() for tensor in split(3, 1)], split(-1, 2)
    assert cancel_growth_in_gradients(parameters, gradients).item() == approx(0.1)
    assert torch.cat(gradients).tolist() == approx([-0.7, 2.1])
    assert (torch.cat(parameters) - 0.1 * torch.cat(gradients)).square().sum().item() == approx(10.049)


def test_decoupled_equals_coupled_under_plain_descent():
    after = split(3.1, 0.8)
    assert cancel_growth_in_update(split(3, 1), after).item() == approx(0.01, rel=1e-5)
    assert torch.cat(after).tolist() == approx([3.07, 0.79])


@pytest.mark.parametrize("cancel", [cancel_growth_in_gradients, cancel_growth_in_update])
@pytest.mark.parametrize("theta, other", [((3, 1), (2, 1)), ((0, 0), (2, 1)), ((), ())])
def test_shrinking_steps_and_zero_parameters_are_left_alone(cancel, theta, other):
    tensors = split(*other)
    assert cancel(split(*theta), tensors) == 0
    assert tensors == split(*other)


def test_a_shard_uses_the_total_over_all_shards():
    gradients = split(-1)
    cancel_growth_in_gradients(split(3), gradients, lambda partial: partial + torch.tensor([2.0, 1.0]))
    assert gradients[0].item() == approx(-0.7)


@pytest.mark.parametrize("dtype, size", [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_small_moves_survive_rounding(dtype, size):
    before, noise = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    before, after = before.to(dtype), (before + size * (noise + 0.1 * before)).to(dtype)
    expected = ((after.double() - before.double()) * before.double()).sum() / before.double().square().sum()
    assert cancel_growth_in_update([before], [after]).item() == approx(expected.item(), rel=1e-3)


def test_setting():
    assert {tuning_free_l2(choice) for choice in (False, None, "off", "false", "auto")} == {"off"}
    assert {tuning_free_l2(choice) for choice in (True, "true", "decoupled")} == {"decoupled"}
    assert tuning_free_l2("coupled") == "coupled"
    with pytest.raises(UserError, match="coupled"):
        tuning_free_l2(0.01)
