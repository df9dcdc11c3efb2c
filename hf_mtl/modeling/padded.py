"""Run one task's stock model, backbone and all, on a padded batch."""

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from ..data.rows import Rows
from ..tasks import Task
from .attention import to_device
from .heads import Head
from .packed import takes_token_types


def padded_inputs(rows: Rows, backbone: PreTrainedModel, *, left: bool = False) -> dict[str, Tensor]:
    """A line for each sequence."""
    real = np.arange(rows.lengths.max()) < rows.lengths[:, None]
    real = real[:, ::-1] if left else real
    inputs = {
        "input_ids": np.full(real.shape, backbone.config.pad_token_id or 0),
        "attention_mask": real.astype(np.int64),
    }
    inputs["input_ids"][real] = rows.input_ids
    if len(rows.token_type_ids) and takes_token_types(backbone):
        inputs["token_type_ids"] = np.zeros(real.shape, dtype=np.int64)
        inputs["token_type_ids"][real] = rows.token_type_ids
    return {name: to_device(values, backbone.device) for name, values in inputs.items()}


def padded_outputs(head: Head, backbone: PreTrainedModel, rows: Rows, task: Task) -> Tensor:
    """The head's outputs, a line for each row, word, sequence or token that the task's kind reads."""
    if task.spec.has_target_sequence:
        is_target = np.arange(len(rows.lengths)) % 2 == 1
        target = padded_inputs(rows.only(is_target), backbone)
        shifted = head.stock.prepare_decoder_input_ids_from_labels(labels=target["input_ids"])
        outputs = head(**padded_inputs(rows.only(~is_target), backbone), decoder_input_ids=shifted)
        places = np.repeat(is_target, rows.lengths).cumsum()[rows.word_tokens] - 1
        return _at_tokens(outputs, target["attention_mask"], places)
    inputs = padded_inputs(rows, backbone)
    if task.spec.reads == "sequences":
        return head(**{name: values[:, None] for name, values in inputs.items()})
    outputs = head(**inputs)
    if task.spec.reads == "rows":
        return outputs[to_device(rows.first_sequences, outputs.device)]
    tokens = rows.word_tokens if task.spec.reads == "words" else np.arange(len(rows.input_ids))
    return _at_tokens(outputs, inputs["attention_mask"], tokens)


def _at_tokens(outputs: Tensor, mask: Tensor, tokens: np.ndarray) -> Tensor:
    return outputs.flatten(0, 1).index_select(0, mask.flatten().nonzero()[:, 0][to_device(tokens, mask.device)])
