"""Small gradient problems for the methods' tests."""

import numpy as np
import torch

from hf_mtl.methods import StepTasks, gradient_method

SHAPES = ["plain", "zero", "duplicate", "opposed", "scaled"]


def tasks(roles, weights=None):
    """`roles` has a "p" or an "a" for each task."""
    names = tuple(f"t{index}" for index in range(len(roles)))
    return StepTasks(names, tuple(role == "p" for role in roles), tuple(weights or [1.0] * len(roles)))


def solve(choice, gradients, roles, weights=None, dtype=torch.float64):
    """The method's coefficients and the update that they give."""
    matrix = torch.tensor(np.array(gradients), dtype=dtype)
    coefficients = gradient_method(choice).weigh((matrix @ matrix.T).double(), tasks(roles, weights)).numpy()
    return coefficients, coefficients @ np.array(gradients)


def random_problems(shape, count=150):
    generator = np.random.default_rng(SHAPES.index(shape))
    for _ in range(count):
        size = generator.integers(2, 9)
        gradients = generator.normal(size=(size, generator.choice([2, 3, 10, 100])))
        first, second = generator.choice(size, 2, replace=False)
        if shape == "scaled":
            gradients *= 10 ** generator.uniform(-6, 6, size=(size, 1))
        elif shape != "plain":
            gradients[first] = {"zero": 0, "duplicate": 1, "opposed": -1.7}[shape] * gradients[second]
        yield gradients, generator.integers(1, size)


def units(gradients):
    return gradients / np.linalg.norm(gradients, axis=1, keepdims=True).clip(min=1e-300)
