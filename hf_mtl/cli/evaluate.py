"""Score a saved run on a labelled file, as JSON on standard output. Classes and mistakes go to standard error."""

import argparse
import json
import math
import sys

from ..errors import UserError
from .arguments import add_inference_arguments, loading_options, positive
from .console import library_messages
lazy from ..checks import check_data, enforce
lazy from ..data.reading import read_table
lazy from ..modeling.inference import pipeline
lazy from ..modeling.scoring import task_breakdown, task_scores
lazy from ..reporting.standings import Standing, breakdown_blocks
lazy from ..tasks import label_cells
lazy from ..tasks.constant import constant_scores
lazy from ..tasks.votes import tallied

_CELL_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser)
    parser.add_argument("--task", metavar="NAME", help="the task to score (needed if the run has several)")
    parser.add_argument("--top", type=positive, default=10, metavar="N", help="classes, confusions and mistakes shown")


def run(args: argparse.Namespace) -> None:
    table = read_table(args.file)
    with library_messages():
        pipe = pipeline(args.run, args.device, args.batch_size, **loading_options(args))
        tasks = [pipe.model.task(args.task)] if args.task else pipe.tasks
        if len(tasks) > 1:
            raise UserError(
                f"{args.run} has several tasks. Choose one with --task: {', '.join(t.name for t in tasks)}."
            )
        model, [task] = pipe.model, tasks
        table = tallied(task, table)
        enforce(check_data(tasks, {}, test={task.name: table}))
        outputs = pipe.labelled_logits(table, task)
        scores = task_scores(model, task, table, *outputs, batch_size=args.batch_size)
        breakdown = task_breakdown(model, task, table, *outputs, args.top)
        answer = model.record.constants.get(task.name)
        constant = {} if answer is None else constant_scores(task, answer, label_cells(task, table))
    for block in breakdown_blocks(breakdown, args.top, _CELL_WIDTH) if breakdown else ():
        print(block, file=sys.stderr)
    metric, lower_is_better = model.record.headlines.get(task.name, ("", False))
    if metric in scores and metric in constant:
        standing = Standing(
            task.name, args.file.name, metric, scores[metric], {"constant": constant[metric]}, lower_is_better
        )
        beaten = f"{task.name}: {metric} {scores[metric]:.4f}, against {constant[metric]:.4f} for a constant answer."
        print(standing.shortfall or beaten, file=sys.stderr)
    finite = {metric: value if math.isfinite(value) else None for metric, value in scores.items()}  # JSON has no NaN
    prefixed = {f"eval_{task.name}_{metric}": value for metric, value in finite.items()}
    print(json.dumps(prefixed | finite | {f"constant_{name}": value for name, value in constant.items()}, indent=2))
