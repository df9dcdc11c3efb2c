"""Bring each auxiliary gradient's size towards the primary one's, tensor by tensor."""

import copy
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import UserError
from .base import GradientMethod, StepTasks
from .checks import require_both_roles
from .fade import check_until, faded_weights


@dataclass
class MetaBalance(GradientMethod):
    relax: float = 0.7
    beta: float = 0.9
    strategy: Literal["A", "B", "C"] = "C"
    until: float | None = None  # the auxiliaries also fade out, as under `fade`
    # Each average is {"norms": one per tensor, "steps": how many went in}, or empty before the first.
    _target: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _auxiliaries: dict[str, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)

    name = "metabalance"
    citation = "He et al. (2022), MetaBalance"
    per_tensor = True
    uses_roles = True

    def __post_init__(self) -> None:
        for option, value in {"relax": self.relax, "beta": self.beta}.items():
            if not 0 <= value < 1:
                raise UserError(f"Option {option!r} of metabalance must be at least 0 and below 1, not {value}.")
        if self.strategy not in ("A", "B", "C"):
            raise UserError(f"Option 'strategy' of metabalance must be 'A', 'B' or 'C', not {self.strategy!r}.")
        if self.until is not None:
            check_until(self.name, self.until)

    def check(self, tasks: StepTasks) -> None:
        require_both_roles(self.name, tasks)

    def weigh(self, gram: Tensor, tasks: StepTasks) -> Tensor:
        averages = self._target, *self._auxiliaries.values()
        if any(len(average["norms"]) != len(gram) for average in averages if average):
            self._target, self._auxiliaries = {}, {}  # layers were frozen or thawed
        weights = gram.new_tensor(tasks.weights) if self.until is None else faded_weights(tasks, self.until)
        if any(tasks.primary):
            target = weights * torch.tensor(tasks.primary)
            self._record(self._target, gram @ target @ target)
        coefficients = weights.repeat(len(gram), 1)
        for index, name in enumerate(tasks.names):
            if not tasks.primary[index]:
                average = self._auxiliaries.setdefault(name, {})
                self._record(average, gram[:, index, index])
                if self._target:
                    coefficients[:, index] *= self._balance(average)
        return coefficients

    def _record(self, average: dict[str, Any], squared_norms: Tensor) -> None:
        norms = squared_norms.clamp(min=0).sqrt()
        steps = average.get("steps", 0) + 1
        # The bias-corrected moving average. The correction cancels in the ratio only if no task ever misses a step.
        rate = (1 - self.beta) / (1 - self.beta**steps)
        average.update(norms=norms.new_tensor(average.get("norms", 0.0)).lerp(norms, rate).tolist(), steps=steps)

    def _balance(self, average: dict[str, Any]) -> Tensor:
        target, auxiliary = torch.tensor([self._target["norms"], average["norms"]], dtype=torch.float64)
        ratio = torch.where(auxiliary > 0, target / auxiliary, 1.0)
        if self.strategy == "A":
            ratio = ratio.clamp(max=1)
        elif self.strategy == "B":
            ratio = ratio.clamp(min=1)
        return 1 + self.relax * (ratio - 1)

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({"target": self._target, "auxiliaries": self._auxiliaries})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._target, self._auxiliaries = copy.deepcopy((state["target"], state["auxiliaries"]))
