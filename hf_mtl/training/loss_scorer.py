"""`Trainer`'s prediction step for named losses."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size, nested_detach

from .. import compat
from ..step.named_losses import scalar
from . import devices


class LossScorer:
    """Keeps each loss's mean over an evaluation's rows. A loss without a name is kept under the empty one."""

    def __init__(self, trainer: Any, losses: Callable[..., tuple[Any, Any]]) -> None:
        self._trainer = trainer
        self._losses = losses
        self.begin()

    def begin(self) -> None:
        self._sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # of the loss, and of the rows

    @torch.no_grad()
    def step(self, inputs: Any, loss_only: bool, ignore_keys: list[str] | None) -> tuple[None, Any, Any]:
        """No loss, then the other outputs, then the labels: `label_names`, or the columns named after tasks."""
        trainer, inputs = self._trainer, compat.to_device(self._trainer, dict(inputs))
        names = trainer.label_names or [task.name for task in trainer.tasks]
        labels = tuple(inputs[name] for name in names if inputs.get(name) is not None)
        if trainer.label_names and not labels:
            found, outputs = None, trainer.model(**inputs)
        else:
            found, outputs = self._losses(inputs, with_outputs=not loss_only)
            rows = devices.real_rows(trainer.accelerator, trainer.args)
            if rows is not None and (first := devices.first_rows(inputs, max(rows, 1))):
                found, _ = self._losses(first)  # the last batches are filled up with repeated rows
            size = find_batch_size(inputs) or trainer.args.eval_batch_size
            self._add(found if isinstance(found, Mapping) else {"": found}, size if rows is None else min(rows, size))
        if loss_only:
            return None, None, None
        if isinstance(outputs, Mapping):
            config = getattr(trainer.model, "config", None)
            ignored = getattr(config, "keys_to_ignore_at_inference", []) if ignore_keys is None else ignore_keys
            outputs = tuple(value for name, value in outputs.items() if name not in (*ignored, "loss", "losses"))
        elif isinstance(outputs, tuple) and isinstance(found, Tensor):
            outputs = outputs[1:]
        return None, _unpacked(outputs), _unpacked(labels)

    def _add(self, losses: Mapping[str, Any], rows: int) -> None:
        for name in (name for name in losses if losses[name] is not None and rows):
            loss = scalar(losses, name).item()
            if math.isfinite(loss) or not self._trainer.args.logging_nan_inf_filter:
                self._sums[name] += loss * rows, rows

    def means(self) -> dict[str, float]:
        """Over all ranks, each of which must call this."""
        ranks = self._trainer.process_group.gather(dict(self._sums))
        totals = {name: np.sum([one[name] for one in ranks if name in one], 0) for rank in ranks for name in rank}
        return {name: float(loss / rows) for name, (loss, rows) in totals.items()}


def _unpacked(values: Any) -> Any:
    if isinstance(values, tuple) and len(values) < 2:
        values = values[0] if values else None
    return nested_detach(values)
