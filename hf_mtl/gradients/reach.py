"""Read from the autograd graph which parameters a loss depends on."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from .parameters import ParameterTable


def reached_parameters(loss: Tensor) -> set[Tensor]:
    """The leaves that its backward pass would give a gradient."""
    found = {loss} if loss.is_leaf and loss.requires_grad else set()
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            found.update([node.variable] if hasattr(node, "variable") else [])
    return found


def table_of(parameters: Sequence[Tensor], reached: Mapping[str, Collection[Tensor]]) -> ParameterTable:
    """What only one of several tasks reaches is that task's. The rest is shared, even what none has reached yet."""
    by_task: dict[str, list[Tensor]] = {name: [] for name in reached}
    shared: list[Tensor] = []
    for parameter in parameters:
        names = [name for name in reached if parameter in reached[name]]
        (by_task[names[0]] if len(names) == 1 < len(reached) else shared).append(parameter)
    return ParameterTable(shared, by_task)
