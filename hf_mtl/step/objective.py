"""What a step minimises: batches in, named losses out."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batching.packing import SetRowIds
from ..gradients.engine import Forward, LoopEngine
from ..gradients.parameters import ParameterTable
from ..gradients.process_group import ProcessGroup
from ..gradients.segments import SlotLoss
from ..gradients.shards import is_sharded
from ..gradients.store import GradientStore

logger = logging.getLogger("hf_mtl")


@dataclass
class LossMask:
    """Only the rows, or else tokens, whose gradient agrees with `direction` are learned from."""

    direction: Mapping[Tensor, Tensor]
    per_row: bool
    counts: Tensor  # this rank's labelled units: kept, and all


@dataclass(frozen=True)
class LossWeight:
    """What a task's summed loss is multiplied by, and which of the store's slots gets its gradient."""

    slot: int
    multiplier: float
    mask: LossMask | None = None


class TaskLoss(NamedTuple):
    task: str
    losses: Tensor  # [units]
    rows: range  # of the forward pass
    unit_rows: Tensor  # [units]


class ForwardPass(NamedTuple):
    losses: Callable[[SetRowIds], list[TaskLoss]]
    backward: Callable[[Forward, GradientStore], Any]  # runs the pass, and adds its gradients to the store


class Objective[MicroBatch](ABC):
    """A task's loss is the sum of its units' losses over the global batch, divided by their number.

    A `key` seeds dropout, so that a pass can be repeated.
    """

    def __init__(
        self, model: nn.Module, parameters: ParameterTable, engine: LoopEngine, process_group: ProcessGroup
    ) -> None:
        self.model: Any = model
        self.parameters = parameters
        self.engine = engine
        self.process_group = process_group
        # The ranks over which a sum over parameters must be completed.
        self.shard_group = process_group if is_sharded(engine.parameters[0]) else ProcessGroup()

    @property
    def device(self) -> torch.device:
        return self.engine.parameters[0].device

    @abstractmethod
    def units(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Each task's labelled units in the global batch. Tasks without any are left out."""

    @abstractmethod
    def forward_passes(
        self, micro_batch: MicroBatch, loss_weights: Mapping[str, LossWeight], key: Sequence[int]
    ) -> Generator[ForwardPass]:
        """The passes that give these tasks' losses. Finish each before asking for the next."""

    def tokens(self, micro_batches: Sequence[MicroBatch]) -> int:
        """This rank's tokens, as far as `Trainer` has not counted them itself."""
        return 0

    def new_store(self) -> GradientStore:
        return GradientStore(self.parameters, self.engine.tables, self.process_group)

    def backward(
        self,
        micro_batches: Sequence[MicroBatch],
        loss_weights: Mapping[str, LossWeight],
        store: GradientStore | None,
        key: Sequence[int],
    ) -> Tensor:
        """Add the tasks' weighted gradients to the store.

        Returns their summed losses over the global batch, in the order of `loss_weights` and still on the device.
        """
        zero, sums = torch.zeros((), device=self.device), None
        try:
            sums = self._run_passes(micro_batches, loss_weights, store, key)
        except torch.OutOfMemoryError:
            if not self.engine.release():
                raise
        if sums is None:  # only now is the failed pass's memory free. No other rank has waited for this one yet.
            logger.warning("Training goes on without CUDA graphs, because a batch needed their memory.")
            self._undo_passes(loss_weights, store)
            sums = self._run_passes(micro_batches, loss_weights, store, key)
        return self.process_group.sum(torch.stack([sums.get(name, zero) for name in loss_weights] or [zero]).float())

    def _undo_passes(self, loss_weights: Mapping[str, LossWeight], store: GradientStore | None) -> None:
        if store is not None:
            store.clear({weight.slot for weight in loss_weights.values()})
            self.model.zero_grad()
            for mask in filter(None, (weight.mask for weight in loss_weights.values())):
                mask.counts.zero_()

    def _run_passes(
        self,
        micro_batches: Sequence[MicroBatch],
        loss_weights: Mapping[str, LossWeight],
        store: GradientStore | None,
        key: Sequence[int],
    ) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}

        def slot_losses(forward_pass: ForwardPass, set_row_ids: SetRowIds) -> list[SlotLoss]:
            found = []
            for task, losses, rows, _ in forward_pass.losses(set_row_ids):
                total = losses.detach().sum()
                sums[task] = sums[task] + total if task in sums else total
                found.append(SlotLoss(loss_weights[task].slot, rows, losses * loss_weights[task].multiplier))
            return found

        for number, micro_batch in enumerate(micro_batches):
            with closing(self.forward_passes(micro_batch, loss_weights, self.micro_batch_key(key, number))) as passes:
                for forward_pass in passes:
                    if store is None:
                        slot_losses(forward_pass, lambda row_ids: None)
                    else:
                        forward_pass.backward(partial(slot_losses, forward_pass), store)
        return sums

    @torch.no_grad()
    def losses(
        self, micro_batches: Sequence[MicroBatch], loss_weights: Mapping[str, LossWeight], key: Sequence[int]
    ) -> dict[str, float]:
        """The same sums as `backward`, without gradients."""
        return dict(zip(loss_weights, self.backward(micro_batches, loss_weights, None, key).tolist(), strict=False))

    def micro_batch_key(self, key: Sequence[int], number: int) -> list[int]:
        return [*key, self.process_group.rank, number]
