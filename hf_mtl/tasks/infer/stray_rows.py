"""Refuse rows that are no examples: a table's totals, and suggestions that an annotator turned down."""

import math
import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
lazy from datasets import Dataset

from ..base import Task
from ..cells import label_key, number
from ..columns import column_key, find_column, require_column
from ..scan import LabelColumn
from .columns import holds_text

_SUMMARY_WORD = (
    "total(s|e|t)?|sum(me|ma)?|somme|gesamt(summe)?|totaal|average|avg|mean|median|count|moyenne|mittelwert|"
    "durchschnitt|promedio|итого|合计|合計|总计|平均"
)
_SUMMARY = rf"^\W*((grand|overall|sub)[ -]?)?({_SUMMARY_WORD})( (score|rating)s?)?[^\pL\pN]*$"
_FEWEST_SUMMED = 5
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
    last = range(len(dataset))[-_LAST_ROWS:]
    named = set() if pa.types.is_nested(texts.type) else set(_summary_rows(texts))
    rows = sorted({*named, *last})
    tail = column.cells(rows[0], len(dataset)) if rows else []
    cells = {row: cell for row in rows if (cell := tail[row - rows[0]]) is not None}
    values = {row: value for row, cell in cells.items() if (value := number(cell)) is not None}
    if not values and named.isdisjoint(last):
        return []
    names: Counter[str] = Counter()
    numbers: Counter[float] = Counter()
    for cell, count in column.distinct():
        if (value := number(cell)) is not None:
            numbers[value] += count
        elif not named.isdisjoint(last):
            names[label_key(cell)] += count
    numbers -= Counter(value for row, value in values.items() if row in named)
    low, high = min(numbers, default=math.inf), max(numbers, default=-math.inf)

    def is_total(row: int) -> bool:
        if row not in values:  # such as "Total", "16 rows"
            return row in named and row in last and names[label_key(cells[row])] == 1
        if row not in last:
            return not low <= values[row] <= high
        value = values[row]
        above = numbers - Counter(values[below] for below in last if below >= row and below in values.keys() - named)
        total = math.fsum(other * count for other, count in above.items())
        is_mean = bool(above) and math.isclose(value, total / above.total(), abs_tol=0.005001)
        if row in named:
            return value not in above or is_mean
        if value in above or above.total() - above[0] < _FEWEST_SUMMED:
            return False
        # A sum gives itself away in any language. A mean is an ordinary score, so its text must hint at it too.
        if math.isclose(value, total, rel_tol=1e-4) and not min(above) <= value <= max(above):
            return True
        words = str(texts.cells(row, row + 1)[0] or "").split()
        return is_mean and (
            not words or any(re.fullmatch(rf"\W*({_SUMMARY_WORD})\W*", word.casefold()) for word in words)
        )

    listed = set(map(label_key, task.labels or ()))
    return [row for row, cell in cells.items() if label_key(cell) not in listed and is_total(row)]


def _summary_rows(texts: LabelColumn) -> list[int]:
    rows, start = [], 0
    for batch in texts.batches():
        matches = pc.match_substring_regex(batch.cast(pa.large_string()), _SUMMARY, ignore_case=True)
        rows += [start + row for row in pc.indices_nonzero(matches).to_pylist()]
        start += len(batch)
    return rows
