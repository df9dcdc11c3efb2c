import numpy as np
import pytest
import torch
from pytest import approx
from scipy.optimize import nnls

from hf_mtl.methods import projection_coefficient
from tests.methods.problems import SHAPES, random_problems, solve, units


@pytest.mark.parametrize(
    "gradients, multipliers, update",
    [
        ([(1, 1, 1), (-1, 0, 0), (0, -2, 0)], (1, 0.5), (0, 0, 1)),
        # The published coordinate iteration stalls on these three.
        ([(1, 0), (-2, -1), (-1, 0)], (0, 1), (0, 0)),
        ([(2, 1), (-2, 1), (-1, 0)], (0, 2), (0, 1)),
        ([(1, 0), (-2, -1), (-1, 1)], (1 / 3, 1 / 3), (0, 0)),
    ],
)
def test_worked_examples(gradients, multipliers, update):
    coefficients, result = solve("projection", gradients, "paa")
    assert coefficients == approx((1, *multipliers), abs=1e-12)
    assert result == approx(update, abs=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-7), (torch.float32, 1e-3)])
def test_optimality_conditions(shape, dtype, tolerance):
    for gradients, primaries in random_problems(shape):
        roles = "p" * primaries + "a" * (len(gradients) - primaries)
        coefficients, update = solve("projection", gradients, roles, dtype=dtype)
        scale = np.linalg.norm(gradients[:primaries], axis=1).sum()
        assert (coefficients >= 0).all() and (coefficients[:primaries] == 1).all()
        slopes = units(gradients[primaries:]) @ update
        assert slopes.min() >= -tolerance * scale
        assert np.abs(slopes[coefficients[primaries:] > 0]).max(initial=0) <= tolerance * scale


def test_matches_least_squares_on_the_gradients_themselves():
    for gradients, _ in random_problems("plain"):
        expected = gradients[0] + nnls(gradients[1:].T, -gradients[0])[0] @ gradients[1:]
        assert solve("projection", gradients, "p".ljust(len(gradients), "a"))[1] == approx(expected, abs=1e-7)


def test_rounding_between_opposed_auxiliaries_does_not_cancel_the_primary():
    generator = np.random.default_rng(0)
    for _ in range(100):
        primary, auxiliary = generator.normal(size=(2, 1000))
        coefficients, update = solve("projection", [primary, auxiliary, -3 * auxiliary], "paa", dtype=torch.float32)
        assert update == approx(primary - auxiliary * (primary @ auxiliary) / (auxiliary @ auxiliary), abs=1e-4)
        assert coefficients.max() < 10


def test_projects_the_weighted_sum_of_the_primaries():
    assert solve("projection", [(1, 0), (-1, 0), (0, 1)], "pap", [2, 5, 3])[1] == approx((0, 3))


@pytest.mark.parametrize("roles, expected", [("pa", [1, 0]), ("pp", [1, 1]), ("aa", [0, 0])])
def test_auxiliaries_only_constrain(roles, expected):
    assert solve("projection", [(1, 0), (1, 1)], roles)[0].tolist() == expected


@pytest.mark.parametrize("dot, squared_norm, expected", [(-2, 4, 0.5), (2, 4, 0), (0, 0, 0)])
def test_single_auxiliary_formula(dot, squared_norm, expected):
    assert projection_coefficient(dot, squared_norm) == expected
