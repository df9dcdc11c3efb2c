import subprocess
import sys

import pytest


def program(*words, python=()):
    return subprocess.run([sys.executable, *python, "-m", "hf_mtl", *words], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("recipe", "words", "status", "said"),
    [
        ("", ["train", "--help"], 0, "--validation"),
        ("sed: 1\ntasks: [{name: a, train: r.yaml}]", ["train"], 2, "Did you mean 'seed'"),
        ("tasks: [{name: a, train: r.yaml, lable: b}]", ["check"], 2, "Did you mean 'label'"),
        ("tasks: [{name: a, train: r.yaml}]", ["train", "--max_step=1"], 2, "Did you mean 'max_steps'"),
    ],
)
def test_help_and_typos_import_no_heavy_library(tmp_path, recipe, words, status, said):
    (tmp_path / "r.yaml").write_text(recipe)
    result = program(*words, tmp_path / "r.yaml", python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "hf_mtl.cli" in imported, said in result.stdout + result.stderr) == (status, True, True)
    assert not imported & {"torch", "transformers", "datasets", "pandas", "pyarrow"}


def test_a_mistake_is_one_line_and_status_2():
    result = program("train", "absent.yaml")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "hf-mtl train: error: absent.yaml does not exist. Check the path.\n"


def test_flags_cannot_be_abbreviated(cli):
    with pytest.raises(SystemExit) as stop:
        cli("export", "run", "--out", "folder")
    assert stop.value.code == 2


def test_audit_refuses_an_adapter(cli, project):
    words = ("audit", project / "mood-train.csv", "--output", "out.csv", "--peft_config", "{r: 4}")
    assert "Leave --peft_config out" in cli(*words, status=2).err
