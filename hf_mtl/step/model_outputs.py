"""Run the model over all rows of a dataset. Ranks share the rows, and each gets the whole result."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batching.rows import RowSource, positions, starts
from ..gradients.process_group import ProcessGroup
from ..gradients.shards import reshard
from ..modeling.features import logits_and_features
from ..modeling.model import MultiTaskModel
from ..modeling.scoring import row_logits
from ..noise import ModelOutputs
from ..noise.features import on_disk
from ..tasks import Task
from .noisy_tasks import NoisyTask
from .objective import Objective
from .task_objective import TaskObjective

_BATCH_ROWS = 64


def gathered_logits(
    model: MultiTaskModel,
    source: RowSource,
    tasks: Sequence[Task],
    process_group: ProcessGroup,
    batch_size: int | None = None,
    index: np.ndarray | None = None,
) -> dict[str, Tensor]:
    """Each task's logits for the rows `index`, by default all. Every row counts on exactly one rank."""
    index = np.arange(len(source)) if index is None else index
    local = np.array_split(index, process_group.size)[process_group.rank]
    # FSDP needs equally many passes on all ranks, so a rank that is one row short runs a spare one.
    spare = np.zeros(-(-len(index) // process_group.size) - len(local), dtype=np.int64)
    logits = row_logits(model, source, tasks, batch_size, np.concatenate([local, spare]), len(spare))
    reshard(model)
    shards = process_group.gather(logits)
    return {task.name: torch.cat([shard[task.name] for shard in shards]) for task in tasks}


@torch.no_grad()
def model_outputs(objective: Objective[Any], noisy: NoisyTask, *, features: bool = False) -> ModelOutputs:
    """For a noisy task's training and trusted rows."""
    assert isinstance(objective, TaskObjective)
    model, process_group = objective.model, objective.process_group
    with objective.autocast():
        if features:
            return _with_features(model, process_group, noisy)
        return ModelOutputs(
            gathered_logits(model, noisy.rows, [noisy.task], process_group, _BATCH_ROWS)[noisy.task.name]
        )


def _with_features(model: MultiTaskModel, process_group: ProcessGroup, noisy: NoisyTask) -> ModelOutputs:
    task = noisy.task
    order = np.argsort(-noisy.rows.token_counts(), kind="stable")
    batches = np.split(order, range(_BATCH_ROWS, len(order), _BATCH_ROWS))
    counts = noisy.labels.unit_counts
    first_units, found = starts(counts), None
    model.eval()
    with model.packing(prune=False) if model.can_pack else nullcontext():
        for turn in range(0, len(batches), process_group.size):
            # A rank that is a batch short repeats one: FSDP needs equally many passes on all ranks.
            rows = noisy.rows.take(batches[(turn + process_group.rank) % len(batches)])
            for index, logits, features in process_group.gather((rows.index, *logits_and_features(model, rows, task))):
                total = int(counts.sum())
                found = found or (torch.zeros(total, *logits.shape[1:]), on_disk(total, *features.shape[1:]))
                units = np.repeat(first_units[index], counts[index]) + positions(counts[index])
                found[0][units], found[1][units] = logits.float(), features
    reshard(model)
    assert found is not None
    return ModelOutputs(*found)
