"""A data file's name, bytes and lines, seen through its compression."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import UserError

Source = str | os.PathLike[str] | Mapping[str, Any]

SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}


def require_path(path: Path) -> None:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist. Check the path.")


def split_name(path: Path) -> tuple[str, str]:
    """A data file's stem and lower-case format extension."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.stem, path.suffix.lower()


@contextmanager
def open_bytes(path: Path, *faults: type[Exception]) -> Iterator[BinaryIO]:
    """The open file. Failures to read it, and a parser's `faults`, become a `UserError`."""
    unreadable: tuple[type[Exception], ...] = (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError, *faults)
    try:
        with COMPRESSIONS.get(path.suffix.lower(), lambda plain: plain.open("rb"))(path) as file:
            yield file
    except UserError:
        raise
    except unreadable as error:
        raise UserError(
            f"Cannot read {path}: {error}. Check that the file is readable, complete and what its name says."
        ) from None


def text_lines(path: Path) -> Iterator[str]:
    """Each line, with its line end."""
    with open_bytes(path) as file:
        try:
            yield from io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise UserError(f'{path} is not UTF-8 near {near!r}. Save it as UTF-8 (in Excel, "CSV UTF-8").') from None
