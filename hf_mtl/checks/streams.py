"""What a task may ask of a stream, and the checks of the rows that arrive during training."""

from dataclasses import replace

import numpy as np
from datasets import Dataset

from ..data.row_numbers import rows_in, source_name
from ..errors import UserError
from ..limits import CELL_TOO_LONG
from ..tasks import Task, input_columns, resolve_labels
from ..tasks.scan import LabelColumn
from .data import doubts_of_block
from .problems import Problem
from .scan import InputScan, LabelScan

NOT_STREAMED = "needs indexed rows, which a stream lacks."


def resolve_streamed_labels(task: Task, first_rows: Dataset) -> Task:
    """`resolve_labels`, for rows that may lack some of the classes."""
    if task.has_votes:
        raise task.error(f"`{'votes' if task.votes else 'annotator'}` {NOT_STREAMED} Load the data without streaming.")
    if task.class_weights == "balanced":
        raise task.error(f"`class_weights: balanced` {NOT_STREAMED} Give the weights.")
    if task.labels is None and task.spec.categorical:
        task = replace(task, labels=LabelColumn(first_rows, str(task.label)).class_names)
    try:
        return resolve_labels(task, first_rows)
    except UserError as error:
        if task.labels or not task.spec.categorical:
            raise
        raise UserError(
            f"{error} Only the stream's first {len(first_rows):,} rows were read: shuffle it, or list all `labels`."
        ) from None


def check_block(task: Task, block: Dataset) -> dict[str, Problem]:
    """Returns what is only doubtful, by sort. Cells that cannot be read are found in tokenising."""
    where = source_name(block)
    inputs = InputScan(block, input_columns(task, block.column_names))
    if rows := inputs.oversized:
        raise task.error(f"{where}, {rows_in(block, rows)}: {CELL_TOO_LONG}")
    labels = LabelScan(task, block)
    if unknown := [label for label in labels.rows if label >= labels.index.classes]:
        name, place = labels.index.names[unknown[0]], rows_in(block, np.unique(labels.rows[unknown[0]]))
        raise task.error(
            f"{where}, {place}: the label {name!r:.80} is not among those that training began with. Correct it and "
            "resume, or list all classes in `labels` and start a new run."
        )
    return doubts_of_block(task, block, inputs, labels)
