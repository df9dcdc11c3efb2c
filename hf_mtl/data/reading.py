"""The one way in for data: files, saved folders, Hub ids and Python objects become a `datasets.Dataset`."""

import operator
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

from ..errors import UserError, unknown
from ..limits import CELL_TOO_LONG, MAX_CELL, MAX_COLUMNS, TOO_MANY_COLUMNS
from .conll import read_conll
from .delimited import read_delimited
from .files import (
    COMPRESSIONS,
    JSON_LINES,
    SEPARATORS,
    Source,
    check_unpacked_size,
    require_path,
    split_name,
    text_lines,
)
from .grid import FileRows, is_blank
from .parquet import parquet_batches, read_parquet
from .records import from_records, read_json, to_dataset
from .row_numbers import remember_lines, row_names
lazy from .workbooks import read_workbook  # openpyxl is slow to import

Batch = dict[str, list[Any]]

_WORKBOOKS = (".xlsx", ".xlsm")
_CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_FORMATS = (*SEPARATORS, *JSON_LINES, ".json", ".parquet", *_WORKBOOKS, *_CONLL, ".txt")


def read_table(source: Source, *, keep_blank_rows: bool = False) -> Dataset:
    """Read a file, a folder saved by `datasets`, or `{dataset, config, split}` from the Hub.

    Files are read afresh each time. `info.description` of the result names the source, for error messages.
    Rows of a CSV or TSV file or a sheet whose cells are all empty are dropped, unless `keep_blank_rows`.
    """
    if isinstance(source, Mapping):
        dataset, where = read_hub(source)
    else:
        path, where = _existing(source), os.fspath(source)
        try:
            dataset = read_folder(path) if path.is_dir() else _read_file(path, keep_blank_rows)
        except MemoryError as error:
            error.__traceback__ = None  # frees the rows
            raise UserError(f"{path} does not fit in memory. Store it with `Dataset.save_to_disk`.") from None
    if not dataset.num_rows or not dataset.column_names:
        raise _no_rows(where)
    dataset.info.description = where
    return dataset


def read_batches(source: Source, size: int = 4096) -> Iterator[Batch]:
    """Every row, blank ones too, in order, as batches of columns that all have the same names.

    Of a CSV, TSV, JSON Lines or Parquet file, only one batch at a time is in memory.
    """
    start = 0
    for batch in _batches(source, size):
        for cells in batch.values():
            if long := [row for row, cell in enumerate(cells, start) if isinstance(cell, str) and len(cell) > MAX_CELL]:
                raise UserError(f"{source}, {row_names(long)}: {CELL_TOO_LONG}")
        if batch:
            start += len(cells)
            yield batch
    if not start:
        raise _no_rows(source)


