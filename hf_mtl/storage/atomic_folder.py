"""Lock a folder, and replace several of its files atomically.

A folder cannot be swapped whole: it may be the working directory, a mount, or hold the user's files. So the new files
are written to `new` in a staging folder, and the old ones are linked into `old` beside it. Each name in the folder then
becomes a symbolic link through `current`, and one rename turns that from `old` to `new`. Last, the files take the
places of their links. At every moment any reader finds all the old files or all the new ones.

Where the file system has no links, the old files are moved out, weights first, and the new ones in, weights last. A
reader may then find no model, but never a mixture. Either way, whoever next locks the folder finishes the job.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import UserError
from .atomic_write import flush, writing

STAGING = "_hf_mtl_saving"
LOCK = ".hf_mtl.lock"
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EINVAL, errno.EACCES)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes and threads from writing here. It may be nested, and ends with the process at the latest."""
    lock = FileLock(folder.resolve() / LOCK, blocking=False, is_singleton=True)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        if lock.lock_counter == 1:
            with writing(folder):
                _commit_or_roll_back(folder)
            shutil.rmtree(folder / STAGING, ignore_errors=True)
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):
                os.unlink(lock.lock_file)
        lock.release()


def recover(folder: Path) -> None:
    """For readers: finish a change that a kill cut short, unless the folder is in use or read-only."""
    if (folder / STAGING / "old").is_dir():
        with suppress(UserError), locked(folder):
            pass


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty place for the files of `switch`."""
    with locked(folder), writing(folder):
        try:
            (staged := folder / STAGING / "new").mkdir(parents=True)
            yield staged
        finally:
            _commit_or_roll_back(folder)


def switch(folder: Path, removed: Collection[str] = ()) -> None:
    """Inside `staging`: the staged files arrive, and those named in `removed` go."""
    old, new, current, link = (folder / STAGING / name for name in ("old", "new", "current", "link"))
    for name in (arriving := files_in(new)):
        flush(new / name)
        if (folder / name).is_file():
            shutil.copymode(folder / name, new / name)
    flush(new)
    old.mkdir()
    has_links = False
    with _unless_unsupported():
        current.symlink_to(old.name, target_is_directory=True)
        has_links = True
    for name in reversed(_weights_last({*arriving, *removed})):
        path = folder / name
        for parent in (path.parent, (old / name).parent):
            parent.mkdir(parents=True, exist_ok=True)
        with _unless_unsupported():
            link.symlink_to(os.path.relpath(current / name, path.parent))
            if path.exists():
                (old / name).hardlink_to(path.resolve())
            link.replace(path)
            continue
        link.unlink(missing_ok=True)
        if path.exists():
            path.replace(old / name)
    flush(old)
    flush(folder)
    if has_links:
        link.symlink_to(new.name, target_is_directory=True)
    else:
        link.touch()
    link.replace(current)
    flush(current.parent)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _commit_or_roll_back(folder: Path) -> None:
    """Put the new files in their places if the switch was made, and otherwise the old ones."""
    old, new, current = (folder / STAGING / name for name in ("old", "new", "current"))
    if old.is_dir() and new.is_dir():
        switched = current.exists() and not current.samefile(old)
        kept, dropped = (new, old) if switched else (old, new)
        for name in _weights_last(files_in(kept)):
            (kept / name).replace(folder / name)
        for path in (folder / name for name in files_in(dropped)):
            if path.is_symlink() and not path.exists():
                path.unlink()
            if path.parent != folder:
                with suppress(OSError):  # unless it is empty
                    path.parent.rmdir()
        flush(folder)
        old.rename(old.with_name("settled"))  # from here on, half of what is left means nothing
    for name in ("current", "link"):
        (folder / STAGING / name).unlink(missing_ok=True)
    for name in ("settled", "new"):
        shutil.rmtree(folder / STAGING / name, ignore_errors=True)
    with suppress(OSError):  # a checkpoint may be under way there
        (folder / STAGING).rmdir()


def _weights_last(names: Collection[str]) -> list[str]:
    """A model does not load without its own weights, so these come when all else is there."""
    return sorted(names, key=lambda name: (name.endswith(".safetensors"), name))


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
