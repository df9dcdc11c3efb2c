"""The files of `compare` and `group`."""

import json
import shutil

import pytest

import hf_mtl
from hf_mtl import UserError
from tests import projects
from tests.storage.test_damage import LATER, UPGRADE, cut, edit
from tests.storage.watching import contents, kills

TOKEN = "hf_FAKE"
ACCESS = {"hub_token": TOKEN, "model_init_kwargs": {"token": TOKEN, "proxies": {"ftp": f"http://me:{TOKEN}@127.0.0.1"}}}
VARIANTS = {"other": {"model_init_kwargs": {"token": f"{TOKEN}2", "pad_token_id": 0}}}
COMMANDS = {
    "comparison.json": lambda recipe, **settings: hf_mtl.compare(recipe, seeds=1, variants=VARIANTS, **settings),
    "grouping.json": lambda recipe, **settings: hf_mtl.group(recipe, budget=1, **settings),
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny_bert):
    path = projects.write(
        tmp_path_factory.mktemp("project"), tiny_bert, {"mood": {}, "tags": {}}, max_steps=1, **ACCESS
    )
    for command in COMMANDS.values():
        command(path)
    return path


@pytest.fixture
def out(recipe, tmp_path):
    return shutil.copytree(recipe.with_name("out"), tmp_path / "out")


def test_no_file_holds_a_token(out):
    hf_mtl.report(out)
    files = contents(out, hidden=True)
    assert [name for name, content in files.items() if TOKEN.encode() in content] == []
    assert any(b"http://127.0.0.1" in content for name, content in files.items() if name.endswith(".yaml"))
    settings = json.loads(files["comparison.json"])["variants"]["other"]["settings"]
    assert settings == {"model_init_kwargs": {"pad_token_id": 0}}


@pytest.mark.parametrize("name", COMMANDS)
def test_another_token_repeats_no_run_and_a_kill_leaves_a_whole_result(recipe, out, tmp_path, name):
    old = contents(out)
    with kills(out, tmp_path / "killed") as copies:
        COMMANDS[name](recipe, output_dir=str(out), hub_token="hf_other")
    assert contents(out / "trials") == contents(recipe.with_name("out") / "trials")
    assert {contents(copy)[name] for copy in copies} == {old[name], contents(out)[name]}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_of_the_users_is_refused_before_training(recipe, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=f"{name} exists"):
        COMMANDS[name](recipe, output_dir=str(tmp_path))
    assert contents(tmp_path, hidden=True) == {name: b'{"mine": 1}'}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_later_result_is_refused(recipe, out, name):
    assert json.loads((out / name).read_text())["format_version"] == 2
    edit(out / name, **LATER)
    with pytest.raises(UserError, match=f"{name} {UPGRADE}"):
        hf_mtl.report(out)
    with pytest.raises(UserError, match=f"{name} {UPGRADE}"):
        COMMANDS[name](recipe, output_dir=str(out))
    with pytest.raises(UserError, match=f"{name} {UPGRADE}"):
        hf_mtl.group(losses=out / name, budget=1, output_dir=str(out / "again"))


def test_a_damaged_trial_is_repeated_and_a_later_one_refused(recipe, out, caplog):
    expected = json.loads((out / "grouping.json").read_text())["networks"]
    for path in out.glob("trials/*/trial.json"):
        cut(path)
    assert COMMANDS["grouping.json"](recipe, output_dir=str(out))["networks"] == expected
    assert "trial.json: it is damaged" in caplog.text
    for path in out.glob("trials/*/trial.json"):
        path.write_text(json.dumps(LATER))
    with pytest.raises(UserError, match=f"trial.json {UPGRADE}"):
        COMMANDS["grouping.json"](recipe, output_dir=str(out))
