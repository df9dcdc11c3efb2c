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
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import UserError
from ..limits import MAX_CELL, MAX_EXPANSION, MAX_LINE, ROW_BYTES, unpacked_limit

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


class SizeBudget:
    """How many bytes a file may still unpack to."""

    def __init__(self, path: Path, remedy: str) -> None:
        self.left = self._limit = unpacked_limit(path.stat().st_size)
        self._remedy = remedy

    def spend(self, size: int, where: object) -> None:
        self.left -= size
        if self.left < 0:
            raise UserError(
                f"{where}: the file unpacks to more than {self._limit:,} bytes in memory, over {MAX_EXPANSION} times "
                f"its size. {self._remedy}"
            )


def check_unpacked_size(path: Path, *, by_line: bool) -> None:
    """Unpacking alone is far quicker than parsing, so a compressed file is measured first."""
    if path.suffix.lower() in COMPRESSIONS:
        budget, line, unbroken = SizeBudget(path, "If that is right, unpack it first."), 1, 0
        with open_bytes(path) as file:
            while chunk := file.read(1 << 20):
                unbroken = 0 if b"\n" in chunk or b"\r" in chunk else unbroken + len(chunk)
                if by_line and unbroken > MAX_LINE:
                    raise _long_line(path, line)
                line += chunk.count(b"\n")
                rows = max(chunk.count(b"\n"), chunk.count(b"\r")) + chunk.count(b"{") + chunk.count(b"[")
                budget.spend(len(chunk) + ROW_BYTES * rows, f"{path}, line {line}" if by_line else path)


def _long_line(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: the line is too long. It may hold {MAX_LINE:,} characters, and a cell {MAX_CELL:,}. "
        "Shorten it, or split it over several rows."
    )


def text_lines(path: Path, *, any_length: bool = False) -> Iterator[str]:
    """Each line, with its line end."""
    with open_bytes(path) as file:
        try:
            text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
            for number, line in enumerate(iter(partial(text.readline, -1 if any_length else MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE and not any_length:
                    raise _long_line(path, number)
                yield line
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise UserError(f'{path} is not UTF-8 near {near!r}. Save it as UTF-8 (in Excel, "CSV UTF-8").') from None
