"""Fill in what a task leaves out, from its training data."""

from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa
lazy from datasets import Dataset

from ..base import KINDS, Task
from ..cells import as_list, number
from ..classes import TOKEN_IDS
from ..columns import column_key, require_column
from ..scan import SAMPLE_ROWS, LabelColumn
from ..soft_labels import are_probabilities, as_mapping
from .columns import WORD_COLUMNS, holds_text, infer_judged_pair, infer_label, infer_pair, infer_text
from .kind import infer_kind
from .layout import infer_layout
from .stray_rows import refuse_stray_rows
from .voted import check_kind, has_vote_columns, one_vote_a_row, with_votes


def resolve_task(task: Task, dataset: Dataset) -> Task:
    """A copy of the task with its kind, columns, labels and class weights settled. Raises `UserError`."""
    return resolve_labels(infer_task(task, dataset), dataset)


def resolve_labels(task: Task, dataset: Dataset) -> Task:
    """The second half of `resolve_task`, for a task that `infer_task` returned."""
    if task.prompt_format and task.spec.name != "causal_lm":
        raise task.error("`prompt_format` is for causal_lm. Set `kind`, or leave it out.")
    if has_vote_columns(task, dataset):
        return with_votes(resolve_labels(*one_vote_a_row(task, dataset, with_inputs=False)), task, dataset)
    column = LabelColumn(dataset, str(task.label))
    if column.is_whole:
        refuse_stray_rows(task, dataset)
    return task.spec.resolve(task, column)


def infer_task(task: Task, dataset: Dataset) -> Task:
    """The first half of `resolve_task`: a copy of the task with its kind and columns settled."""
    if len(dataset) == 0:
        raise task.error("the training data has no rows. Add some, or remove the task.")
    if task.kind:
        check_kind(task)
    if has_vote_columns(task, dataset):
        task = with_votes(_infer_columns(*one_vote_a_row(task, dataset, with_inputs=True)), task, dataset)
    else:
        task = _infer_columns(task, dataset)
    check_kind(task)
    return task


def _infer_columns(task: Task, dataset: Dataset) -> Task:
    given = [key for key in ("text", "text_pair", "question", "label", "annotator", "row_weight") if getattr(task, key)]
    task = replace(task, **{key: require_column(task, key, dataset.column_names) for key in given})  # type: ignore[arg-type]
    if (laid_out := infer_layout(task, dataset)) is not None:
        _refuse_nested_texts(laid_out, dataset)
        return laid_out
    if task.question or task.prefix:
        raise task.error("`question` is for multiple_choice, and `prefix` for seq2seq. Set `kind`, or leave it out.")

    # The text is chosen for the label's sake first, and again once the kind is known.
    per_word = task.spec.per_word if task.kind else column_key(task.text or "") in WORD_COLUMNS
    if not task.label:
        inputs = replace(task, text=task.text or infer_text(task, dataset, per_word))
        inputs.text_pair = task.text_pair or infer_pair(inputs, dataset)
        task.label = infer_label(inputs, dataset, per_word)
    column = LabelColumn(dataset, task.label)
    if not column.sample:
        raise task.error(f"no training row has a label in column {column.name!r}. Fill it in, or set `label`.")
    if task.kind is None or task.spec.name in KINDS:
        _refuse_nested_labels(task, column, is_named=bool(task.kind) and "label" in given)
    if task.kind is None:
        task.kind = infer_kind(task, dataset, column, task.text or infer_text(task, dataset, per_word=True))
    task.text = task.text or infer_text(task, dataset, task.spec.per_word)
    if task.text_pair is None and not task.spec.per_word:
        task.text_pair = infer_pair(task, dataset)
        if task.text_pair is None and "text" not in given:
            task.text, task.text_pair = infer_judged_pair(task, dataset)
    _check_inputs(task, dataset)
    return task


def _refuse_nested_labels(task: Task, column: LabelColumn, *, is_named: bool) -> None:
    """Soft labels pass. Mappings to whole numbers may also be votes, so they need the column and the kind named."""
    soft: dict[int, list[dict[Any, Any]]] = {}
    for row, cell in column.labelled() if isinstance(column.type, pa.JsonType) else column.sample.items():
        items = [cell] if (listed := as_list(cell)) is None else listed
        mappings = [mapping for mapping in map(as_mapping, items) if mapping is not None]
        if list in map(type, items) or any(None in map(number, mapping.values()) for mapping in mappings):
            raise task.error(
                f"{column.place(row)}: the label is a nested value. Set `label` to a column of names, numbers, flat "
                "lists or probabilities by class. If these are several sources' votes, name the column as `votes`."
            )
        if mappings and len(soft) < SAMPLE_ROWS:
            soft[row] = mappings
    if soft and not is_named and not are_probabilities(chain.from_iterable(soft.values())):
        raise task.error(
            f"{column.place(min(soft))}: the label is a nested value. If it maps sources to their votes, name the "
            "column as `votes`. If it maps classes to counts or probabilities, set `label` and `kind`."
        )


def _refuse_nested_texts(task: Task, dataset: Dataset) -> None:
    """Objects that are not a chat's messages would be learned as they are printed."""
    names = [task.text, task.text_pair, task.question, task.spec.language_model and task.label]
    for name in dict.fromkeys(filter(None, names)) if task.spec.name in KINDS else ():
        column = LabelColumn(dataset, str(name))
        for row, cell in column.sample.items():
            objects = [item for item in (cell if isinstance(cell, list) else [cell]) if isinstance(item, dict)]
            is_chat = task.spec.name == "causal_lm" and isinstance(cell, list) and any("role" in o for o in objects)
            if objects and not is_chat:
                raise task.error(
                    f"{column.place(row)}: the cell holds objects. Give the text itself or, for causal_lm, "
                    "a list of messages that each have a `role` and `content`."
                )


def _check_inputs(task: Task, dataset: Dataset) -> None:
    for key in ("text", "text_pair"):
        name = getattr(task, key)
        if name == task.label:
            raise task.error(f"`{key}` and `label` are both the column {name!r}. Change one of them.")
        if name and name != TOKEN_IDS and not holds_text(dataset, name):
            raise task.error(f"column {name!r} does not hold text. Set `{key}` to one that does.")


def describe(task: Task) -> str:
    """One line for the log about a resolved task."""
    inputs = " + ".join(filter(None, (task.text, task.question, task.text_pair)))
    line = f"{task.name}: {task.spec.name}, {task.role}, {inputs} -> {task.label}"
    if task.has_votes:
        line += f" by each {task.annotator}" if task.annotator else " by votes"
    if labels := task.output_names:
        shown = labels[:6] + ["..."] * (len(labels) > 6)
        line += f", {len(labels)} labels ({', '.join(shown)})"
    return " ".join(line.split())
