"""Rank a file's rows by how likely their label is wrong."""

import argparse
from pathlib import Path

from ..errors import UserError
from .arguments import add_output_arguments
from .console import library_messages
from .recipes import add_task_arguments, given_task_fields
from .settings import given_settings
lazy from ..analysis.audit import Audit, audit, summary_path
lazy from ..data.writing import check_output
lazy from ..recipe import Recipe
lazy from ..tasks import Task

_SHOWN_CONFUSIONS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the labelled data")
    parser.add_argument("--trusted", type=Path, metavar="FILE", help="rows whose labels you have checked")
    add_output_arguments(parser)
    add_task_arguments(parser, "how to read the file (inferred if left out)")
    parser.add_argument_group(
        "settings",
        "--model_name_or_path and the fields of TrainingArguments, as you would give them to `train`. "
        "The audit trains for half of that schedule.",
    )


def run(args: argparse.Namespace) -> None:
    inputs = [args.file, *filter(None, [args.trusted])]
    check_output(args.output, inputs, overwrite=args.overwrite, beside=[summary_path(args.output)])
    recipe = Recipe.from_files([args.file], trusted=inputs[1:], **given_task_fields(args))
    recipe = recipe.override(**given_settings(args) | {"output_dir": str(args.output.parent)})
    if recipe.peft_config is not None:
        raise UserError("The audit trains the whole model, and no adapter. Leave --peft_config out.")
    with library_messages():
        config = recipe.build_config()
        found = audit(
            args.file, recipe.model_name_or_path, trusted=args.trusted, task=Task(**recipe.tasks[0]), args=config
        )
    if config.process_index == 0:
        found.save(args.output, inputs=inputs, overwrite=args.overwrite)
        print(describe(found))
        print(f"Wrote {len(found.rows):,} rows to {args.output}, worst first, and {summary_path(args.output)}.")
        print(f"Correct {found.task.label!r} in the top rows, delete the rest, and pass the file to --trusted.")


def describe(found: Audit) -> str:
    if found.noise_rate is None:
        return "Suspicion is a rank from 0 to 1. For this kind of task there is no noise rate, and no suggestion."
    lines = [f"Estimated noise rate: {found.noise_rate:.1%} of the {'tags' if found.task.spec.per_word else 'rows'}."]
    if not found.trusted_rows:
        lines.append("Without trusted rows, mistakes that are made consistently go uncounted.")
    if found.confusions:
        lines.append("Commonest confusions (given -> suggested):")
    for pair in found.confusions[:_SHOWN_CONFUSIONS]:
        lines.append(f"  {pair['count']:>7,}  {pair['given'] or '(absent)'} -> {pair['suggested'] or '(absent)'}")
    return "\n".join(lines)
