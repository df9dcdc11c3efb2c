"""The one way in for data: files, saved folders, Hub ids and Python objects become a `datasets.Dataset`."""

import bz2
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

from ..errors import UserError, unknown
from .delimited import parse_delimited
from .records import from_records, parse_json, to_column

Source = str | os.PathLike[str] | Mapping[str, Any]

SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson")
_FORMATS = (*SEPARATORS, *JSON_LINES, ".json", ".parquet")
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": lambda data: pa.input_stream(pa.py_buffer(data), compression="zstd").read(),
}


def read_table(source: Source, *, keep_blank_rows: bool = False) -> Dataset:
    """Read a file, a folder saved by `datasets`, or `{dataset, config, split}` from the Hub.

    Files are read afresh each time. `info.description` of the result names the source, for error messages.
    Rows of a CSV or TSV file whose cells are all empty are dropped, unless `keep_blank_rows`.
    """
    if isinstance(source, Mapping):
        dataset, where = _read_hub(source)
    else:
        path, where = Path(source).expanduser(), os.fspath(source)
        require_path(path)
        dataset = _read_folder(path) if path.is_dir() else Dataset(_read_file(path, keep_blank_rows))
    if not dataset.num_rows or not dataset.column_names:
        raise UserError(f"{where} has no rows. It needs column names and at least one row of data.")
    dataset.info.description = where
    return dataset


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
        return Dataset(pa.table({str(name): to_column(data[name].tolist(), name, "The data frame") for name in data}))
    if isinstance(data, list | tuple):
        return Dataset(from_records(data, "The list of rows"))
    if isinstance(data, Iterable) and not hasattr(data, "__len__"):
        raise UserError(
            "Iterable datasets are not supported: epochs and resuming need indexed rows. Load the data without "
            "`streaming=True`, or use `Dataset.from_generator`; both keep it on disk, so it need not fit in memory."
        )
    raise UserError(
        f"Cannot use a {type(data).__name__} as data. "
        "Pass a `datasets.Dataset`, a pandas frame, a list of dictionaries or the path of a file."
    )


def require_path(path: Path) -> None:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist. Check the path.")


def split_name(path: Path) -> tuple[str, str]:
    """A data file's stem and lower-case format extension, seen through its compression."""
    if path.suffix.lower() in _DECOMPRESSORS:
        path = path.with_suffix("")
    return path.stem, path.suffix.lower()


def _read_file(path: Path, keep_blank_rows: bool) -> pa.Table:
    _, extension = split_name(path)
    if extension not in _FORMATS:
        raise UserError(
            f"Cannot tell the format of {path} from its name. Save it as one of {', '.join(_FORMATS)}, "
            f"which may be compressed ({', '.join(_DECOMPRESSORS)})."
        )
    try:
        data = _DECOMPRESSORS.get(path.suffix.lower(), bytes)(path.read_bytes())
        if extension == ".parquet":
            return pq.read_table(pa.BufferReader(data))
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Check that the file is readable, complete and what its name says."
        ) from None

    text = _decode(data, path)
    if extension not in SEPARATORS:
        return parse_json(text, str(path), one_per_line=extension in JSON_LINES)
    columns = parse_delimited(text, str(path), SEPARATORS[extension])
    table = pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})
    if keep_blank_rows:
        return table
    filled = [any(cell and not cell.isspace() for cell in row) for row in zip(*columns.values(), strict=True)]
    return table.filter(pa.array(filled, pa.bool_()))


def _decode(data: bytes, path: Path) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f'{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None


def _read_folder(path: Path) -> Dataset:
    try:
        dataset = load_from_disk(str(path))
    except FileNotFoundError:
        raise UserError(f"{path} is a folder that `save_to_disk` did not write. Name a data file inside it.") from None
    if isinstance(dataset, DatasetDict):
        raise UserError(f"{path} holds several splits. Name one: {', '.join(str(path / name) for name in dataset)}.")
    return dataset


def _read_hub(source: Mapping[str, Any]) -> tuple[Dataset, str]:
    keys = ("dataset", "config", "split")
    for key in source:
        if key not in keys:
            raise unknown("key of a Hub dataset:", key, keys)
    name, config, split = (source.get(key) for key in keys)
    if not (isinstance(name, str) and isinstance(split, str) and isinstance(config, str | None)):
        raise UserError(f"Write the Hub dataset {dict(source)} as {{dataset: ID, config: NAME, split: NAME}}.")
    where = f"{name} ({config}, {split})" if config else f"{name} ({split})"
    try:
        return load_dataset(name, config, split=split), where
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load the dataset {where}. Check its id, config and split. {error}") from None
