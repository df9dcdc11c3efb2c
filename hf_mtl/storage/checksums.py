"""`complete.json`: which files of a folder we wrote, and what they held. It tells ours from the user's, and damage."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import xxhash
from safetensors import safe_open

from .formats import DamagedFileError, read_json, reading, versioned

FILE_NAME = "complete.json"
_CHANGED = "it has changed since it was saved"


class Entry(NamedTuple):
    size: int
    checksum: str | None = None  # 0.1.0 and 0.2.0 noted only sizes, and only of checkpoints


def read(folder: Path) -> dict[str, Entry] | None:
    if not (path := folder / FILE_NAME).exists():
        return None
    with reading(path):
        content = read_json(path)
        if "trainer_state.json" in content:  # a checkpoint of 0.1.0 or 0.2.0
            return {name: Entry(int(size)) for name, size in content.items()}
        return {name: Entry(**entry) for name, entry in content["files"].items()}


def write(staged: Path, entries: Mapping[str, Entry]) -> None:
    files = {name: entry._asdict() for name, entry in sorted(entries.items())}
    (staged / FILE_NAME).write_text(json.dumps(versioned({"files": files}), indent=2))


def compute(folder: Path, names: Iterable[str]) -> dict[str, Entry]:
    return {name: Entry((folder / name).stat().st_size, _checksum(folder / name)) for name in names}


def verify(path: Path, entry: Entry | None) -> None:
    """Refuse a file that is missing or damaged. Settings may be edited, so they need only be readable."""
    with reading(path):
        size = path.stat().st_size
        if entry is not None and not _may_be_edited(path):
            if _checksum(path) != entry.checksum if entry.checksum else size != entry.size:
                remedy = f"Restore it from a copy. If you changed it on purpose, delete {FILE_NAME}."
                raise DamagedFileError(path, _CHANGED, remedy)
            if entry.checksum:
                return
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                pass
        elif path.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise DamagedFileError(path, _CHANGED)


def _may_be_edited(path: Path) -> bool:
    return path.suffix == ".md" or (path.suffix == ".json" and path.name not in ("tokenizer.json", "vocab.json"))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        if path.name == "tokenizer.json":
            # It begins with the last call's truncation and padding, which change if a script saves it once more.
            file.seek(max(file.read(4096).find(b'"added_tokens"'), 0))
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
