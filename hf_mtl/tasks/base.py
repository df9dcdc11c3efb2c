"""The interface of a task kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

lazy from .scan import LabelColumn
lazy from .task import Task

BLANK = -100  # the class index of a unit without a label
ABSENT = -1e4  # the logit of a choice or token that a row does not have


class TaskKind:
    """How one kind of task reads labels, and what its head, loss, predictions and metrics are.

    A *cell* is one row's label as the user gave it, with `ClassLabel` indices turned into names and blanks into
    None. A *unit* is what carries one loss: a row, or a word if `per_word`. Kinds hold no state.
    """

    name: str
    per_word = False
    categorical = False  # each unit has one class, and the loss also takes soft targets [units, classes]
    metric_names: tuple[str, ...] = ()  # the keys of `metrics`, which `Task.metric` may name
    auto_model: Any  # the stock `AutoModelFor…` class whose head the task trains and exports
    language_model = False  # its head is the backbone's pretrained one, shared with other tasks of the kind
    masks_tokens = False  # units are drawn anew on each pass, and hidden from the input
    has_target_sequence = False  # a row's second sequence goes to the decoder

    def __init_subclass__(cls) -> None:
        if "loss" in vars(cls) and "starting_bias" not in vars(cls):  # under another loss, logits mean something else
            cls.starting_bias = TaskKind.starting_bias  # type: ignore[method-assign]

    @property
    def reads(self) -> str:
        """What the head gives one output for: "rows", "words", "sequences" or "tokens"."""
        return "words" if self.per_word else "rows"

    @property
    def tags_words(self) -> bool:
        """Whether its units are the words of the user's sentence."""
        return self.per_word

    def unfit_for(self, config: Any) -> str | None:
        """Why a backbone with this config cannot serve the kind, if it cannot."""
        known = type(config) in self.auto_model._model_mapping
        return None if known else f"transformers has no {self.auto_model.__name__} for it"

    def outputs(self, task: Task) -> int:
        """The width of a unit's summarised logits."""
        config = self.head_config(task)
        return len(config.get("id2label") or task.labels or ()) or config.get("num_labels", 1)

    def summarize(self, task: Task, logits: Tensor, targets: Tensor | None) -> Tensor:
        """What is kept of a batch's logits for scoring and decoding."""
        return logits

    def check_column(self, task: Task, column: LabelColumn) -> None:
        """Raise `UserError` if a split's labels, each of which can be read, are ambiguous together."""

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        """Check the training labels, and return the task with `labels` and `class_weights` filled in."""
        return task

    def cell_labels(self, task: Task, cell: Any) -> list[Any]:
        """The labels that a cell names, known to the task or not. Empty for kinds without classes."""
        return []

    def head_config(self, task: Task) -> dict[str, Any]:
        """Attributes to set on the stock model's config, such as `id2label` and `problem_type`."""
        raise NotImplementedError

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        """The targets of all units of these rows, [sum(units), …]. Raises `BadCell`.

        A blank cell, or a label that the task does not know, gives targets whose `unit_weights` are 0.
        """
        raise NotImplementedError

    def unit_weights(self, task: Task, targets: Tensor) -> Tensor:
        """What each unit adds to the loss's denominator: 0 if blank, otherwise 1 or its class weight."""
        raise NotImplementedError

    def loss(self, task: Task, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Each unit's term in the loss's numerator, from float32 `logits` [units, outputs]. 0 if blank."""
        raise NotImplementedError

    def prior_loss(self, task: Task, targets: Tensor) -> float:
        """The mean loss of the best prediction that ignores the text."""
        raise NotImplementedError

    def starting_bias(self, task: Task, targets: Tensor) -> Tensor | None:
        """The logits [outputs] at which a new head starts, given a sample of targets. None leaves it at zero."""
        return None

    def decode(self, task: Task, logits: Tensor, units: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Each row's prediction and score, as plain Python values."""
        raise NotImplementedError

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        """Scores of decoded predictions over the labelled rows. The first is the task's part of `eval_score`."""
        raise NotImplementedError

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        """The labelled rows' predictions and references, for an `evaluate` module that takes this `feature`."""
        rows = [row for row, cell in enumerate(cells) if cell is not None]
        return [predictions[row] for row in rows], [cells[row] for row in rows]


class BadCell(ValueError):
    """A label that its kind cannot read. `index` counts within the cells that were passed."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index
