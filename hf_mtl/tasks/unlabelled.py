"""Inputs without labels, which a noise method may label itself."""

lazy from datasets import Dataset

from ..data.row_numbers import with_columns
from .base import Task
from .columns import input_columns, with_input_columns

_KINDS = ("classification", "token_classification", "multi_label", "regression")


def unlabelled_inputs(task: Task, dataset: Dataset) -> Dataset:
    """Only the input columns, under the resolved task's names for them. Any labels are left behind."""
    if task.spec.name not in _KINDS:
        raise task.error(f"unlabelled rows are for {', '.join(_KINDS)}, not {task.spec.name}. Leave them out.")
    if not len(dataset):
        raise task.error("the unlabelled data has no rows. Add some, or leave it out.")
    found = input_columns(with_input_columns(task, dataset.column_names) or task, dataset.column_names)
    names = dict(zip(found, filter(None, (task.text, task.text_pair)), strict=True))
    others = [name for name in dataset.column_names if name not in (*names, *["attention_mask", "token_type_ids"])]
    if not others and all(old == new for old, new in names.items()):
        return dataset
    return with_columns(dataset, {}, others, renamed=names)
