"""How likely each unit's label is to be wrong, and what it should be instead."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Labels, ModelOutputs
from .features import unit_features
from .numeric import expected_targets, true_label_sets, true_scores
from .posterior import noisy_log_probabilities, normalised, soft, true_probabilities, with_trusted
from .sources import aggregated

_FAR = 4.5  # median deviations, which are three standard ones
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
        informed = with_trusted(true_probabilities(log_noisy, features, aggregated(labels)), labels)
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
    present, absent = labels.noisy > 0.5, labels.noisy <= 0.5
    if labels.paired.any():
        expected = torch.where(labels.repeated[:, None], labels.checked(), true_label_sets(outputs, labels))
        expected = torch.where(expected.isnan(), outputs.logits[: len(expected)].sigmoid(), expected)
        wrong = 1 - torch.where(present, expected, 1 - expected).prod(1)
        return LabelIssues(wrong, expected.logit(1e-6), wrong)
    expected = expected_targets(outputs.logits.sigmoid(), outputs, labels).clamp(1e-6, 1 - 1e-6)
    high, low = ((expected * mask).sum(0) / mask.sum(0).clamp(min=1) for mask in (present, absent))
    # A label counts as wrong if the row looks like the average row of the opposite sort.
    margin = (high - low) / 5
    unlike = (present & (expected < low + margin)) | (absent & (expected > (high - margin).clamp(min=0.5)))
    return LabelIssues((expected - labels.noisy).abs().amax(1), expected.logit(), unlike.any(1).float())


def judge_numbers(outputs: ModelOutputs, labels: Labels) -> LabelIssues:
    """A score far from the expected one is suspect even if, on a scale with a long tail, it is not counted as wrong."""
    predicted = expected_targets(outputs.logits, outputs, labels)
    _, wrong = true_scores(predicted, labels)
    distances = (predicted - labels.noisy)[:, 0].square()
    suspicion = (wrong + distances / (distances + _FAR**2 * distances.nanmedian() + 1e-30)) / 2
    checked, overturned = labels.overturned()
    wrong[checked] = suspicion[checked] = torch.from_numpy(overturned).float()
    return LabelIssues(suspicion, torch.where(labels.repeated[:, None], labels.checked(), predicted), wrong)


_JUDGES = {
    "classification": judge_classes,
    "token_classification": judge_classes,
    "multi_label": judge_label_sets,
    "regression": judge_numbers,
}
JUDGED_KINDS = tuple(_JUDGES)


def judge(outputs: ModelOutputs, labels: Labels) -> LabelIssues:
    return _JUDGES[labels.kind](outputs, labels)
