"""Run one task's stock model, backbone and all, on padded batches."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..batching.rows import Rows
from ..kernels import to_device
from ..tasks import Task
from .heads import Head
from .packed import takes_token_types


class Padding(Enum):
    """The ways to batch sequences, from the fastest. The values are for the log."""

    RIGHT = "padded on the right"
    LEFT = "padded on the left"
    EQUAL_LENGTHS = "batched only with those of equal length"
    ALONE = "run one at a time"

    @property
    def side(self) -> str | None:
        """A tokenizer's `padding_side`."""
        return {Padding.RIGHT: "right", Padding.LEFT: "left"}.get(self)


def padded_inputs(rows: Rows, backbone: PreTrainedModel, *, left: bool = False) -> dict[str, Tensor]:
    """A line for each sequence."""
    real = _real(rows.lengths, left=left)
    inputs = {
        "input_ids": np.full(real.shape, getattr(backbone.config.get_text_config(), "pad_token_id", None) or 0),
        "attention_mask": real.astype(np.int64),
    }
    inputs["input_ids"][real] = rows.input_ids
    if len(rows.token_type_ids) and takes_token_types(backbone):
        inputs["token_type_ids"] = np.zeros(real.shape, dtype=np.int64)
        inputs["token_type_ids"][real] = rows.token_type_ids
    return {name: to_device(values, backbone.device) for name, values in inputs.items()}


def _real(lengths: np.ndarray, *, left: bool) -> np.ndarray:
    real = np.arange(lengths.max()) < lengths[:, None]
    return real[:, ::-1] if left else real


def _batches(rows: Rows, task: Task, backbone: PreTrainedModel, padding: Padding) -> list[np.ndarray]:
    """The sequences of each forward pass, flagged. A target goes with its source."""
    together = 2 if task.spec.has_target_sequence else 1
    keys = rows.lengths.reshape(-1, together) * (padding is Padding.EQUAL_LENGTHS)
    if padding is Padding.ALONE:
        keys = np.arange(len(keys))[:, None]
    elif backbone.config.is_encoder_decoder and task.spec.reads == "rows":
        # These heads want equally many end tokens in each row, and a text may spell one out.
        ends = np.isin(rows.input_ids, getattr(backbone.config, "eos_token_id", None) or [])
        keys = np.c_[keys, np.add.reduceat(ends, rows.lengths.cumsum() - rows.lengths)]
    numbers = np.unique(keys, axis=0, return_inverse=True)[1].repeat(together)
    return [numbers == number for number in range(numbers.max() + 1)]


def _is_target(rows: Rows, task: Task) -> np.ndarray:
    return (np.arange(len(rows.lengths)) % 2 == 1) & task.spec.has_target_sequence


def padded_outputs(head: Head, backbone: PreTrainedModel, rows: Rows, task: Task, padding: Padding) -> Tensor:
    """The head's outputs, a line for each row, word, sequence or token that the task's kind reads."""
    reads, left, is_target = task.spec.reads, padding is Padding.LEFT, _is_target(rows, task)
    by_token = reads in ("words", "tokens")
    wanted = np.arange(len(rows.input_ids) if by_token else len(rows.lengths))
    wanted = rows.word_tokens if reads == "words" else rows.first_sequences if reads == "rows" else wanted
    outputs, order = [], []
    for batch in _batches(rows, task, backbone, padding):
        inputs = padded_inputs(rows.only(batch & ~is_target), backbone, left=left)
        if task.spec.has_target_sequence:
            batch &= is_target
            inputs |= _decoder_inputs(head, padded_inputs(rows.only(batch), backbone)["input_ids"])
        output = head(**{name: values[:, None] if reads == "sequences" else values for name, values in inputs.items()})
        here = np.repeat(batch, rows.lengths) if by_token else batch
        order.append(np.flatnonzero(here[wanted]))
        places = here.cumsum()[wanted[order[-1]]] - 1
        if by_token:
            output, places = output.flatten(0, 1), np.flatnonzero(_real(rows.lengths[batch], left=left))[places]
        outputs.append(output.index_select(0, to_device(places, output.device)))
    return _in_order(outputs, order)


def _decoder_inputs(head: Head, labels: Tensor) -> dict[str, Tensor]:
    """Every model shifts `labels` for its decoder, but then also computes a loss that nobody reads."""
    if hasattr(head.stock, "prepare_decoder_input_ids_from_labels"):
        return {"decoder_input_ids": head.stock.prepare_decoder_input_ids_from_labels(labels=labels)}
    return {"labels": labels}


def token_states(
    states: Sequence[Tensor], backbone: PreTrainedModel, rows: Rows, task: Task, padding: Padding
) -> Tensor:
    """[tokens, width] without targets' tokens, from the hidden states of each pass that `padded_outputs` made."""
    found, order = [], []
    for batch, hidden in zip(_batches(rows, task, backbone, padding), states, strict=True):
        batch &= ~_is_target(rows, task)
        real = _real(rows.lengths[batch], left=padding is Padding.LEFT)
        lines, places = real.nonzero()
        places = places * min(hidden.shape[1], real.shape[1]) // real.shape[1]  # Funnel pools its tokens
        found.append(hidden[to_device(lines, hidden.device), to_device(places, hidden.device)])
        order.append(np.flatnonzero(np.repeat(batch, rows.lengths)))
    return _in_order(found, order)


def _in_order(pieces: list[Tensor], places: list[np.ndarray]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(pieces).index_select(0, to_device(np.concatenate(places).argsort(), pieces[0].device))
