"""Write a data set again with the best label for each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import TrainingArguments

from ..checks.scan import InputScan
from ..data.reading import as_dataset, read_table
from ..data.records import to_dataset
from ..data.row_numbers import source_name
from ..data.writing import check_output, write_table
from ..errors import UserError
from ..noise import Labels
from ..noise.suspicion import JUDGED_KINDS, LabelIssues, judge
from ..recipe import DEFAULT_MODEL
from ..step.model_outputs import model_outputs
from ..tasks import BLANK, Task, input_columns, label_cells, label_column
from ..tasks.cells import is_blank, number
from ..tasks.labels import LabelIndex
from ..tasks.scan import LabelColumn
from .audit import train_on
from .audit_inputs import AuditInputs
from .label_style import LabelStyle

ADDED_COLUMNS = ("original_label", "confidence")


@dataclass
class Cleaned:
    """`rows` holds the input's rows and columns in order, with `original_label` and `confidence`."""

    task: Task
    rows: Dataset
    changed: list[int]  # the rows whose label was replaced
    filled: list[int]  # those that had none

    def save(self, path: str | Path, *, inputs: Sequence[str | Path] = (), overwrite: bool = False) -> None:
        """Write the rows as CSV, TSV or JSON Lines, never over one of `inputs`."""
        check_output(path, inputs, overwrite=overwrite)
        write_table(path, self.rows.iter(4096), inputs=inputs)


def clean(
    data: Any,
    model: Any = DEFAULT_MODEL,
    *,
    trusted: Any = None,
    task: Task | None = None,
    args: TrainingArguments | None = None,
    processing_class: Any = None,
) -> Cleaned:
    """Audit the labels, replace those that are probably wrong, and fill in the blanks. Trusted labels win.

    The arguments are `audit`'s. Nothing is written.
    """
    file = read_table(data, keep_blank_rows=True) if isinstance(data, str | Path) else as_dataset(data)
    if taken := [column for column in ADDED_COLUMNS if column in file.column_names]:
        raise UserError(f"{source_name(file)} already has a column {taken[0]!r}, which cleaning adds. Rename it.")
    inputs = AuditInputs.read(file, model, task, trusted)
    if (kind := inputs.task.spec.name) not in JUDGED_KINDS:
        raise inputs.task.error(f"labels of kind {kind!r} cannot be cleaned, only {', '.join(JUDGED_KINDS)}.")
    objective, noisy = train_on(inputs, args, processing_class)
    issues = judge(model_outputs(objective, noisy, features=True), noisy.labels)
    return _cleaned(inputs, list(best_labels(inputs, noisy.labels, issues)))


def best_labels(inputs: AuditInputs, labels: Labels, issues: LabelIssues) -> Iterator[tuple[list[Any], float | None]]:
    """For each item, its units' best labels as `_units` gives them, and the confidence in the least sure."""
    task, items = inputs.task, inputs.items
    suggested, sureness = _suggestions(task, issues)
    # The model is wrong more often than most labels are, so a label gives way only if the audit counts it as wrong.
    doubted, suspicion = (issues.wrong > 0.5).tolist(), issues.suspicion.tolist()
    unread = (task.spec.unit_weights(task, labels.noisy) == 0).tolist()  # blank, or a word without a token
    trusted = [] if inputs.trusted is None else label_cells(task, inputs.trusted)
    empty = InputScan(items, input_columns(task, items.column_names)).first_empty
    spans = pairwise(accumulate(labels.unit_counts[: len(items)].tolist(), initial=0))
    for (start, stop), cell, row, is_empty in zip(
        spans, label_cells(task, items), inputs.trusted_rows(), empty, strict=True
    ):
        given = _units(task, cell) or [None] * (stop - start)
        checked = _units(task, trusted[row]) if row >= 0 else []
        best, confidences = [], []
        for place, (unit, label) in enumerate(zip(range(start, stop), given, strict=True)):
            confidence = None if unread[unit] or is_empty else 1 - suspicion[unit]
            if len(checked) == len(given) and checked[place] is not None:
                label, confidence = checked[place], 1.0
            elif not is_empty and (label is None or (doubted[unit] and not unread[unit] and label != suggested[unit])):
                label, confidence = suggested[unit], sureness[unit]
            best.append(label)
            confidences += [] if confidence is None else [min(max(confidence, 0.0), 1.0)]
        yield best, min(confidences, default=None)


def _suggestions(task: Task, issues: LabelIssues) -> tuple[list[Any], list[Any]]:
    """Each unit's suggested label, and its probability, which a number does not have."""
    if task.spec.categorical:
        probabilities, classes = issues.logits.softmax(1).max(1)
        return classes.tolist(), probabilities.tolist()
    if task.spec.name == "regression":
        return [float(f"{value:.6g}") for value in issues.logits[:, 0].tolist()], [None] * len(issues.logits)
    sets = [tuple(np.flatnonzero(row).tolist()) for row in (issues.logits > 0).numpy()]
    return sets, torch.sigmoid(issues.logits.abs().amin(1)).tolist()


def _units(task: Task, cell: Any) -> list[Any]:
    """The label of each unit of a cell: a class number, a tuple of them, a score, or None."""
    if is_blank(cell):
        return []
    if task.spec.name == "regression":
        return [number(cell)]
    index = LabelIndex(task)
    classes = [index.target(label) for label in task.spec.cell_labels(task, cell)]
    if task.spec.categorical:
        return [None if found == BLANK else found for found in classes]
    return [None if set(classes) == {BLANK} else tuple(sorted(set(classes) - {BLANK}))]


def _cleaned(inputs: AuditInputs, best: Sequence[tuple[list[Any], float | None]]) -> Cleaned:
    task, file = inputs.task, inputs.file
    columns = file.with_format(None)[:]
    for name in file.column_names:  # names read better than indices, and go back in as they are
        if (column := LabelColumn(file, name)).class_names:
            columns[name] = column.cells()
    own = label_column(task, file.column_names)
    name, originals = own or str(task.label), columns[own] if own else label_cells(task, inputs.items)
    style = LabelStyle(task, originals)
    cells, confidences, changed, filled = [], [], list[int](), list[int]()
    for row, (original, item) in enumerate(zip(originals, inputs.item_of_rows(), strict=True)):
        (units, confidence), before = best[item], _units(task, original)
        if is_new := units != before and any(unit is not None for unit in units):
            (changed if any(unit is not None for unit in before) else filled).append(row)
        cells.append(style.write(units) if is_new or (style.is_soft and before) else original)
        confidences.append(None if confidence is None else round(confidence, 6))
    columns |= {name: cells, "original_label": originals, "confidence": confidences}
    return Cleaned(task, to_dataset(columns.items(), source_name(file)), changed, filled)
