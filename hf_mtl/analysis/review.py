"""Which rows are most worth a person's check."""

import numpy as np

from .audit_inputs import AuditInputs


def review_order(inputs: AuditInputs, suspicion: np.ndarray) -> list[int]:
    """Item numbers, most worth checking first. `suspicion` is -1 for an item without a label."""
    return unchecked(inputs, np.argsort(-suspicion, kind="stable")).tolist()


def unchecked(inputs: AuditInputs, order: np.ndarray) -> np.ndarray:
    """`order` without the items that are trusted already, and with each input once: one check settles its copies."""
    order = order[inputs.trusted_rows()[order] < 0]
    return order[np.sort(np.unique(inputs.keys(inputs.items)[order], return_index=True)[1])]
