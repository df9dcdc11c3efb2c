"""From a model and a dataset to logits, predictions and scores."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..batching.masking import mask_tokens
from ..batching.packing import PackedBatch, TaskInputs
from ..batching.rows import RowSource
from ..batching.table import TokenTable
from ..batching.tokenizing import Table, input_cells, tokenize
from ..data.row_numbers import source_name
from ..errors import UserError
from ..tasks import Task, label_cells, label_column, score
from ..tasks.breakdown import breakdown, has_breakdown
from ..tasks.kinds.language import LanguageKind
from ..tasks.kinds.question_answering import QuestionAnswering
from .generation import generate
from .model import MultiTaskModel
from .probe import generates_in_batches

_BATCH_TOKENS = {"cpu": 2048}  # a batch's activations stay in the processor's cache
_ACCELERATOR_BATCH_TOKENS = 16384
_MOST_LOGITS = 2**28  # in a batch of a language model: 1 GiB

# Runs a function of row numbers over a number of rows, and returns its results in order.
Spread = Callable[[Callable[[np.ndarray], list[str]], int], list[str]]


@torch.no_grad()
def row_logits(
    model: MultiTaskModel,
    table: RowSource,
    tasks: Sequence[Task],
    batch_size: int | None = None,
    index: np.ndarray | None = None,
    spare: int = 0,
) -> dict[str, Tensor]:
    """Each task's logits [units, outputs] for the rows `index`, in that order. Tasks share one encoder pass.

    A language model's logits are summarised. The last `spare` rows are run, but left out.
    """
    index = np.arange(len(table)) if index is None else index
    tokens = table.token_counts()[index]
    order = np.argsort(-tokens, kind="stable")
    if batch_size is None:
        budget = _BATCH_TOKENS.get(model.device.type, _ACCELERATOR_BATCH_TOKENS)
        if tasks[0].spec.language_model:
            budget = min(budget, _MOST_LOGITS // model.config.get_text_config().vocab_size)
        batches = np.split(order, _cuts(tokens[order], budget))
    else:
        batches = np.split(order, range(batch_size, len(order), batch_size))
    names = tuple(task.name for task in tasks)
    logits: dict[str, list[Tensor]] = {name: [] for name in names}
    unit_rows: dict[str, list[np.ndarray]] = {name: [] for name in names}
    if model.training or model.backbone.training:
        model.eval()
    with model.packing() if model.can_pack else nullcontext():
        for batch in batches:
            batch = batch[np.argsort(index[batch], kind="stable")]  # a source keeps the order of rising numbers
            rows = table.take(index[batch])
            if tasks[0].spec.masks_tokens and rows.targets:
                rows = mask_tokens(rows, rows.index[:, None], model.tokenizer)
            for task, answer in zip(tasks, model(PackedBatch([TaskInputs(rows, names)])), strict=True):
                logits[task.name].append(task.spec.summarize(task, answer.logits, rows.targets.get(task.name)).cpu())
                unit_rows[task.name].append(batch[answer.unit_rows.numpy()])
    found = {}
    for name in names:
        places = np.concatenate(unit_rows[name])
        found[name] = torch.cat(logits[name])[np.argsort(places, kind="stable")[: (places < len(index) - spare).sum()]]
    return found


def _cuts(tokens: np.ndarray, budget: int) -> list[int]:
    ends = np.cumsum(tokens)
    cuts = [0]
    while cuts[-1] < len(tokens):
        used = ends[cuts[-1]] - tokens[cuts[-1]]
        cuts.append(max(int(np.searchsorted(ends, used + budget, side="right")), cuts[-1] + 1))
    return cuts[1:-1]


def unit_counts(table: TokenTable, task: Task) -> list[int]:
    return table.sizes("words").tolist() if task.spec.per_word else [1] * len(table)


def decode(
    model: MultiTaskModel, task: Task, dataset: Table, table: TokenTable, logits: Tensor
) -> tuple[list[Any], list[Any]]:
    """Each row's prediction and score."""
    if isinstance(task.spec, QuestionAnswering):
        return task.spec.answers(task, model.tokenizer, input_cells(task, dataset), logits)
    if task.spec.masks_tokens:
        assert model.tokenizer is not None
        rows = logits.split(unit_counts(table, task))
        fillers = [[model.tokenizer.decode([token]).strip() for token in row[:, 1].long().tolist()] for row in rows]
        return fillers, [row[:, 0].neg().exp().tolist() for row in rows]
    return task.spec.decode(task, logits, unit_counts(table, task))


def _here(function: Callable[[np.ndarray], list[str]], rows: int) -> list[str]:
    return function(np.arange(rows))


def generated(
    model: MultiTaskModel, task: Task, dataset: Table, batch_size: int | None = None, spread: Spread = _here
) -> list[str]:
    prompts = tokenize(dataset, [task], model.tokenizer, with_labels=False)
    if batch_size != 1 and len(prompts) > 1 and not generates_in_batches(model, task):
        batch_size = 1
    return spread(partial(generate, model, prompts, task, batch_size), len(prompts))


def task_scores(
    model: MultiTaskModel,
    task: Task,
    dataset: Dataset,
    table: TokenTable,
    logits: Tensor,
    *,
    label_smoothing: float = 0.0,
    batch_size: int | None = None,
    spread: Spread = _here,
) -> dict[str, float]:
    """The task's metrics, its main metric first, and its loss."""
    kind, cells = task.spec, label_cells(task, dataset)
    if isinstance(kind, LanguageKind):
        texts = generated(model, task, dataset, batch_size, spread) if kind.generates(task) else None
        return ({} if texts is None else score(task, texts, cells)) | kind.likelihood(logits)
    targets = table.targets(task.name)
    loss = kind.loss(task, logits, targets, label_smoothing).sum() / kind.unit_weights(task, targets).sum()
    return {**score(task, decode(model, task, dataset, table, logits)[0], cells), "loss": loss.item()}


def task_breakdown(
    model: MultiTaskModel, task: Task, dataset: Dataset, table: TokenTable, logits: Tensor, most: int = 20
) -> dict[str, Any] | None:
    """Scores by class, confusions and mistakes, for the kinds that have them."""
    if not has_breakdown(task):
        return None
    decoded = decode(model, task, dataset, table, logits)
    return breakdown(task, input_cells(task, dataset), label_cells(task, dataset), decoded, most)


def require_labels(task: Task, dataset: Dataset) -> None:
    where = source_name(dataset, "the data")
    if label_column(task, dataset.column_names) is None:
        raise UserError(
            f"Task {task.name!r} is scored on the column {task.label!r}, but {where} has only "
            f"{', '.join(dataset.column_names)}. Rename the column that holds its labels."
        )
    if all(cell is None for cell in label_cells(task, dataset)):
        raise UserError(f"Task {task.name!r} has no labelled rows in {where}. Fill in {task.label!r}, or leave it out.")
