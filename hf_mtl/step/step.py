"""From a plan to `.grad`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..data.feed import Feed
from ..methods import GradientMethod, LossScaling, StepTasks
from .passes import MicroBatches, Passes, Route
from .shared_encoder import output_gram
from .steering import Steer, Steering

_NEGLIGIBLE = 1e-6


@dataclass
class StepResult:
    """What samplers and logs may know of a step. Tasks without labelled units are absent from `losses`."""

    number: int
    plan: Mapping[str, int]
    micro_batches: MicroBatches
    units: dict[str, float]
    loss_scale: float  # of mixed precision; gradients in the store carry it
    routes: dict[str, Route] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    loss: float = 0.0  # the tasks' weighted sum, before loss scaling
    figures: dict[str, float] = field(default_factory=dict)
    gram: Tensor | None = None  # [tasks, tasks] of the unscaled losses, if their gradients were kept apart
    non_finite: tuple[str, ...] = ()  # the tasks to blame; the step must not be applied


class Step:
    def __init__(
        self, passes: Passes, feed: Feed, method: GradientMethod, scaling: LossScaling, *, keep_apart: bool = False
    ) -> None:
        """`keep_apart` leaves each task's gradient in the store even if the method does not need it."""
        self.feed = feed
        self.method = method
        self.scaling = scaling
        self.use(passes)
        self.keep_apart = keep_apart

    def use(self, passes: Passes) -> None:
        """Call again whenever layers are frozen or thawed."""
        self.passes = passes
        self.store = passes.new_store()
        self._steering = Steering(passes)

    def run(
        self, plan: Mapping[str, int], number: int, loss_scale: float, steers: Mapping[str, Steer], elapsed: float = 0.0
    ) -> StepResult:
        micro_batches = self.feed.draw(plan)
        result = StepResult(number, plan, micro_batches, self.passes.units(micro_batches), loss_scale)
        if not result.units:
            return result
        present = [self.passes.model.task(name) for name in result.units]
        tasks = StepTasks(
            tuple(result.units),
            tuple(task.primary for task in present),
            tuple(task.weight * plan[task.name] for task in present),
            elapsed,
        )
        exact_gram = self.method.needs_gram and not self.method.shared_encoder
        if (
            exact_gram
            or steers
            or self.keep_apart
            or (self.scaling.needs_losses(tasks.names) and not self.method.shared_encoder)
        ):
            self._apart(result, tasks, {name: steer for name, steer in steers.items() if name in result.units})
        else:
            self._together(result, tasks)
        result.loss = sum(weight * result.losses[name] for name, weight in zip(tasks.names, tasks.weights, strict=True))
        return result

    def _apart(self, result: StepResult, tasks: StepTasks, steers: Mapping[str, Steer]) -> None:
        """One gradient for each task, combined afterwards."""
        self._backward(result, self._own_routes(result), steers)
        grams = self.store.gram(per_tensor=self.method.per_tensor) / result.loss_scale**2
        result.gram = grams.sum(0) if self.method.per_tensor else grams
        if self._blame(result, result.gram):
            return
        if self.method.shared_encoder:
            grams = self._output_gram(result)
        factors, coefficients = self._weigh(result, tasks, grams)
        own = factors * torch.tensor(tasks.weights)
        self.store.assign(coefficients * factors, own.tolist())
        norms = result.gram.diagonal().sqrt().tolist()
        result.figures.update({f"{name}/gradient_norm": norm for name, norm in zip(tasks.names, norms, strict=True)})

    def _together(self, result: StepResult, tasks: StepTasks) -> None:
        """The coefficients are known beforehand, so one gradient holds all tasks."""
        grams = self._output_gram(result) if self.method.shared_encoder else None
        if grams is not None and self._blame(result, grams):
            return
        factors, coefficients = self._weigh(result, tasks, grams)
        # A head takes its task's own gradient, which is recovered by division, so no coefficient may quite be zero.
        carried = torch.where(coefficients.abs() < _NEGLIGIBLE, _NEGLIGIBLE, coefficients)
        multipliers = (carried * factors * result.loss_scale).tolist()
        self._backward(
            result, {name: Route(0, m / result.units[name]) for name, m in zip(tasks.names, multipliers, strict=True)}
        )
        if self._blame(result, self.store.gram()):
            return
        self.store.assign_only_slot()
        for name, weight, coefficient in zip(tasks.names, tasks.weights, carried.tolist(), strict=True):
            for parameter in self.passes.model.head(name).parameters() if weight != coefficient else ():
                if parameter.grad is not None and parameter in self.store.heads[0]:
                    parameter.grad *= weight / coefficient

    def _own_routes(self, result: StepResult) -> dict[str, Route]:
        return {name: Route(slot, result.loss_scale / units) for slot, (name, units) in enumerate(result.units.items())}

    def _backward(
        self, result: StepResult, routes: dict[str, Route], steers: Mapping[str, Steer] | None = None
    ) -> None:
        if steers:
            sums, result.figures = self._steering.backward(
                self.store, result.micro_batches, routes, steers, result.number, result.loss_scale
            )
        else:
            self.store.begin(1 + max(route.slot for route in routes.values()))
            sums = self.passes.backward(result.micro_batches, routes, self.store, [result.number])
            self.store.finish()
        result.routes, result.losses = routes, {name: total / result.units[name] for name, total in sums.items()}

    def _output_gram(self, result: StepResult) -> Tensor:
        gram, sums = output_gram(self.passes, result.micro_batches, self._own_routes(result), [result.number])
        result.losses = {name: total / result.units[name] for name, total in sums.items()}
        return gram / result.loss_scale**2

    def _weigh(self, result: StepResult, tasks: StepTasks, grams: Tensor | None) -> tuple[Tensor, Tensor]:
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
        result.figures.update({f"{name}/weight": weight for name, weight in zip(tasks.names, weights, strict=True)})
        return factors, coefficients

    def _blame(self, result: StepResult, gram: Tensor) -> bool:
        """Name the tasks whose loss or gradient is not finite, before any method's state sees them."""
        squares = gram.diagonal().tolist()
        if result.routes:
            squares = (gram.diagonal() + self.store.head_dots(self.store.heads)).tolist()
        slots = {name: route.slot for name, route in (result.routes or self._own_routes(result)).items()}
        by_loss = tuple(name for name, loss in result.losses.items() if not math.isfinite(loss))
        result.non_finite = by_loss or tuple(name for name, slot in slots.items() if not math.isfinite(squares[slot]))
        return bool(result.non_finite)
