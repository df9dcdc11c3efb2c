"""`pipeline`: a saved model's answers to texts."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from datasets import Dataset
from pandas import DataFrame

from ..batching.omissions import Omissions
from ..batching.table import TokenTable
from ..batching.tokenizing import (
    NumberedRows,
    Table,
    column_names,
    input_cells,
    input_key,
    row_count,
    take_rows,
    tokenize,
)
from ..errors import UserError
from ..tasks import Task, TaskKind, words
from ..tasks.cells import is_blank
from ..tasks.columns import input_names, with_input_columns
from ..tasks.kinds.sequence import Omission
from .generation import generate
from .model import MultiTaskModel
from .scoring import decode, require_labels, row_logits, task_scores
lazy from ..data.reading import as_dataset

logger = logging.getLogger("hf_mtl")

type Predictions = dict[str, tuple[list[Any], list[Any]]]


def by_input(tasks: Iterable[Task]) -> list[list[Task]]:
    """The tasks, grouped by the input that they can share."""
    groups: dict[Any, list[Task]] = {}
    for task in tasks:
        groups.setdefault(input_key(task), []).append(task)
    return list(groups.values())


class Pipeline:
    """Answers every task of a model, with one encoder pass for the tasks that read the same input."""

    def __init__(self, model: MultiTaskModel, batch_size: int | None = None) -> None:
        self.model = model
        self.batch_size = batch_size
        self._named_as_skipped: set[str] = set()

    @property
    def tasks(self) -> list[Task]:
        return self.model.tasks

    def __call__(self, texts: Any, tasks: Sequence[str] | None = None) -> Any:
        """For each input, `{task: {"label": …, "score": …}}`; tagging adds `"words"`.

        An input is a text, a `(text, text_pair)` tuple, a chat, or a mapping with `text` and `text_pair` or with the
        tasks' columns. One input gives one answer, not a list. A data frame or `Dataset` gives one for each row.
        """
        parts: list[tuple[Sequence[int], Table]]
        if isinstance(texts, Dataset | DataFrame):
            count, table = len(texts), _as_table(texts)
            parts = [(range(count), table)] if count else []
        elif texts is None or isinstance(texts, str | tuple | Mapping) or self._is_chat(texts):
            return self([texts], tasks)[0]
        else:
            rows = [self._as_row(item) for item in texts]
            count, parts = len(rows), _by_columns(rows)
        if not count:
            return []
        readers = self.readers([column_names(table) for _, table in parts], tasks)
        answered = {task.name: task.spec.tags_words for found in readers for task in found}
        answers: list[dict[str, Any]] = [
            {name: {"label": None, "score": None} | ({"words": []} if tags else {}) for name, tags in answered.items()}
            for _ in range(count)
        ]
        omissions = Omissions()
        for (numbers, table), found in zip(parts, readers, strict=True):
            predicted = self.answer(table, found, omissions)
            for task in found:
                for row, label, confidence in zip(numbers, *predicted[task.name], strict=True):
                    answers[row][task.name] |= {"label": label, "score": confidence}
                if task.spec.tags_words:
                    for row, cell in zip(numbers, input_cells(task, table)[0], strict=True):
                        answers[row][task.name]["words"] = words(cell)
        omissions.report(count, "inputs")
        return answers

    def predict(self, table: Table | DataFrame, tasks: Sequence[str] | None = None) -> Predictions:
        """Each task's predictions and scores for the rows of a `Dataset`, a data frame or a mapping of columns."""
        table, omissions = _as_table(table), Omissions()
        [readers] = self.readers([column_names(table)], tasks)
        predicted = self.answer(table, readers, omissions)
        omissions.report(row_count(table))
        return predicted

    def evaluate(self, dataset: Dataset | DataFrame, task_name: str) -> dict[str, float]:
        task, dataset = self.model.task(task_name), as_dataset(dataset)
        return task_scores(self.model, task, dataset, *self.labelled_logits(dataset, task), batch_size=self.batch_size)

    def labelled_logits(self, dataset: Dataset, task: Task) -> tuple[TokenTable, torch.Tensor]:
        require_labels(task, dataset)
        omissions = Omissions()
        table = tokenize(dataset, [task], self.model.tokenizer, omissions=omissions)
        omissions.report(len(dataset))
        return table, row_logits(self.model, table, [task], self.batch_size)[task.name]

    def readers(self, tables: Sequence[Sequence[str]], names: Sequence[str] | None = None) -> list[list[Task]]:
        """For each table's columns, the tasks as they read them. A task that reads none is named, or refused."""
        chosen = [self.model.task(name) for name in dict.fromkeys(names)] if names else self.tasks
        readers = [[found for task in chosen if (found := with_input_columns(task, columns))] for columns in tables]
        read = {task.name for found in readers for task in found}
        if skipped := [task for task in chosen if task.name not in read]:
            given = ", ".join(dict.fromkeys(name for columns in tables for name in columns))
            if names or not read:
                needs = "; ".join(f"{task.name} reads {input_names(task)}" for task in skipped)
                raise UserError(
                    f"The input has only {given:.300}: {needs}. Give those columns, or `text` and, for a pair, "
                    "`text_pair`."
                )
            for task in (task for task in skipped if task.name not in self._named_as_skipped):
                self._named_as_skipped.add(task.name)
                logger.warning(
                    "Task %r is skipped: it reads %s, and the input has only %.300s.",
                    task.name,
                    input_names(task),
                    given,
                )
        return readers

    @torch.inference_mode()
    def answer(self, table: Table, readers: Sequence[Task], omissions: Omissions) -> Predictions:
        """`predict` for one batch of many, with tasks from `readers`. A row without text gets None."""
        count = row_count(table)
        predicted: Predictions = {task.name: ([None] * count, [None] * count) for task in readers}
        for group in by_input(readers) if count else ():
            rows = _rows_with_text(group[0], table)
            for task in group:
                omissions.add(task, Omission.NO_TEXT, count - len(rows))
            for name, found in self._answer(take_rows(table, rows), group, omissions).items() if rows else ():
                for column, values in zip(predicted[name], found, strict=True):
                    for row, value in zip(rows, values, strict=True):
                        column[row] = value
        return predicted

    def _answer(self, table: Table, group: list[Task], omissions: Omissions) -> Predictions:
        tokens, first = tokenize(table, group, self.model.tokenizer, with_labels=False, omissions=omissions), group[0]
        if first.spec.language_model and not first.spec.masks_tokens:
            texts = generate(self.model, tokens, first, self.batch_size, range(len(tokens)), omissions)
            return {first.name: (texts, [None] * len(texts))}
        logits = row_logits(self.model, tokens, group, self.batch_size)
        return {task.name: decode(self.model, task, table, tokens, logits[task.name]) for task in group}

    def _is_chat(self, items: Any) -> bool:
        """A list of messages, unless a task reads rows that have those very columns."""
        return (
            isinstance(items, list)
            and bool(items)
            and all(isinstance(item, Mapping) and "role" in item for item in items)
            and "content" in items[0]
            and not any(task.text in items[0] for task in self.tasks)
        )

    def _as_row(self, item: Any) -> Mapping[str, Any]:
        if isinstance(item, Mapping):
            return item
        if isinstance(item, tuple):
            if len(item) != 2:
                raise UserError(f"A tuple is one (text, text_pair), not {len(item)} texts. Give several as a list.")
            return {"text": item[0], "text_pair": item[1]}
        return {"messages" if self._is_chat(item) else "text": item}


