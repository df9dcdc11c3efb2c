"""Estimate how labels get corrupted, and train on what the true ones probably are."""

import math
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from .base import Labels, NoiseContext, NoiseMethod, StageData, StageName
from .finish import Finish
from .posterior import normalised, soft


def posterior(probabilities: Tensor, confusion: Tensor, noisy: Tensor) -> Tensor:
    """P(true class | text, noisy label). `confusion[c, y]` is the chance that class c gets the label y."""
    return normalised(probabilities * confusion.T[noisy])


def corrected(probabilities: Tensor, noisy: Tensor, rounds: int = 10) -> tuple[Tensor, Tensor]:
    """The posterior and the confusion matrix, by expectation maximisation."""
    classes = probabilities.shape[1]
    prior = torch.eye(classes) + 1 / classes  # keeps a class without rows finite, and on its own label
    estimate = probabilities
    for _ in range(rounds):
        confusion = normalised(prior + torch.zeros_like(prior).index_add_(0, noisy, estimate).T)
        estimate = posterior(probabilities, confusion, noisy)
    return estimate, confusion


@dataclass
class Correction(NoiseMethod):
    name = "correction"
    citation = "Dawid and Skene (1979), Maximum Likelihood Estimation of Observer Error-Rates Using the EM Algorithm"
    needs_classes = True

    warm_up: PositiveFloat = 0.5  # as a share of the schedule
    temperature: PositiveFloat = 2.0
    rounds: PositiveInt = 10

    def stages(self, steps: int, labels: Labels) -> dict[StageName, int]:
        return {"warm_up": math.ceil(self.warm_up * steps), "calibration": Finish().steps(labels), "main": steps}

    def stage_data(self, stage: StageName, context: NoiseContext) -> StageData:
        labels = context.labels
        if stage == "warm_up":
            return StageData(labels.training_rows)
        if stage == "calibration":
            return Finish().stage_data(context)
        if stage == "main":
            assert labels.classes is not None
            logits = context.predict().logits[: len(labels.noisy)]
            doubtful = ~labels.repeated & (labels.noisy >= 0)
            targets = soft(labels.checked(), labels.classes)
            probabilities = (logits[doubtful] / self.temperature).softmax(1)
            targets[doubtful], _ = corrected(probabilities, labels.noisy[doubtful], self.rounds)
            context.memory["targets"] = targets
        return StageData(labels.training_rows, context.memory["targets"])
