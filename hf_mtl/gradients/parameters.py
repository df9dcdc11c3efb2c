"""Which parameters the tasks share, and which belong to a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class ParameterTable:
    """Every trainable parameter of a model.

    The gradient method decides the gradient of the `shared` ones. One under `by_task` gets its task's own gradient,
    or the sum of their gradients if several tasks list it.
    """

    shared: Sequence[Tensor]
    by_task: Mapping[str, Sequence[Tensor]]

    @cached_property
    def task_specific(self) -> list[Tensor]:
        return list(dict.fromkeys(parameter for parameters in self.by_task.values() for parameter in parameters))

    @cached_property
    def has_ties(self) -> bool:
        return len(self.task_specific) < sum(map(len, self.by_task.values()))