def _as_table(table: Table | DataFrame) -> Table:
    if not isinstance(table, DataFrame):
        return table
    if table.columns.has_duplicates:
        as_dataset(table)  # which refuses it
    return {str(name): column.astype(object).where(column.notna(), None).tolist() for name, column in table.items()}


def _by_columns(rows: Sequence[Mapping[str, Any]]) -> list[tuple[Sequence[int], Table]]:
    """A table for the rows that have the same keys, with their numbers."""
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[tuple(row)].append(number)
    return [
        (numbers, NumberedRows({str(key): [rows[row][key] for row in numbers] for key in keys}, numbers))
        for keys, numbers in groups.items()
    ]


def _rows_with_text(task: Task, table: Table) -> list[int]:
    """A pair needs both its texts. An instruction and its input, or a text and its question, are read as one."""
    filled = [list(map(_has_text, column)) for column in input_cells(task, table)]
    pair = filled.pop(1) if task.text_pair and not task.spec.language_model else [True] * len(filled[0])
    return [
        row for row, (has_pair, *has_text) in enumerate(zip(pair, *filled, strict=True)) if has_pair and any(has_text)
    ]


def _has_text(cell: Any) -> bool:
    return not all(map(is_blank, cell)) if isinstance(cell, list) else not is_blank(cell) and cell != "[]"


def pipeline(
    model: str | PathLike[str] | MultiTaskModel,
    device: str | int | torch.device | None = None,
    batch_size: int | None = None,
    *,
    kinds: Sequence[TaskKind] = (),
    **hub_options: Any,
) -> Pipeline:
    """Load a saved run, on the accelerator if there is one. Batches are sized by tokens unless `batch_size` is set."""
    if not isinstance(model, MultiTaskModel):
        model = MultiTaskModel.from_pretrained(model, kinds=kinds, **hub_options)
        device = torch.accelerator.current_accelerator(check_available=True) if device is None else device
    try:
        model = model if device is None else model.to(device)
    except (RuntimeError, AssertionError) as error:  # torch asserts when it was built without that device
        raise UserError(f"Cannot use the device {device!r}: {error}. Leave it out, or choose 'cpu'.") from error
    model.probe_batching()
    return Pipeline(model, batch_size)
