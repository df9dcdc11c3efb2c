"""Choose where a multi-label task's scores are cut, and shift its output bias so that the cut lies at one half.

The stock rule, `sigmoid(logits) > 0.5`, then gives the same labels in an export.
"""

import torch
from torch import Tensor

_FEWEST_POSITIVES = 20  # to choose a cut on


def best_logit_cut(logits: Tensor, targets: Tensor) -> float:
    """The one cut for all labels with the highest micro F1. Rows of NaN targets are blank."""
    labelled = ~targets[:, 0].isnan()
    scores, order = logits[labelled].flatten().double().sort(descending=True)
    hits = targets[labelled].flatten()[order].double().cumsum(0)
    if len(hits) < 2 or hits[-1] < _FEWEST_POSITIVES or not scores.isfinite().all():
        return 0.0
    f1 = 2 * hits / (torch.arange(1, len(hits) + 1) + hits[-1])
    possible = (scores[:-1] > scores[1:]).nonzero()[:, 0]  # no cut parts equal scores
    if not len(possible):
        return 0.0
    best = possible[f1[possible].argmax()]
    return float(scores[best] + scores[best + 1]) / 2
