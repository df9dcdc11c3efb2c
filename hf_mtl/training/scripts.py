"""Tell a script that brings its own model and batches from tasks that read raw text."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, Seq2SeqTrainer

from ..modeling.model import MultiTaskModel
from ..tasks import Task
from .arguments import is_overridden
from .sft import is_sft
from .stock_model import without_peft

_OF_A_SCRIPTS_TASK = ("name", "role", "weight", "batch_size", "noise_method", "clean_validation")


def is_script(trainer: Any, model: Any, tasks: Sequence[Task] | None, dataset: Any, collator: Any) -> bool:
    if is_plain_module(model) or is_sft(trainer):
        return True
    if isinstance(model, str | PathLike | MultiTaskModel):
        return False
    has_head = model is None or getattr(model, "base_model", model) is not model or hasattr(model, "lm_head")
    rows = [_first_row(one) for one in (dataset.values() if isinstance(dataset, Mapping) else [dataset])]
    is_tokenised = bool(rows) and all(row is not None and "input_ids" in row for row in rows)
    if tasks is None and has_head and not isinstance(dataset, Mapping) and (is_tokenised or dataset is None):
        return True
    if (
        not isinstance(model, nn.Module | None)
        or isinstance(model, MultiTaskModel)
        or not rows
        or None in rows
        or any(not isinstance(task, Task) or settings_for_text(task) for task in tasks or ())
    ):
        return False
    has_text = any(_is_text(value) for row in rows for value in (row or {}).values())
    if is_overridden(trainer, "compute_loss") or (model is not None and is_users_class(model)):
        return is_tokenised or not has_text or (collator is not None and not trainer.args.remove_unused_columns)
    return has_head and (is_tokenised or model is None) and (not has_text or isinstance(trainer, Seq2SeqTrainer))


def is_plain_module(model: Any) -> bool:
    return isinstance(model, nn.Module) and not isinstance(without_peft(model), PreTrainedModel | MultiTaskModel)


def is_users_class(model: nn.Module) -> bool:
    """Whether its `forward` is not that of one of transformers' models."""
    return not getattr(type(without_peft(model)).forward, "__module__", "").startswith("transformers.")


def settings_for_text(task: Task) -> list[str]:
    """Those that are set, although a script's task has no use for them."""
    fields = (field for field in dataclasses.fields(task) if field.name not in _OF_A_SCRIPTS_TASK)
    return [field.name for field in fields if getattr(task, field.name) != field.default]


def is_indexed(dataset: Any) -> bool:
    """Whether it gives its rows by number."""
    is_other = isinstance(dataset, IterableDataset | str | Mapping) or hasattr(dataset, "iloc")
    return hasattr(dataset, "__len__") and not is_other


def _first_row(dataset: Any) -> Mapping[str, Any] | None:
    first = dataset[0] if is_indexed(dataset) and len(dataset) else None  # a transform may add columns
    if isinstance(dataset, IterableDataset):
        with suppress(Exception):  # which is reported with the task's name when its rows are read
            first = next(iter(dataset), None)
    return first if isinstance(first, Mapping) else None


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and any(isinstance(v, str | Mapping) for v in value))
