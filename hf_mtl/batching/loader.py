"""The data loaders, which give each step its micro-batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..tasks import Task
from .blocks import BlockStream
from .sources import DataSource, TaskBatch
from .streams import TaskStream


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch divides."""

    batch_size: int
    accumulation: int = 1
    ranks: int = 1
    rank: int = 0

    def rows_per_draw(self, task: Task) -> int:
        return (task.batch_size or self.batch_size) * self.accumulation * self.ranks


class Loader[MicroBatch](ABC):
    def __init__(self, sources: Sequence[DataSource], layout: BatchLayout, seed: int) -> None:
        self.sources = list(sources)
        self.layout = layout
        self.seed = seed

    @property
    def tasks(self) -> list[Task]:
        return [task for source in self.sources for task in source.tasks]

    @abstractmethod
    def row_counts(self) -> Sequence[int | None]:
        """The rows in an epoch of each source, or None for a stream that does not say."""

    @abstractmethod
    def receive(self, inputs: dict[str, Any], num_items_in_batch: Tensor | None) -> None:
        """Take a batch of `Trainer`'s own data loader."""

    @abstractmethod
    def draw(self, plan: Mapping[str, int]) -> Sequence[MicroBatch]:
        """This rank's micro-batches, for a number of draws of each task."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class MultiTaskLoader(Loader[list[TaskBatch]]):
    """One stream for each source. Every rank moves the streams alike and reads only its own rows."""

    def __init__(self, sources: Sequence[DataSource], layout: BatchLayout, seed: int, *, shuffle: bool = True) -> None:
        super().__init__(sources, layout, seed)
        self.shuffle = shuffle
        self.streams = [
            BlockStream(source.stream, (seed, number), shuffle=shuffle)
            if source.stream
            else TaskStream(source.labelled_rows, (seed, number), shuffle=shuffle)
            for number, source in enumerate(sources)
        ]

    def row_counts(self) -> list[int | None]:
        return [stream.size for stream in self.streams]

    def replace(self, number: int, source: DataSource, stream: TaskStream) -> None:
        self.sources[number], self.streams[number] = source, stream

    def receive(self, inputs: dict[str, Any], num_items_in_batch: Tensor | None) -> None:
        """Those batches are empty: that loader reads ahead, before the sampler has seen the last step."""

    def draw(self, plan: Mapping[str, int], *, peek_seed: int | None = None) -> list[list[TaskBatch]]:
        """With `peek_seed`, the rows are a random sample and the streams do not move."""
        layout = self.layout
        micro_batches: list[list[TaskBatch]] = [[] for _ in range(layout.accumulation)]
        for number, (source, stream) in enumerate(zip(self.sources, self.streams, strict=True)):
            draws = {task.name: plan[task.name] for task in source.tasks if task.name in plan}
            if not draws:
                continue
            most = max(draws.values())
            count = most * (source.batch_size or layout.rows_per_draw(source.tasks[0]))
            epochs = stream.passes(count)
            index = stream.take(count) if peek_seed is None else stream.sample(count, peek_seed)
            if source.batch_size:
                for batches, batch in zip(micro_batches, split_batch(source, index, layout), strict=True):
                    batches.append(batch)
                continue
            table = stream.window if isinstance(stream, BlockStream) else source.rows
            local = np.arange(count).reshape(most, layout.accumulation, layout.ranks, -1)[:, :, layout.rank]
            limits = {name: times * local.shape[-1] for name, times in draws.items()}
            for turn, batches in enumerate(micro_batches):
                places = local[:, turn].reshape(-1)
                rows = table.take(index[places])
                if source.mask is not None:
                    rows = source.mask(rows, ((self.seed, number, int(epochs[at]), index[at]) for at in places))
                batches.append(TaskBatch(rows, tuple(draws), limits))
        return micro_batches

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": [stream.state() for stream in self.streams]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for stream, cursor in zip(self.streams, state["cursors"], strict=True):
            stream.restore(cursor)


def split_batch(source: DataSource, index: np.ndarray, layout: BatchLayout) -> list[TaskBatch]:
    """This rank's micro-batches of a global batch of any size. An empty one gets a row that counts nothing."""
    pieces = np.array_split(np.sort(index), layout.accumulation * layout.ranks)[layout.rank :: layout.ranks]
    names = tuple(task.name for task in source.tasks)
    return [
        TaskBatch(source.rows.take(piece if len(piece) else index[:1]), names, dict.fromkeys(names, len(piece)))
        for piece in pieces
    ]


@dataclass
class TrainerBatch:
    """A collated batch, with what `Trainer` knows of its step."""

    inputs: dict[str, Any]
    num_items_in_batch: Tensor | None
    accumulation: int


class TrainerLoader(Loader[TrainerBatch]):
    """Holds the batches of `Trainer`'s own data loader until their step. `Trainer` restores that loader's position."""

    def __init__(self, sources: Sequence[DataSource], layout: BatchLayout, seed: int) -> None:
        super().__init__(sources, layout, seed)
        self._waiting: list[tuple[dict[str, Any], Tensor | None]] = []

    def row_counts(self) -> list[int]:
        return [len(source.rows) for source in self.sources]

    def receive(self, inputs: dict[str, Any], num_items_in_batch: Tensor | None) -> None:
        self._waiting.append((inputs, num_items_in_batch))

    def draw(self, plan: Mapping[str, int]) -> list[TrainerBatch]:
        waiting, self._waiting = self._waiting, []
        return [TrainerBatch(inputs, count, len(waiting)) for inputs, count in waiting]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
