"""A last, brief stage on the trusted rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ..errors import unknown
from ..options import build
from .base import Labels, NoiseContext, StageData
from .posterior import soft


@dataclass
class Finish:
    epochs: PositiveFloat = 16
    batch_size: PositiveInt = 32
    learning_rate_factor: PositiveFloat = 0.5

    def stage_data(self, context: NoiseContext) -> StageData:
        """The trusted rows, under the method's own beliefs about the training rows if it left any as `targets`."""
        labels, rows = context.labels, context.labels.trusted_rows
        targets = context.memory.get("targets")
        if labels.classes and targets is not None:
            rows = trusted_and_stand_ins(labels, targets)
        elif labels.classes and not np.isin(labels.noisy[labels.noisy >= 0], labels.trusted).all():
            probabilities = context.predict().logits[: len(labels.noisy)].softmax(1)
            rows = trusted_and_stand_ins(labels, soft(labels.checked(), labels.classes) * (1 + probabilities) / 2)
        return StageData(rows, targets, min(self.batch_size, len(rows)))

    def steps(self, labels: Labels) -> int:
        return math.ceil(self.epochs * max(len(labels.trusted_rows) / self.batch_size, 1))


def trusted_and_stand_ins(labels: Labels, beliefs: Tensor) -> np.ndarray:
    """The trusted rows and, for each class that they lack, its surest training rows, lest it be unlearnt."""
    trusted = labels.trusted[labels.trusted >= 0]
    sureness, likeliest = beliefs.max(1)
    unit_rows, rows = labels.unit_rows, [labels.trusted_rows]
    for absent in np.setdiff1d(likeliest[sureness > 0], trusted):
        units = ((likeliest == absent) & (sureness > 0)).nonzero()[:, 0]
        due = math.ceil(len(trusted) * len(units) / (sureness > 0).sum().item())
        rows.append(unit_rows[units[sureness[units].argsort(descending=True, stable=True)[:due]].numpy()])
    return np.unique(np.concatenate(rows))


def trusted_finish(choice: Any) -> Finish | None:
    """From `none`, `true`, a mapping of settings or an object."""
    if isinstance(choice, Finish):
        return choice
    if isinstance(choice, Mapping):
        return build("trusted_finish", Finish, choice)
    switches = {"none": False, "false": False, "off": False, "true": True, "on": True}
    if str(choice).lower() not in switches:
        raise unknown("trusted_finish", choice, ["auto", "none", "true", "{epochs: …}"])
    return Finish() if switches[str(choice).lower()] else None
