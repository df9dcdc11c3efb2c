"""Tasks and their kinds: columns, labels, heads, losses, decoding and metrics."""

from .base import BLANK, BadCell, Task, TaskKind, check_names, task_name
from .cells import words
from .columns import input_columns, label_cells, label_column
from .infer.resolve import describe, infer_task, resolve_labels, resolve_task
from .kinds import KINDS
from .scoring import load_metrics, main_score, score

__all__ = [
    "BLANK",
    "KINDS",
    "BadCell",
    "Task",
    "TaskKind",
    "check_names",
    "describe",
    "infer_task",
    "input_columns",
    "label_cells",
    "label_column",
    "load_metrics",
    "main_score",
    "resolve_labels",
    "resolve_task",
    "score",
    "task_name",
    "words",
]
