"""A stock model's own loss, as `Trainer` computes it on its own batches."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor, nn

from ..batching.collating import as_task_batch, is_packable
from ..batching.loader import TrainerBatch
from ..batching.packing import SetRowIds
from ..gradients.engine import LoopEngine
from ..gradients.parameters import ParameterTable
from ..gradients.process_group import ProcessGroup
from ..gradients.shards import reshard
from ..tasks import Task
from .objective import ForwardPass, LossWeight, Objective, TaskLoss
from .task_objective import TaskObjective


class ModelObjective(Objective[TrainerBatch]):
    """One task, to which every parameter is shared.

    Args:
        compute_loss: A micro-batch's share of this rank's loss. The ranks' losses are averaged.
        packed: The same loss without padding, if it is known to be the same. It takes the batches that it can.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        compute_loss: Callable[[TrainerBatch], Tensor],
        process_group: ProcessGroup,
        packed: TaskObjective | None = None,
    ) -> None:
        self._autograd = LoopEngine(model)
        parameters = ParameterTable(self._autograd.parameters, {task.name: []})
        super().__init__(model, parameters, packed.engine if packed else self._autograd, process_group)
        self.packed = packed
        self._task = task
        self._compute_loss = compute_loss

    def units(self, micro_batches: Sequence[TrainerBatch]) -> dict[str, float]:
        return {self._task.name: 1.0}  # the loss is a mean already

    def forward_passes(
        self, micro_batch: TrainerBatch, loss_weights: Mapping[str, LossWeight], key: Sequence[int]
    ) -> Generator[ForwardPass]:
        task, ranks = self._task, self.process_group.size
        if self.packed is None or not is_packable(micro_batch.inputs, task, self.model.config):
            yield ForwardPass(partial(self._padded_loss, micro_batch), self._autograd.backward)
            reshard(self.model)
            return
        batch, count = as_task_batch(micro_batch.inputs, task, self.model.config), micro_batch.num_items_in_batch
        units = batch.labelled_units(task) * micro_batch.accumulation * ranks if count is None else float(count)
        # A packed pass seeds its dropout, which must not change what the script's sampler and collator draw.
        with torch.random.fork_rng([]), closing(self.packed.forward_passes([batch], loss_weights, key)) as passes:
            for forward_pass in passes:
                yield forward_pass._replace(losses=partial(_divided, forward_pass, units or 1.0))

    def _padded_loss(self, micro_batch: TrainerBatch, set_row_ids: SetRowIds) -> list[TaskLoss]:
        loss = self._compute_loss(micro_batch) / self.process_group.size
        return [TaskLoss(self._task.name, loss.reshape(1), range(1), torch.zeros(1, dtype=torch.long))]


def _divided(forward_pass: ForwardPass, units: float, set_row_ids: SetRowIds) -> list[TaskLoss]:
    return [loss._replace(losses=loss.losses / units) for loss in forward_pass.losses(set_row_ids)]
