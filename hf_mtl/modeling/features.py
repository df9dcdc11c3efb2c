"""The backbone's view of each unit, for small models fitted on top of it."""

import torch
from torch import Tensor

from ..batching.packing import PackedBatch, TaskInputs
from ..batching.rows import Rows
from ..tasks import Task
from .model import MultiTaskModel
from .padded import token_states


def logits_and_features(model: MultiTaskModel, rows: Rows, task: Task) -> tuple[Tensor, Tensor]:
    """Logits, and [units, 2, width]: the last hidden state at the unit's token, and its mean over the unit's row.

    Under `model.packing`, `prune` must be off.
    """
    outputs: list[Tensor] = []
    packed = PackedBatch([TaskInputs(rows, (task.name,))])
    backbone, padding = model.backbone, None if model.is_packing else model.padding(task)
    if backbone.config.is_encoder_decoder:
        backbone = backbone.get_encoder() if task.spec.tags_words else backbone.get_decoder()
    with backbone.register_forward_hook(lambda module, inputs, hidden: outputs.append(hidden[0])):
        (output,) = model(packed)
    tokens = len(rows.input_ids)
    states = outputs[0][0, :tokens] if padding is None else token_states(outputs, model.backbone, rows, task, padding)
    states = states.float().cpu()
    row_ids = packed.row_ids[:tokens]
    means = torch.zeros(len(rows), states.shape[1]).index_add_(0, row_ids, states) / row_ids.bincount()[:, None]
    read = model.read_tokens(rows, task)
    at_unit = states[read if len(read) == len(output.unit_rows) else rows.first_tokens]
    return output.logits.cpu(), torch.stack([at_unit, means[output.unit_rows]], 1)
