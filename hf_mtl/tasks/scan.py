"""Scan a dataset's label column in batches."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy from datasets import Dataset

from ..data.row_numbers import is_selection, rows_in
from .cells import is_blank

BATCH_ROWS = 50_000
SAMPLE_ROWS = 1_000


def is_list_type(arrow_type: pa.DataType) -> bool:
    return pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)


def python_values(column: pa.ChunkedArray) -> list[Any]:
    """A column's cells, with those that are stored as JSON parsed."""
    values = column.to_pylist()
    return [value and json.loads(value) for value in values] if isinstance(column.type, pa.JsonType) else values


class LabelColumn:
    """One column's labels. Only a batch at a time is in memory."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        self.name = name
        self._dataset = dataset
        self.is_whole = not is_selection(dataset)
        self.type = dataset.data.schema.field(name).type
        items = self.type.value_type if is_list_type(self.type) else self.type
        self._holds_mappings = isinstance(items, pa.JsonType | pa.StructType)
        feature = dataset.info.features[name]  # `features` is a copy of them all
        self.class_names: list[str] | None = getattr(getattr(feature, "feature", feature), "names", None)

    @cached_property
    def _gathered(self) -> Dataset:
        return self._dataset.select_columns([self.name]).with_format("arrow")

    def _slice(self, start: int, stop: int | None) -> pa.ChunkedArray:
        if self._dataset._indices is None:  # `select_columns` copies every column's description, of maybe thousands
            return self._dataset.data.column(self.name)[start:stop]
        return self._gathered[start:stop].column(0)

    def sibling(self, name: str) -> LabelColumn:
        """Another column of the same dataset."""
        return LabelColumn(self._dataset, name)

    def cells(self, start: int = 0, stop: int | None = None) -> list[Any]:
        """These rows' cells, with `ClassLabel` indices as names and blanks as None."""
        column = self._slice(start, stop)
        if pa.types.is_string(self.type) or pa.types.is_integer(self.type):  # labels repeat, so read each once
            encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
            distinct = [self._cell(value) for value in encoded.dictionary.to_pylist()]
            return [distinct[number] for number in encoded.indices.to_numpy().tolist()]
        return [self._cell(value) for value in python_values(column)]

    def _cell(self, value: Any) -> Any:
        if self.class_names is None or value is None:
            return None if is_blank(value) else value
        if isinstance(value, list):
            return [self._cell(item) for item in value]
        return self.class_names[value] if value >= 0 else None

    def batches(self) -> Iterator[pa.ChunkedArray]:
        for start in range(0, len(self._dataset), BATCH_ROWS):
            yield self._slice(start, start + BATCH_ROWS)

    def labelled(self) -> Iterator[tuple[int, Any]]:
        """Each row that is not blank, with its cell."""
        for start in range(0, len(self._dataset), 10 * SAMPLE_ROWS):
            cells = self.cells(start, start + 10 * SAMPLE_ROWS)
            yield from ((row, cell) for row, cell in enumerate(cells, start) if cell is not None)

    @cached_property
    def sample(self) -> dict[int, Any]:
        """The first labelled cells, by row."""
        return dict(islice(self.labelled(), SAMPLE_ROWS))

    def distinct(self) -> Iterator[tuple[Any, int]]:
        """Each batch's distinct labelled cells with their counts. A column of lists gives the lists' items."""
        if self._holds_mappings:
            yield from ((cell, 1) for _, cell in self.labelled())
            return
        for batch in self.batches():
            counted = pc.value_counts(pc.list_flatten(batch) if is_list_type(self.type) else batch)
            for value, count in zip(*(field.to_pylist() for field in counted.flatten()), strict=True):
                if (cell := self._cell(value)) is not None:
                    yield cell, count

    def count(self, split: Callable[[Any], list[Any] | Counter[Any]], limit: int) -> Counter[Any]:
        """How often each label occurs, where `split` gives a cell's labels or their shares. Stops beyond `limit`."""
        counts: Counter[Any] = Counter()
        listed = is_list_type(self.type) and not self._holds_mappings
        for cell, count in self.distinct():
            labels = [cell] if listed else split(cell)
            for label, share in labels.items() if isinstance(labels, Counter) else zip(labels, repeat(1)):
                counts[label] += count * share
            if len(counts) > limit:
                break
        return counts

    def count_labelled(self) -> int:
        if is_list_type(self.type):
            return sum(len(batch) - batch.null_count for batch in self.batches())
        return sum(count for _, count in self.distinct())

    def place(self, *rows: int) -> str:
        """These rows of the column, for a message."""
        return f"column {self.name!r}, {rows_in(self._dataset, rows)}"

    def find(self, matches: Callable[[Any], bool]) -> str:
        """The place of every labelled cell that matches."""
        return self.place(*(row for row, cell in self.labelled() if matches(cell)))
