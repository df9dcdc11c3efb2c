"""Show inference a task's votes as one label a row, so that a class counts even if it never wins."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa
lazy from datasets import Dataset

from ...data.row_numbers import with_columns
from ..answers import TALLIED, Answer, answers_in_columns, vote_columns
from ..base import Task
from ..cells import words
from ..columns import column_key, label_column
from ..kinds.multi_label import is_one_label
from ..scan import LabelColumn
from .columns import WORD_COLUMNS, plain_label_column

KINDS_WITH_VOTES = ("classification", "multi_label", "token_classification")

_SAMPLE_VOTES = 20_000
_ROWS_TO_TELL = 20  # on fewer, votes may add up alike by chance


def has_vote_columns(task: Task, dataset: Dataset) -> bool:
    return bool(task.votes) or TALLIED in dataset.column_names


def one_vote_a_row(task: Task, dataset: Dataset, *, with_inputs: bool) -> tuple[Task, Dataset]:
    """A task without votes, and its table. Only a sample comes `with_inputs`, which every vote would repeat."""
    columns = vote_columns(task, dataset, required=True)
    answers = answers_in_columns(task, dataset, columns)[: _SAMPLE_VOTES if with_inputs else None]
    name = f"{', '.join(task.votes):.80}" if isinstance(task.votes, list) else task.votes or str(task.label)
    if not answers:
        raise task.error(f"no training row has a vote in {name!r}. Fill it in, or set `votes`.")
    if with_inputs and isinstance(task.votes, str) and columns != [TALLIED]:
        _refuse_lookalikes(task, dataset, answers)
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


def _refuse_lookalikes(task: Task, dataset: Dataset, answers: list[Answer]) -> None:
    """Class counts, and one source's tags or labels, can be written just like several sources' votes."""
    rows = {row: [answer.label for answer in own] for row, own in groupby(answers, lambda answer: answer.row)}
    labels = {answer.label for answer in answers}
    if not task.labels and len(rows) >= _ROWS_TO_TELL and len(labels) > 1 and all(map(str.isdecimal, labels)):
        totals = {sum(map(int, own)) for own in list(rows.values())[:-1]}  # the sample may end within a row
        if len(totals) == 1:
            raise task.error(
                f"the numbers in {task.votes!r} add up to {min(totals)} in every row, so they may count each class's "
                "votes. If so, map the classes to their counts, and set `label` and `kind` in place of `votes`. If "
                "they are classes, list them in `labels`."
            )
    if all(answer.source.isdecimal() for answer in answers) and all(map(is_one_label, labels)):
        named = [name for name in dataset.column_names if name == task.text or column_key(name) in WORD_COLUMNS]
        sentences = LabelColumn(dataset, named[0]).sample if named and not task.kind else {}
        fit = [len(words(cell)) == len(rows[row]) for row, cell in sentences.items() if row in rows]
        if task.kind == "multi_label" or (fit and all(fit)):
            raise task.error(
                f"column {task.votes!r} seems to hold one source's {'labels' if task.kind else 'tags'}. If so, set "
                f"`votes: [{task.votes}]`. If each item is another source's class, set `kind` to classification."
            )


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
