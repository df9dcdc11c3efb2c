"""What the true targets probably are, where they are numbers: scores, or the zeros and ones of a label set."""

import math

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn import functional

from .base import Labels, ModelOutputs
from .features import left_out_ridge, unit_features
from .posterior import minimise

_ROUNDS = 50
_SHRINKAGE = 0.97  # of the noise rate in each round: a model that knows nothing must not make scores look wrong
_PRIOR_LOG_ODDS = 4.0  # that a given label is right, before the trusted rows are seen


def expected_targets(predicted: Tensor, outputs: ModelOutputs, labels: Labels) -> Tensor:
    """The training units' targets by the model and a left-out ridge, moved towards what the trusted units show."""
    features, units = unit_features(outputs), len(labels.noisy)
    labelled = _labelled(labels.noisy).nonzero()[:, 0]
    given = labels.noisy[labelled]
    expected = (predicted + given.mean(0) + left_out_ridge(features, given, labelled)) / 2
    if len(known := _labelled(labels.trusted).nonzero()[:, 0]):
        expected += left_out_ridge(features, labels.trusted[known] - expected[units + known], units + known)
    return expected[:units]


def true_scores(outputs: ModelOutputs, labels: Labels) -> tuple[Tensor, Tensor]:
    """Each training unit's expected true score, and the probability that its given one is wrong. NaN if blank.

    A right score lies near the model's, and a wrong one is spread like all scores. The trusted units then correct what
    that leaves, such as an annotator's bias.
    """
    labelled = _labelled(labels.noisy)
    given, checked, paired = labels.noisy[labelled, 0], labels.checked()[labelled, 0], labels.repeated[labelled]
    scale = float(given.std(correction=0)) or 1.0
    predicted = expected_targets(outputs.logits, outputs, labels)[labelled, 0]
    overruled = ~torch.isclose(checked, given)[paired]
    inputs = torch.stack([(predicted - predicted.mean()) / scale, torch.ones_like(given)], 1)
    anywhere, wrong = Normal(given.mean(), scale).log_prob(given), torch.full_like(given, 0.2)
    for _ in range(_ROUNDS):
        mean = inputs @ _least_squares(inputs, given - given.mean(), 1 - wrong) + given.mean()
        spread = ((given - mean).square() @ (1 - wrong) / (1 - wrong).sum()).sqrt().clamp(min=1e-3 * scale)
        rate = (overruled.sum() + _SHRINKAGE * wrong.mean()) / (len(overruled) + 1)
        log_odds = rate.logit(1e-6) + anywhere - Normal(mean, spread).log_prob(given)
        wrong = log_odds.sigmoid().clamp(max=1 - 1e-6)
    guess = torch.lerp(given, mean, wrong)
    inputs = torch.cat([inputs, torch.stack([given - guess, guess - guess.mean()], 1) / scale], 1)
    guess += inputs @ _least_squares(inputs[paired], (checked - guess)[paired], torch.ones(len(overruled)), penalty=10)
    found = torch.full((2, len(labelled)), math.nan)
    found[:, labelled] = torch.stack([guess, wrong])
    return found[0, :, None], found[1]


def true_label_sets(outputs: ModelOutputs, labels: Labels) -> Tensor:
    """P(the label applies | text, given labels) of the training units, fitted on those that were checked."""
    paired = labels.paired
    if not paired.any():
        return labels.noisy
    given, width = labels.noisy, labels.noisy.shape[1]
    by_text = outputs.logits[: len(given)] - given.nanmean(0).logit(1e-4)
    weights, bias, confusion = torch.zeros(4), torch.zeros(width), torch.zeros(width, width)

    def logits(units: Tensor | slice) -> Tensor:
        present, text = given[units], by_text[units]
        own = present * (_PRIOR_LOG_ODDS + 3 * weights[0]) - (1 - present) * (_PRIOR_LOG_ODDS + 3 * weights[1])
        return own + (weights[2] + weights[3] * present) * text + bias / 2 + present @ confusion

    truth = labels.checked()[paired]
    minimise(
        [weights, bias, confusion],
        lambda: functional.binary_cross_entropy_with_logits(logits(paired), truth, reduction="sum"),
    )
    return logits(slice(None)).sigmoid()


def _labelled(targets: Tensor) -> Tensor:
    return ~targets[:, 0].isnan()


def _least_squares(inputs: Tensor, targets: Tensor, weights: Tensor, penalty: float = 1e-3) -> Tensor:
    weighted = inputs.T * weights
    return torch.linalg.solve(weighted @ inputs + penalty * torch.eye(inputs.shape[1]), weighted @ targets)
