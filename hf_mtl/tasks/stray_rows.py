"""Refuse rows that are no examples: a table's totals, and suggestions that an annotator turned down."""

import math
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
lazy from datasets import Dataset

from ..prose import word_count
from .cells import label_key, number
from .columns import column_key, find_column, require_column
from .infer_columns import holds_text
from .scan import LabelColumn
from .task import Task

_SUMMARY = (
    r"^\W*((grand|overall|sub)[ -]?)?(total(s|e|t)?|sum(me|ma)?|somme|gesamt(summe)?|totaal|average|avg|mean|median|"
    r"count|moyenne|mittelwert|durchschnitt|promedio|итого|合计|合計|总计|平均)( (score|rating)s?)?[^\pL\pN]*$"
)
_LAST_ROWS = 3


def refuse_stray_rows(task: Task, dataset: Dataset) -> None:
    column = LabelColumn(dataset, require_column(task, "label", dataset.column_names))
    _refuse_rejected(task, dataset, column)
    if task.spec.name in ("classification", "regression") and (rows := _totals(task, dataset, column)):
        values = [label_key(column.cells(row, row + 1)[0]) for row in rows[:10]]
        raise task.error(
            f"{column.place(*rows)}: {', '.join(values)} may be a total or an average of the other rows. Delete the "
            f"row. If it is an example, set `kind: {task.spec.name}` and list the value in `labels`."
        )


def _refuse_rejected(task: Task, dataset: Dataset, column: LabelColumn) -> None:
    """Prodigy keeps each suggested label, and records beside it whether it was right."""
    for name in dataset.column_names:
        if column_key(name) == "answer" and name not in (column.name, task.text, task.text_pair):
            answers = column.sibling(name)
            if all(cell in ("accept", "reject", "ignore") for cell in answers.sample.values()) and (
                rows := [row for row, cell in answers.labelled() if cell in ("reject", "ignore")]
            ):
                raise task.error(
                    f"{answers.place(*rows)}: {len(rows):,} of the labels in {column.name!r} were rejected or ignored. "
                    "Keep only the accepted rows, or rename this column if it is no verdict on the labels."
                )


def _totals(task: Task, dataset: Dataset, column: LabelColumn) -> list[int]:
    text = find_column(task, str(task.text), dataset.column_names)
    if text is None or column.class_names or pa.types.is_nested(column.type) or not holds_text(dataset, text):
        return []
    texts = column.sibling(text)
    named = {} if pa.types.is_nested(texts.type) else _numbers(column, _summary_rows(texts))
    last = _numbers(column, list(range(len(dataset))[-_LAST_ROWS:]))
    if not named and not last:
        return []
    others: Counter[float] = Counter()
    for cell, count in column.distinct():
        if (value := number(cell)) is not None:
            others[value] += count
    others -= Counter(named.values())
    low, high = min(others, default=math.inf), max(others, default=-math.inf)
    total = sum(value * count for value, count in others.items())

    def is_total(row: int, value: float) -> bool:
        if row in named:
            is_mean = bool(others) and math.isclose(value, total / others.total(), abs_tol=0.005)
            return not low <= value <= high or (row in last and (value not in others or is_mean))
        # In any language: a last row that is briefly named, and is the sum of five or more others.
        summed = others.total() - others[0] - 1
        is_sum = summed >= 5 and others[value] == 1 and math.isclose(2 * value, total, rel_tol=1e-4)
        return is_sum and value in (low, high) and word_count(str(texts.cells(row, row + 1)[0] or "")) <= 4

    listed = set(map(number, task.labels or ()))
    return sorted(row for row, value in (named | last).items() if value not in listed and is_total(row, value))


def _summary_rows(texts: LabelColumn) -> list[int]:
    rows, start = [], 0
    for batch in texts.batches():
        matches = pc.match_substring_regex(batch.cast(pa.large_string()), _SUMMARY, ignore_case=True)
        rows += [start + row for row in pc.indices_nonzero(matches).to_pylist()]
        start += len(batch)
    return rows


def _numbers(column: LabelColumn, rows: list[int]) -> dict[int, float]:
    cells = column.cells(rows[0], rows[-1] + 1) if rows else []
    return {row: value for row in rows if (value := number(cells[row - rows[0]])) is not None}
