"""The refusals that several gradient methods share."""

from ..errors import UserError
from .base import StepTasks


def require_primary(tasks: StepTasks) -> None:
    if not any(tasks.primary):
        raise UserError("No primary task is trained. Give at least one task role 'primary' and a weight above 0.")


def require_both_roles(method: str, tasks: StepTasks) -> None:
    require_primary(tasks)
    if all(tasks.primary):
        raise UserError(
            f"gradient_method {method!r} needs an auxiliary task. "
            "Give a task role 'auxiliary', or use gradient_method 'sum'."
        )


def require_peers(method: str, tasks: StepTasks) -> None:
    require_primary(tasks)
    if len(tasks.names) < 2:
        raise UserError(
            f"gradient_method {method!r} compares tasks, but only {tasks.names[0]!r} is trained. "
            "Add a task, or use gradient_method 'sum'."
        )


def require_unit_weights(method: str, tasks: StepTasks) -> None:
    for name, weight in zip(tasks.names, tasks.weights, strict=True):
        if weight != 1:
            raise UserError(
                f"Task {name!r} has weight {weight:g}, but gradient_method {method!r} chooses the weights itself. "
                "Remove the weight, or use gradient_method 'sum' or 'unit_norm'."
            )
