"""Losses that a script computes itself, each under a task's name."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import kernels
from ..batching.loader import TrainerBatch
from ..batching.packing import SetRowIds
from ..errors import UserError
from ..gradients.parameters import ParameterTable
from ..gradients.process_group import ProcessGroup
from ..gradients.sparse import SparseEngine
from ..gradients.store import GradientStore
from .objective import ForwardPass, LossWeight, Objective, TaskLoss

type Parts = Sequence[tuple[Sequence[str], TrainerBatch]]  # a micro-batch: each forward pass's tasks and inputs


def named_losses(output: Any) -> Any:
    """What a model's output holds under `losses`, if anything."""
    return output.get("losses") if isinstance(output, Mapping) else getattr(output, "losses", None)


def scalar(losses: Mapping[str, Any], name: str) -> Tensor:
    """The task's loss, without dimensions."""
    if (loss := losses.get(name)) is None:
        others = [key for key in losses if losses[key] is not None]
        raise UserError(
            f"Task {name!r}: its loss is missing from a batch, whose losses are {others}. Return it for each of the "
            "task's batches, as a zero tensor where no row has a label."
        )
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UserError(f"Task {name!r}: its loss must be a scalar tensor, but is {found}. Return the batch's mean.")
    return loss.reshape(())


class NamedLossObjective(Objective[Any]):
    """One forward pass for each dataset, and one backward pass for each slot whose losses come from it.

    A micro-batch is a `TrainerBatch` for all tasks, or a `TaskBatch` of `ScriptBatch` rows for each dataset.

    Args:
        loss_shares: The named tasks' losses in a micro-batch, as shares of this rank's. The ranks' are averaged.
        count_labels: `Trainer`'s `num_items_in_batch`, from one dataset's batches in a step.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: ParameterTable,
        loss_shares: Callable[[Sequence[str], TrainerBatch], Mapping[str, Tensor]],
        count_labels: Callable[[list[Any]], Tensor | None],
        process_group: ProcessGroup,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(model, parameters, SparseEngine(model), process_group)
        self._loss_shares = loss_shares
        self._count_labels = count_labels
        self._seed = seed
        self._seeds_dropout = False

    def units(self, micro_batches: Sequence[Any]) -> dict[str, float]:
        first = micro_batches[0]
        names = self.parameters.by_task if isinstance(first, TrainerBatch) else [n for b in first for n in b.tasks]
        return dict.fromkeys(names, 1.0)  # the losses are means already

    def tokens(self, micro_batches: Sequence[Any]) -> int:
        drawn = (batch for batches in micro_batches if not isinstance(batches, TrainerBatch) for batch in batches)
        return sum(int(batch.rows.lengths.sum()) for batch in drawn if "input_ids" in batch.rows.inputs)

    def backward(
        self,
        micro_batches: Sequence[Any],
        loss_weights: Mapping[str, LossWeight],
        store: GradientStore | None,
        key: Sequence[int],
    ) -> Tensor:
        # On `Trainer`'s own batches, dropout draws what it would in the unchanged script.
        self._seeds_dropout = not isinstance(micro_batches[0], TrainerBatch)
        if self._seeds_dropout:
            parts = list(zip(*map(self._counted, zip(*micro_batches, strict=True)), strict=True))
        else:
            parts = [((list(loss_weights), batch),) for batch in micro_batches]
        return super().backward(parts, loss_weights, store, key)

    def _counted(self, batches: Sequence[Any]) -> Parts:
        count = self._count_labels([batch.rows.inputs for batch in batches])
        return [(batch.tasks, TrainerBatch(batch.rows.inputs, count, len(batches))) for batch in batches]

    def forward_passes(
        self, micro_batch: Parts, loss_weights: Mapping[str, LossWeight], key: Sequence[int]
    ) -> Generator[ForwardPass]:
        for turn, (tasks, batch) in enumerate(micro_batch):
            if names := [name for name in tasks if name in loss_weights]:
                if self._seeds_dropout:
                    seed = np.random.SeedSequence([self._seed, *key, turn]).generate_state(1, np.uint64)[0]
                    kernels.seed(int(seed), self.device)
                yield ForwardPass(partial(self._task_losses, names, batch), self.engine.backward)

    def _task_losses(self, names: Sequence[str], batch: TrainerBatch, set_row_ids: SetRowIds) -> list[TaskLoss]:
        shares, row = self._loss_shares(names, batch), torch.zeros(1, dtype=torch.long)
        return [TaskLoss(name, shares[name].float()[None] / self.process_group.size, range(1), row) for name in names]
