"""`Task` and `TaskKind`. Each refers to the other: a task has a kind, and a kind's methods take the task."""

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from .. import compat
from ..errors import UserError, unknown
from ..limits import MAX_TASKS, TOO_MANY_TASKS
from .cells import label_name
from .scan import LabelColumn

BLANK = -100  # the class index of a unit without a label
ABSENT = -1e4  # the logit of a choice or token that a row does not have
KINDS: dict[str, TaskKind] = {}  # the built-in kinds by name, filled by the `kinds` package

_NAME = re.compile(r"\w[\w.-]{0,63}")
_LOG_PREFIX = re.compile(r"^(eval|test)_")  # loggers would file the task's training figures under evaluation

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Count = Annotated[int, Field(gt=0)]
_SETTINGS: dict[str, tuple[Any, str]] = {
    "text": (str | None, "a column name"),
    "text_pair": (str | None, "a column name"),
    "label": (str | None, "a column name"),
    "votes": (str | Annotated[list[str], Field(min_length=1)] | None, "a column name, or a list of them"),
    "annotator": (str | None, "a column name"),
    "row_weight": (str | None, "a column name"),
    "role": (Literal["primary", "auxiliary"], "'primary' or 'auxiliary'"),
    "weight": (_Weight, "a number, 0 or more"),
    "labels": (list[str | bool | int | float] | None, "a list of label names"),
    "class_weights": (
        Literal["balanced"] | dict[Any, _Weight] | list[_Weight] | None,
        "'balanced', a list of weights or a mapping from label to weight, none negative",
    ),
    "batch_size": (_Count | None, "a whole number above 0"),
    "max_length": (_Count | None, "a whole number above 0"),
    "question": (str | None, "a column name"),
    "prefix": (str, "a text"),
    "prompt_format": (Literal["chat", "plain"] | None, "'chat' or 'plain'"),
    "pooling": (Literal["mean", "stock"] | None, "'mean' or 'stock'"),
    "covariance_alignment": (bool, "true or false"),
    "streaming": (bool | None, "true or false"),
    "clean_validation": (bool, "true or false"),
    "label_format": (
        Literal["names", "indices", "multi_hot", "probabilities"] | None,
        "'names', 'indices', 'multi_hot' or 'probabilities'",
    ),
}
_VALIDATORS = {key: TypeAdapter(annotation) for key, (annotation, _) in _SETTINGS.items()}


