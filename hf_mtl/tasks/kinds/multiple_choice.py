"""One of each row's own choices."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForMultipleChoice

from ..base import ABSENT, BLANK, BadCell, Task
from ..cells import as_list, number
from ..metrics import class_scores, compute
from ..scan import LabelColumn
from .categorical import CategoricalKind
from .sequence import Example, SequenceKind, text_of


class MultipleChoice(SequenceKind, CategoricalKind):
    """`text_pair` holds a list of choices, and the label is the right one's index, from 0, or its letter."""

    name = "multiple_choice"
    reads = "sequences"
    metric_names = ("accuracy",)
    auto_model = AutoModelForMultipleChoice

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        choices = column.sibling(str(task.text_pair))
        most = max((len(as_list(cell) or ()) for _, cell in choices.labelled()), default=0)
        if most < 2:
            raise task.error(
                f"column {choices.name!r} must hold a list of two or more choices. "
                "Set `text_pair`, or `kind` if this is no multiple-choice task."
            )
        if task.class_weights is not None:
            raise task.error("a choice's place is no class. Leave `class_weights` out.")
        return replace(task, labels=task.labels or [str(index) for index in range(most)])

    def cell_labels(self, task: Task, cell: Any) -> list[Any]:
        with suppress(BadCell):  # `targets` reports it
            if 0 <= (index := _choice_index(cell, 0)) < len(task.labels or ()):
                return [(task.labels or [])[index]]
        return []

    def head_config(self, task: Task) -> dict[str, Any]:
        return {}

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        return np.array([_choice_index(cell, row) for row, cell in enumerate(cells)], dtype=np.int64)

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        choices = [as_list(cell) or [] for cell in inputs[1]]
        for row, offered in enumerate(choices):
            if not 0 < len(offered) <= len(task.labels or ()):
                raise BadCell(row, f"there are {len(offered)} choices; give a list of up to {len(task.labels or ())}")
            if cells is not None and _choice_index(cells[row], row) >= len(offered):
                raise BadCell(row, f"the label is {cells[row]!r}, but the {len(offered)} choices are counted from 0")
        prompts = [" ".join(map(text_of, parts)) for parts in zip(inputs[0], *inputs[2:], strict=True)]
        firsts = [prompt for prompt, offered in zip(prompts, choices, strict=True) for _ in offered]
        encoded = tokenizer(firsts, list(map(text_of, chain(*choices))), truncation=True, max_length=task.max_length)
        ids, types = encoded["input_ids"], encoded.get("token_type_ids", [])
        return [
            Example(list(chain(*ids[start:stop])), list(chain(*types[start:stop])), list(map(len, ids[start:stop])), [])
            for start, stop in pairwise(accumulate(map(len, choices), initial=0))
        ]

    def loss(self, task: Task, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        losses = super().loss(task, logits, targets)
        if not label_smoothing:
            return losses
        offered = (logits != ABSENT).float()  # smoothing spreads over the row's own choices
        spread = super().loss(task, logits, offered / offered.sum(1, keepdim=True))
        return torch.lerp(losses, spread * self.unit_weights(task, targets), label_smoothing)

    def decode(self, task: Task, logits: Tensor, units: Sequence[int]) -> tuple[list[Any], list[Any]]:
        probabilities, indices = logits.softmax(-1).max(-1)
        return indices.tolist(), probabilities.tolist()

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        predicted, true = super().metric_inputs(task, predictions, cells)
        return predicted, self.targets(task, true, []).tolist()

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        scores = compute(class_scores, *self.metric_inputs(task, predictions, cells))
        return {name: value for name, value in scores.items() if name in self.metric_names}


def _choice_index(cell: Any, row: int) -> int:
    if cell is None:
        return BLANK
    text = str(cell).strip().upper()
    value = ord(text) - ord("A") if len(text) == 1 and "A" <= text <= "Z" else number(text)
    if value in (-1, BLANK):
        return BLANK
    if value is None or value != int(value) or value < 0:
        raise BadCell(row, f"the label {cell!r:.60} is neither a choice's place, counted from 0, nor its letter")
    return int(value)
