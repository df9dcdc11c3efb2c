"""The format version that our files carry, and the refusal of a file that is damaged or of a later format."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import UserError

FORMAT_VERSION = 2  # 2 added settings of tasks. A file without a version is from 0.1.0 or 0.2.0.
_STAMP = {"format_version": FORMAT_VERSION, "hf_mtl_version": __version__}

MISSING = "it is missing"


class DamagedFileError(UserError):
    def __init__(self, path: Path, fault: str, remedy: str = "Restore it from a copy, or make it again.") -> None:
        super().__init__(f"Cannot read {path}: {fault}. {remedy}")
        self.summary = f"{path}: {fault}"

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args  # for other processes


def versioned(content: Mapping[str, Any]) -> dict[str, Any]:
    return {**_STAMP, **content}


def check_version(path: Path, content: Any) -> dict[str, Any]:
    """The content without its version, if this release can read it."""
    version = content.get("format_version", 0) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DamagedFileError(path, "it is not as hf_mtl wrote it")
    if version > FORMAT_VERSION:
        writer = content.get("hf_mtl_version", __version__)
        needed = "a later release" if writer == __version__ else f"{writer} or later"
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            f"Upgrade hf_mtl to {needed}."
        )
    return {key: value for key, value in content.items() if key not in _STAMP}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Inside, a failure is put down to this file."""
    try:
        yield
    except UserError, MemoryError, ImportError:
        raise
    except Exception as error:  # each parser has errors of its own
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise DamagedFileError(path, f"it is damaged ({reason})" if path.exists() else MISSING) from error


def parse_json(path: Path) -> Any:
    """A file in another library's format."""
    with reading(path):
        return json.loads(path.read_bytes())


def read_json(path: Path) -> dict[str, Any]:
    return check_version(path, parse_json(path))
