"""Generate a task's answers with the stock `generate`."""

from collections.abc import Sequence

import numpy as np
import torch

from .. import kernels
from ..data.rows import RowSource
from ..tasks import Task
from .model import MultiTaskModel
from .padded import padded_inputs

_BATCH_ROWS = 32


@torch.no_grad()
def generate(
    model: MultiTaskModel, prompts: RowSource, task: Task, batch_size: int | None, index: Sequence[int] | np.ndarray
) -> list[str]:
    """Greedily, up to `max_length` new tokens. `prompts` were tokenised without labels."""
    assert model.tokenizer is not None and task.max_length is not None
    stock, index = model.eval().head(task.name).whole(), np.asarray(index)
    order, size = np.argsort(-prompts.token_counts()[index], kind="stable"), batch_size or _BATCH_ROWS
    ends = stock.generation_config.eos_token_id
    ends = sorted({*(ends if isinstance(ends, list) else [ends]), model.tokenizer.eos_token_id} - {None})
    continues = not model.config.is_encoder_decoder
    positions = getattr(model.config, "max_position_embeddings", None) or 2**31
    texts, forwards = [""] * len(index), kernels.faster_forwards(stock)
    for batch in (order[start : start + size] for start in range(0, len(order), size)):
        inputs = padded_inputs(prompts.take(index[batch]), model.backbone, left=continues)
        given = inputs["input_ids"].shape[1] if continues else 1
        with kernels.replaced_forwards(forwards):
            ids = stock.generate(
                **{name: values for name, values in inputs.items() if name != "token_type_ids"},
                max_new_tokens=max(min(task.max_length, positions - given), 1),
                max_length=None,
                do_sample=False,
                use_cache=True,
                eos_token_id=ends or None,
                pad_token_id=model.config.pad_token_id,
            )
        for row, text in zip(
            batch, model.tokenizer.batch_decode(ids[:, given:], skip_special_tokens=True), strict=True
        ):
            texts[row] = text.strip()
    return texts
