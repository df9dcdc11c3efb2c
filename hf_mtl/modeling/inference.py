"""`pipeline`: a saved model's answers to texts."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from datasets import Dataset

from ..data.tokenizing import Table, input_key, row_count, tokenize
from ..errors import UserError
from ..tasks import Task, TaskKind, words
from .model import MultiTaskModel
from .scoring import decode, generated, require_labels, row_logits, task_scores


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

    @property
    def tasks(self) -> list[Task]:
        return self.model.tasks

    def __call__(self, texts: Any, tasks: Sequence[str] | None = None) -> Any:
        """For each input, `{task: {"label": …, "score": …}}`; tagging adds `"words"`.

        An input is a text, a `(text, text_pair)` tuple, or a mapping with `text` and `text_pair` or with the tasks'
        own columns. Tasks on pairs answer only inputs that have a pair. One input gives one answer, not a list.
        """
        if isinstance(texts, str | tuple | Mapping):
            return self([texts], tasks)[0]
        rows = [_as_row(item) for item in texts]
        if not rows:
            return []
        columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
        chosen = self._chosen(tasks)
        readable = [task for task in (_reading(task, columns) for task in chosen) if task is not None]
        if not readable or (tasks and len(readable) < len(chosen)):
            needs = "; ".join(f"{task.name} reads {task.text} {task.text_pair or ''}".strip() for task in chosen)
            raise UserError(f"The inputs have only {', '.join(columns)}: {needs}. Give pairs as (text, text_pair).")
        answers: list[dict[str, Any]] = [{} for _ in rows]
        predicted = self._predict(columns, readable)
        for task in readable:
            for answer, row, label, confidence in zip(answers, rows, *predicted[task.name], strict=True):
                answer[task.name] = {"label": label, "score": confidence}
                if task.spec.tags_words:
                    answer[task.name]["words"] = words(row.get(str(task.text)) or [])
        return answers

    def predict(self, table: Table, tasks: Sequence[str] | None = None) -> dict[str, tuple[list[Any], list[Any]]]:
        """Each task's predictions and scores for a table that has the tasks' own input columns."""
        return self._predict(table, self._chosen(tasks))

    def evaluate(self, dataset: Dataset, task_name: str) -> dict[str, float]:
        task = self.model.task(task_name)
        require_labels(task, dataset)
        table = tokenize(dataset, [task], self.model.tokenizer)
        logits = row_logits(self.model, table, [task], self.batch_size)[task.name]
        return task_scores(self.model, task, dataset, table, logits, batch_size=self.batch_size)

    def _chosen(self, names: Sequence[str] | None) -> list[Task]:
        return [self.model.task(name) for name in names] if names else self.tasks

    @torch.inference_mode()
    def _predict(self, dataset: Table, tasks: Sequence[Task]) -> dict[str, tuple[list[Any], list[Any]]]:
        predicted: dict[str, tuple[list[Any], list[Any]]] = {task.name: ([], []) for task in tasks}
        for group in by_input(tasks) if row_count(dataset) else ():
            if group[0].spec.language_model and not group[0].spec.hides_tokens:
                predicted[group[0].name] = (
                    generated(self.model, group[0], dataset, self.batch_size),
                    [None] * row_count(dataset),
                )
                continue
            table = tokenize(dataset, group, self.model.tokenizer, with_labels=False)
            logits = row_logits(self.model, table, group, self.batch_size)
            for task in group:
                predicted[task.name] = decode(self.model, task, dataset, table, logits[task.name])
        return predicted


def _as_row(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    return dict(zip(("text", "text_pair"), item, strict=True)) if isinstance(item, tuple) else {"text": item}


def _reading(task: Task, columns: Mapping[str, Any]) -> Task | None:
    """The task as it reads these columns: its own if they are there, otherwise `text` and `text_pair`."""
    text = task.text if task.text in columns else "text"
    pair = task.text_pair and (task.text_pair if task.text_pair in columns else "text_pair")
    if pair not in columns and task.spec.language_model:  # an instruction's further input is optional
        pair = None
    if text not in columns or (pair and pair not in columns):
        return None
    question = task.question if task.question in columns else None
    reading = copy.copy(task)  # `replace` would validate it anew on every call
    reading.text, reading.text_pair, reading.question = text, pair, question
    return reading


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
        return Pipeline(model if device is None else model.to(device), batch_size)
    except (RuntimeError, AssertionError) as error:  # torch asserts when it was built without that device
        raise UserError(f"Cannot use the device {device!r}: {error}. Leave it out, or choose 'cpu'.") from error
