"""One pass over a task's rows in one dataset, keeping a few numbers for each row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from datasets import Dataset

from ..limits import MAX_CELL
from ..tasks import BLANK, BadCell, Task, label_cells, words
from ..tasks.classes import TOKEN_IDS
from ..tasks.labels import LabelIndex
from ..tasks.scan import python_values

_BATCH_ROWS = 2048
MAX_BAD_CELLS = 200  # beyond this the column is wrong, not some of its rows


class InputScan:
    """The input columns. Rows whose texts differ only in case or spacing have the same key."""

    def __init__(self, dataset: Dataset, columns: Sequence[str]) -> None:
        self._rows = dataset.select_columns(list(columns)).with_format("arrow")
        self.keys = np.zeros(len(dataset), np.int64)
        self.empty = np.zeros(len(dataset), bool)
        self.first_empty = np.zeros(len(dataset), bool)
        self.oversized: list[int] = []
        for start in range(0, len(dataset), _BATCH_ROWS):
            cells = map(python_values, self._rows[start : start + _BATCH_ROWS].columns)
            texts = list(zip(*(map(_plain, column) for column in cells), strict=True))
            self.keys[start : start + _BATCH_ROWS] = [hash(row) for row in texts]
            self.empty[start : start + _BATCH_ROWS] = [not all(row) for row in texts]
            self.first_empty[start : start + _BATCH_ROWS] = [not row[0] for row in texts]
            self.oversized += [start + row for row, parts in enumerate(texts) if max(map(len, parts)) > MAX_CELL]

    def word_counts(self, start: int, stop: int) -> list[int]:
        table = self._rows[start:stop]
        cells = table.column(0).to_pylist()
        return list(map(len, cells if table.column_names[0] == TOKEN_IDS else map(words, cells)))


def _plain(cell: Any) -> str:
    text = " ".join(map(str, cell)) if isinstance(cell, list) else "" if cell is None else str(cell)
    return text if len(text) > MAX_CELL else " ".join(text.casefold().split())


class LabelScan:
    """A task's label column: which rows are labelled, which labels they hold, and which cells cannot be read."""

    def __init__(self, task: Task, dataset: Dataset) -> None:
        self._task = task
        self._dataset = dataset
        self.index = LabelIndex(replace(task, labels=None) if task.kind == "regression" else task)
        self.labelled = np.zeros(len(dataset), bool)
        rows: dict[int, list[int]] = defaultdict(list)
        for start, cells in self._batches():
            self.labelled[start : start + len(cells)] = [cell is not None for cell in cells]
            for row, cell in enumerate(cells if self.index.classes else (), start):
                for label in task.spec.cell_labels(task, cell):
                    rows[self.index[str(label) if isinstance(label, list | dict) else label]].append(row)
        # By number in `index`, a row for each occurrence of the label.
        self.rows = {label: np.array(rows[label]) for label in sorted(rows) if label >= 0}
        self.rows_with_gaps = np.unique(rows[BLANK])  # some label in the cell is blank

    def _batches(self) -> Iterator[tuple[int, list[Any]]]:
        for start in range(0, len(self._dataset), 8 * _BATCH_ROWS):
            yield start, label_cells(self._task, self._dataset, start, start + 8 * _BATCH_ROWS)

    @cached_property
    def counts(self) -> dict[str, int]:
        """How often each of the task's labels occurs, then each label that it does not know."""
        return {name: len(self.rows.get(label, ())) for label, name in enumerate(self.index.names)}

    def encode(self, inputs: InputScan) -> tuple[np.ndarray, dict[int, str]]:
        """A key of each row's targets, and what is wrong with each cell that gives none."""
        task, keys = self._task, np.zeros(len(self._dataset), np.int64)
        faults: dict[int, str] = {}
        for start, cells in self._batches():
            units = inputs.word_counts(start, start + len(cells)) if task.spec.tags_words else [1] * len(cells)
            for first in range(0, len(cells), _BATCH_ROWS):
                part, sizes = cells[first : first + _BATCH_ROWS], units[first : first + _BATCH_ROWS]
                while len(faults) < MAX_BAD_CELLS:
                    try:
                        targets = task.spec.targets(task, part, sizes)
                    except BadCell as error:
                        faults[start + first + error.index] = str(error)
                        part[error.index] = None
                    else:
                        spans = pairwise(accumulate(sizes, initial=0))
                        keys[start + first :][: len(part)] = [hash(targets[a:b].tobytes()) for a, b in spans]
                        break
        return keys, faults
