import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from hf_mtl import MultiTaskConfig, Task
from hf_mtl.errors import UserError
from hf_mtl.recipe import DEFAULT_MODEL, QUICKSTART, SPLITS, Recipe
from hf_mtl.recipe.keys import setting_keys, task_keys

TASKS = "tasks:\n  - {name: topic, train: a.csv}\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\ngood,pos\nbad,neg\n")

    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "r.yaml").write_text(text, encoding=encoding)
        return Recipe.load(tmp_path / "r.yaml")

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_are_relative_to_the_recipe_and_yaml_words_stay_words(load, tmp_path, encoding):
    recipe = load(TASKS + "tuning_free_l2: off\nlearning_rate: 5e-5\neval_strategy: no\n", encoding)
    assert recipe.sources["train"] == {"topic": tmp_path / "a.csv"}
    assert recipe.model_name_or_path == DEFAULT_MODEL
    assert recipe.settings == {
        "output_dir": "runs/r",
        "tuning_free_l2": "off",
        "learning_rate": 5e-5,
        "eval_strategy": "no",
    }


def test_settings_get_their_types_and_overrides_win(load):
    recipe = load(TASKS + "do_eval: no\nrun_name: 2024\nmax_steps: 5\nlearning_rate: 5e-5\n")
    config = recipe.override(max_steps="7", resume_from_checkpoint=True, report_to="none").build_config()
    assert (config.do_eval, config.run_name, config.max_steps) == (False, "2024", 7)
    assert (config.learning_rate, config.resume_from_checkpoint) == (5e-5, True)


ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))
UNREADABLE = {
    "empty": ("", "is not a recipe"),
    "no tasks": ("task: []", "needs `tasks:`"),
    "no data": ("tasks: [{name: a}]", "task 1 has no `train`"),
    "missing file": ("tasks: [{name: a, train: a.csv, test: b.csv}]", "`test` of task 'a'.*b.csv.*does not exist"),
    "several files": ("tasks: [{name: a, train: [a.csv]}]", "must be one path"),
    "same name": (TASKS + "  - {name: topic, train: a.csv}", "two tasks are named 'topic'"),
    "duplicate key": (TASKS + "seed: 1\nseed: 2", 'line 4: found duplicate key "seed"'),
    "syntax": (TASKS + "\tseed: 1", "line 3"),
    "python tag": (TASKS + "seed: !!python/name:int", "line 3"),
    "bad date": (TASKS + "run_name: 2024-13-45", "not valid YAML"),
    "many tasks": ("tasks: [&a {name: a}" + ", *a" * 1000 + "]", "at most 1,000 tasks"),
    "several": (
        "sed: 1\ntasks: [{name: a, trian: a.csv}, {name: b, train: b.csv}]",
        "(?s)3 problems.*seed.*train.*b.csv",
    ),
    "large": (TASKS + "#" * 1_000_000, "larger than"),
    "aliases": (TASKS + ALIASES, "nested aliases"),
    "cycle": (TASKS + "a: &a [*a]", "levels deep"),
    "deep": (TASKS + "a: " + "[" * 30 + "]" * 30, "levels deep"),
    "deeper than the stack": (TASKS + "a:\n" + "- " * 3000, "levels deep"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_mistakes_in_the_file(load, case):
    text, cause = UNREADABLE[case]
    with pytest.raises(UserError, match=cause) as error:
        load(text)
    assert "r.yaml" in str(error.value)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("learning_rat: 1", "r.yaml: 'learning_rat'. Did you mean 'learning_rate'"),
        ("learning_rate: 0,5", "`learning_rate`.*valid number"),
        ("max_steps: true", "`max_steps`.*not a switch"),
        ("max_steps:", "`max_steps`.*valid integer"),
        ("validation_share: 10", "fraction from 0"),
        ("bf16: perhaps", "`bf16`.*boolean"),
        ("lr_scheduler_type: wavy", "wavy"),
    ],
)
def test_mistakes_in_settings(load, setting, cause):
    with pytest.raises(UserError, match=cause):
        load(TASKS + setting).build_config()


def test_an_unknown_task_key_gets_a_suggestion(load):
    with pytest.raises(UserError, match=r"task 'a'.*Did you mean 'validation'"):
        load("tasks: [{name: a, train: a.csv, validaton: a.csv}]")


def test_the_keys_read_from_source_are_the_real_fields():
    def fields(cls):
        return {field.name for field in dataclasses.fields(cls) if field.init}

    assert set(setting_keys()) == fields(MultiTaskConfig) | {"model_name_or_path", "validation_share", "peft_config"}
    assert set(task_keys()) == fields(Task) | set(SPLITS)


def test_tasks_that_name_one_file_share_its_dataset(load, tmp_path):
    data = load(TASKS + f"  - {{name: mood, train: ../{tmp_path.name}/a.csv}}").read_data()
    assert data["train"]["topic"] is data["train"]["mood"]
    assert data["test"] == {}


def test_reading_a_recipe_and_its_data_does_not_import_torch():
    code = "import sys, hf_mtl.recipe as r; r.Recipe.load('quickstart').read_data(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_bare_files_are_named_after_the_file_or_else_the_folder(tmp_path):
    paths = [tmp_path / name for name in ("sst2/train.jsonl.gz", "trec/train.jsonl.gz", "avis clés.v2.csv")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    recipe = Recipe.from_files(paths, test=paths[::-1], label="gold")
    assert recipe.tasks == [{"name": name, "label": "gold"} for name in ("sst2", "trec", "avis_clés.v2")]
    assert recipe.sources["test"]["sst2"] == paths[2]
    with pytest.raises(UserError, match="3 training files and 1 trusted"):
        Recipe.from_files(paths, trusted=paths[:1])
    with pytest.raises(UserError, match="not distinct"):
        Recipe.from_files([paths[0], paths[0]])


def test_the_quick_start_is_small_and_the_same_by_either_name():
    shipped, linked = Recipe.load("quickstart"), Recipe.load(Path(__file__).parents[2] / "recipes" / "quickstart.yaml")
    assert (linked.tasks, linked.settings) == (shipped.tasks, shipped.settings)
    assert sum(path.stat().st_size for path in QUICKSTART.parent.rglob("*.*")) < 400_000
    credits = (QUICKSTART.parent / "CREDITS.md").read_text(encoding="utf-8")
    data = linked.read_data()
    for task in data["train"]:
        assert " / ".join(f"{len(data[split][task]):,}" for split in ("train", "validation", "test")) in credits


def test_the_model_may_lie_under_the_home_folder(load):
    assert Path(load(TASKS + "model_name_or_path: ~/bert\n").model_name_or_path) == Path.home() / "bert"