def as_dataset(data: Any) -> Dataset:
    """A `Dataset` as it is, or one made from a pandas frame, a list of dictionaries or a path."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str | os.PathLike):
        return read_table(data)
    if isinstance(data, pd.DataFrame):
        if data.columns.has_duplicates:
            name = data.columns[data.columns.duplicated()][0]
            raise UserError(f"Two columns of the data frame are named {name!r}. Rename or drop one.")
        return to_dataset(((name, data[name].tolist()) for name in data), "The data frame")
    if isinstance(data, list | tuple):
        return from_records(data, "The list of rows")
    if isinstance(data, Iterable) and not hasattr(data, "__len__"):
        raise UserError(
            "Only training rows are streamed, and this needs indexed rows. Load the data without `streaming=True`, "
            "or use `Dataset.from_generator`; both keep it on disk, so it need not fit in memory."
        )
    raise UserError(
        f"Cannot use a {type(data).__name__} as data. "
        "Pass a `datasets.Dataset`, a pandas frame, a list of dictionaries or the path of a file."
    )


def _existing(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    require_path(path)
    if path.is_file():
        check_unpacked_size(path, by_line=split_name(path)[1] not in (".json", ".parquet", *_WORKBOOKS))
    return path


def _no_rows(where: object) -> UserError:
    return UserError(f"{where} has no rows. It needs column names and at least one row of data.")


def _batches(source: Source, size: int) -> Iterator[Batch]:
    if isinstance(source, Mapping) or (path := _existing(source)).is_dir():
        yield from read_table(source).with_format(None).iter(size)
    elif split_name(path)[1] == ".parquet":
        yield from (batch.to_pydict() for batch in parquet_batches(path, size))
    else:
        names, rows = file_rows(path)
        while batch := [cells for _, cells in islice(rows, size)]:
            yield dict(zip(names, map(list, zip(*batch, strict=True)), strict=True))


def _read_file(path: Path, keep_blank_rows: bool) -> Dataset:
    extension = split_name(path)[1]
    if extension == ".parquet":
        return read_parquet(path)
    names, rows = file_rows(path)
    all_text = extension in (*SEPARATORS, *_WORKBOOKS, ".txt")
    lines = array("q")
    columns: list[list[Any]] = [[] for _ in names]
    for line, cells in rows:
        if keep_blank_rows or not all_text or not is_blank(cells):
            if line:
                lines.append(line)
            for column, cell in zip(columns, cells, strict=True):
                column.append(cell)
    if all_text:
        dataset = Dataset(pa.table([pa.array(cells, pa.string()) for cells in columns], names=names))
    else:
        dataset = to_dataset(zip(names, columns, strict=True), str(path), lines)
    if lines:
        remember_lines(dataset, lines)
    return dataset


def file_rows(path: Path) -> FileRows:
    extension = split_name(path)[1]
    if extension not in _FORMATS:
        raise UserError(
            f"Cannot tell the format of {path} from its name. Save it as one of {', '.join(_FORMATS)}, "
            f"which may be compressed ({', '.join(COMPRESSIONS)})."
        )
    if extension in SEPARATORS:
        rows = read_delimited(path, SEPARATORS[extension])
    elif extension == ".txt":
        rows = FileRows(["text"], ((number, [line.rstrip("\r\n")]) for number, line in enumerate(text_lines(path), 1)))
    elif extension in _WORKBOOKS:
        rows = read_workbook(path)
    else:
        rows = read_conll(path) if extension in _CONLL else read_json(path, one_per_line=extension in JSON_LINES)
    if len(rows.names) > MAX_COLUMNS:
        raise UserError(f"{path} has {TOO_MANY_COLUMNS}")
    return rows


def read_folder(path: Path) -> Dataset:
    try:
        dataset = load_from_disk(str(path))
    except FileNotFoundError:
        raise UserError(f"{path} is a folder that `save_to_disk` did not write. Name a data file inside it.") from None
    if isinstance(dataset, DatasetDict):
        raise UserError(f"{path} holds several splits. Name one: {', '.join(str(path / name) for name in dataset)}.")
    return dataset


def read_hub(source: Mapping[str, Any], **options: Any) -> tuple[Any, str]:
    keys = ("dataset", "config", "split", "streaming", "where")
    for key in source:
        if key not in keys:
            raise unknown("key of a Hub dataset:", key, keys)
    name, config, split = (source.get(key) for key in keys[:3])
    if not (isinstance(name, str) and isinstance(split, str) and isinstance(config, str | None)):
        raise UserError(f"Write the Hub dataset {dict(source)} as {{dataset: ID, config: NAME, split: NAME}}.")
    where = f"{name} ({config}, {split})" if config else f"{name} ({split})"
    try:
        dataset = load_dataset(name, config, split=split, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load the dataset {where}. Check its id, config and split. {error}") from None
    if not isinstance(wanted := source.get("where") or {}, Mapping):
        raise UserError(f"Write `where` of the Hub dataset {where} as {{COLUMN: VALUE}}.")
    for column, value in wanted.items():
        if dataset.features is not None and column not in dataset.features:
            raise unknown(f"column in `where` of {where}:", column, dataset.features)
        dataset = dataset.filter(partial(operator.eq, value), input_columns=column)
        where = f"{where.removesuffix(')')}, {column}={value})"
    return dataset, where
