"""Parquet files to Arrow batches."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets import Dataset, Features

from ..errors import UserError
from .files import COMPRESSIONS, SizeBudget, open_bytes

_BUFFERING = {"buffer_size": 1 << 20, "pre_buffer": False}  # or Arrow loads a whole row group, which may be the file
_VALUE_BYTES = 4


def read_parquet(path: Path) -> Dataset:
    return parquet_table(list(parquet_batches(path, 65_536)))


def parquet_table(batches: list[pa.RecordBatch]) -> Dataset:
    return Dataset(_foreign_types_as_text(pa.Table.from_batches(batches)) if batches else pa.table({}))


def parquet_rows(path: Path) -> int:
    with open_bytes(path, pa.ArrowException) as file:
        return pq.ParquetFile(file, **_BUFFERING).metadata.num_rows


def parquet_batches(path: Path, size: int) -> Iterator[pa.RecordBatch]:
    with open_bytes(path, pa.ArrowException) as file:
        seekable = io.BytesIO(file.read()) if path.suffix.lower() in COMPRESSIONS else file
        parquet = pq.ParquetFile(seekable, **_BUFFERING)
        if repeated := [name for name, count in Counter(parquet.schema_arrow.names).items() if count > 1]:
            raise UserError(f"{path}: two columns are named {repeated[0]!r}. Rename or drop one.")
        _check_size(path, seekable, parquet.metadata)
        yield from parquet.iter_batches(size, use_threads=False)


def _check_size(path: Path, file: BinaryIO, metadata: pq.FileMetaData) -> None:
    """A few bytes can stand for a billion equal values, or for a long text in every row."""
    budget = SizeBudget(path, "Keep fewer rows in each file, or store the data with `Dataset.save_to_disk`.")
    for group in range(metadata.num_row_groups):
        chunks = list(map(metadata.row_group(group).column, range(metadata.num_columns)))
        for index, chunk in enumerate(chunks):
            size = chunk.num_values * max(_VALUE_BYTES, metadata.schema.column(index).length)
            budget.spend(chunk.total_uncompressed_size + size, f"{path}, column {chunk.path_in_schema!r}")
        # Texts are measured undecoded if they are in a dictionary, and a few at a time if each extends the one before.
        extending = [index for index, chunk in enumerate(chunks) if "DELTA_BYTE_ARRAY" in chunk.encodings]
        coded = [
            index
            for index, chunk in enumerate(chunks)
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and index not in extending
        ]
        longest = sum(chunks[index].total_uncompressed_size for index in extending)
        rows = min(max(budget.left // max(longest, 1), 1), 8192)
        reader = pq.ParquetFile(file, metadata=metadata, read_dictionary=coded, **_BUFFERING).reader
        for batch in reader.iter_batches(rows, [group], coded + extending, use_threads=False):
            for name, column in zip(batch.column_names, batch.columns, strict=True):
                budget.spend(_decoded_bytes(column), f"{path}, column {name!r}")


def _decoded_bytes(array: pa.Array) -> int:
    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py()
    if isinstance(array, pa.StructArray):
        return sum(map(_decoded_bytes, array.flatten()))
    return _decoded_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes


def _foreign_types_as_text(table: pa.Table) -> pa.Table:
    """A `Dataset` cannot hold some of Parquet's types, such as UUIDs and maps, even in a column that no task reads."""
    for index, field in enumerate(table.schema):
        try:
            Features.from_arrow_schema(pa.schema([field])).arrow_schema  # noqa: B018
        except ValueError:
            write = _map_as_json if pa.types.is_map(field.type) else str
            texts = [None if cell is None else write(cell) for cell in table[index].to_pylist()]
            table = table.set_column(index, field.name, pa.array(texts, pa.string()))
    return table


def _map_as_json(pairs: list[tuple[object, object]]) -> str:
    return json.dumps({str(key): value for key, value in pairs}, ensure_ascii=False, default=str)
