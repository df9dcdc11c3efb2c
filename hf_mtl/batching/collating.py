"""Rows that pass through a user's collator."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..tasks import BLANK, Task
from .rows import Rows, RowSource
from .sources import TaskBatch

Collator = Callable[[list[Any]], Mapping[str, Tensor]]

# `decoder_input_ids` follows from the labels.
_SUPPORTED_KEYS = ("input_ids", "attention_mask", "token_type_ids", "labels", "decoder_input_ids")


class CollatedRows:
    """A tokenised dataset as a stock script has it. Each batch is collated, and its padding dropped again."""

    def __init__(self, dataset: Any, collator: Collator, task: Task, padding: int = 0) -> None:
        """`padding` is the token that a decoder gets in place of a blank label."""
        self._padding = padding
        self._dataset = dataset
        self._collator = collator
        self._task = task

    def __len__(self) -> int:
        return len(self._dataset)

    @cached_property
    def _counts_and_fingerprint(self) -> tuple[np.ndarray, str]:
        """From the rows before collating, which may be random."""
        counts, digest = [], hashlib.sha256()
        for start in range(0, len(self), 1024):
            for row in fetch(self._dataset, list(range(start, min(start + 1024, len(self))))):
                counts.append(len(row["input_ids"]))
                for key in ("input_ids", "label", "labels"):
                    values = np.asarray(row.get(key, 0))  # the collator may be the one to turn labels into numbers
                    digest.update(values.astype(np.float64 if values.dtype.kind in "biuf" else str).tobytes())
        return np.array(counts), digest.hexdigest()

    def token_counts(self) -> np.ndarray:
        return self._counts_and_fingerprint[0]

    def fingerprint(self) -> str:
        return self._counts_and_fingerprint[1]

    def take(self, index: np.ndarray) -> Rows:
        batch = self._collator(fetch(self._dataset, index.tolist()))
        return _unpadded(batch, index, self._task, self._padding)


def is_packable(batch: Mapping[str, Any], task: Task, config: Any) -> bool:
    """Whether dropping the batch's padding leaves the model's loss as it is."""
    if not {"input_ids", "labels"} <= batch.keys() <= set(_SUPPORTED_KEYS) or batch["input_ids"].ndim != 2:
        return False
    labels, mask = batch["labels"], batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    if mask.ndim != 2 or not (mask[:, 0].all() and (mask[:, 1:] <= mask[:, :-1]).all() and mask.max() == 1):
        return False  # with padding on the left, tokens have other positions
    if task.spec.has_target_sequence:
        shifted = labels.masked_fill(labels == BLANK, config.pad_token_id or 0).roll(1, 1)
        shifted[:, 0] = config.decoder_start_token_id
        return torch.equal(batch.get("decoder_input_ids", shifted), shifted)
    return not task.spec.per_word or bool((labels[mask == 0] == BLANK).all())


def as_task_batch(batch: Mapping[str, Tensor], task: Task, config: Any) -> TaskBatch:
    index = np.arange(len(batch["input_ids"]))
    rows = _unpadded({name: batch[name].cpu() for name in batch}, index, task, config.pad_token_id or 0)
    return TaskBatch(rows, (task.name,), {task.name: len(rows)})


def _unpadded(batch: Mapping[str, Tensor], index: np.ndarray, task: Task, padding: int) -> Rows:
    if extra := [key for key in batch if key not in _SUPPORTED_KEYS]:
        raise UserError(f"The collated batches hold {extra}; only {', '.join(_SUPPORTED_KEYS)} can be trained on.")
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    lengths = mask.sum(1).numpy()
    labels = batch["labels"]
    words, word_counts = np.empty(0, np.int64), np.zeros_like(lengths)
    if task.spec.has_target_sequence:
        return _with_targets(index, batch["input_ids"], mask, labels, task, padding)
    if task.spec.language_model:  # each token predicts the next one's label
        labels = labels.masked_fill(~mask, BLANK).roll(-1, 1)
        labels[:, -1] = BLANK
    if task.spec.per_word:
        labelled = (labels != BLANK) & mask
        words, word_counts = (mask.cumsum(1) - 1)[labelled].numpy(), labelled.sum(1).numpy()
        labels = labels[labelled]
    elif not task.spec.categorical:
        labels = labels.float().view(len(index), -1)
    elif not labels.is_floating_point():
        labels = labels.long().view(-1)
    types = batch["token_type_ids"][mask].numpy() if "token_type_ids" in batch else np.empty(0, np.int64)
    return Rows(
        index=index,
        input_ids=batch["input_ids"][mask].numpy(),
        token_type_ids=types,
        lengths=lengths,
        sequence_counts=np.ones_like(lengths),
        words=words,
        word_counts=word_counts,
        targets={task.name: labels},
    )


def _with_targets(index: np.ndarray, input_ids: Tensor, mask: Tensor, labels: Tensor, task: Task, padding: int) -> Rows:
    labelled = labels != BLANK
    real = labelled.flip(1).cumsum(1).flip(1) > 0  # up to each row's last label
    real[:, 0] = True
    lengths = torch.stack([mask.sum(1), real.sum(1)], 1).numpy()
    tokens = torch.cat([input_ids, labels.masked_fill(~labelled, padding)], 1)[torch.cat([mask, real], 1)].numpy()
    words = (mask.sum(1, keepdim=True) + torch.arange(labels.shape[1]))[labelled].numpy()
    counts = np.full(len(index), 2), labelled.sum(1).numpy()
    return Rows(index, tokens, tokens[:0], lengths.ravel(), counts[0], words, counts[1], {task.name: labels[labelled]})


def fetch(dataset: Any, index: list[int]) -> list[Any]:
    return dataset.__getitems__(index) if hasattr(dataset, "__getitems__") else [dataset[row] for row in index]


class Features:
    """One task's tokenised rows as the dictionaries that collators take."""

    def __init__(self, source: RowSource, task: Task) -> None:
        self._source = source
        self._task = task

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, row: int) -> dict[str, Any]:
        rows = self._source.take(np.array([row]))
        targets = rows.targets[self._task.name]
        if self._task.spec.per_word:
            if len(rows.lengths) > 1:
                raise UserError(
                    f"Task {self._task.name!r}, row {row} (counting from 0): a data_collator takes one sequence a "
                    "row, and this sentence is longer than max_length. Raise max_length or leave the collator out."
                )
            labelled = targets != BLANK
            labels = torch.full((len(rows.input_ids),), BLANK)
            labels[torch.from_numpy(rows.words)[labelled]] = targets[labelled]
        else:
            labels = targets[0]
        feature: dict[str, Any] = {
            "input_ids": rows.input_ids,
            "attention_mask": np.ones_like(rows.input_ids),
            "labels": labels,
        }
        if len(rows.token_type_ids):
            feature["token_type_ids"] = rows.token_type_ids
        return {name: values.tolist() for name, values in feature.items()}
