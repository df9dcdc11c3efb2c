"""Write a file whole or not at all: neither a reader in another process nor a kill finds a part of it."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ..errors import UserError
from .formats import versioned

# How safetensors, tokenizers and torch word an error of the operating system's.
_FAILED_WRITE = re.compile(r"os error|inline_container|iostream")


class WriteError(UserError, OSError):
    """The disk did not take a file."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Inside, a full disk or the like is reported as a failure to save this file or folder."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (isinstance(error, OSError) or _FAILED_WRITE.search(str(error))):
            raise
        raise WriteError(
            f"Cannot save {path}: {error}. What was saved before is intact. Make room, or choose another place."
        ) from error


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    with suppress(*[OSError] * path.is_dir()):  # not every file system can do it for a folder
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A place to write to, which becomes `path` if all goes well."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        flush(draft)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with writing(path), atomic_path(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Returns what a reader will find there: a version and plain values, with null for any that is not finite."""
    text = to_json(versioned(content), indent=2, inf_nan_mode="null")
    write_atomically(path, text + b"\n")
    return json.loads(text)
