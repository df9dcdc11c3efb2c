"""Write a file whole or not at all: neither a reader in another process nor a kill finds a part of it."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_json


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A place to write to, which becomes `path` if all goes well."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Returns what a reader will find there: plain values, with null for a number that is not finite."""
    text = to_json(content, indent=2, inf_nan_mode="null")
    write_whole(path, text + b"\n")
    return json.loads(text)
