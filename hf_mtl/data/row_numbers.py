"""How messages point at data: rows count from 0, as a `Dataset`'s do, and a file's lines from 1, as an editor's do."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
lazy import pyarrow as pa
lazy from datasets import Dataset, Features

_SHOWN = 10

# Each row's number and line in its file. Kept by object, since a dataset derived from it may hold other rows.
_origins: WeakKeyDictionary[Dataset, tuple[np.ndarray, np.ndarray | None]] = WeakKeyDictionary()
_selections: WeakSet[Dataset] = WeakSet()


def remember_lines(dataset: Dataset, lines: Sequence[int]) -> None:
    _origins[dataset] = np.arange(len(lines)), np.asarray(lines)


def remember_start(dataset: Dataset, row: int) -> None:
    """The dataset is the block of a stream that begins at this row."""
    numbers, lines = _origin(dataset, np.arange(len(dataset)))
    _origins[dataset] = row + numbers, lines


def select_rows(dataset: Dataset, rows: np.ndarray) -> Dataset:
    """Some of the rows, which messages go on calling by their first numbers."""
    if dataset.cache_files or dataset._indices is not None:
        selected = dataset.select(rows, keep_in_memory=True)
    else:  # a copy, because `select` would make every later read gather its rows one by one
        table = dataset.data.table.take(rows).replace_schema_metadata()  # which may hold the whole's fingerprint
        selected = type(dataset)(table, info=dataset.info)
    _origins[selected] = _origin(dataset, rows)
    _selections.add(selected)
    return selected


def with_columns(
    dataset: Dataset,
    added: Mapping[str, pa.Array],
    dropped: Collection[str] = (),
    *,
    renamed: Mapping[str, str] | None = None,
    rows: np.ndarray | None = None,
) -> Dataset:
    """The dataset, or those `rows` of it, with other columns. An added one takes the place of its namesake."""
    gone, table = {*dropped} - {*added}, dataset.with_format("arrow")[:]
    columns, features = {}, Features.from_arrow_schema(pa.schema({name: added[name].type for name in added}))
    for name in (name for name in dataset.column_names if name not in gone):
        if name in added:
            columns[name] = added[name]
        else:
            new = (renamed or {}).get(name, name)
            columns[new] = table[name] if rows is None else table[name].take(rows)
            features[new] = dataset.features[name]
    columns |= added
    info = dataclasses.replace(dataset.info, features=Features({name: features[name] for name in columns}))
    changed = Dataset(pa.table(columns), info=info)
    _origins[changed] = _origin(dataset, np.arange(len(dataset)) if rows is None else rows)
    if rows is not None or is_selection(dataset):
        _selections.add(changed)
    return changed


def is_selection(dataset: Dataset) -> bool:
    """Whether `select_rows` made it. What only a whole table shows, such as a total, was judged before."""
    return dataset in _selections


def source_name(dataset: Dataset, default: str = "the data") -> str:
    """The file or Hub id that `read_table` noted. A dataset loaded elsewhere may have a long description instead."""
    description = dataset.info.description
    return description if description and "\n" not in description and len(description) < 300 else default


def rows_in(dataset: Dataset, rows: Sequence[int] | np.ndarray) -> str:
    """Such as "rows 2, 7 (counting from 0; lines 4, 9)"."""
    numbers, lines = _origin(dataset, np.asarray(rows))
    once = np.sort(np.unique(numbers, return_index=True)[1])  # a row may have been repeated for each of its votes
    return row_names(numbers[once], None if lines is None else lines[once])


def row_names(rows: Sequence[int] | np.ndarray, lines: Sequence[int] | np.ndarray | None = None) -> str:
    plural = "s" * (len(rows) > 1)
    more = f" and {len(rows) - _SHOWN:,} more" * (len(rows) > _SHOWN)
    in_file = "" if lines is None else f"; line{plural} {', '.join(map(str, lines[:_SHOWN]))}"
    return f"row{plural} {', '.join(map(str, rows[:_SHOWN]))}{more} (counting from 0{in_file})"


def _origin(dataset: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    numbers, lines = _origins.get(dataset, (None, None))
    return rows if numbers is None else numbers[rows], None if lines is None else lines[rows]
