"""A task's votes as its labels, and how far each source can be relied on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..tasks import BLANK
from .base import Labels
from .label_model import class_posterior, label_set_posterior
from .posterior import modes, soft


def aggregated(labels: Labels, by_text: Tensor | None = None) -> Labels:
    """With the label model's answers in place of the majority. `by_text` is a model's P(class | text)."""
    if labels.votes is None:
        return labels
    if not labels.classes:
        known = torch.where(labels.repeated[:, None], labels.checked(), torch.nan)
        return replace(labels, noisy=label_set_posterior(labels.votes, known))
    known = torch.where(labels.repeated, labels.checked(), BLANK)
    log_text = None if by_text is None else by_text.clamp(min=1e-9).log()
    found = class_posterior(labels.votes, known, labels.classes, log_text)
    return replace(labels, noisy=modes(found), soft=torch.cat([found, soft(labels.trusted, labels.classes)]))


def source_report(labels: Labels, beliefs: Tensor | None, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By source: the expected share of right votes, overall and for each label that it gave, and the rows it voted on.

    `beliefs` are about the training units' true targets. By default they are the label model's.
    """
    votes = labels.votes
    assert votes is not None
    beliefs = aggregated(labels).targets() if beliefs is None else beliefs
    rows = torch.from_numpy(labels.unit_rows)[votes.units]
    if labels.classes:
        right = beliefs[votes.units, votes.labels]
        voter, label, right_label = votes.sources, votes.labels, right
    else:
        right = (1 - (beliefs[votes.units] - votes.labels).abs()).prod(1)
        vote, label = votes.labels.nonzero().T
        voter, right_label = votes.sources[vote], beliefs[votes.units[vote], label]
    total = len(labels.training_rows) + len(labels.unlabelled_rows)
    covered = torch.bincount(torch.unique(rows * len(votes.names) + votes.sources) % len(votes.names)).tolist()
    found: dict[str, dict[str, Any]] = {
        votes.names[source]: {"accuracy": mean, "coverage": covered[source] / total, "votes": count}
        | {"accuracy_by_class": {}}
        for source, mean, count in _means(votes.sources, right)
    }
    for pair, mean, _ in _means(voter * len(names) + label, right_label):
        found[votes.names[pair // len(names)]]["accuracy_by_class"][names[pair % len(names)]] = mean
    return found


def _means(keys: Tensor, values: Tensor) -> list[tuple[int, float, int]]:
    """Each distinct key, the mean of its values, and their number."""
    distinct, group, counts = torch.unique(keys, return_inverse=True, return_counts=True)
    means = torch.bincount(group, values) / counts
    return list(zip(distinct.tolist(), means.tolist(), counts.tolist(), strict=True))
