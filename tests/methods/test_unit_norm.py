from pytest import approx

from tests.methods.problems import solve


def test_worked_example():
    assert solve("unit_norm", [(3, 4), (0, -2)], "pp")[1] == approx((0.6, -0.2))


def test_weights_apply_after_normalisation_and_zero_gradients_drop_out():
    assert solve("unit_norm", [(3, 4), (0, -2), (0, 0)], "pap", [2, 3, 1])[0] == approx((0.4, 1.5, 0))
