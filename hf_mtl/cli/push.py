"""Upload a run or an export to the Hugging Face Hub: its model files and card, and nothing else."""

import argparse

from ..errors import UserError
from .arguments import add_run_argument, add_tasks_argument, loading_options
from .console import library_messages
lazy from .. import hub
lazy from ..modeling.model import MultiTaskModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("repo", metavar="REPO", help="the repository to write, such as me/my-model")
    parser.add_argument(
        "--private", action="store_true", default=None, help="make a new repository private, and refuse a public one"
    )
    parser.add_argument("--branch", help="the branch to write (default: main)")
    parser.add_argument("--commit_message", metavar="TEXT")
    parser.add_argument("--exports", action="store_true", help="upload each task as a stock model, to REPO-<task>")
    add_tasks_argument(parser, "with --exports: only these tasks")


def run(args: argparse.Namespace) -> None:
    if args.task and not args.exports:
        raise UserError("--task goes with --exports. Without it, the whole model is uploaded.")
    hub.check_target(args.repo, args.token)
    options = {
        "token": args.token,
        "private": args.private,
        "revision": args.branch,
        "commit_message": args.commit_message,
    }
    with library_messages():
        if args.exports:
            model = MultiTaskModel.from_pretrained(args.run, **loading_options(args))
            commits = list(model.push_exports(args.repo, args.task, **options).values())
        else:
            folder = hub.local_folder(args.run, **loading_options(args))
            commits = [hub.upload(folder, args.repo, **options)]
    for commit in commits:
        print(f"Uploaded: {commit.commit_url}")
