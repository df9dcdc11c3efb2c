"""Rank a file's rows by how likely their label is wrong."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import UserError
from .arguments import add_output_arguments, positive
from .console import library_messages
from .recipes import READING_FIELDS, add_task_arguments, given_task_fields
from .settings import given_settings
lazy from ..analysis.audit import Audit, audit, summary_path
lazy from ..data.writing import check_output
lazy from ..recipe import Recipe
lazy from ..tasks import Task

_SHOWN_CONFUSIONS = 5
_TASK_FIELDS = (*READING_FIELDS, "labels", "label_format")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--review", type=positive, metavar="N", help="write only the N rows most worth checking")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the labelled data")
    parser.add_argument(
        "--trusted",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="rows whose labels you have checked; give it again for more files, of which a later one wins",
    )
    add_output_arguments(parser)
    add_task_arguments(parser, "how to read the file (inferred if left out)", _TASK_FIELDS)
    parser.add_argument_group(
        "settings",
        "--model_name_or_path and the fields of TrainingArguments, as you would give them to `train`. "
        "The audit trains for half of that schedule.",
    )


def input_files(args: argparse.Namespace) -> list[Path]:
    return [args.file, *args.trusted]


def audit_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """For `audit` and `clean`, all but the data."""
    recipe = Recipe.from_files([args.file], trusted=args.trusted, **given_task_fields(args, _TASK_FIELDS))
    recipe = recipe.override(**given_settings(args) | {"output_dir": str(args.output.parent)})
    if recipe.peft_config is not None:
        raise UserError("The audit trains the whole model, and no adapter. Leave --peft_config out.")
    task, config = Task(**recipe.tasks[0]), recipe.build_config()
    return {"model": recipe.model_name_or_path, "trusted": args.trusted or None, "task": task, "args": config}


def run(args: argparse.Namespace) -> None:
    check_output(args.output, input_files(args), overwrite=args.overwrite, beside=[summary_path(args.output)])
    with library_messages():
        given = audit_arguments(args)
        found = audit(args.file, **given)
    if given["args"].process_index != 0:
        return
    written = found.save(args.output, inputs=input_files(args), overwrite=args.overwrite, review=args.review)
    print(describe(found))
    if args.review:
        print(f"Wrote the {written:,} rows most worth checking to {args.output}, and {summary_path(args.output)}.")
        print(f"Check {found.task.label!r} in each, and add the file with another --trusted.")
    else:
        print(f"Wrote {written:,} rows to {args.output}, worst first, and {summary_path(args.output)}.")
        print(f"Correct {found.task.label!r} in the top rows, delete the rest, and pass the file to --trusted.")


def describe(found: Audit) -> str:
    if found.noise_rate is None:
        return "Suspicion is a rank from 0 to 1. For this kind of task there is no noise rate, and no suggestion."
    lines = [f"Estimated noise rate: {found.noise_rate:.1%} of the {'tags' if found.task.spec.per_word else 'rows'}."]
    if found.noise_rate_interval:
        lines.append(
            "If the trusted rows are a random sample, its 95% interval is {:.1%} to {:.1%}.".format(
                *found.noise_rate_interval
            )
        )
    else:
        lines.append("Mistakes that are made consistently go uncounted. For an interval, check some rows at random.")
    if found.confusions:
        lines.append("Commonest confusions (given -> suggested):")
    for pair in found.confusions[:_SHOWN_CONFUSIONS]:
        lines.append(f"  {pair['count']:>7,}  {pair['given'] or '(absent)'} -> {pair['suggested'] or '(absent)'}")
    return "\n".join(lines)
