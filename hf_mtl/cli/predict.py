"""Copy a file with each task's prediction and score added to every row."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from .console import library_messages
from .saved_run import add_inference_arguments

if TYPE_CHECKING:
    from datasets import Dataset

    from ..modeling.inference import Pipeline
    from ..tasks import Task

ROWS_PER_WRITE = 4096
_ADDED = ("prediction", "score")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, help="a .csv, .tsv or .jsonl file to write")
    parser.add_argument(
        "--task",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the tasks to answer (default: those whose input columns the file has)",
    )


def run(args: argparse.Namespace) -> None:
    from ..data.reading import read_table
    from ..data.writing import check_output, write_table

    check_output(args.output, [args.file])
    table = read_table(args.file, keep_blank_rows=True)
    with library_messages():
        from ..modeling.inference import pipeline

        pipe = pipeline(args.run, device=args.device, batch_size=args.batch_size)
        tasks = [pipe.model.task(name) for name in dict.fromkeys(args.task)] if args.task else pipe.tasks
        names = _answerable(tasks, table, all_required=bool(args.task))
        for column in (f"{name}_{added}" for name in names for added in _ADDED):
            if column in table.column_names:
                raise UserError(
                    f"{args.file} already has a column {column!r}. Rename it, or choose other tasks with --task."
                )
        write_table(args.output, _answered(pipe, table, names), inputs=[args.file])
    print(f"Wrote {table.num_rows:,} rows to {args.output}, with predictions for {', '.join(names)}")


def _answerable(tasks: "list[Task]", table: "Dataset", all_required: bool) -> list[str]:
    """The names of the tasks whose input columns the table has."""
    from ..tasks import input_columns

    names, problems = [], []
    for task in tasks:
        try:
            input_columns(task, table.column_names)
            names.append(task.name)
        except UserError as error:
            problems.append(str(error))
    if problems and (all_required or not names):
        raise UserError(f"{table.info.description}: {' '.join(problems)}")
    return names


def _answered(pipe: "Pipeline", table: "Dataset", names: list[str]) -> Iterator[dict[str, list[Any]]]:
    for batch in table.with_format(None).iter(ROWS_PER_WRITE):
        answers = pipe.predict(batch, names)
        yield batch | {
            f"{name}_{added}": values for name in names for added, values in zip(_ADDED, answers[name], strict=True)
        }
