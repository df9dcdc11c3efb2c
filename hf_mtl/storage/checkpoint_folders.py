"""The checkpoints in a folder. Each is there whole or not at all, and a damaged one is passed over."""

import logging
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

lazy import torch

from ..errors import UserError
from . import checksums
from .atomic_folder import LOCK, STAGING, files_in, recover, staging, switch
from .atomic_write import flush
from .card_files import CARD
from .formats import MISSING, DamagedFileError, check_version, read_json, reading
from .model_files import MANIFEST, NETWORK, matching

logger = logging.getLogger("hf_mtl")

RUN_STATE = "hf_mtl_state.pt"
IDENTITY = "hf_mtl_identity.json"


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in folder.glob("checkpoint-*/") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def complete_checkpoints(folder: Path) -> list[Path]:
    """Those that have all their files, oldest first. Only `verify` reads the files."""
    return list(filter(_is_complete, checkpoints(folder)))


def _is_complete(checkpoint: Path) -> bool:
    try:
        entries = checksums.read(checkpoint)
    except DamagedFileError:
        return False
    return entries is not None and all((checkpoint / name).is_file() for name in entries.keys() - {CARD})


def refuse_foreign(folder: Path) -> None:
    """A run replaces and removes checkpoints, so none may be a folder of the user's that only has such a name."""
    for checkpoint in checkpoints(folder):
        if (names := files_in(checkpoint)) and not matching(
            names, (*NETWORK, "trainer_state.json", checksums.FILE_NAME)
        ):
            raise UserError(f"{checkpoint} is no checkpoint, and would be replaced. Move it, or choose another folder.")


def verify(checkpoint: Path) -> None:
    recover(checkpoint)
    # Versions come first: a later release's files are not damaged.
    if (entries := checksums.read(checkpoint)) is None:
        raise DamagedFileError(checkpoint / checksums.FILE_NAME, MISSING)
    for name in entries.keys() & {MANIFEST, IDENTITY}:
        read_json(checkpoint / name)
    if RUN_STATE in entries:
        read_run_state(checkpoint)
    for name in sorted(entries.keys() - {CARD}):
        checksums.verify(checkpoint / name, entries[name])


def to_resume(folder: Path, named: Path | None, last_step: int | None = None) -> Path:
    """The named checkpoint, or else the folder's newest that is sound, up to `last_step`."""
    faults: list[str] = []
    found = [path for path in checkpoints(folder) if last_step is None or step_of(path) <= last_step]
    for checkpoint in [named] if named else reversed(found):
        try:
            verify(checkpoint)
        except DamagedFileError as error:
            faults.append(error.summary)
            continue
        for fault in faults:
            logger.warning("A damaged checkpoint is passed over (%s).", fault)
        if not (checkpoint / RUN_STATE).is_file():
            raise UserError(f"{checkpoint} was saved with save_only_model. Pass it as the model of a new run instead.")
        return checkpoint
    where = f"{named} is not a" if named else f"{folder} holds no"
    why = f" ({'; '.join(faults[:3])})" if faults else ""
    raise UserError(f"{where} complete checkpoint{why}. Name another, or start without resume_from_checkpoint.")


def read_tensors(path: Path) -> Any:
    with reading(path):
        return torch.load(path, map_location="cpu", weights_only=True)


def read_run_state(checkpoint: Path) -> dict[str, Any]:
    return check_version(checkpoint / RUN_STATE, read_tensors(checkpoint / RUN_STATE))


def commit(staged: Path, checkpoint: Path) -> None:
    """Mark a written checkpoint as complete, and move it to its place."""
    checksums.write(staged, checksums.compute(staged, files_in(staged)))
    if checkpoint.exists():
        with staging(checkpoint) as new:
            new.rmdir()
            staged.rename(new)
            switch(checkpoint, [name for name in files_in(checkpoint) if Path(name).parts[0] not in (STAGING, LOCK)])
    else:
        for path in (*(staged / name for name in files_in(staged)), staged):
            flush(path)
        staged.rename(checkpoint)
        flush(checkpoint.parent)


def rotate(folder: Path, limit: int, keep: Collection[Path]) -> None:
    """Remove the oldest checkpoints beyond `limit`, but none of `keep`."""
    complete = complete_checkpoints(folder)
    spare = [path for path in complete if path.resolve() not in {kept.resolve() for kept in keep}]
    remove(spare[: max(len(complete) - limit, 0)])


def remove(unwanted: Iterable[Path]) -> None:
    """Each is first moved aside, so that a kill leaves no half of one."""
    for checkpoint in filter(Path.exists, unwanted):
        (trash := checkpoint.with_name(STAGING)).mkdir(exist_ok=True)
        checkpoint.rename(trash / checkpoint.name)
        shutil.rmtree(trash, ignore_errors=True)
