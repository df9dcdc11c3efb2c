"""Non-negative least squares, given only a Gram matrix."""

import numpy as np
from scipy.optimize import nnls

# Cosines carry float32 rounding, so an eigenvalue below this cannot be told from zero.
RESOLUTION = 1e-6
PASSES = 4


def minimise_nonnegative(gram: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """The z ≥ 0 that minimises zᵀ·gram·z / 2 − linearᵀ·z. A zero vector gets z = 0."""
    solution = np.zeros(len(linear))
    live = gram.diagonal() > 0
    if not (linear[live] > 0).any():
        return solution
    # Work with unit vectors, or the short gradients would drown in the rounding of the long ones.
    norms = np.sqrt(gram.diagonal()[live])
    values, vectors = np.linalg.eigh(gram[np.ix_(live, live)] / np.outer(norms, norms))
    # Unless such eigenvalues are raised, huge multiples of two opposed gradients would "cancel" anything with their
    # rounding error. Each further pass centres the added penalty on the last answer, which removes its bias.
    roots = np.sqrt(values.clip(min=RESOLUTION))
    added = RESOLUTION - values.clip(0, RESOLUTION)
    factor = roots[:, None] * vectors.T
    pull = vectors.T @ (linear[live] / norms)
    z = np.zeros(len(norms))
    for _ in range(PASSES if added.any() else 1):
        z, _ = nnls(factor, (pull + added * (vectors.T @ z)) / roots, maxiter=100 * len(z))
    solution[live] = z / norms
    return solution
