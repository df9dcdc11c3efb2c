"""Copy a file with each task's prediction and score added to every row."""

import argparse
import json
from collections.abc import Iterable, Iterator
from itertools import chain

from ..errors import UserError
from .arguments import add_inference_arguments, add_output_arguments, add_tasks_argument, loading_options
from .console import library_messages
lazy from ..batching.omissions import Omissions
lazy from ..batching.tokenizing import NumberedRows
lazy from ..data.files import JSON_LINES, split_name
lazy from ..data.reading import Batch, read_batches
lazy from ..data.writing import check_output, write_table
lazy from ..modeling.inference import Pipeline, pipeline
lazy from ..tasks import Task
lazy from ..tasks.columns import input_names

ROWS_PER_WRITE = 4096
_ADDED = ("prediction", "score")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser)
    add_output_arguments(parser)
    add_tasks_argument(parser, "the tasks to answer (default: those whose input columns the file has)")


def run(args: argparse.Namespace) -> None:
    check_output(args.output, [args.file], overwrite=args.overwrite)
    batches = read_batches(args.file, ROWS_PER_WRITE)
    first, omissions = next(batches), Omissions()
    with library_messages():
        pipe = pipeline(args.run, args.device, args.batch_size, **loading_options(args))
        try:
            [tasks] = pipe.readers([list(first)], args.task)
        except UserError as error:
            raise UserError(f"{args.file}: {error}") from None
        for column in (f"{task.name}_{added}" for task in tasks for added in _ADDED):
            if column in first:
                raise UserError(
                    f"{args.file} already has a column {column!r}. Rename it, or choose other tasks with --task."
                )
        is_json = split_name(args.file)[1] in (".json", *JSON_LINES)
        answered = _answered(pipe, chain([first], batches), tasks, omissions, is_json=is_json)
        rows = write_table(args.output, answered, inputs=[args.file])
        omissions.report(rows)
    sources = ", ".join(f"{task.name} (from {input_names(task)})" for task in tasks)
    print(f"Wrote {rows:,} rows to {args.output}, with predictions for {sources}")


def _answered(
    pipe: Pipeline, batches: Iterable[Batch], tasks: list[Task], omissions: Omissions, *, is_json: bool
) -> Iterator[Batch]:
    start = 0
    for batch in batches:
        numbers = range(start, start := start + len(next(iter(batch.values()))))
        table = {name: list(map(_as_written, cells)) for name, cells in batch.items()} if is_json else batch
        answers = pipe.answer(NumberedRows(table, numbers), tasks, omissions)
        yield batch | {
            f"{name}_{added}": values for name in answers for added, values in zip(_ADDED, answers[name], strict=True)
        }


def _as_written(cell: object) -> object:
    """Chats and tools stay JSON text, as in training, so that they keep their nulls."""
    holds_mappings = isinstance(cell, list) and any(isinstance(item, dict) for item in cell)
    return json.dumps(cell, ensure_ascii=False) if holds_mappings else cell
