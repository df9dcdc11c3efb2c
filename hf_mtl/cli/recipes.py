"""The arguments of the commands that take a recipe, or data files in its place."""

import argparse
from collections.abc import Iterable
from typing import Any

from ..errors import UserError
from ..recipe.keys import task_only_keys
from .settings import flag_value, given_settings
lazy from ..recipe import Recipe

_FILE_FLAGS = {
    "validation": "data to score during and after training",
    "test": "data to score once, at the end",
    "trusted": "a few checked rows of a task whose labels are noisy; of several files for one task, a later one wins",
    "unlabeled": "inputs without labels",
}
READING_FIELDS = {
    "text": "the column of texts or words",
    "text_pair": "the column of second texts",
    "label": "the column of labels",
    "votes": "a column that maps sources to labels or lists labels, or a column for each source: '[ann, bob]'",
    "annotator": "with one row for each answer, the column that says who gave it",
    "row_weight": "a column that scales each training row's loss",
    "kind": "classification, multi_label, regression, token_classification, multiple_choice, question_answering, "
    "masked_lm, causal_lm or seq2seq",
    "question": "for multiple_choice, the column that is appended to the text",
    "prefix": "for seq2seq, what to put before each source, such as 'translate English to German: '",
    "prompt_format": "for causal_lm, `chat` to put prompts through the chat template, or `plain`",
}
_MEANINGS = READING_FIELDS | {
    "name": "the task's name, for one file (default: the file's)",
    "role": "primary or auxiliary",
    "weight": "what the task's loss is multiplied by",
    "metric": "a metric's name, or a list or mapping in YAML; the first is the headline",
    "labels": "the classes in order, such as '[neg, pos]'",
    "class_weights": "balanced, or a list or mapping in YAML",
    "batch_size": "rows in the task's batch, in place of per_device_train_batch_size",
    "label_format": "names, indices, multi_hot or probabilities",
    "clean_validation": "the validation labels are right, although the training labels are noisy",
    "covariance_alignment": "learn a map of the token embeddings for each task",
}
_SWITCHES = ("clean_validation", "covariance_alignment")
_VERBATIM = (*READING_FIELDS, "name")  # a column may be called `true`, and a prefix may begin with a bracket


def add_recipe_arguments(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument(
        "inputs",
        nargs="+" if required else "*",
        metavar="INPUT",
        help="a YAML recipe, `quickstart`, or data files, each of which is a task",
    )
    parser.add_argument(
        *_spellings("data_dir"),
        metavar="DIR",
        help="with a recipe: read DIR/<task>/train.csv and the like in place of its data",
    )
    files = parser.add_argument_group("with data files: other splits, one file per training file, in order")
    for name, meaning in _FILE_FLAGS.items():
        files.add_argument(f"--{name}", nargs="+", action="extend", metavar="FILE", help=meaning)
    add_task_arguments(parser, "with data files: how to read them (inferred if left out)", task_only_keys())
    parser.add_argument_group(
        "settings",
        "--model_name_or_path, --validation_share and every field of MultiTaskConfig and TrainingArguments "
        "override the recipe. "
        "For example: --output_dir out --learning_rate 5e-5 --max_steps 500 --sampler exp3 "
        "--gradient_method '{name: metabalance, relax: 0.7}' --resume_from_checkpoint true --overwrite_output_dir",
    )


def add_task_arguments(parser: argparse.ArgumentParser, title: str, names: Iterable[str]) -> None:
    columns = parser.add_argument_group(title)
    for name in names:
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if name in _SWITCHES else {}
        switch |= {"action": "append"} if name == "votes" else {}
        columns.add_argument(*_spellings(name), metavar="VALUE", help=_MEANINGS.get(name), **switch)


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def given_task_fields(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    texts = {name: text for name in names if (text := getattr(args, name)) is not None}
    fields = {name: text if name in _VERBATIM else flag_value(name, text) for name, text in texts.items()}
    return fields | ({"votes": _vote_columns(fields["votes"])} if "votes" in fields else {})


def _vote_columns(given: list[str]) -> str | list[str]:
    """Names in a list are split by hand, since YAML would turn `no` or `01` into something else."""
    if len(given) == 1 and not given[0].startswith("["):
        return given[0]
    lists = (text.strip("[] ").split(",") if text.startswith("[") else [text] for text in given)
    return [name.strip().strip("'\"") for names in lists for name in names]


def given_recipe(args: argparse.Namespace) -> Recipe:
    return _recipe(args).override(**given_settings(args))


def _recipe(args: argparse.Namespace) -> Recipe:
    options = {name: getattr(args, name) for name in _FILE_FLAGS if getattr(args, name)}
    options |= given_task_fields(args, task_only_keys())
    if not any(name == "quickstart" or name.lower().endswith((".yaml", ".yml")) for name in args.inputs):
        if args.data_dir:
            raise UserError("--data_dir replaces a recipe's data. With data files, leave it out.")
        return Recipe.from_files(args.inputs, **options)
    if len(args.inputs) > 1:
        raise UserError("Give either one recipe or data files. To add data to a recipe, list it under `tasks:`.")
    if options:
        name = next(iter(options))
        raise UserError(f"--{name} goes with data files. With a recipe, set `{name}:` on the task it belongs to.")
    return Recipe.load(args.inputs[0], args.data_dir)
