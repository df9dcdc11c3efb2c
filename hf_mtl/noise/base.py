"""What a noise method decides: the stages of a run, and what its task trains on in each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ..tasks.votes import Votes

# In the order in which they run. After a warm-up, `main` starts from the initial weights again.
StageName = Literal["warm_up", "calibration", "main", "self_training", "finish"]


@dataclass
class Labels:
    """A noisy task's targets. The trusted rows are numbered on from the training rows, and so are their units."""

    noisy: Tensor  # [training units, …] as the user gave them
    trusted: Tensor  # [trusted units, …]
    unit_counts: np.ndarray  # [training rows + trusted rows]
    training_rows: np.ndarray  # those that have a label
    trusted_rows: np.ndarray  # likewise
    repeats: np.ndarray  # [training units] the place in `trusted` of the same unit of an equal row, or -1
    classes: int | None  # None unless each unit has one class
    kind: str = "classification"
    soft: Tensor | None = None  # [all units, classes] if labels are distributions; `noisy` and `trusted` are the modes
    votes: Votes | None = None  # of which `noisy` is the majority
    unlabelled_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # those to learn from

    def checked(self) -> Tensor:
        """The training targets, with the trusted label winning wherever a row has both."""
        targets = self.noisy.clone()
        targets[self.repeated] = self.trusted[self.repeats[self.repeats >= 0]]
        return targets

    def targets(self) -> Tensor:
        """Like `checked`, but soft where the labels are."""
        if self.soft is None:
            return self.checked()
        own = torch.arange(len(self.noisy))
        return self.soft[torch.where(self.repeated, len(own) + torch.from_numpy(self.repeats), own)]

    def overturned(self) -> tuple[np.ndarray, np.ndarray]:
        """The labelled training units that were checked, and whether each got another target."""
        units = self.paired.nonzero()[:, 0]
        given, checked = self.noisy[units], self.checked()[units]
        if self.kind == "multi_label":
            given, checked = given.round(), checked.round()
        return units.numpy(), (given != checked if self.classes else ~given.isclose(checked).all(1)).numpy()

    @property
    def unlabelled(self) -> Tensor:
        """Which training units belong to the unlabelled rows."""
        return torch.from_numpy(np.isin(self.unit_rows[: len(self.noisy)], self.unlabelled_rows))

    @property
    def repeated(self) -> Tensor:
        """Which training units a trusted row repeats."""
        return torch.from_numpy(self.repeats >= 0)

    @property
    def paired(self) -> Tensor:
        """Which training units have both a given and a trusted label. Only they show how noisy the given ones are."""
        return self.repeated & (self.noisy >= 0 if self.classes else ~self.noisy[:, 0].isnan())

    @property
    def unit_rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.unit_counts)), self.unit_counts)

    @property
    def new_trusted_rows(self) -> np.ndarray:
        """Those that repeat none of `training_rows`."""
        unit_rows, units = self.unit_rows, len(self.noisy)
        repeats = self.repeats[(self.repeats >= 0) & np.isin(unit_rows[:units], self.training_rows)]
        return np.setdiff1d(self.trusted_rows, unit_rows[units + repeats])


@dataclass
class StageData:
    """What a noisy task trains on in one stage."""

    rows: np.ndarray  # one pass of its stream; a row may occur several times
    targets: Tensor | None = None  # of the training units, perhaps soft; by default `Labels.targets`
    batch_size: int | None = None  # over all ranks and micro-batches; by default the task's own


@dataclass
class ModelOutputs:
    """The model's outputs for all units, training and trusted."""

    logits: Tensor
    features: Tensor | None = None  # [units, 2, width]: at the unit's own token, and the mean over its row


@dataclass
class NoiseContext:
    """What a method may use to plan a stage."""

    labels: Labels
    predict: Callable[..., ModelOutputs]  # runs the model as it is now; `features=True` asks for those too
    memory: dict[str, Tensor] = field(default_factory=dict)  # the method's notes, which checkpoints keep


class NoiseMethod:
    """How a task's trusted rows steer its noisy ones. It holds options only; state goes in `NoiseContext.memory`."""

    name = "custom"
    citation = ""
    finishes = False  # what `trusted_finish: auto` means for it
    longest_finish: ClassVar[float | None] = None  # limits an automatic one, as a share of the schedule
    needs_classes = False
    needs_trusted_rows = True

    def suited_to(self, labels: Labels) -> NoiseMethod:
        """The method that runs for a task with these labels."""
        return self

    def stages(self, steps: int, labels: Labels) -> dict[StageName, int]:
        """The stages that it needs before the finish, and their lengths, for a schedule of `steps`."""
        return {"main": steps}

    def stage_data(self, stage: StageName, context: NoiseContext) -> StageData:
        """Called as each stage but the finish begins, also those that only another task's method asked for."""
        return StageData(context.labels.training_rows)

    def uses_gradient(self, step: int, steps: int) -> bool:
        """Whether the trusted rows' gradient acts on this step of the main stage."""
        return False

    def finish_weight(self, context: NoiseContext) -> float:
        """How much of what an automatic finish changed in the weights is kept.

        Rows that were picked as suspects are those that the model gets wrong, and training on them alone can turn
        it upside down. So this is how typical the trusted rows are of the training rows.
        """
        labels = context.labels
        if not labels.classes or (labels.repeats < 0).all():
            return 1.0
        return representativeness(context.predict().logits.log_softmax(1), labels)


@dataclass
class NoNoiseMethod(NoiseMethod):
    """Trusted rows only replace the labels of the training rows that they repeat, and serve the finish."""

    name = "none"
    finishes = True
    needs_trusted_rows = False


def representativeness(log_probabilities: Tensor, labels: Labels) -> float:
    """1 if the checked training units' given labels are as plausible as any, and near 0 if they are the least so."""
    labelled = (labels.noisy >= 0).nonzero()[:, 0]
    ranks = log_probabilities[labelled, labels.noisy[labelled]].argsort(stable=True).argsort().numpy()
    checked = ranks[labels.repeats[labelled.numpy()] >= 0]
    # A random sample's mean rank is a half; the slack of 2.5 keeps chance from counting against it.
    return min(1.0, 2.5 * float(checked.mean() + 0.5) / len(ranks)) if len(checked) else 1.0
