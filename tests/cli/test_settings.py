import argparse

from hf_mtl.cli.recipes import add_recipe_arguments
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
