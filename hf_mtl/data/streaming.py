"""Data that is read front to back, a block of rows at a time: iterable datasets, files and the Hub's streams."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import batched, count, islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
import torch.utils.data
from datasets import Dataset, DatasetInfo, IterableDataset, Json

from ..errors import UserError
from .files import JSON_LINES, SEPARATORS, Source, require_path, split_name
from .grid import is_blank
from .parquet import parquet_batches, parquet_rows, parquet_table
from .reading import file_rows, read_folder, read_hub
from .records import from_records, json_values, to_dataset
from .row_numbers import remember_start, with_columns

BLOCK_ROWS = 1024
_MOST_ROWS_READ_WHOLE = 100_000
_STREAMED_FORMATS = (*SEPARATORS, *JSON_LINES, ".parquet", ".txt")

_streams: WeakKeyDictionary[Dataset, Stream] = WeakKeyDictionary()


@dataclass(frozen=True)
class Position:
    """Where a block begins. Without the dataset's own `state`, the rows before it are read again."""

    epoch: int = 0
    row: int = 0
    state: Any = None


type _Block = tuple[Dataset, Any]  # rows, and the dataset's state after them


class Stream(ABC):
    where = "the stream"
    size: int | None = None  # its rows, if they are known without reading them

    @abstractmethod
    def _read(self, start: Position, rows: int, *, shuffle: bool) -> Iterator[_Block]: ...

    def blocks(
        self, start: Position, rows: int | None = None, *, shuffle: bool = False
    ) -> Iterator[tuple[Position, Dataset]]:
        """The rest of an epoch. With `shuffle`, a dataset's shards come in another order in each later one."""
        position = start
        try:
            for block, state in self._read(start, rows or BLOCK_ROWS, shuffle=shuffle):
                block.info.description = self.where
                remember_start(block, position.row)
                yield position, block
                position = replace(position, row=position.row + len(block), state=state)
        except UserError:
            raise
        except Exception as error:  # of the user's generator, or of a connection
            raise UserError(
                f"{self.where} failed after {position.row:,} rows, with {type(error).__name__}: {error}"
            ) from error

    def first_rows(self, rows: int | None = None) -> Dataset:
        _, block = next(self.blocks(Position(), rows), (None, None))
        if block is None or not block.column_names:
            raise UserError(f"{self.where} is empty. It needs at least one row, each time that it is read.")
        return block

    def whole(self) -> Dataset:
        block = self.first_rows(_MOST_ROWS_READ_WHOLE + 1)
        if len(block) > _MOST_ROWS_READ_WHOLE:
            raise UserError(
                f"{self.where} has over {_MOST_ROWS_READ_WHOLE:,} rows, and only training rows are streamed. "
                "Give fewer, with `.take(rows)`."
            )
        return block


class _DatasetStream(Stream):
    def __init__(self, dataset: IterableDataset) -> None:
        if dataset._distributed is not None:
            raise UserError("The trainer divides a stream's rows among the processes. Leave split_dataset_by_node out.")
        self._dataset, self._epoch = dataset, dataset.epoch
        features = dataset.features or {}
        self._media = {name for name, one in features.items() if hasattr(one, "decode") and not isinstance(one, Json)}

    def _read(self, start: Position, rows: int, *, shuffle: bool) -> Iterator[_Block]:
        dataset = self._dataset.with_format(None)  # a copy, with a state of its own
        if self._media:
            dataset = dataset.select_columns([name for name in dataset.features if name not in self._media])
        dataset.set_epoch(self._epoch + start.epoch * shuffle)
        if start.state is not None:
            dataset.load_state_dict(start.state)
        info = DatasetInfo(features=dataset.features, download_checksums=dataset.info.download_checksums)
        skipped = start.row // rows if start.state is None else 0
        for number, columns in zip(count(start.row, rows), islice(dataset.iter(rows), skipped, None)):
            if info.features is None:
                block = to_dataset(columns.items(), _after(self.where, number))
                block.info.download_checksums = info.download_checksums
            else:
                block = Dataset.from_dict(columns, info.features, info.copy())
            yield block, _as_json(dataset.state_dict())


