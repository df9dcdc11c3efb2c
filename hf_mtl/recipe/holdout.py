"""Set aside some training rows as validation data, keeping each label's share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from datasets import Dataset

from ..checks.scan import InputScan, LabelScan
from ..data.row_numbers import select_rows
from ..errors import UserError
from ..tasks import Task, input_columns, label_cells
from ..tasks.answers import item_numbers

DEFAULT_SHARE = 0.1
DEFAULT_MOST_ROWS = 5_000  # more would slow evaluation and hardly sharpen it
_TINY_CLASS = 5  # a label on fewer rows stays in training whole
_FEWEST_ROWS = 2  # for a score to be defined
_SCORE_BINS = 10


def hold_out(
    tasks: Sequence[Task],
    train: Mapping[str, Dataset],
    needing: Sequence[str],
    share: float | None,
    seed: int,
    trusted: Mapping[str, Dataset] | None = None,
    files: Mapping[str, Dataset] | None = None,
) -> tuple[dict[str, Dataset], dict[str, Dataset]]:
    """The training data that remains, and validation data for those of the tasks `needing` it that can have some.

    Tasks that share a dataset lose the same rows, so none trains on what another is scored on. Rows that
    repeat a `trusted` one stay in training, for the same reason. `files` is the data before its votes were tallied.
    """
    remaining = dict(train)
    validation: dict[str, Dataset] = {}
    files = files or train
    for file in dict.fromkeys(files[name] for name in needing):
        readers = [task for task in tasks if files[task.name] is file]
        readers.sort(key=lambda task: (len(train[task.name]), task.name not in needing, not task.primary))
        labels = {task.name: LabelScan(task, train[task.name]) for task in readers}
        # Where rows are answers, whole items are drawn, and a task that reads the rows one by one follows.
        items = {task.name: item_numbers(task, file) for task in readers}
        drawn = items[readers[0].name]
        drawing = [task for task in readers if np.array_equal(items[task.name], drawn)]
        checked = np.zeros(len(file), bool)
        for task in (task for task in readers if trusted and task.name in trusted):
            with suppress(UserError):  # a missing column, which the checks report
                copies = np.isin(_keys(task, train[task.name]), _keys(task, (trusted or {})[task.name]))
                checked |= copies[items[task.name]]
        kept = np.bincount(drawn, checked) > 0
        rows = _choose(drawing, [labels[task.name] for task in drawing], train, kept, share, seed)[drawn]
        held = {name: np.bincount(numbers, rows) > 0 for name, numbers in items.items()}
        if served := {
            name: mask
            for name, mask in held.items()
            if name in needing and (labels[name].labelled & mask).sum() >= _FEWEST_ROWS
        }:
            remaining |= _selected(train, {name: ~mask for name, mask in held.items()})
            validation |= _selected(train, served)
    return remaining, validation


def _selected(datasets: Mapping[str, Dataset], masks: Mapping[str, np.ndarray]) -> dict[str, Dataset]:
    """Tasks that share a dataset go on doing so."""
    wanted = {datasets[name]: mask for name, mask in masks.items()}
    parts = {dataset: select_rows(dataset, np.flatnonzero(mask)) for dataset, mask in wanted.items()}
    return {name: parts[datasets[name]] for name in masks}


def without_held_out(
    tasks: Sequence[Task], unlabelled: Mapping[str, Dataset], held: Mapping[str, Dataset]
) -> dict[str, Dataset]:
    """The unlabelled data, which is often the whole corpus, without the texts that any task holds out."""
    keys = [_keys(task, held[task.name]) for task in tasks if unlabelled and task.name in held]
    kept = dict(unlabelled)
    for task in (task for task in tasks if keys and task.name in unlabelled):
        copies = np.isin(_keys(task, unlabelled[task.name]), np.concatenate(keys))
        if copies.all():
            del kept[task.name]
        elif copies.any():
            kept[task.name] = select_rows(unlabelled[task.name], np.flatnonzero(~copies))
    return kept


def _keys(task: Task, dataset: Dataset) -> np.ndarray:
    return InputScan(dataset, input_columns(task, dataset.column_names)).keys


def _choose(
    tasks: Sequence[Task],
    labels: Sequence[LabelScan],
    datasets: Mapping[str, Dataset],
    kept: np.ndarray,
    share: float | None,
    seed: int,
) -> np.ndarray:
    """A mask of the rows to hold out."""
    dataset = datasets[tasks[0].name]
    labelled = np.any([column.labelled for column in labels], axis=0)
    share = min(DEFAULT_SHARE, DEFAULT_MOST_ROWS / max(labelled.sum(), 1)) if share is None else share
    _, texts, copies = np.unique(_keys(tasks[0], dataset), return_inverse=True, return_counts=True)
    # Texts that occur once go first: a copy left in training would flatter the score.
    random = np.random.default_rng(seed)
    priority = (copies[texts] > 1) + random.random(len(dataset))

    free = labelled & ~kept  # less those that keep each label in training
    for column in labels:
        for rows in (np.unique(rows) for rows in column.rows.values() or [np.flatnonzero(column.labelled)]):
            free[rows if len(rows) < _TINY_CLASS else rows[np.argsort(priority[rows])[-2:]]] = False

    strata = np.stack([_strata(task, column, datasets[task.name]) for task, column in zip(tasks, labels, strict=True)])
    strata = random.permutation(strata.max() + 1)[strata]
    order = np.lexsort([priority, *strata[::-1]])
    order = order[free[order]]
    lead = strata[0, order]  # the first task's shares are met exactly, so its free rows stand in for the others
    chances = np.minimum(share * np.bincount(strata[0, labelled])[lead] / np.bincount(lead)[lead], 1)
    bounds = np.unique([0, *1 + np.flatnonzero(np.diff(strata[:, order]).any(axis=0)), len(order)])
    quotas = np.diff(np.floor(np.r_[0, np.cumsum(chances)][bounds] + 0.5))  # a running total, so small strata add up
    ranks = np.arange(len(order)) - np.repeat(bounds[:-1], np.diff(bounds))
    held = np.zeros(len(dataset), bool)
    held[order[ranks < np.repeat(quotas, np.diff(bounds))]] = True
    return held


def _strata(task: Task, labels: LabelScan, dataset: Dataset) -> np.ndarray:
    """Each row's rarest label, or the tenth of the scores that it falls in. 0 if it is blank."""
    strata = labels.labelled.astype(np.int64)
    for label in sorted(labels.rows, key=lambda label: -len(labels.rows[label])):
        strata[labels.rows[label]] = 1 + label
    if task.spec.name == "regression":
        scores = task.spec.targets(task, label_cells(task, dataset), [1] * len(dataset))[labels.labelled, 0]
        strata[labels.labelled] += np.argsort(np.argsort(scores, kind="stable")) * _SCORE_BINS // len(scores)
    return strata
