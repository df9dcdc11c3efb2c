"""What the true targets probably are, where they are numbers: scores, or the zeros and ones of a label set."""

import math

import numpy as np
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


def true_scores(expected: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    """Each training unit's expected true score, and the probability that its given one is wrong. NaN if blank.

    A wrong score gives way to the `expected` one. The trusted units then correct what that leaves, such as a bias.
    """
    labelled = _labelled(labels.noisy)
    given, checked, paired = labels.noisy[labelled, 0], labels.checked()[labelled, 0], labels.repeated[labelled]
    scale = float(given.std(correction=0)) or 1.0
    predicted = expected[labelled, 0]
    overruled = ~torch.isclose(checked, given)[paired]
    # On either scale alone, the mere shape of some distributions passes for noise.
    scales = ((given - given.mean()) / scale, (predicted - given.mean()) / scale), _normal_scores(given, predicted)
    wrong = torch.minimum(*(_unrelated(*pair, overruled) for pair in scales))
    inputs = torch.stack([(predicted - predicted.mean()) / scale, torch.ones_like(given)], 1)
    mean = inputs @ _least_squares(inputs, given - given.mean(), 1 - wrong) + given.mean()
    guess = torch.lerp(given, mean, wrong)
    inputs = torch.cat([inputs, torch.stack([given - guess, guess - guess.mean()], 1) / scale], 1)
    guess += inputs @ _least_squares(inputs[paired], (checked - guess)[paired], torch.ones(len(overruled)), penalty=10)
    found = torch.full((2, len(labelled)), math.nan)
    found[:, labelled] = torch.stack([guess, wrong])
    return found[0, :, None], found[1]


def _normal_scores(given: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
    """Both on the scale on which `given` is standard normal."""
    shuffled = torch.randperm(len(given), generator=torch.Generator().manual_seed(0))
    ranks = shuffled[given[shuffled].argsort(stable=True)].argsort()  # ties in random order
    scores = torch.special.ndtri((ranks.double() + 0.5) / len(given)).float()
    values, levels, counts = given.unique(return_inverse=True, return_counts=True)
    return scores, torch.from_numpy(np.interp(predicted, values, torch.bincount(levels, scores) / counts)).float()


def _unrelated(scores: Tensor, predicted: Tensor, overruled: Tensor) -> Tensor:
    """The probability that a score is drawn like all scores, and not near the model's. By expectation maximisation."""
    inputs, wrong = torch.stack([predicted, torch.ones_like(scores)], 1), torch.full_like(scores, 0.2)
    for _ in range(_ROUNDS):
        mean = inputs @ _least_squares(inputs, scores, 1 - wrong)
        spread = ((scores - mean).square() @ (1 - wrong) / (1 - wrong).sum()).sqrt().clamp(min=1e-3)
        rate = (overruled.sum() + _SHRINKAGE * wrong.mean()) / (len(overruled) + 1)
        log_odds = rate.logit(1e-6) + Normal(0, 1).log_prob(scores) - Normal(mean, spread).log_prob(scores)
        wrong = log_odds.sigmoid().clamp(max=1 - 1e-6)
    return wrong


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
