"""How likely each unit's label is to be wrong, and what it should be instead."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .base import Labels, ModelOutputs
from .posterior import (
    left_out_ridge,
    noisy_log_probabilities,
    normalised,
    soft,
    true_probabilities,
    unit_features,
    with_trusted,
)

_MEDIAN_DEVIATIONS = 0.6745  # a normal variable's median absolute deviation
_SURE = 0.7  # a model that has seen a wrong label is seldom as sure there as on its average row


@dataclass
class LabelIssues:
    """On the training units. What is said of a blank one means nothing."""

    suspicion: Tensor  # from 0 to 1
    logits: Tensor  # which the task's kind decodes into the suggested labels
    wrong: Tensor  # adds up to the estimated number of wrong labels


def judge_classes(outputs: ModelOutputs, labels: Labels) -> LabelIssues:
    """Trusted rows, if there are any, add a second opinion of equal weight."""
    features, units = unit_features(outputs), len(labels.noisy)
    log_noisy = noisy_log_probabilities(outputs.logits, features, labels.noisy)
    given = soft(labels.noisy, log_noisy.shape[1])
    scores = (outputs.logits + log_noisy)[:units] / 2
    beliefs, suggested = _unaided(scores, given), scores.softmax(1)
    if len(labels.trusted_rows):
        informed = with_trusted(true_probabilities(log_noisy, features, labels), labels)
        beliefs, suggested = (with_trusted((unaided + informed) / 2, labels) for unaided in (beliefs, suggested))
        wrong = 1 - (informed * given).sum(1)
    else:
        wrong = confidently_other(log_noisy[:units].exp(), given)
    return LabelIssues(1 - (beliefs * given).sum(1), suggested.clamp(min=1e-30).log(), wrong)


def _unaided(scores: Tensor, given: Tensor) -> Tensor:
    """One round of label correction, with the given labels' frequencies taken out since noise may have made them."""
    classes = scores.shape[1]
    if classes == 2:
        return scores.softmax(1)
    probabilities = (scores - (given.sum(0) + 1).log()).softmax(1)
    confusion = normalised(probabilities.T @ given + torch.eye(classes) + 1 / classes)
    return normalised(probabilities * (given @ confusion.T))


def confidently_other(probabilities: Tensor, given: Tensor) -> Tensor:
    """Confident learning's count (Northcutt, Jiang and Chuang 2021), as a weight for each unit.

    A unit is placed in its likeliest class among those whose probability reaches that class's own mean. Those
    placed elsewhere stand in for the ones of their label that are placed nowhere.
    """
    sizes = given.sum(0)
    thresholds = ((probabilities * given).sum(0) / sizes.clamp(min=1)).clamp(max=_SURE)
    reached = (probabilities >= thresholds) & (sizes > 0)
    placed = reached.any(1).float()
    elsewhere = placed * (given.gather(1, (probabilities * reached).argmax(1, keepdim=True))[:, 0] == 0)
    return elsewhere * (given @ (sizes / (placed @ given).clamp(min=1)))


def judge_label_sets(outputs: ModelOutputs, labels: Labels) -> LabelIssues:
    """A row is as suspect as the label, present or absent, that the model disputes most."""
    expected = _expected(outputs.logits.sigmoid(), outputs, labels).clamp(1e-6, 1 - 1e-6)
    present, absent = labels.noisy == 1, labels.noisy == 0
    high, low = ((expected * mask).sum(0) / mask.sum(0).clamp(min=1) for mask in (present, absent))
    # A label counts as wrong if the row looks like the average row of the opposite sort.
    margin = (high - low) / 5
    wrong = (present & (expected < low + margin)) | (absent & (expected > (high - margin).clamp(min=0.5)))
    suspicion = (expected - labels.noisy).abs().amax(1)
    return LabelIssues(suspicion, expected.logit(), torch.maximum(wrong.any(1).float(), _overruled(labels)))


def judge_numbers(outputs: ModelOutputs, labels: Labels) -> LabelIssues:
    """Suspicion reaches a half three robust standard deviations from the expected value."""
    expected = _expected(outputs.logits, outputs, labels)
    distances = (expected - labels.noisy)[:, 0].abs()
    unchecked = distances if labels.repeated.all() else distances[~labels.repeated]
    limit = 3 * unchecked.nanmedian().nan_to_num().clamp(min=1e-12) / _MEDIAN_DEVIATIONS
    suspicion = torch.maximum(1 - 1 / (1 + (distances / limit).square()), _overruled(labels))
    return LabelIssues(suspicion, expected, (suspicion > 0.5).float())


def _expected(predicted: Tensor, outputs: ModelOutputs, labels: Labels) -> Tensor:
    """The training units' targets by the model and a left-out ridge, moved towards what the trusted units show."""
    features, units = unit_features(outputs), len(labels.noisy)
    labelled = (~labels.noisy[:, 0].isnan()).nonzero()[:, 0]
    given = labels.noisy[labelled]
    expected = (predicted + given.mean(0) + left_out_ridge(features, given, labelled)) / 2
    if len(known := (~labels.trusted[:, 0].isnan()).nonzero()[:, 0]):
        residuals = labels.trusted[known] - expected[units + known]
        expected += left_out_ridge(features, residuals, units + known)
    return torch.where(labels.repeated[:, None], labels.checked(), expected[:units])


def _overruled(labels: Labels) -> Tensor:
    """1 where a trusted row gives the unit another target."""
    return torch.from_numpy(~np.isclose(labels.checked(), labels.noisy, equal_nan=True).all(1)).float()
