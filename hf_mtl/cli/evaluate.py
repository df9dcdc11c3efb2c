"""Score a saved run on a labelled file, as JSON on standard output."""

import argparse
import json
import math

from ..errors import UserError
from .arguments import add_inference_arguments, loading_options
from .console import library_messages
lazy from ..checks import check_data, enforce
lazy from ..data.reading import read_table
lazy from ..modeling.inference import pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser)
    parser.add_argument("--task", metavar="NAME", help="the task to score (needed if the run has several)")


def run(args: argparse.Namespace) -> None:
    table = read_table(args.file)
    with library_messages():
        pipe = pipeline(args.run, args.device, args.batch_size, **loading_options(args))
        tasks = [pipe.model.task(args.task)] if args.task else pipe.tasks
        if len(tasks) > 1:
            raise UserError(
                f"{args.run} has several tasks. Choose one with --task: {', '.join(t.name for t in tasks)}."
            )
        enforce(check_data(tasks, {}, test={tasks[0].name: table}))
        scores = pipe.evaluate(table, tasks[0].name)
    finite = {metric: value if math.isfinite(value) else None for metric, value in scores.items()}  # JSON has no NaN
    print(json.dumps({f"eval_{tasks[0].name}_{metric}": value for metric, value in finite.items()} | finite, indent=2))
