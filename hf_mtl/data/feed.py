"""Deal each step's rows out to ranks and micro-batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from ..tasks import Task
from .packing import Part
from .rows import Rows, RowSource
from .streams import RowStream


@dataclass(frozen=True)
class Layout:
    """How a global batch divides."""

    batch_size: int
    accumulation: int = 1
    ranks: int = 1
    rank: int = 0

    def rows_per_draw(self, task: Task) -> int:
        return (task.batch_size or self.batch_size) * self.accumulation * self.ranks


@dataclass
class Source:
    """A dataset and the tasks that read the same input from it."""

    rows: RowSource
    tasks: Sequence[Task]
    batch_size: int | None = None  # over all ranks and micro-batches, if it does not follow the layout
    hide: Callable[[Rows, Iterable[Sequence[int]]], Rows] | None = None  # draws a masked language model's units

    def scan(self, size: int = 4096) -> Iterator[Rows]:
        """Every row, in order."""
        for start in range(0, len(self.rows), size):
            yield self.rows.take(np.arange(start, min(start + size, len(self.rows))))

    @cached_property
    def labelled_rows(self) -> np.ndarray:
        """The rows that at least one of the tasks can learn from."""
        found = []
        unlabelled = {task.name for task in self.tasks}
        for rows in self.scan():
            labelled = np.zeros(len(rows), dtype=bool)
            for task in self.tasks:
                unit_rows = np.repeat(np.arange(len(rows)), rows.unit_counts(task.spec.per_word))
                own = unit_rows[task.spec.unit_weights(task, rows.targets[task.name]).numpy() > 0]
                labelled[own] = True
                if len(own):
                    unlabelled.discard(task.name)
            found.append(rows.index[labelled])
        if unlabelled:
            raise UserError(f"Task {min(unlabelled)!r} has no labelled rows. Check its data, or leave the task out.")
        return np.concatenate(found)

    def some_targets(self, task: Task, rows: int = 4096) -> torch.Tensor:
        """The targets of a fixed random sample of the labelled rows."""
        known = self.labelled_rows
        sample = np.random.default_rng(0).choice(known, min(rows, len(known)), replace=False)
        return self.rows.take(np.sort(sample)).targets[task.name]

    def prior_loss(self, task: Task) -> float:
        return task.spec.prior_loss(task, torch.cat([rows.targets[task.name] for rows in self.scan()]))


@dataclass
class Batch(Part):
    """One micro-batch of a source. A task drawn less often than its neighbours learns from the first rows only."""

    row_limits: Mapping[str, int]

    def targets(self, task: Task) -> torch.Tensor:
        """The targets of the rows that the task learns from."""
        units = self.rows.unit_counts(task.spec.per_word)[: self.row_limits[task.name]].sum()
        return self.rows.targets[task.name][:units]


def deal(source: Source, index: np.ndarray, layout: Layout) -> list[Batch]:
    """This rank's micro-batches of a global batch of any size. An empty one gets a row that counts nothing."""
    pieces = np.array_split(np.sort(index), layout.accumulation * layout.ranks)[layout.rank :: layout.ranks]
    names = tuple(task.name for task in source.tasks)
    return [
        Batch(source.rows.take(own if len(own) else index[:1]), names, dict.fromkeys(names, len(own))) for own in pieces
    ]


class Feed:
    """The row streams of a run. Every rank moves them alike and reads only its own rows."""

    def __init__(self, sources: Sequence[Source], layout: Layout, seed: int, *, shuffle: bool = True) -> None:
        self.sources = list(sources)
        self.shuffle = shuffle
        self.layout = layout
        self.seed = seed
        self.streams = [
            RowStream(source.labelled_rows, (seed, number), shuffle=shuffle) for number, source in enumerate(sources)
        ]

    def replace(self, number: int, source: Source, stream: RowStream) -> None:
        self.sources[number], self.streams[number] = source, stream

    def draw(self, plan: Mapping[str, int], *, aside: int | None = None) -> list[list[Batch]]:
        """This rank's micro-batches for a plan of draws by task. With `aside`, a seed, the streams do not move."""
        layout = self.layout
        micro_batches: list[list[Batch]] = [[] for _ in range(layout.accumulation)]
        for place, (source, stream) in enumerate(zip(self.sources, self.streams, strict=True)):
            draws = {task.name: plan[task.name] for task in source.tasks if task.name in plan}
            if not draws:
                continue
            most = max(draws.values())
            count = most * (source.batch_size or layout.rows_per_draw(source.tasks[0]))
            passes = (stream.cursor + np.arange(count)) // len(stream.rows)
            index = stream.take(count) if aside is None else stream.sample(count, aside)
            if source.batch_size:
                for batches, batch in zip(micro_batches, deal(source, index, layout), strict=True):
                    batches.append(batch)
                continue
            dealt = np.arange(count).reshape(most, layout.accumulation, layout.ranks, -1)[:, :, layout.rank]
            limits = {name: times * dealt.shape[-1] for name, times in draws.items()}
            for number, batches in enumerate(micro_batches):
                own = dealt[:, number].reshape(-1)
                rows = source.rows.take(index[own])
                if source.hide is not None:
                    rows = source.hide(rows, ((self.seed, place, int(passes[at]), index[at]) for at in own))
                batches.append(Batch(rows, tuple(draws), limits))
        return micro_batches

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": [stream.cursor for stream in self.streams]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for stream, cursor in zip(self.streams, state["cursors"], strict=True):
            stream.cursor = cursor
