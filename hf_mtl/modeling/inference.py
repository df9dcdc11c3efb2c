"""Predictions of a model, and `pipeline`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..data.packing import Pack, Part
from ..data.rows import RowSource
from ..data.table import TokenTable
from ..data.tokenizing import input_key, tokenize
from ..errors import UserError
from ..tasks import Task, TaskKind, label_cells, label_column, score, words
from .model import MultiTaskModel

_BATCH_TOKENS = {"cpu": 2048}  # a batch's activations stay in the processor's cache
_ACCELERATOR_BATCH_TOKENS = 16384


def by_input(tasks: Iterable[Task]) -> list[list[Task]]:
    """The tasks, grouped by the input that they can share."""
    groups: dict[Any, list[Task]] = {}
    for task in tasks:
        groups.setdefault(input_key(task), []).append(task)
    return list(groups.values())


@torch.no_grad()
def row_logits(
    model: MultiTaskModel,
    table: RowSource,
    tasks: Sequence[Task],
    batch_size: int | None = None,
    index: np.ndarray | None = None,
) -> dict[str, Tensor]:
    """Each task's logits [units, outputs] for the rows `index`, in that order. Tasks share one encoder pass."""
    index = np.arange(len(table)) if index is None else index
    tokens = table.token_counts()[index]
    order = np.argsort(-tokens, kind="stable")
    if batch_size is None:
        budget = _BATCH_TOKENS.get(model.device.type, _ACCELERATOR_BATCH_TOKENS)
        batches = np.split(order, _cuts(tokens[order], budget))
    else:
        batches = np.split(order, range(batch_size, len(order), batch_size))
    names = tuple(task.name for task in tasks)
    logits: dict[str, list[Tensor]] = {name: [] for name in names}
    owners: dict[str, list[np.ndarray]] = {name: [] for name in names}
    model.eval()
    with model.packing() if model.can_pack else nullcontext():
        for batch in batches:
            batch = batch[np.argsort(index[batch], kind="stable")]  # a source keeps the order of rising numbers
            for answer in model(Pack([Part(table.take(index[batch]), names)])):
                logits[answer.task].append(answer.logits.cpu())
                owners[answer.task].append(batch[answer.unit_rows])
    return {name: torch.cat(logits[name])[np.argsort(np.concatenate(owners[name]), kind="stable")] for name in names}


def _cuts(tokens: np.ndarray, budget: int) -> list[int]:
    ends = np.cumsum(tokens)
    cuts = [0]
    while cuts[-1] < len(tokens):
        used = ends[cuts[-1]] - tokens[cuts[-1]]
        cuts.append(max(int(np.searchsorted(ends, used + budget, side="right")), cuts[-1] + 1))
    return cuts[1:-1]


def unit_counts(table: TokenTable, task: Task) -> list[int]:
    return table.sizes("words").tolist() if task.spec.per_word else [1] * len(table)


def task_scores(
    task: Task, dataset: Dataset, table: TokenTable, logits: Tensor, label_smoothing: float = 0.0
) -> dict[str, float]:
    """The task's metrics, its headline first, and its loss."""
    predictions, _ = task.spec.decode(task, logits, unit_counts(table, task))
    targets = table.targets(task.name)
    loss = task.spec.loss(task, logits, targets, label_smoothing).sum() / task.spec.unit_weights(task, targets).sum()
    return {**score(task, predictions, label_cells(task, dataset)), "loss": loss.item()}


def require_labels(task: Task, dataset: Dataset) -> None:
    where = dataset.info.description or "the data"
    if label_column(task, dataset.column_names) is None:
        raise UserError(
            f"Task {task.name!r} is scored on the column {task.label!r}, but {where} has only "
            f"{', '.join(dataset.column_names)}. Rename the column that holds its labels."
        )
    if all(cell is None for cell in label_cells(task, dataset)):
        raise UserError(f"Task {task.name!r} has no labelled rows in {where}. Fill in {task.label!r}, or leave it out.")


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
        predicted = self._predict(Dataset.from_dict(columns), readable)
        for task in readable:
            for answer, row, label, confidence in zip(answers, rows, *predicted[task.name], strict=True):
                answer[task.name] = {"label": label, "score": confidence}
                if task.spec.per_word:
                    answer[task.name]["words"] = words(row.get(str(task.text)) or [])
        return answers

    def predict(
        self, table: Dataset | Mapping[str, list[Any]], tasks: Sequence[str] | None = None
    ) -> dict[str, tuple[list[Any], list[Any]]]:
        """Each task's predictions and scores for a table that has the tasks' own input columns."""
        return self._predict(table if isinstance(table, Dataset) else Dataset.from_dict(table), self._chosen(tasks))

    def evaluate(self, dataset: Dataset, task_name: str) -> dict[str, float]:
        task = self.model.task(task_name)
        require_labels(task, dataset)
        table = tokenize(dataset, [task], self.model.tokenizer)
        return task_scores(task, dataset, table, row_logits(self.model, table, [task], self.batch_size)[task.name])

    def _chosen(self, names: Sequence[str] | None) -> list[Task]:
        return [self.model.task(name) for name in names] if names else self.tasks

    def _predict(self, dataset: Dataset, tasks: Sequence[Task]) -> dict[str, tuple[list[Any], list[Any]]]:
        predicted: dict[str, tuple[list[Any], list[Any]]] = {task.name: ([], []) for task in tasks}
        for group in by_input(tasks) if len(dataset) else ():
            table = tokenize(dataset, group, self.model.tokenizer, with_labels=False)
            logits = row_logits(self.model, table, group, self.batch_size)
            for task in group:
                predicted[task.name] = task.spec.decode(task, logits[task.name], unit_counts(table, task))
        return predicted


def _as_row(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    return dict(zip(("text", "text_pair"), item, strict=True)) if isinstance(item, tuple) else {"text": item}


def _reading(task: Task, columns: Mapping[str, Any]) -> Task | None:
    """The task as it reads these columns: its own if they are there, otherwise `text` and `text_pair`."""
    text = task.text if task.text in columns else "text"
    pair = task.text_pair and (task.text_pair if task.text_pair in columns else "text_pair")
    if text not in columns or (pair and pair not in columns):
        return None
    return dataclasses.replace(task, text=text, text_pair=pair)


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
