"""How often each source of votes agrees with a task's targets."""

from typing import Any

import torch
from torch import Tensor

from .base import Task
from .votes import Votes


def agreement(task: Task, votes: Votes, targets: Tensor) -> dict[str, dict[str, Any]]:
    """A class's figure is over the source's votes for it. A multi-label vote agrees if all its labels do."""
    names, true, count = task.output_names, targets[votes.units], len(votes.names)
    if task.spec.categorical:
        right, cast, classes = votes.labels == true, torch.arange(len(true)), votes.labels
        marked_right = right
    else:
        right, (cast, classes) = (votes.labels == true).all(1), votes.labels.nonzero().T
        marked_right = true[cast, classes] == 1
    totals, hits = votes.sources.bincount(minlength=count), votes.sources[right].bincount(minlength=count)
    found: dict[str, dict[str, Any]] = {
        name: {
            "accuracy": hit / max(total, 1),
            "coverage": total / len(targets),
            "votes": total,
            "accuracy_by_class": {},
        }
        for name, total, hit in zip(votes.names, totals.tolist(), hits.tolist(), strict=True)
    }
    pairs, places, sizes = (votes.sources[cast] * len(names) + classes).unique(return_inverse=True, return_counts=True)
    shares = places[marked_right].bincount(minlength=len(pairs)).double() / sizes
    for pair, share in zip(pairs.tolist(), shares.tolist(), strict=True):
        found[votes.names[pair // len(names)]]["accuracy_by_class"][names[pair % len(names)]] = share
    return found
