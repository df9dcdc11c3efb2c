"""Small convex fits on a briefly trained model's outputs: what are the true labels, probably?

Time and memory are linear in the number of units, and nothing is random.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .base import Labels, ModelOutputs, representativeness

_CHUNK = 4096
_CALIBRATION_UNITS = 3000  # ample for two weights and a bias
_FEATURE_SCALE = 6.0
_FLEXIBILITIES = (0.0, 0.25, 0.5, 1.0)  # prior widths of the trusted units' say over the model's
_NEGLIGIBLE_CURVATURE = 1e-3
_SUSPECTS_BELOW = 0.5  # representativeness; a random draw has about 1


def soft(targets: Tensor, classes: int) -> Tensor:
    """Class indices as distributions. A blank becomes a row of zeros."""
    return torch.zeros(len(targets), classes).scatter_(
        1, targets.clamp(min=0)[:, None], (targets >= 0)[:, None].float()
    )


def normalised(weights: Tensor) -> Tensor:
    return functional.normalize(weights, p=1, dim=1, eps=1e-30)


def unit_features(outputs: ModelOutputs) -> Tensor:
    """One centred vector of length 1 for each unit."""
    assert outputs.features is not None
    centred = functional.normalize(outputs.features - outputs.features.mean(0), dim=2)
    return centred.flatten(1).div_(math.sqrt(centred.shape[1]))


def left_out_ridge(features: Tensor, targets: Tensor, fitted: Tensor) -> Tensor:
    """Ridge predictions for all units, about the mean target. A `fitted` unit's comes from the others alone."""
    centred = torch.zeros(len(features), targets.shape[1])
    centred[fitted] = targets - targets.mean(0)
    gram = torch.eye(features.shape[1]) + sum(features[chunk].T @ features[chunk] for chunk in fitted.split(_CHUNK))
    inverse = torch.linalg.inv(gram)
    predictions = features @ (inverse @ (features.T @ centred))
    for chunk in fitted.split(_CHUNK):
        leverage = (features[chunk] @ inverse * features[chunk]).sum(1, keepdim=True)
        predictions[chunk] = (predictions[chunk] - leverage * centred[chunk]) / (1 - leverage)
    return predictions


def noisy_log_probabilities(logits: Tensor, features: Tensor, noisy: Tensor) -> Tensor:
    """Calibrated log P(noisy label | text) of all units, of which the first carry the labels `noisy`."""
    classes = logits.shape[1]
    labelled = (noisy >= 0).nonzero()[:, 0]
    probe = math.sqrt(classes) * left_out_ridge(features, soft(noisy[labelled], classes), labelled)
    sample = labelled[:: math.ceil(len(labelled) / _CALIBRATION_UNITS)]
    mix, bias = torch.tensor([0.5, 0.0]), torch.zeros(classes)

    def blend(units: Tensor | slice) -> Tensor:
        return mix[0] * logits[units] + mix[1] * probe[units] + bias

    _minimise([mix, bias], lambda: functional.cross_entropy(blend(sample), noisy[sample], reduction="sum"))
    return blend(slice(None)).log_softmax(1)


def true_probabilities(log_noisy: Tensor, features: Tensor, labels: Labels) -> Tensor:
    """P(true class | text, noisy label) of the training units; zeros for a blank one.

    A trusted unit that repeats a training unit shows how a noisy label relates to the truth. Any other shows only
    how the text does. Each sort has its own fit, and they count by their numbers.
    """
    units, classes = len(labels.noisy), log_noisy.shape[1]
    given = soft(labels.noisy, classes)
    paired = (labels.repeated & (labels.noisy >= 0)).nonzero()[:, 0]
    known = (labels.trusted >= 0).nonzero()[:, 0]
    share = len(set(labels.repeats[paired.numpy()].tolist())) / len(known)
    found = torch.zeros(units, classes)
    if share > 0:
        examples = torch.cat([paired, _unsuspected(log_noisy, labels, paired)])
        found += share * _fit(log_noisy[:units], features[:units], given, examples, labels.checked()[examples])
    if share < 1:
        unlabelled = torch.zeros(()).expand_as(log_noisy)
        true = _fit(log_noisy, features, unlabelled, units + known, labels.trusted[known])[:units]
        found += (1 - share) * _fewest_moves(log_noisy[:units].exp(), true, given)
    return found * (labels.noisy >= 0)[:, None]


