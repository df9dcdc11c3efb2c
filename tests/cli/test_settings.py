import argparse
import dataclasses

import pytest

from hf_mtl import MultiTaskConfig, Task, UserError
from hf_mtl.cli.recipes import add_recipe_arguments, given_recipe
from hf_mtl.cli.settings import accept_settings, given_settings


def test_flags_become_settings_wherever_they_stand():
    argv = ["--max_steps", "-1", "a.csv", "--bf16", "--run-name=007", "--label", "y", "--use_cpu", "False"]
    argv += ["--sampler", "{name: exp3, eta: 1e-2}", "--report_to", '["none"]']
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("file")
    parser.add_argument("--label")
    accept_settings(parser, argv)
    args = parser.parse_args(argv)
    assert (args.file, args.label) == ("a.csv", "y")
    assert given_settings(args) == {
        "max_steps": "-1",
        "bf16": True,
        "run_name": "007",
        "use_cpu": False,
        "sampler": {"name": "exp3", "eta": 0.01},
        "report_to": ["none"],
    }


def test_column_flags_take_hyphens_as_settings_do():
    argv = ["a.csv", "--text-pair", "b", "--data-dir", "c"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_recipe_arguments(parser)
    accept_settings(parser, argv)
    args = parser.parse_args(argv)
    assert (args.text_pair, args.data_dir, given_settings(args)) == ("b", "c", {})


def parsed_recipe(*argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_recipe_arguments(parser)
    accept_settings(parser, argv)
    return given_recipe(parser.parse_args(argv))


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Task)])
def test_every_task_field_has_a_flag(name):
    recipe = parsed_recipe(__file__, f"--{name}", "x")
    is_run_wide = name in {field.name for field in dataclasses.fields(MultiTaskConfig)}
    assert (recipe.settings if is_run_wide else recipe.tasks[0])[name] == "x"


def test_task_flags_take_their_fields_types():
    flags = ["--name", "a", "--labels", "[x, y]", "--weight", "0.5", "--batch-size", "4", "--prefix", "[de] "]
    recipe = parsed_recipe(__file__, *flags, "--clean_validation")
    expected = Task("a", labels=["x", "y"], weight=0.5, batch_size=4, prefix="[de] ", clean_validation=True)
    assert Task(**recipe.tasks[0]) == expected and list(recipe.sources["train"]) == ["a"]
    with pytest.raises(UserError, match="several files"):
        parsed_recipe(__file__, argparse.__file__, "--name", "a")
