"""Write one stock transformers checkpoint per task."""

import argparse
from pathlib import Path

from .arguments import add_run_argument, add_tasks_argument, loading_options
from .console import library_messages
lazy from ..modeling.model import MultiTaskModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="each task goes to DIR/<task>/")
    add_tasks_argument(parser, "the tasks to export (default: all)")


def run(args: argparse.Namespace) -> None:
    with library_messages():
        model = MultiTaskModel.from_pretrained(args.run, **loading_options(args))
        folders = model.export(args.output, tasks=args.task)
    for name, folder in folders.items():
        print(f"Exported {name} to {folder}")