def _unsuspected(log_noisy: Tensor, labels: Labels, paired: Tensor) -> Tensor:
    """Units to presume right, if the checked ones were picked as suspects.

    Suspects often all carry the same few labels, and would teach a fit to doubt the others too. So each label gets
    the examples that a random draw would have given it, from the more plausible half of its units.
    """
    found = [paired[:0]]
    if representativeness(log_noisy, labels) < _SUSPECTS_BELOW:
        sizes, checked = (soft(given, log_noisy.shape[1]).sum(0) for given in (labels.noisy, labels.noisy[paired]))
        for label, due in enumerate((len(paired) * sizes / sizes.sum() - checked).ceil().int().tolist()):
            units = ((labels.noisy == label) & ~labels.repeated).nonzero()[:, 0]
            plausible = units[log_noisy[units, label].argsort(descending=True, stable=True)][: (len(units) + 1) // 2]
            if due > 0 and len(plausible):
                found.append(plausible[:: math.ceil(len(plausible) / due)])
    return torch.cat(found)


def with_trusted(beliefs: Tensor, labels: Labels) -> Tensor:
    """Beliefs about the training units, with certainty wherever a trusted row repeats one."""
    return torch.where(labels.repeated[:, None], soft(labels.checked(), beliefs.shape[1]), beliefs)


def _fewest_moves(noisy: Tensor, true: Tensor, given: Tensor) -> Tensor:
    """Change as few labels as turn P(noisy label | text) into P(true class | text)."""
    stays = ((true / noisy.clamp(min=1e-9)).clamp(max=1) * given).sum(1, keepdim=True)
    return stays * given + (1 - stays) * normalised((true - noisy).clamp(min=0) + 1e-9)


def _fit(log_noisy: Tensor, features: Tensor, given: Tensor, units: Tensor, truth: Tensor) -> Tensor:
    """Logistic corrections of several flexibilities, fitted on `units` and averaged by their evidence."""
    classes = log_noisy.shape[1]

    def inputs(chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        design = torch.cat([_FEATURE_SCALE * features[chunk], torch.ones(len(chunk), 1), given[chunk]], 1)
        return log_noisy[chunk], design, given[chunk]

    fits = [_Logistic(flexibility, classes, inputs(units), truth) for flexibility in _FLEXIBILITIES]
    weights = torch.tensor([fit.evidence for fit in fits]).softmax(0)
    chunks = (inputs(chunk) for chunk in torch.arange(len(log_noisy)).split(_CHUNK))
    return torch.cat(
        [torch.stack([fit.logits(*chunk).softmax(1) for fit in fits], 2) @ weights for chunk in chunks],
    )


class _Logistic:
    """The noisy model's answer, sharpened, plus a linear correction and a bonus for the given label."""

    def __init__(self, flexibility: float, classes: int, inputs: tuple[Tensor, Tensor, Tensor], truth: Tensor) -> None:
        design = inputs[1]
        self._flexibility = flexibility
        self._parameters = [torch.zeros(design.shape[1], classes), torch.zeros(()), torch.zeros(())]
        loss = _minimise(
            self._parameters, lambda: functional.cross_entropy(self.logits(*inputs), truth, reduction="sum")
        )
        self.evidence = -loss - self._occam(design, self.logits(*inputs).softmax(1))

    def logits(self, log_noisy: Tensor, design: Tensor, given: Tensor) -> Tensor:
        weights, sharpness, trust = self._parameters
        bonus = math.log(given.shape[1]) + functional.softplus(6 * trust)
        return (sharpness / 2).exp() * log_noisy + self._flexibility * (design @ weights) + bonus * given

    def _occam(self, design: Tensor, probabilities: Tensor) -> float:
        """The price of flexibility in Laplace's approximation, class by class."""
        share = 1 - 1 / max(probabilities.shape[1], 2)
        total = 0.0
        for curvature in (probabilities * (1 - probabilities) / share).T if self._flexibility else ():
            counts = curvature > _NEGLIGIBLE_CURVATURE
            root = self._flexibility * curvature[counts, None].sqrt() * design[counts]
            gram = root @ root.T if len(root) < root.shape[1] else root.T @ root
            total += torch.logdet(torch.eye(len(gram)) + gram).item()
        return total * share / 2


@torch.enable_grad()
def _minimise(parameters: Sequence[Tensor], loss: Callable[[], Tensor]) -> float:
    """Move the parameters to the minimum of `loss` under a standard normal prior, and return it."""
    optimiser = torch.optim.LBFGS(
        [parameter.requires_grad_() for parameter in parameters],
        max_iter=40,
        history_size=8,
        line_search_fn="strong_wolfe",
        tolerance_change=1e-3,
    )

    def penalised() -> Tensor:
        optimiser.zero_grad()
        value = loss() + sum(parameter.square().sum() for parameter in parameters) / 2
        value.backward()
        return value.detach()

    optimiser.step(penalised)
    minimum = penalised().item()
    for parameter in parameters:
        parameter.requires_grad_(False)
    return minimum
