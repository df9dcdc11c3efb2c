"""Which rows are most worth a person's check."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .audit_inputs import AuditInputs

_MOST_CANDIDATES = 3000  # each pair of them has a similarity


def review_order(
    inputs: AuditInputs, suspicion: np.ndarray, embed: Callable[[np.ndarray], Tensor] | None = None
) -> list[int]:
    """Item numbers, most worth checking first. `suspicion` is -1 for an item without a label.

    The worst suspects resemble each other, and show only mistakes that the model sees already. So where rows can
    be embedded, those come first that stand for many others. Favouring doubtful ones gave worse labels.
    """
    order = _unchecked(inputs, np.argsort(-suspicion, kind="stable"))
    if embed is None or not (labelled := suspicion[order] >= 0).any():
        return order.tolist()
    candidates, trusted = _some(order[labelled]), _some(np.flatnonzero(inputs.trusted_rows() >= 0))
    vectors = embed(np.concatenate([candidates, trusted]))
    vectors = functional.normalize(vectors - vectors.mean(0), dim=1)
    first = candidates[covering_order(vectors[: len(candidates)], vectors[len(candidates) :])]
    return [*first.tolist(), *order[~np.isin(order, first)].tolist()]


def covering_order(vectors: Tensor, chosen: Tensor) -> list[int]:
    """Greedy facility location: each next vector most raises the similarity of all to their nearest chosen one."""
    similarities = vectors @ vectors.T + 1
    nearest = functional.pad(vectors @ chosen.T + 1, (0, 1)).amax(1, keepdim=True)
    gains, order = (similarities - nearest).relu_().sum(0), []
    for _ in range(len(vectors)):
        order.append(best := int(gains.argmax()))
        nearer = (similarities[:, best] > nearest[:, 0]).nonzero()[:, 0]
        rows = similarities[nearer]
        gains -= (rows.clamp(max=rows[:, [best]]) - nearest[nearer]).relu_().sum(0)
        nearest[nearer], gains[best] = rows[:, [best]], -torch.inf
    return order


def _some(items: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(items)[:_MOST_CANDIDATES]


def _unchecked(inputs: AuditInputs, order: np.ndarray) -> np.ndarray:
    """`order` without the items that are trusted already, and with each input once: one check settles its copies."""
    order = order[inputs.trusted_rows()[order] < 0]
    return order[np.sort(np.unique(inputs.keys(inputs.items)[order], return_index=True)[1])]
