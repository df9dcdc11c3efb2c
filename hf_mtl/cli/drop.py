"""Copy a run without some of its tasks. The others answer as before."""

import argparse
from pathlib import Path

from ..errors import UserError
from .console import library_messages
from .saved_run import add_run_argument
lazy from ..modeling.model import MultiTaskModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--task", nargs="+", action="extend", required=True, metavar="NAME", help="the tasks to drop")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    if args.output.is_file() or (args.output.is_dir() and any(args.output.iterdir())):
        raise UserError(f"{args.output} already exists. Name a new folder.")
    with library_messages():
        model = MultiTaskModel.from_pretrained(args.run, revision=args.revision, token=args.token)
        for name in dict.fromkeys(args.task):
            model.drop_task(name)
        model.save_pretrained(args.output)
    print(f"Saved {', '.join(task.name for task in model.tasks)} to {args.output}")
