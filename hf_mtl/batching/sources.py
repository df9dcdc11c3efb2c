"""A tokenised dataset with the tasks that learn from it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from ..errors import UserError
from ..kernels import to_device
from ..tasks import Task
from ..tasks.votes import Votes
from .blocks import BlockSource
from .packing import TaskInputs
from .rows import Rows, RowSource


def weighted(task: Task, rows: Rows, values: torch.Tensor) -> torch.Tensor:
    """A value for each of the rows' first units, times its row's weight."""
    scales = rows.unit_scales(task.name, task.spec.per_word)
    return values if scales is None else values * to_device(scales[: len(values)], values.device)


@dataclass
class DataSource:
    """A dataset and the tasks that read the same input from it."""

    rows: RowSource
    tasks: Sequence[Task]
    batch_size: int | None = None  # over all ranks and micro-batches, if it does not follow the layout
    mask: Callable[[Rows, Iterable[Sequence[int]]], Rows] | None = None  # for a masked language model
    votes: Mapping[str, Votes] = field(default_factory=dict)  # by task; its targets are their majority
    unlabelled: bool = False  # its rows without a label are there to be learned from
    stream: BlockSource | None = None  # where training rows come from, if `rows` are only its first

    def scan(self, size: int = 4096) -> Iterator[Rows]:
        """Every row, in order."""
        for start in range(0, len(self.rows), size):
            yield self.rows.take(np.arange(start, min(start + size, len(self.rows))))

    @cached_property
    def labelled_rows(self) -> np.ndarray:
        """The rows that at least one of the tasks can learn from."""
        found, unlabelled = self.find_labelled()
        if unlabelled:
            raise UserError(f"Task {min(unlabelled)!r} has no labelled rows. Check its data, or leave the task out.")
        return found

    def find_labelled(self) -> tuple[np.ndarray, set[str]]:
        """Those rows, and the tasks that have none."""
        found = []
        unlabelled = {task.name for task in self.tasks}
        for rows in self.scan():
            labelled = np.zeros(len(rows), dtype=bool)
            for task in self.tasks:
                unit_rows = np.repeat(np.arange(len(rows)), rows.unit_counts(task.spec.per_word))
                with_label = unit_rows[
                    weighted(task, rows, task.spec.unit_weights(task, rows.targets[task.name])).numpy() > 0
                ]
                labelled[with_label] = True
                if len(with_label):
                    unlabelled.discard(task.name)
            found.append(rows.index[labelled])
        return np.concatenate(found), unlabelled

    def sample(self, rows: int) -> np.ndarray:
        """The numbers of a fixed random sample of the labelled rows, in rising order."""
        known = self.labelled_rows
        return np.sort(np.random.default_rng(0).choice(known, min(rows, len(known)), replace=False))

    def some_targets(self, task: Task, rows: int = 4096) -> torch.Tensor:
        return self.rows.take(self.sample(rows)).targets[task.name]

    def prior_loss(self, task: Task) -> float:
        return task.spec.prior_loss(task, torch.cat([rows.targets[task.name] for rows in self.scan()]))


@dataclass
class TaskBatch(TaskInputs):
    """One micro-batch of a source. A task drawn less often than its neighbours learns from the first rows only."""

    row_limits: Mapping[str, int]

    def targets(self, task: Task) -> torch.Tensor:
        """The targets of the rows that the task learns from."""
        units = self.rows.unit_counts(task.spec.per_word)[: self.row_limits[task.name]].sum()
        return self.rows.targets[task.name][:units]

    def labelled_units(self, task: Task) -> float:
        return weighted(task, self.rows, task.spec.unit_weights(task, self.targets(task))).sum().item()
