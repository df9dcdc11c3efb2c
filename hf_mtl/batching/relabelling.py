"""A task's training rows and its trusted rows as one source, whose targets can be replaced."""

from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor

from ..tasks import Task
from .rows import Rows, RowSource, positions, starts


class ConcatenatedRows:
    """The rows of `first`, then those of `second`. `take` returns the rows of `first` before the others."""

    def __init__(self, first: RowSource, second: RowSource) -> None:
        self._first, self._second = first, second

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def token_counts(self) -> np.ndarray:
        return np.concatenate([self._first.token_counts(), self._second.token_counts()])

    def fingerprint(self) -> str:
        return self._first.fingerprint() + self._second.fingerprint()

    def take(self, index: np.ndarray) -> Rows:
        later = index >= len(self._first)
        if not later.any():
            return self._first.take(index)
        second = replace(self._second.take(index[later] - len(self._first)), index=index[later])
        if later.all():
            return second
        first = self._first.take(index[~later])
        arrays = (field.name for field in fields(Rows) if field.name not in ("targets", "weights"))
        return Rows(
            **{name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in arrays},
            targets={name: torch.cat([values, second.targets[name]]) for name, values in first.targets.items()},
            weights={name: torch.cat([values, torch.ones(len(second))]) for name, values in first.weights.items()},
        )


class RelabelledRows:
    """`source` with other targets for the task, given for all its units in order."""

    def __init__(self, source: RowSource, task: Task, unit_counts: np.ndarray, targets: Tensor) -> None:
        self._source, self._task, self._targets = source, task, targets
        self._unit_counts, self._first_units = unit_counts, starts(unit_counts)

    def __len__(self) -> int:
        return len(self._source)

    def token_counts(self) -> np.ndarray:
        return self._source.token_counts()

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def take(self, index: np.ndarray) -> Rows:
        rows = self._source.take(index)
        counts = self._unit_counts[rows.index]
        units = np.repeat(self._first_units[rows.index], counts) + positions(counts)
        return replace(rows, targets={self._task.name: self._targets[units]})
