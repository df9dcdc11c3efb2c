"""Keep one run from overwriting another."""

import shutil
from pathlib import Path

from ..errors import UserError

_RUN_FILES = (
    "checkpoint-[0-9]*",
    "hf_mtl.json",
    "model*.safetensors",
    "heads.safetensors",
    "trainer_state.json",
    "all_results.json",
    "train_results.json",
    "eval_results.json",
    "test_results.json",
)


def earlier_run(folder: Path) -> list[Path]:
    """What a run has left in the folder."""
    return [path for pattern in _RUN_FILES for path in sorted(folder.glob(pattern))]


def refuse_earlier_run(folder: Path) -> None:
    if found := earlier_run(folder):
        raise UserError(
            f"{folder} already holds a run ({found[0].name}). Choose another output_dir, continue the run with "
            "resume_from_checkpoint, or replace it with MultiTaskConfig's overwrite_output_dir."
        )


def clear_earlier_run(folder: Path) -> None:
    """Remove the checkpoints and results that would mix with a new run's. The model stays until a new one is saved."""
    for path in earlier_run(folder):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name.endswith(("_results.json", "_state.json")):
            path.unlink()
