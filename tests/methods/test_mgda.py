import numpy as np
import pytest
import torch
from pytest import approx

from tests.methods.problems import SHAPES, random_problems, solve


@pytest.mark.parametrize(
    "gradients, roles, expected",
    [([(1, 0), (0, 2)], "pp", (0.8, 0.2)), ([(2, 0), (0, 2), (1, -2)], "ppa", (0, 1, 0.8))],
)
@pytest.mark.parametrize("scale", [1, 1e-15, 1e15])
def test_worked_examples_at_any_scale(gradients, roles, expected, scale):
    coefficients, update = solve("mgda", np.array(gradients) * scale, roles)
    assert coefficients == approx(expected, abs=1e-12)
    assert update / scale == approx((0.8, 0.4))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-7), (torch.float32, 1e-3)])
def test_optimality_conditions(shape, mixed, dtype, tolerance):
    for gradients, count in random_problems(shape):
        primary = np.arange(len(gradients)) < (count if mixed else len(gradients))
        coefficients, update = solve("mgda", gradients, np.where(primary, "p", "a"), dtype=dtype)
        assert (coefficients >= 0).all() and coefficients[primary].sum() == approx(1)
        norms = np.linalg.norm(gradients, axis=1)
        slack = (gradients @ update - primary * (update @ update)) / np.where(norms > 0, norms, 1)
        scale = max(coefficients @ norms, norms[norms > 0].min())
        assert slack.min() >= -tolerance * scale
        assert np.abs(slack[coefficients > 0]).max() <= tolerance * scale


def test_degenerate_steps():
    assert solve("mgda", [(0, 0), (0, 0)], "pp")[0] == approx((0.5, 0.5))
    assert solve("mgda", [(3, 4)], "p")[0] == approx([1])
    assert solve("mgda", [(1, 0), (0, 1)], "aa")[0].tolist() == [0, 0]


def test_a_repeated_draw_keeps_common_descent():
    assert solve("mgda", [(1, 0), (0, 2)], "pp", [3, 1])[0] == approx((0.8, 0.2))
