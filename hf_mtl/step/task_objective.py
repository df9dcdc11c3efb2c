"""The losses of a `MultiTaskModel`'s tasks."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import kernels
from ..batching.packing import PackedBatch, SetRowIds
from ..batching.sources import TaskBatch, weighted
from ..gradients.alignment import agreeing, loss_alignments
from ..gradients.engine import Forward, LoopEngine, OnePassEngine
from ..gradients.process_group import ProcessGroup
from ..gradients.sharded import ShardedEngine
from ..gradients.shards import reshard
from ..gradients.static import StaticEngine
from ..gradients.store import GradientStore
from ..kernels import to_device
from ..modeling.families import family
from ..modeling.model import MultiTaskModel
from ..tasks import BLANK, Task
from .objective import ForwardPass, LossMask, LossWeight, Objective, TaskLoss

type MicroBatches = Sequence[Sequence[TaskBatch]]


class TaskObjective(Objective[Sequence[TaskBatch]]):
    """With the one-pass engine a micro-batch's tasks are packed into one forward pass. Otherwise each has its own."""

    model: MultiTaskModel

    def __init__(
        self,
        model: MultiTaskModel,
        engine: LoopEngine,
        process_group: ProcessGroup,
        *,
        seed: int = 0,
        label_smoothing: float = 0.0,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        super().__init__(model, model.parameter_table(), engine, process_group)
        self.packed = isinstance(engine, OnePassEngine)
        self._is_sharded = isinstance(engine, ShardedEngine)  # then a layer has its weights only while it runs
        self.autocast = autocast
        self._splits_by_row = getattr(family(model.backbone), "splits_by_row", False)
        self._seed = seed
        self._label_smoothing = label_smoothing

    def units(self, micro_batches: MicroBatches) -> dict[str, float]:
        units: dict[str, float] = {}
        for batch in (batch for batches in micro_batches for batch in batches):
            for name in batch.tasks:
                units[name] = units.get(name, 0.0) + batch.labelled_units(self.model.task(name))
        totals = self.process_group.sum(torch.tensor(list(units.values()))).tolist()
        return {name: total for name, total in zip(units, totals, strict=True) if total > 0}

    def tokens(self, micro_batches: MicroBatches) -> int:
        return sum(len(batch.rows.input_ids) for batches in micro_batches for batch in batches)

    def forward_passes(
        self, micro_batch: Sequence[TaskBatch], loss_weights: Mapping[str, LossWeight], key: Sequence[int]
    ) -> Generator[ForwardPass]:
        with self.running():
            for packed in self.packed_batches(micro_batch, loss_weights, key):
                mask = loss_weights[packed.parts[0].tasks[0]].mask
                backward = self.engine.backward if mask is None else partial(self.masked_backward, packed, mask)
                with self.attending(mask):
                    yield ForwardPass(partial(self.task_losses, packed), backward)

    def attending(self, mask: LossMask | None) -> AbstractContextManager[Any]:
        """The fused kernels have no forward mode. They draw other dropout, so a repeated pass avoids them too."""
        return nullcontext() if mask is None or self._masks_in_backward(mask) else sdpa_kernel(SDPBackend.MATH)

    def _masks_in_backward(self, mask: LossMask) -> bool:
        return self.packed and mask.per_row and self._splits_by_row and not self._is_sharded

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds forward and backward passes."""
        static = self.engine if isinstance(self.engine, StaticEngine) else None
        with self.model.packing(static=static) if self.packed else nullcontext():
            yield
        reshard(self.model)

    def packed_batches(
        self, micro_batch: Sequence[TaskBatch], loss_weights: Mapping[str, LossWeight], key: Sequence[int]
    ) -> Iterator[PackedBatch]:
        """One for each forward pass, with the random generator seeded for it."""
        groups: dict[int | str, list[TaskBatch]] = {}
        for batch in micro_batch:
            tasks = tuple(name for name in batch.tasks if name in loss_weights)
            if self.packed and tasks and not any(loss_weights[name].mask for name in tasks):
                # A batch that needs several backward passes is kept from those that need fewer.
                backward_passes = len({loss_weights[name].slot for name in tasks})
                groups.setdefault(backward_passes, []).append(replace(batch, tasks=tasks))
            else:
                groups.update({name: [replace(batch, tasks=(name,))] for name in tasks})
        for turn, group in enumerate(groups.values()):
            self._seed_dropout(*key, turn)
            yield PackedBatch(group)

    def task_losses(self, packed: PackedBatch, set_row_ids: SetRowIds = lambda row_ids: None) -> list[TaskLoss]:
        batches, device = cast("Sequence[TaskBatch]", packed.parts), self.model.device

        def unit_losses(part: int, task: Task, units: slice, logits: Tensor) -> Tensor:
            targets = batches[part].targets(task)[units]
            if task.spec.language_model:
                targets = functional.pad(targets, (0, len(logits) - len(targets)), value=BLANK)
            elif len(targets) < len(logits):
                logits = logits[: len(targets)]
            with torch.autocast(device.type, enabled=False) if task.spec.language_model else nullcontext():
                return task.spec.loss(task, logits, to_device(targets, device), self._label_smoothing)

        with self.autocast():
            outputs = self.model(packed, set_row_ids, token_losses=unit_losses)
        found = []
        for part, name, values, unit_rows in outputs:
            batch, task = batches[part], self.model.task(name)
            if task.spec.language_model:
                losses = values[: len(batch.targets(task))]
            else:
                losses = unit_losses(part, task, slice(None), values)
            found.append(
                TaskLoss(name, weighted(task, batch.rows, losses), packed.rows(part), unit_rows[: len(losses)])
            )
        return found

    def masked_backward(self, packed: PackedBatch, mask: LossMask, forward: Forward, store: GradientStore) -> Tensor:
        """For a batch of one task. Returns the alignment that decided on each unit."""
        [batch] = packed.parts
        assert isinstance(batch, TaskBatch)
        task = self.model.task(batch.tasks[0])
        weights = to_device(task.spec.unit_weights(task, batch.targets(task)), self.model.device)
        unit_rows = np.repeat(np.arange(len(batch.rows)), batch.rows.unit_counts(task.spec.per_word))[: len(weights)]
        rows = to_device(unit_rows, self.model.device)

        def pooled(alignments: Tensor) -> Tensor:
            return (
                alignments.new_zeros(len(batch.rows)).index_add_(0, rows, alignments)[rows]
                if mask.per_row
                else alignments
            )

        engine = self.engine
        if isinstance(engine, OnePassEngine) and self._masks_in_backward(mask):
            alignments = engine.masked_backward(forward, store, mask.direction)[rows]
        elif isinstance(engine, OnePassEngine) and not (self._is_sharded or self._recomputes(packed)):
            alignments = engine.masked_backward_by_unit(forward, store, mask.direction, pooled)
        else:
            alignments = self._masked_in_two_passes(packed, mask, forward, store, pooled)
        mask.counts += torch.stack([weights @ (alignments > 0).to(weights), weights.sum()])
        return alignments

    def _recomputes(self, packed: PackedBatch) -> bool:
        """What the backward pass computes again cannot carry derivatives in the forward pass."""
        return self.model.backbone.is_activation_checkpointing or self.model.logits_chunk(packed) is not None

    def _masked_in_two_passes(
        self,
        packed: PackedBatch,
        mask: LossMask,
        forward: Forward,
        store: GradientStore,
        pooled: Callable[[Tensor], Tensor],
    ) -> Tensor:
        [alignments] = loss_alignments(self.model, mask.direction, lambda: [self.task_losses(packed)[0].losses])
        alignments = pooled(alignments)
        self._seed_dropout(*self._dropout_key)
        kept = agreeing(alignments)
        self.engine.backward(
            lambda set_row_ids: [replace(loss, losses=loss.losses * kept) for loss in forward(set_row_ids)], store
        )
        return alignments

    def _seed_dropout(self, *key: int) -> None:
        self._dropout_key = key
        seed = int(np.random.SeedSequence([self._seed, *key]).generate_state(1, np.uint64)[0])
        kernels.seed(seed, self.model.device)
