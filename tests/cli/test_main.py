import subprocess
import sys

import pytest


def program(*words, python=()):
    return subprocess.run([sys.executable, *python, "-m", "hf_mtl", *words], capture_output=True, text=True)


def test_help_imports_no_heavy_library():
    result = program("train", "--help", python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "hf_mtl.cli" in imported, "--validation" in result.stdout) == (0, True, True)
    assert not imported & {"torch", "transformers", "datasets"}


def test_a_mistake_is_one_line_and_status_2():
    result = program("train", "absent.yaml")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "hf-mtl train: error: absent.yaml does not exist. Check the path.\n"


def test_flags_cannot_be_abbreviated(cli):
    with pytest.raises(SystemExit) as stop:
        cli("export", "run", "--out", "folder")
    assert stop.value.code == 2
