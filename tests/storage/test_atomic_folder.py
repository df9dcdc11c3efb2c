import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_mtl import UserError
from hf_mtl.storage.atomic_folder import locked, recover, staging, switch
from hf_mtl.storage.model_files import write_files
from tests.storage.watching import before_each_operation, contents, kills

OLD = {"config.json": b"old", "model.safetensors": b"old", "adapter/old.json": b"old", "notes.txt": b"mine"}
NEW = {"config.json": b"new", "model.safetensors": b"new", "templates/new.jinja": b"new", "notes.txt": b"mine"}


def replace(folder):
    with staging(folder) as staged:
        write_files(staged, {name: content for name, content in NEW.items() if content == b"new"})
        switch(folder, ["adapter/old.json"])


@pytest.fixture(params=[None, "symlink", "link"], ids=["links", "no-links", "no-hard-links"])
def lacking(request, monkeypatch):
    """What the file system cannot do."""
    real = getattr(os, request.param or "link")

    def unsupported(source, target, *args, **kwargs):
        if "/killed/" not in str(target):
            raise OSError(errno.EPERM, "Operation not permitted")
        real(source, target, *args, **kwargs)

    if request.param:
        monkeypatch.setattr(os, request.param, unsupported)
    return request.param


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    write_files(tmp_path / "run", OLD)
    return tmp_path / "run"


def test_a_kill_leaves_the_old_files_or_the_new(folder, tmp_path, lacking):
    with kills(folder, tmp_path / "killed") as copies:
        replace(folder)
    assert contents(folder, hidden=True) == NEW and not (folder / "adapter").exists()
    ends = []
    for copy in copies:
        found = contents(copy)
        assert found in (OLD, NEW) or (lacking and "model.safetensors" not in found)
        with locked(copy):
            ends.append(contents(copy))
        assert contents(copy, hidden=True) == ends[-1] and found in (ends[-1], *[found] * bool(lacking))
        assert not any(path.is_symlink() for path in copy.rglob("*"))
    assert [end for end, _ in itertools.groupby(ends)] == [OLD, NEW]


def test_a_kill_while_recovering_loses_nothing(folder, tmp_path, lacking):
    with kills(folder, tmp_path / "killed" / "once") as copies:
        replace(folder)
    for copy in copies:
        with kills(copy, tmp_path / "killed" / "twice" / copy.name) as again:
            recover(copy)
        for twice in again:
            recover(twice)
            assert contents(twice) == contents(copy)


def test_a_failure_of_any_operation_leaves_the_old_files_or_the_new(folder, tmp_path, lacking):
    ends = []
    for failing in itertools.count():
        copy, count = shutil.copytree(folder, tmp_path / str(failing)), itertools.count()

        def fail(event, count=count, failing=failing):
            if next(count) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with before_each_operation(fail):
                replace(copy)
            assert contents(copy) == NEW
        except UserError as error:
            assert "No space left" in str(error)
        if lacking:
            recover(copy)
        ends.append(contents(copy))
        if next(count) <= failing:
            break
    assert OLD in ends and all(end in (OLD, NEW) for end in ends)


def test_a_private_file_stays_private(folder):
    (folder / "config.json").chmod(0o600)
    replace(folder)
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o600


def test_what_a_link_points_to_is_left_alone(folder, tmp_path):
    (folder / "model.safetensors").rename(tmp_path / "blob")
    (folder / "model.safetensors").symlink_to(tmp_path / "blob")
    replace(folder)
    assert contents(folder) == NEW and (tmp_path / "blob").read_bytes() == b"old"


def test_another_thread_is_kept_out_until_the_outermost_owner_leaves(folder):
    with ThreadPoolExecutor(1) as pool:
        with locked(folder):
            with locked(folder / ".." / "run"):
                pass
            with pytest.raises(UserError, match="Another run"):
                pool.submit(replace, folder).result()
        pool.submit(replace, folder).result()
