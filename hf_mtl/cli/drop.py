"""Copy a run without some of its tasks. The others answer as before."""

import argparse
from pathlib import Path

from ..errors import UserError
from .arguments import add_run_argument, add_tasks_argument, loading_options
from .console import library_messages
lazy from ..data.writing import check_folder
lazy from ..modeling.model import MultiTaskModel
lazy from ..storage.atomic_folder import LOCK, locked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    add_tasks_argument(parser, "the tasks to drop", required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    check_folder(args.output)
    with library_messages():
        model = MultiTaskModel.from_pretrained(args.run, **loading_options(args))
        for name in dict.fromkeys(args.task):
            model.drop_task(name)
        with locked(args.output):
            if any(path.name != LOCK for path in args.output.iterdir()):
                raise UserError(f"{args.output} already exists. Name a new folder.")
            model.save_pretrained(args.output)
    print(f"Saved {', '.join(task.name for task in model.tasks)} to {args.output}")
