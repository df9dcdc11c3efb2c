"""Tasks and their kinds: columns, labels, heads, losses, decoding and metrics."""

from .base import BLANK, BadCell, TaskKind
from .cells import words
from .columns import input_columns, label_cells, label_column
from .kinds import KINDS
from .resolve import describe, infer_task, resolve_labels, resolve_task
from .scoring import headline, load_metrics, score
from .task import Task, check_names, task_name

__all__ = [
    "BLANK",
    "KINDS",
    "BadCell",
    "Task",
    "TaskKind",
    "check_names",
    "describe",
    "headline",
    "infer_task",
    "input_columns",
    "label_cells",
    "label_column",
    "load_metrics",
    "resolve_labels",
    "resolve_task",
    "score",
    "task_name",
    "words",
]
