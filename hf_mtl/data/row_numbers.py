"""How messages point at data: rows count from 0, as a `Dataset`'s do, and a file's lines from 1, as an editor's do."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
lazy from datasets import Dataset

_SHOWN = 10

# Each row's number and line in its file. Kept by object, since a dataset derived from it may hold other rows.
_origins: WeakKeyDictionary[Dataset, tuple[np.ndarray, np.ndarray | None]] = WeakKeyDictionary()
_selections: WeakSet[Dataset] = WeakSet()


def remember_lines(dataset: Dataset, lines: Sequence[int]) -> None:
    _origins[dataset] = np.arange(len(lines)), np.asarray(lines)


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


def is_selection(dataset: Dataset) -> bool:
    """Whether `select_rows` made it. What only a whole table shows, such as a total, was judged before."""
    return dataset in _selections


def source_name(dataset: Dataset, default: str = "the data") -> str:
    """The file or Hub id that `read_table` noted. A dataset loaded elsewhere may have a long description instead."""
    description = dataset.info.description
    return description if description and "\n" not in description and len(description) < 300 else default


def rows_in(dataset: Dataset, rows: Sequence[int] | np.ndarray) -> str:
    """Such as "rows 2, 7 (counting from 0; lines 4, 9)"."""
    return row_names(*_origin(dataset, np.asarray(rows)))


def row_names(rows: Sequence[int] | np.ndarray, lines: Sequence[int] | np.ndarray | None = None) -> str:
    plural = "s" * (len(rows) > 1)
    more = f" and {len(rows) - _SHOWN:,} more" * (len(rows) > _SHOWN)
    in_file = "" if lines is None else f"; line{plural} {', '.join(map(str, lines[:_SHOWN]))}"
    return f"row{plural} {', '.join(map(str, rows[:_SHOWN]))}{more} (counting from 0{in_file})"


def _origin(dataset: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    numbers, lines = _origins.get(dataset, (None, None))
    return rows if numbers is None else numbers[rows], None if lines is None else lines[rows]
