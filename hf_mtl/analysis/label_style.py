"""Write new labels as a column's own are written, so that it keeps one type and one spelling."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..tasks import Task
from ..tasks.cells import as_collection, is_blank, number
from ..tasks.labels import LabelIndex


class LabelStyle:
    def __init__(self, task: Task, cells: Sequence[Any]) -> None:
        filled = [cell for cell in cells if not is_blank(cell)]
        self._task = task
        self.is_soft = any(task.spec.soft_labels(task, cell) is not None for cell in filled)  # then all become names
        filled = [] if self.is_soft else filled
        self._is_text = any(isinstance(cell, str) for cell in cells) and not self.is_soft
        self._listed = next(filter(None, map(as_collection, filled)), None)
        self._names = _spellings(task, filled)
        marks = (re.search(r"[,;|] ?", cell) for cell in filled if isinstance(cell, str))
        self._separator = " " if task.spec.per_word else next((mark[0] for mark in marks if mark), ", ")

    def write(self, units: list[Any]) -> Any:
        """The cell for these units' labels: class numbers, a tuple of them, or a score."""
        task = self._task
        if task.spec.name == "regression":
            return f"{units[0]:.15g}" if self._is_text else units[0]
        if task.spec.name == "classification":
            return self._names[units[0]]
        if task.label_format == "multi_hot":
            bit = type(self._listed[0]) if self._listed else int
            labels = [bit(int(label in units[0])) for label in range(len(self._names))]
        else:
            labels = [None if k is None else self._names[k] for k in (units if task.spec.per_word else units[0])]
        if not self._is_text:
            return labels
        if not labels or None in labels or self._listed:
            return json.dumps(labels, ensure_ascii=False)
        return self._separator.join(map(str, labels))


def _spellings(task: Task, cells: Sequence[Any]) -> list[Any]:
    """Each class as the cells first write it. One that they lack is written like the others."""
    index = LabelIndex(task)
    seen = {index[label]: label for cell in reversed(cells) for label in task.spec.cell_labels(task, cell)}
    seen = {k: label for k, label in seen.items() if 0 <= k < index.classes}
    are_indices = bool(seen) and all(number(label) == k for k, label in seen.items())
    are_typed = bool(seen) and not any(isinstance(label, str) for label in seen.values())
    names = []
    for k, name in enumerate(task.output_names):
        unseen = str(k) if are_indices and number(name) is None else name
        is_literal = number(unseen) is not None or unseen in ("true", "false")
        names.append(seen.get(k, json.loads(unseen) if are_typed and is_literal else unseen))
    return names
