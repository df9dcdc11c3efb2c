"""Copy a file with each task's prediction and score added to every row."""

import argparse
import json
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import UserError
from .console import library_messages
from .saved_run import add_inference_arguments
lazy from ..data.reading import Batch, read_batches
lazy from ..data.writing import check_output, write_table
lazy from ..modeling.inference import Pipeline, pipeline
lazy from ..tasks import Task, input_columns, words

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
    check_output(args.output, [args.file])
    batches = read_batches(args.file, ROWS_PER_WRITE)
    first = next(batches)
    with library_messages():
        pipe = pipeline(args.run, args.device, args.batch_size, revision=args.revision, token=args.token)
        tasks = [pipe.model.task(name) for name in dict.fromkeys(args.task)] if args.task else pipe.tasks
        inputs = _inputs(tasks, list(first), args.file, all_required=bool(args.task))
        for column in (f"{name}_{added}" for name in inputs for added in _ADDED):
            if column in first:
                raise UserError(
                    f"{args.file} already has a column {column!r}. Rename it, or choose other tasks with --task."
                )
        answered = (_answered(pipe, batch, inputs) for batch in chain([first], batches))
        rows = write_table(args.output, answered, inputs=[args.file])
    print(f"Wrote {rows:,} rows to {args.output}, with predictions for {', '.join(inputs)}")


def _inputs(tasks: list[Task], columns: list[str], file: Path, all_required: bool) -> dict[str, list[str]]:
    """The input columns of each task that the file has them for."""
    inputs, problems = {}, []
    for task in tasks:
        try:
            inputs[task.name] = input_columns(task, columns)
        except UserError as error:
            problems.append(str(error))
    if problems and (all_required or not inputs):
        raise UserError(f"{file}: {' '.join(problems)}")
    return inputs


def _answered(pipe: Pipeline, batch: Batch, inputs: dict[str, list[str]]) -> Batch:
    needed = {column for columns in inputs.values() for column in columns}
    table = batch if "input_ids" in needed else {column: _of_one_type(batch[column]) for column in sorted(needed)}
    answers = pipe.predict(table, list(inputs))
    return batch | {
        f"{name}_{added}": values for name in inputs for added, values in zip(_ADDED, answers[name], strict=True)
    }


def _of_one_type(cells: list[Any]) -> list[Any]:
    """JSON lets a number stand among texts, and a text among lists of words."""
    if any(isinstance(item, dict) for cell in cells if isinstance(cell, list) for item in cell):  # chats
        return [json.dumps(cell) if isinstance(cell, list) else cell for cell in cells]
    if any(isinstance(cell, list) for cell in cells):
        return list(map(words, cells))
    return [None if cell is None else str(cell) for cell in cells]
