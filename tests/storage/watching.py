"""See a folder as a kill would leave it, before each of Python's file operations."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.chmod", "os.truncate"}
_listeners = []


def _audit(event, arguments):
    if _listeners and (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        listener = _listeners.pop()  # or it would hear itself
        try:
            listener(event)
        finally:
            _listeners.append(listener)


sys.addaudithook(_audit)


@contextmanager
def before_each_operation(listener):
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.clear()


def contents(folder, *, hidden=False):
    """What a reader finds under each name."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if hidden or name != "_hf_mtl_saving"]
        for path in (Path(parent, name) for name in names if hidden or not name.startswith(".")):
            if path.is_file():
                found[path.relative_to(folder).as_posix()] = path.read_bytes()
    return found


@contextmanager
def kills(folder, copies):
    """A list that fills with a copy of the folder in each state that it passes through."""
    made, states = [], set()

    def copy(event):
        paths = [Path(parent, name) for parent, folders, names in os.walk(folder) for name in folders + names]
        state = frozenset((path, path.lstat().st_ino, path.lstat().st_size) for path in paths)
        if state not in states:
            states.add(state)
            made.append(shutil.copytree(folder, copies / str(len(made)), symlinks=True))

    with before_each_operation(copy):
        yield made
