"""Show inference a task's votes as one label a row, so that a class counts even if it never wins."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
lazy from datasets import Dataset

from ...data.row_numbers import with_columns
from ..answers import TALLIED, answers_in_columns, vote_columns
from ..base import Task
from ..columns import label_column
from ..scan import LabelColumn
from .columns import plain_label_column

KINDS_WITH_VOTES = ("classification", "multi_label", "token_classification")

_SAMPLE_VOTES = 20_000


def has_vote_columns(task: Task, dataset: Dataset) -> bool:
    return bool(task.votes) or TALLIED in dataset.column_names


def one_vote_a_row(task: Task, dataset: Dataset, *, with_inputs: bool) -> tuple[Task, Dataset]:
    """A task without votes, and its table. Only a sample comes `with_inputs`, which every vote would repeat."""
    columns = vote_columns(task, dataset, required=True)
    answers = answers_in_columns(task, dataset, columns)[: _SAMPLE_VOTES if with_inputs else None]
    name = f"{', '.join(task.votes):.80}" if isinstance(task.votes, list) else task.votes or str(task.label)
    if not answers:
        raise task.error(f"no training row has a vote in {name!r}. Fill it in, or set `votes`.")
    plain = label_column(task, dataset.column_names) or plain_label_column(task, dataset)
    described = [*columns, *filter(None, [plain])]
    classes = next(filter(None, (LabelColumn(dataset, column).class_names for column in described)), None)
    table = with_columns(
        dataset,
        {name: pa.array([answer.label for answer in answers], pa.string())},
        described if with_inputs else dataset.column_names,
        rows=np.array([answer.row for answer in answers]),
    )
    return replace(task, votes=None, annotator=None, label=name, labels=task.labels or classes), table


def with_votes(inferred: Task, task: Task, dataset: Dataset) -> Task:
    """Undo `one_vote_a_row`'s changes to the task."""
    label = task.label or plain_label_column(task, dataset) or ("tags" if inferred.spec.per_word else "label")
    if label in (*vote_columns(task, dataset), inferred.text, inferred.text_pair):
        if task.label:
            raise task.error(f"`label` names the column of plain labels, and cannot be {label!r}. Leave it out.")
        label = f"majority_{label}"
    return replace(inferred, votes=task.votes, annotator=task.annotator, label=label)


def check_kind(task: Task) -> None:
    if task.has_votes and task.spec.name not in KINDS_WITH_VOTES:
        raise task.error(
            f"`{'votes' if task.votes else 'annotator'}` is for {', '.join(KINDS_WITH_VOTES)}, and the task's kind is "
            f"{task.spec.name}. Set `kind`, or give each row one label."
        )
