"""A tokenised dataset, kept as Arrow lists in memory or in a mapped file."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from ..tasks import Task
from .rows import Rows


def target_column(task: Task) -> str:
    return f"targets/{task.name}"


class TokenTable:
    """Reads rows from record batches whose columns are all lists of numbers, without copying the batches."""

    def __init__(self, batches: Sequence[pa.RecordBatch], tasks: Sequence[Task]) -> None:
        self._bounds = np.cumsum([0, *(batch.num_rows for batch in batches)])
        self._columns = {
            name: [(batch[name].values.to_numpy(), batch[name].offsets.to_numpy()) for batch in batches]
            for name in batches[0].schema.names
        }
        self._unit_shapes = {
            task.name: (target_column(task), task.spec.targets(task, [None], [1]).shape[1:])
            for task in tasks
            if target_column(task) in self._columns
        }

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def sizes(self, column: str) -> np.ndarray:
        """The length of each row's list, such as its number of `input_ids` or `words`."""
        return np.concatenate([np.diff(offsets) for _, offsets in self._columns[column]]).astype(np.int64)

    def token_counts(self) -> np.ndarray:
        return self.sizes("input_ids")

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for values, offsets in (chunk for chunks in self._columns.values() for chunk in chunks):
            digest.update(values)
            digest.update(offsets)
        return digest.hexdigest()

    def targets(self, task: str) -> torch.Tensor:
        """The task's targets for all rows, [units, …]."""
        column, shape = self._unit_shapes[task]
        return torch.from_numpy(np.concatenate([values for values, _ in self._columns[column]])).view(-1, *shape)

    def take(self, index: np.ndarray) -> Rows:
        chunks = np.searchsorted(self._bounds, index, side="right") - 1
        rows = index - self._bounds[chunks]
        # Neighbouring rows are read in one piece, which makes a scan cheap.
        firsts = np.flatnonzero(np.r_[True, (np.diff(index) != 1) | (rows[1:] == 0)])
        stops = rows[firsts] + np.diff(firsts, append=len(index))
        runs = list(zip(chunks[firsts].tolist(), rows[firsts].tolist(), stops.tolist(), strict=True))

        def gather(column: str, dtype: type | None = np.int64) -> tuple[np.ndarray, np.ndarray]:
            pieces = [(*self._columns[column][chunk], start, stop) for chunk, start, stop in runs]
            cells = [values[offsets[start] : offsets[stop]] for values, offsets, start, stop in pieces]
            begins = np.concatenate([offsets[start:stop] for _, offsets, start, stop in pieces])
            ends = np.concatenate([offsets[start + 1 : stop + 1] for _, offsets, start, stop in pieces], dtype=np.int64)
            return np.concatenate(cells, dtype=dtype), ends - begins

        lengths, sequence_counts = gather("lengths")
        words, word_counts = gather("words")
        return Rows(
            index=index,
            input_ids=gather("input_ids")[0],
            token_type_ids=gather("token_type_ids")[0],
            lengths=lengths,
            sequence_counts=sequence_counts,
            words=words,
            word_counts=word_counts,
            targets={
                name: torch.from_numpy(gather(column, None)[0]).view(-1, *shape)
                for name, (column, shape) in self._unit_shapes.items()
            },
        )
