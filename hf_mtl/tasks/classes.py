"""Learn a task's classes and their weights from its training labels."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UserError, unknown
from ..limits import MAX_CLASSES
from .base import BLANK, Task
from .cells import is_blank, label_key, label_name, number
from .labels import UNLABELLED, LabelIndex
from .placeholders import notes, placeholders
from .scan import LabelColumn

TOKEN_IDS = "input_ids"  # the text column of a dataset that is already tokenised


def learn_classes(task: Task, column: LabelColumn) -> tuple[Task, np.ndarray]:
    """The task with `labels` and `label_format` set, and how often each class occurs."""
    listed = task.labels is not None
    given = task.labels or column.class_names
    counts, is_soft = _count(task, column, MAX_CLASSES + 10 * len(given or ()))
    if task.label_format == "probabilities":
        task = replace(task, label_format=None)
    if given:
        task = replace(task, labels=given)
        indexed = column.class_names is not None or _are_indices(task, counts)
        task = replace(task, label_format=task.label_format or ("indices" if indexed else "names"))
    else:
        _refuse_free_text(task, column, counts)
        task = replace(task, labels=_class_names(task, column, counts), label_format="names")
    if is_soft:
        task = replace(task, label_format="probabilities")

    index = LabelIndex(task)
    totals = np.zeros(index.classes)
    if unlisted := [label_name(label) for label in counts if index.is_unknown(label)]:
        raise _label_error(task, column, unlisted, "is not in `labels`. Correct the row or add the label.")
    for label, count in counts.items():
        if index[label] != BLANK:
            totals[index[label]] += count
    if not totals.any():
        raise task.error(f"no training row has a label in column {column.name!r}. Fill it in, or set `label`.")
    if index.classes < 2 or (task.spec.categorical and not listed and np.count_nonzero(totals) < 2):
        raise task.error(
            f"column {column.name!r} has only one class, {index.names[totals.argmax()]!r}. "
            "Add rows of another class, or set `label` to the right column."
        )
    return task, totals


def _count(task: Task, column: LabelColumn, limit: int) -> tuple[Counter[Any], bool]:
    """How often each label occurs, where a soft one counts by its probability, and whether any is soft."""
    is_soft = False

    def labels(cell: Any) -> list[Any] | Counter[Any]:
        nonlocal is_soft
        try:
            shares = task.spec.soft_labels(task, cell)
        except ValueError as error:
            raise task.error(f"{column.find(lambda other: repr(other) == repr(cell))}: {error}.") from None
        is_soft |= shares is not None
        return task.spec.cell_labels(task, cell) if shares is None else shares

    return column.count(labels, limit), is_soft


def _label_error(task: Task, column: LabelColumn, names: list[str], problem: str) -> UserError:
    keys = set(map(label_key, names))
    kind = task.spec
    place = column.find(
        lambda cell: not keys.isdisjoint(map(label_key, kind.soft_labels(task, cell) or kind.cell_labels(task, cell)))
    )
    return task.error(f"{place}: {', '.join(map(repr, names[:10])):.300} {problem}")


def _are_indices(task: Task, counts: Counter[Any]) -> bool:
    """Whether the cells count into the given `labels` instead of naming them."""
    keys = {label_key(label) for label in counts if not is_blank(label)}
    positions = {str(index) for index in range(len(task.labels or ()))}
    if keys - {str(BLANK)} == {str(index - 1) for index in range(len(positions))} and len(positions) > 2:
        return False  # names for a scale from -1 would be shifted by one
    return keys - set(UNLABELLED) <= positions


def _refuse_free_text(task: Task, column: LabelColumn, counts: Counter[Any]) -> None:
    total = round(counts.total())
    if len(counts) > MAX_CLASSES or (total >= 12 and len(counts) > 0.8 * total):
        amount = f"over {MAX_CLASSES:,} distinct values"
        if len(counts) <= MAX_CLASSES:
            amount = f"{len(counts):,} distinct values among {total:,}"
        raise task.error(
            f"column {column.name!r} has {amount}, so it looks like an id or free text. Set `label` to the right "
            "column, or `kind: regression` for scores, or list the classes in `labels`."
        )


def _class_names(task: Task, column: LabelColumn, counts: Counter[Any]) -> list[str]:
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in counts.items():
        if not is_blank(label):
            spellings[label_key(label)][label_name(label)] += count
    if not any(BLANK != (number(key) or 0) < -1 for key in spellings):  # or it may be the end of a scale
        spellings.pop(str(BLANK), None)
    names = {key: max(sorted(written), key=written.__getitem__) for key, written in spellings.items()}
    if doubtful := placeholders(names.values(), per_word=task.spec.per_word):
        remedy = 'may mean "no label". Leave such cells blank, or list all the classes in the task\'s `labels`.'
        raise _label_error(task, column, doubtful, remedy)
    if doubtful := notes({names[key]: written.total() for key, written in spellings.items()}):
        remedy = "may be a note, not a class. Correct it, or list all the classes in the task's `labels`."
        raise _label_error(task, column, doubtful, remedy)
    if "-1" in names and not _minus_one_is_a_class(task, column, set(names) - {"-1"}):
        del names["-1"]
    if task.text == TOKEN_IDS and names and all(key.isdecimal() and int(key) < MAX_CLASSES for key in names):
        return [str(index) for index in range(max(map(int, names)) + 1)]  # already the head's output positions
    if all(number(key) is not None for key in names):
        return [names[key] for key in sorted(names, key=lambda key: (number(key), key))]
    return sorted(names.values(), key=str.casefold)


def _minus_one_is_a_class(task: Task, column: LabelColumn, others: set[str]) -> bool:
    values = [value for value in map(number, others) if value is not None]
    if others == {"1"} or any(value < 0 for value in values):
        return True
    if values and len(values) == len(others):  # a scale, or SNLI's "no label"
        listing = ", ".join([f"{value:g}" for value in sorted(values)[:10]] + ["…"] * (len(values) > 10))
        remedy = f"Set `labels: [-1, {listing}]` if it is a class, or `labels: [{listing}]` to leave these rows out."
        raise _label_error(task, column, ["-1"], f'may be a class or mean "no label". {remedy}')
    return False


def with_class_weights(task: Task, balanced: Callable[[], np.ndarray]) -> Task:
    """The task with `class_weights` as a list in the order of its classes."""
    given = task.class_weights
    if given is None:
        return task
    index = LabelIndex(task)
    if isinstance(given, str):
        weights = balanced().tolist()
    elif isinstance(given, dict):
        weights = [1.0] * index.classes
        for label, weight in given.items():
            if index.target(label) == BLANK:
                raise task.error(str(unknown("label in `class_weights`:", label, task.labels or ())))
            weights[index[label]] = weight
    else:
        weights = given
    if len(weights) != index.classes:
        raise task.error(f"`class_weights` has {len(weights)} entries for {index.classes} labels. Give one for each.")
    if not any(weights):
        raise task.error("`class_weights` are all 0. To evaluate a task without training it, set `weight: 0`.")
    return replace(task, class_weights=weights)
