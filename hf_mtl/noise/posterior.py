"""Small convex fits on a briefly trained model's outputs: what are the true labels, probably?

Time and memory are linear in the number of units, and nothing is random.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..tasks import BLANK
from .base import Labels, representativeness
from .features import CHUNK, left_out_ridge

_CALIBRATION_UNITS = 3000  # ample for two weights and a bias
_FEATURE_SCALE = 6.0
_FLEXIBILITIES = (0.0, 0.25, 0.5, 1.0)  # prior widths of the trusted units' say over the model's
_NEGLIGIBLE_CURVATURE = 1e-3
_SUSPECTS_BELOW = 0.5  # representativeness; a random draw has about 1

type _Inputs = tuple[Tensor, Tensor, Tensor, Tensor]  # of `_Logistic.logits`


def soft(targets: Tensor, classes: int) -> Tensor:
    """Class indices as distributions. A blank becomes a row of zeros."""
    return torch.zeros(len(targets), classes).scatter_(
        1, targets.clamp(min=0)[:, None], (targets >= 0)[:, None].float()
    )


def modes(distributions: Tensor) -> Tensor:
    """Each unit's likeliest class. A row of zeros becomes a blank."""
    return torch.where(distributions.sum(1) > 0, distributions.argmax(1), BLANK)


def given_probabilities(labels: Labels) -> Tensor:
    """The training units' given labels as distributions."""
    assert labels.classes is not None
    return soft(labels.noisy, labels.classes) if labels.soft is None else labels.soft[: len(labels.noisy)]


def normalised(weights: Tensor) -> Tensor:
    return functional.normalize(weights, p=1, dim=1, eps=1e-30)


def noisy_log_probabilities(logits: Tensor, features: Tensor, noisy: Tensor) -> Tensor:
    """Calibrated log P(noisy label | text) of all units, of which the first carry the labels `noisy`."""
    classes = logits.shape[1]
    labelled = (noisy >= 0).nonzero()[:, 0]
    probe = math.sqrt(classes) * left_out_ridge(features, soft(noisy[labelled], classes), labelled)
    sample = labelled[:: math.ceil(len(labelled) / _CALIBRATION_UNITS)]
    mix, bias = torch.tensor([0.5, 0.0]), torch.zeros(classes)

    def blend(units: Tensor | slice) -> Tensor:
        return mix[0] * logits[units] + mix[1] * probe[units] + bias

    minimise([mix, bias], lambda: functional.cross_entropy(blend(sample), noisy[sample], reduction="sum"))
    return blend(slice(None)).log_softmax(1)


def true_probabilities(log_noisy: Tensor, features: Tensor, labels: Labels) -> Tensor:
    """P(true class | text, noisy label) of the training units; zeros for a blank one.

    A trusted unit that repeats a training unit shows how a noisy label relates to the truth. Any other shows only
    how the text does. Each sort has its own fit, and they count by their numbers.
    """
    units, classes = len(labels.noisy), log_noisy.shape[1]
    given = given_probabilities(labels)
    paired = labels.paired.nonzero()[:, 0]
    known = (labels.trusted >= 0).nonzero()[:, 0]
    share = len(set(labels.repeats[paired.numpy()].tolist())) / len(known)
    found = torch.zeros(units, classes)
    if share > 0:
        is_sample = representativeness(log_noisy, labels) >= _SUSPECTS_BELOW
        examples = paired if is_sample else torch.cat([paired, _unsuspected(log_noisy, labels, paired)])
        truth = labels.checked()[examples]
        found += share * _fit(log_noisy[:units], features[:units], given, examples, truth, is_sample=is_sample)
    if share < 1:
        unlabelled = torch.zeros(()).expand_as(log_noisy)
        true = _fit(log_noisy, features, unlabelled, units + known, labels.trusted[known])[:units]
        found += (1 - share) * _fewest_moves(log_noisy[:units].exp(), true, given)
    return found * (labels.noisy >= 0)[:, None]


def _unsuspected(log_noisy: Tensor, labels: Labels, paired: Tensor) -> Tensor:
    """Units to presume right, where the checked ones were picked as suspects.

    Suspects often all carry the same few labels, and would teach a fit to doubt the others too. So each label gets
    the examples that a random draw would have given it, from the more plausible half of its units.
    """
    found = [paired[:0]]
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


def _fit(
    log_noisy: Tensor, features: Tensor, given: Tensor, units: Tensor, truth: Tensor, *, is_sample: bool = False
) -> Tensor:
    """Logistic corrections of several flexibilities, fitted on `units` and averaged by their evidence.

    Only a sample of the training units can show how far their labels are to be doubted in general.
    """
    classes = log_noisy.shape[1]

    sizes = log_noisy.exp().sum(0) + 1
    log_shares = (classes * sizes / sizes.sum()).log()

    def inputs(chunk: Tensor) -> _Inputs:
        design = torch.cat([_FEATURE_SCALE * features[chunk], torch.ones(len(chunk), 1), given[chunk]], 1)
        return log_noisy[chunk], design, given[chunk], log_shares

    fits = [_Logistic(flexibility, inputs(units), truth, is_sample) for flexibility in _FLEXIBILITIES]
    weights = torch.tensor([fit.evidence for fit in fits]).softmax(0)
    chunks = (inputs(chunk) for chunk in torch.arange(len(log_noisy)).split(CHUNK))
    return torch.cat(
        [torch.stack([fit.logits(*chunk).softmax(1) for fit in fits], 2) @ weights for chunk in chunks],
    )


class _Logistic:
    """The noisy model's answer, sharpened, plus a linear correction and a bonus for the given label.

    Both may depend on how common a label is, since noise swells some classes at the cost of the others.
    """

    def __init__(self, flexibility: float, inputs: _Inputs, truth: Tensor, is_sample: bool) -> None:
        design, classes = inputs[1], inputs[0].shape[1]
        self._flexibility, self._is_sample = flexibility, is_sample
        self._parameters = [torch.zeros(design.shape[1], classes), torch.zeros(2), torch.zeros(3)]
        loss = minimise(
            self._parameters, lambda: functional.cross_entropy(self.logits(*inputs), truth, reduction="sum")
        )
        self.evidence = -loss - self._occam(design, self.logits(*inputs).softmax(1))

    def logits(self, log_noisy: Tensor, design: Tensor, given: Tensor, log_shares: Tensor) -> Tensor:
        weights, (sharpness, trust), general = self._parameters
        doubt, rarity, own_rarity = general * self._is_sample
        # Trust can grow fast, so that a few checked rows suffice to leave clean labels alone.
        bonus = math.log(given.shape[1]) + functional.softplus(6 * trust) - 2 * doubt - own_rarity * log_shares
        answer = (sharpness / 2).exp() * log_noisy - rarity * log_shares
        return answer + self._flexibility * (design @ weights) + bonus * given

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
def minimise(parameters: Sequence[Tensor], loss: Callable[[], Tensor]) -> float:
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