class _RecordStream(Stream):
    def __init__(self, records: Iterable[Any]) -> None:
        self._records = records

    def _read(self, start: Position, rows: int, *, shuffle: bool) -> Iterator[_Block]:
        blocks = batched(islice(self._records, start.row, None), rows, strict=False)
        for number, records in zip(count(start.row, rows), blocks):
            yield from_records(records, _after(self.where, number)), None


class _FileStream(Stream):
    def __init__(self, path: Path) -> None:
        self._path, self._extension = path, split_name(path)[1]
        if self._extension not in _STREAMED_FORMATS:
            raise UserError(f"{path} cannot be streamed. Save it as one of {', '.join(_STREAMED_FORMATS)}.")
        if self._extension == ".parquet":
            if path.suffix.lower() != ".parquet":
                raise UserError(f"{path} cannot be streamed while it is compressed. Unpack it.")
            self.size = parquet_rows(path)

    def _read(self, start: Position, rows: int, *, shuffle: bool) -> Iterator[_Block]:
        if self._extension == ".parquet":
            for batch in islice(parquet_batches(self._path, rows), start.row // rows, None):
                yield parquet_table([batch]), None
            return
        blocks = batched(islice(self._lines(), start.row, None), rows, strict=False)
        for number, block in zip(count(start.row, rows), blocks):
            lines, records = zip(*block, strict=True)
            yield from_records(records, _after(self.where, number), lines), None

    def _lines(self) -> Iterator[tuple[int, Any]]:
        if self._extension in JSON_LINES:
            return json_values(self._path, one_per_line=True, may_spread=False)  # which would read it whole
        names, rows = file_rows(self._path)
        return ((line, dict(zip(names, cells, strict=True))) for line, cells in rows if not is_blank(cells))


def _after(where: str, rows: int) -> str:
    return f"{where}, after its first {rows:,} rows" if rows else where


def _as_json(state: Any) -> Any:
    try:
        return json.loads(json.dumps(state))
    except TypeError:
        return None


def as_stream(data: Any) -> Stream | None:
    """None if the data has indexed rows."""
    if isinstance(data, IterableDataset):
        return _DatasetStream(data)
    if isinstance(data, Iterator):
        raise UserError(
            "An iterator can be read only once. Give its function to `datasets.IterableDataset.from_generator`."
        )
    is_unsized = isinstance(data, Iterable) and not hasattr(data, "__len__")
    return _RecordStream(data) if is_unsized or isinstance(data, torch.utils.data.IterableDataset) else None


def open_stream(source: Source) -> Stream:
    """A file, a folder saved by `datasets`, or `{dataset, config, split}` from the Hub."""
    stream: Stream
    if isinstance(source, Mapping):
        dataset, where = read_hub(source, streaming=True)
        stream = _DatasetStream(dataset)
        if not source.get("where") and (split := (dataset.info.splits or {}).get(source["split"])) is not None:
            stream.size = split.num_examples or None
    else:
        path, where = Path(source).expanduser(), os.fspath(source)
        require_path(path)
        if path.is_dir():
            saved = read_folder(path)
            stream = _DatasetStream(saved.to_iterable_dataset())
            stream.size = len(saved)
        else:
            stream = _FileStream(path)
    stream.where = where
    return stream


def standing_for(stream: Stream, first_rows: Dataset) -> Dataset:
    """A stream's first rows are the dataset from which its tasks are inferred and checked."""
    _streams[first_rows] = stream
    return first_rows


def stream_of(dataset: Any) -> Stream | None:
    return _streams.get(dataset) if isinstance(dataset, Dataset) else None


def with_names(block: Dataset, names: Iterable[str]) -> Dataset:
    """A key that no row of a block has is a blank column."""
    missing = {name: pa.nulls(len(block), pa.string()) for name in names if name not in block.column_names}
    return with_columns(block, missing) if missing else block
