"""Compute the tasks' gradients, and combine them into `.grad`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels import to_host
from ..methods import GradientMethod, LossScaling, StepTasks
from ..tasks import Task
from .objective import LossWeight, Objective
from .shared_encoder import output_gram
from .task_objective import TaskObjective
from .trusted_gradients import TrustedBatch, TrustedGradients

_NEGLIGIBLE = 1e-6


@dataclass
class StepResult:
    """What samplers and logs may know of a step. Tasks without labelled units are absent from `losses`."""

    number: int
    plan: Mapping[str, int]
    micro_batches: Sequence[Any]
    loss_scale: float = 1.0  # of mixed precision; gradients in the store carry it
    units: dict[str, float] = field(default_factory=dict)
    loss_weights: dict[str, LossWeight] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    loss: float = 0.0  # the tasks' weighted sum, before loss scaling
    metrics: dict[str, float] = field(default_factory=dict)
    gram: Tensor | None = None  # [tasks, tasks] of the unscaled losses, if each task's gradient was computed
    non_finite: tuple[str, ...] = ()  # the tasks to blame

    @property
    def applies(self) -> bool:
        """Whether there is an update for the optimiser."""
        return bool(self.losses) and not self.non_finite


class GradientCombiner:
    """With `per_task`, the store gets each task's gradient even if the method needs only their weighted sum."""

    def __init__(
        self,
        objective: Objective[Any],
        tasks: Sequence[Task],
        method: GradientMethod,
        scaling: LossScaling,
        *,
        per_task: bool = False,
    ) -> None:
        self.method = method
        self.scaling = scaling
        self.per_task = per_task
        self._tasks = {task.name: task for task in tasks}
        self.use(objective)

    def use(self, objective: Objective[Any]) -> None:
        """Call again whenever layers are frozen or thawed."""
        self.objective = objective
        self.store = objective.new_store()
        self._trusted_gradients = TrustedGradients(objective, self._tasks)

    def run(self, result: StepResult, trusted: Mapping[str, TrustedBatch], elapsed: float = 0.0) -> None:
        """Set `.grad` for the step that `result` begins to describe, and fill in the rest."""
        result.units = self.objective.units(result.micro_batches)
        if not result.units:
            return
        present = [self._tasks[name] for name in result.units]
        tasks = StepTasks(
            tuple(result.units),
            tuple(task.primary for task in present),
            tuple(task.weight * result.plan[task.name] for task in present),
            elapsed,
        )
        needs_backward = self.method.needs_gram or self.scaling.needs_losses(tasks.names)
        if (
            (needs_backward and not self.method.shared_encoder)
            or trusted
            or self.per_task
            or self.objective.parameters.has_ties
        ):
            self._weigh_gradients(result, tasks, {name: trusted[name] for name in trusted if name in result.units})
        else:
            self._weigh_losses(result, tasks)
        result.loss = sum(weight * result.losses[name] for name, weight in zip(tasks.names, tasks.weights, strict=True))

    def _weigh_gradients(self, result: StepResult, tasks: StepTasks, trusted: Mapping[str, TrustedBatch]) -> None:
        """One gradient for each task, combined afterwards."""
        grams = self._backward(result, _slot_for_each(result), trusted, per_tensor=self.method.per_tensor)
        result.gram = grams.sum(0) if self.method.per_tensor else grams
        if result.non_finite:
            return
        if self.method.shared_encoder:
            grams = self._output_gram(result)
            if result.non_finite:
                return
        factors, coefficients = self._coefficients(result, tasks, grams)
        self.store.assign(coefficients * factors, (factors * torch.tensor(tasks.weights)).tolist())
        norms = result.gram.diagonal().sqrt().tolist()
        result.metrics.update({f"{name}/gradient_norm": norm for name, norm in zip(tasks.names, norms, strict=True)})

    def _weigh_losses(self, result: StepResult, tasks: StepTasks) -> None:
        """The coefficients are known beforehand, so one gradient holds all tasks."""
        grams = self._output_gram(result) if self.method.shared_encoder else None
        if result.non_finite:
            return
        factors, coefficients = self._coefficients(result, tasks, grams)
        # A task's own parameters get its unweighted gradient back by division, so no coefficient may quite be zero.
        coefficients = torch.where(coefficients.abs() < _NEGLIGIBLE, _NEGLIGIBLE, coefficients)
        multipliers = zip(tasks.names, (coefficients * factors * result.loss_scale).tolist(), strict=True)
        self._backward(result, {name: LossWeight(0, value / result.units[name]) for name, value in multipliers})
        if result.non_finite:
            return
        self.store.assign_only_slot()
        for name, weight, coefficient in zip(tasks.names, tasks.weights, coefficients.tolist(), strict=True):
            for parameter in self.objective.parameters.by_task[name] if weight != coefficient else ():
                if parameter.grad is not None:
                    parameter.grad *= weight / coefficient

    def _backward(
        self,
        result: StepResult,
        loss_weights: dict[str, LossWeight],
        trusted: Mapping[str, TrustedBatch] | None = None,
        *,
        per_tensor: bool = False,
    ) -> Tensor:
        """Fill the store, and read all that the step needs from the device at once. Returns the slots' Gram matrix."""
        if trusted:
            sums, loss_weights, result.metrics = self._trusted_gradients.backward(
                self.store, result.micro_batches, loss_weights, trusted, result.number, result.loss_scale
            )
        else:
            self.store.begin(1 + max(weight.slot for weight in loss_weights.values()))
            sums = self.objective.backward(result.micro_batches, loss_weights, self.store, [result.number])
            self.store.finish()
        sums, grams, squares = to_host(sums, self.store.gram(per_tensor=per_tensor), self.store.task_specific_squares())
        result.loss_weights = loss_weights
        _note_losses(result, loss_weights, sums, squares + (grams.sum(0) if per_tensor else grams).diagonal())
        return grams / result.loss_scale**2

    def _output_gram(self, result: StepResult) -> Tensor:
        assert isinstance(self.objective, TaskObjective)
        gram, sums = output_gram(self.objective, result.micro_batches, _slot_for_each(result), [result.number])
        _note_losses(result, _slot_for_each(result), sums, gram.diagonal())
        return gram / result.loss_scale**2

    def _coefficients(self, result: StepResult, tasks: StepTasks, grams: Tensor | None) -> tuple[Tensor, Tensor]:
        """The loss scaling's factors, and the method's coefficients for the scaled gradients."""
        losses = [result.losses[name] for name in tasks.names] if self.scaling.needs_losses(tasks.names) else None
        factors = torch.tensor(self.scaling.factors(tasks.names, losses), dtype=torch.float64)
        gram = None
        if grams is not None and self.method.needs_gram:
            gram = grams * factors.outer(factors)
        coefficients = torch.as_tensor(self.method.weigh(gram, tasks), dtype=torch.float64)  # type: ignore[arg-type]
        logged = coefficients
        if gram is not None and coefficients.ndim == 2:  # a mean by size: a key bias's gradient is only rounding
            squares = gram.diagonal(dim1=1, dim2=2) + 1e-300
            logged = (coefficients * squares).sum(0) / squares.sum(0)
        weights = (logged * factors).tolist()
        result.metrics.update({f"{name}/weight": weight for name, weight in zip(tasks.names, weights, strict=True)})
        return factors, coefficients


def _note_losses(result: StepResult, loss_weights: Mapping[str, LossWeight], sums: Tensor, squares: Tensor) -> None:
    """Also name the tasks whose loss or slot's squared norm is not finite, before any method's state sees them."""
    result.losses = {name: total / result.units[name] for name, total in zip(loss_weights, sums.tolist(), strict=True)}
    is_finite = squares.isfinite().tolist()
    by_loss = tuple(name for name, loss in result.losses.items() if not math.isfinite(loss))
    result.non_finite = by_loss or tuple(name for name, weight in loss_weights.items() if not is_finite[weight.slot])


def _slot_for_each(result: StepResult) -> dict[str, LossWeight]:
    return {name: LossWeight(slot, result.loss_scale / result.units[name]) for slot, name in enumerate(result.units)}