@dataclasses.dataclass
class Task:
    """What to learn from which columns. A task holds no data; what is left out is inferred from the training rows.

    Args:
        name: Names the task's metrics, logs and export folder.
        kind: A name in `KINDS`, or a `TaskKind`.
        text: The input column.
        text_pair: The second input column. `""` stops one from being inferred.
        label: The label column.
        role: `"primary"` tasks are the goal, `"auxiliary"` ones only help.
        weight: Multiplies the task's loss. At 0 the task is evaluated but never trained.
        metric: An `evaluate` name, script or module, `{"name": …, **options}`, or a list of these.
        labels: The classes, in the order of the head's outputs. For regression, odd values that are real scores.
        class_weights: A list in that order, a mapping by label, or `"balanced"`.
        batch_size: Overrides the run's batch size.
        max_length: Overrides the run's token limit.
        noise_method: Overrides the run's noise method.
        clean_validation: The validation labels are right although the training labels are noisy.
        label_format: Whether cells hold `"names"`, `"indices"` into `labels`, `"multi_hot"` vectors, or
            mappings from classes to `"probabilities"`.
        question: A column that multiple choice appends to `text`.
        prefix: What seq2seq puts before each source, such as `"translate English to German: "`.
        covariance_alignment: Learn a square map of the token embeddings for this task alone.
        prompt_format: Whether causal_lm takes a text as a user's turn in the chat template (`"chat"`), or as it is
            (`"plain"`).
        pooling: Overrides the run's: `"mean"` for a linear head on the mean hidden state, or `"stock"`.
        votes: A column that maps sources to labels or lists labels, or a list of columns, one for each source.
        annotator: The column that says who gave a row's label. Rows with the same input are then one item.
        row_weight: A column that scales each training row's loss. A step's loss is the weighted mean.
        streaming: Overrides the run's setting of whether a training file is streamed.
    """

    name: str
    kind: str | TaskKind | None = None
    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    role: str = "primary"
    weight: float = 1.0
    metric: Any = None
    labels: list[str] | None = None
    class_weights: list[float] | dict[Any, float] | str | None = None
    batch_size: int | None = None
    max_length: int | None = None
    noise_method: Any = None
    clean_validation: bool = False
    label_format: str | None = None
    question: str | None = None
    prefix: str = ""
    covariance_alignment: bool = False
    prompt_format: str | None = None
    pooling: str | None = None
    votes: str | list[str] | None = None
    annotator: str | None = None
    row_weight: str | None = None
    streaming: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name) or _LOG_PREFIX.match(self.name):
            raise UserError(
                f"{self.name!r} cannot name a task. Use a text of up to 64 letters, digits, '_', '.' and '-' that "
                f"does not start with '.', '-', 'eval_' or 'test_', such as {task_name(str(self.name))!r}."
            )
        self._check_kind()
        for key, (_, expected) in _SETTINGS.items():
            try:
                setattr(self, key, _VALIDATORS[key].validate_python(getattr(self, key)))
            except ValidationError:
                raise self.error(f"`{key}` must be {expected}.") from None
        if self.votes and self.annotator:
            raise self.error("`votes` is for a row with all its answers, and `annotator` for one with one. Set one.")
        if self.labels is not None:
            self.labels = [label if isinstance(label, str) else label_name(label) for label in self.labels]
            if len(set(self.labels)) < len(self.labels) or not all(label.strip() for label in self.labels):
                raise self.error("`labels` holds a blank or repeated name. List each label once.")

    def _check_kind(self) -> None:
        if isinstance(self.kind, TaskKind):
            name = getattr(self.kind, "name", None)
            if not name or type(KINDS.get(name, self.kind)) is not type(self.kind):
                raise self.error(f"give the kind {type(self.kind).__name__} a `name` of its own, to reload it by.")
        elif self.kind is not None and not (isinstance(self.kind, str) and self.kind in KINDS):
            raise self.error(str(unknown("kind", self.kind, KINDS)))

    @property
    def output_names(self) -> list[str]:
        """The labels that the head scores. Those of a regression only vouch for odd values."""
        return [] if self.kind == "regression" else self.labels or []

    @property
    def has_votes(self) -> bool:
        return bool(self.votes or self.annotator)

    @property
    def primary(self) -> bool:
        return self.role == "primary"

    @property
    def spec(self) -> TaskKind:
        """The kind's object, whether `kind` is a name or an object."""
        if self.kind is None:
            raise self.error("the kind is not known yet. Set `kind`, or pass the task through `resolve_task`.")
        return KINDS[self.kind] if isinstance(self.kind, str) else self.kind

    def error(self, problem: str) -> UserError:
        """The error for a mistake in this task's settings or data."""
        return UserError(f"Task {self.name!r}: {problem}")

    def to_json(self) -> dict[str, Any]:
        """The settings as plain values, without the noise method, `streaming` and metric objects."""
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del data["noise_method"], data["streaming"]
        data["kind"] = None if self.kind is None else self.spec.name
        if not _is_plain(self.metric):
            listed = self.metric if isinstance(self.metric, list | tuple) else []
            data["metric"] = [metric for metric in listed if _is_plain(metric)] or None
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any], kinds: Iterable[TaskKind] = ()) -> Task:
        """The inverse of `to_json`. A custom kind is looked up by name in `kinds`."""
        custom = {kind.name: kind() if isinstance(kind, type) else kind for kind in kinds}
        kind = data.get("kind")
        if kind is not None and kind not in KINDS and kind not in custom:
            raise UserError(f"Task {data['name']!r} has the custom kind {kind!r}. Pass its object in `kinds=[...]`.")
        if kind == "causal_lm":
            data = {"prompt_format": "plain", **data}  # up to 0.2.0, no text went through the template
        return cls(**{"pooling": "stock", **data, "kind": custom.get(str(kind), kind)})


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
        known = type(config) in compat.auto_classes(self.auto_model)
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

    def soft_labels(self, task: Task, cell: Any) -> Counter[Any] | None:
        """How much of each label a cell holds, if any of its labels is soft. Raises `ValueError`."""
        return None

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


def entropy(counts: Tensor) -> Tensor:
    """The mean cross-entropy of predicting each class by its share of `counts`."""
    return torch.special.entr(counts / counts.sum()).sum()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def task_name(file_stem: str) -> str:
    """A legal task name that resembles a file's name."""
    name = "_".join(re.findall(r"[\w.-]+", unicodedata.normalize("NFC", file_stem))).lstrip(".-")
    return _LOG_PREFIX.sub(r"\1-", name)[:64] or "task"


def check_names(tasks: Iterable[Task]) -> None:
    """Refuse names that would share an export folder on a file system that ignores case, and too many tasks."""
    seen: dict[str, str] = {}
    for task in tasks:
        key = task.name.casefold()
        if key in seen:
            raise UserError(f"Two tasks are named {seen[key]!r} and {task.name!r}. Rename one; case is ignored.")
        seen[key] = task.name
        if len(seen) > MAX_TASKS:
            raise UserError(TOO_MANY_TASKS)
