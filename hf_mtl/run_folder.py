"""What lies in `output_dir`: complete checkpoints, and earlier runs that must not be overwritten."""

import json
import os
import re
import shutil
from pathlib import Path

from .errors import UserError

MANIFEST = "hf_mtl.json"
HEADS = "heads.safetensors"
_MARKER = "complete.json"
_RUN_FILES = (
    "adapter_model.safetensors",
    MANIFEST,
    "model*.safetensors",
    HEADS,
    "trainer_state.json",
    "all_results.json",
    "train_results.json",
    "eval_results.json",
    "test_results.json",
)


def _checkpoints(folder: Path) -> list[Path]:
    return [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]


def earlier_run(folder: Path) -> list[Path]:
    """What a run has left in the folder."""
    return _checkpoints(folder) + [path for pattern in _RUN_FILES for path in folder.glob(pattern)]


def taken(folder: Path) -> UserError:
    return UserError(
        f"{folder} already holds a run. Choose another output_dir, continue the run with resume_from_checkpoint, or "
        "replace it with MultiTaskConfig's overwrite_output_dir."
    )


def clear_earlier_run(folder: Path) -> None:
    """Remove the checkpoints and results that would mix with a new run's. The model stays until a new one is saved."""
    for path in earlier_run(folder):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name.endswith(("_results.json", "_state.json")):
            path.unlink()


def commit(staged: Path, checkpoint: Path) -> None:
    """Mark a written checkpoint as complete, and move it to its place."""
    files = sorted(path for path in staged.rglob("*") if path.is_file())
    (staged / _MARKER).write_text(
        json.dumps({path.relative_to(staged).as_posix(): path.stat().st_size for path in files})
    )
    for path in (*files, staged / _MARKER):
        with path.open("ab") as file:
            os.fsync(file.fileno())
    if checkpoint.exists():
        checkpoint.rename(staged.with_name("replaced"))
    staged.rename(checkpoint)


def is_complete(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / _MARKER).read_bytes())
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except OSError, ValueError:
        return False


def complete_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(filter(is_complete, _checkpoints(folder)), key=lambda path: int(path.name.partition("-")[2]))


def rotate(folder: Path, limit: int, keep: set[Path], trash: Path) -> None:
    """Move the oldest checkpoints beyond `limit`, but none of `keep`, to `trash`: a kill leaves no half of one."""
    checkpoints = complete_checkpoints(folder)
    spare = [path for path in checkpoints if path.resolve() not in {kept.resolve() for kept in keep}]
    for path in spare[: max(len(checkpoints) - limit, 0)]:
        path.rename(trash / path.name)
