"""Mask or project a noisy task's gradient by that of its trusted rows, before the gradient method sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..batching.sources import TaskBatch
from ..gradients.store import GradientStore
from ..kernels import to_host
from ..methods import projection_coefficient
from ..noise import Masking, Projection
from ..tasks import Task
from .objective import LossMask, LossWeight, Objective

_TRUSTED = 2  # keeps the trusted rows' dropout apart from the noisy rows'


@dataclass
class TrustedBatch:
    """This rank's trusted rows of one task in one step, and what is done with their gradient."""

    method: Masking | Projection
    batch: TaskBatch


class TrustedGradients:
    def __init__(self, objective: Objective[Any], tasks: Mapping[str, Task]) -> None:
        self._objective = objective
        self._tasks = tasks
        self._directions: GradientStore | None = None

    def backward(
        self,
        store: GradientStore,
        micro_batches: Sequence[Any],
        loss_weights: Mapping[str, LossWeight],
        trusted: Mapping[str, TrustedBatch],
        step: int,
        loss_scale: float,
    ) -> tuple[Tensor, dict[str, LossWeight], dict[str, float]]:
        """Leave each task's corrected gradient in its own slot.

        Returns the summed losses, the weights with which their passes can be repeated, and metrics for the log.
        """
        masked = {name: batch for name, batch in trusted.items() if isinstance(batch.method, Masking)}
        projected = {name: batch for name, batch in trusted.items() if name not in masked}
        masks = self._masks(masked, step, loss_scale)
        with_masks = {name: replace(weight, mask=masks.get(name)) for name, weight in loss_weights.items()}

        store.begin(len(loss_weights) + len(projected))
        sums = self._objective.backward(micro_batches, with_masks, store, [step])
        self._trusted_backward(store, projected, len(loss_weights), step, loss_scale)
        store.finish()

        metrics = {}
        for name, mask in masks.items():
            kept, units = self._objective.process_group.sum(mask.counts).tolist()
            metrics[f"{name}/masked"] = 1 - kept / units
            if getattr(masked[name].method, "normaliser", None) == "kept" and kept:
                store.fold(loss_weights[name].slot, loss_weights[name].slot, units / kept - 1)
        gram = store.gram() if projected else None
        for trusted_slot, name in enumerate(projected, len(loss_weights)):
            assert gram is not None
            own = store.task_specific_dots([store.task_specific[trusted_slot]] * store.slots)
            dots = torch.add(*to_host(gram[trusted_slot], own))
            coefficient = projection_coefficient(dots[loss_weights[name].slot].item(), dots[trusted_slot].item())
            store.fold(trusted_slot, loss_weights[name].slot, coefficient)
            metrics[f"{name}/trusted_weight"] = coefficient
        store.keep(len(loss_weights))
        for mask in masks.values():
            mask.direction = {}  # which may be a copy as large as the model
        return sums, with_masks, metrics

    def _masks(self, trusted: Mapping[str, TrustedBatch], step: int, loss_scale: float) -> dict[str, LossMask]:
        if not trusted:
            return {}
        store = self._directions = self._directions or self._objective.new_store()
        store.begin(len(trusted))
        self._trusted_backward(store, trusted, 0, step, loss_scale)
        store.finish()
        masks = {}
        for slot, (name, batch) in enumerate(trusted.items()):
            direction: dict[Tensor, Tensor] = store.gradient(slot)
            if loss_scale != 1:  # two scaled factors would overflow half precision
                direction = {parameter: gradient / loss_scale for parameter, gradient in direction.items()}
            per_row = getattr(batch.method, "unit", None) == "row" or not self._tasks[name].spec.per_word
            masks[name] = LossMask(direction, per_row, torch.zeros(2, device=self._objective.model.device))
        return masks

    def _trusted_backward(
        self, store: GradientStore, trusted: Mapping[str, TrustedBatch], first_slot: int, step: int, loss_scale: float
    ) -> None:
        if trusted:
            micro_batches = [[trusted[name].batch for name in trusted]]
            units = self._objective.units(micro_batches)
            weights = {
                name: LossWeight(slot, loss_scale / units[name]) for slot, name in enumerate(trusted, first_slot)
            }
            self._objective.backward(micro_batches, weights, store, [step, _TRUSTED])
