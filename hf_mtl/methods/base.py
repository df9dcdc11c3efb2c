"""What a gradient method and a loss scaling are handed, and what they return."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class StepTasks:
    """The tasks present in one step, in the order of the Gram matrix's rows."""

    names: tuple[str, ...]
    primary: tuple[bool, ...]
    weights: tuple[float, ...]  # `Task.weight` times the number of times that the task was drawn
    elapsed: float = 0.0  # the part of the schedule that lies before this step


class Stateful:
    """Something whose state goes into checkpoints, as JSON-serialisable values keyed by task name."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class GradientMethod(Stateful):
    """Decides how much of each task's gradient goes into the shared parameters' update."""

    name = "custom"
    citation = ""  # one plain line for the model card
    needs_gram = True  # if not, `weigh` gets None and all tasks share one backward pass
    per_tensor = False  # `weigh` gets [tensors, K, K] and returns [tensors, K]
    uses_roles = False  # samplers draw among the primaries and among the auxiliaries separately
    compares_peers = False  # samplers draw at least two distinct tasks
    shared_encoder = False  # the Gram matrix is of the gradients at the encoder's output; never `per_tensor`

    def check(self, tasks: StepTasks) -> None:
        """Raise `UserError` if the run's trained tasks do not suit this method. Called once, before step 1."""

    def weigh(self, gram: Tensor, tasks: StepTasks) -> Tensor:
        """Return K coefficients, `tasks.weights` included, for the tasks' gradients.

        `gram` is the finite [K, K] float64 CPU matrix of their inner products: after loss scaling, before weights.
        Any subset of the tasks may be present, even one without a primary.
        """
        raise NotImplementedError


class LossScaling(Stateful):
    """Decides what each task's loss is multiplied by."""

    name = "custom"
    citation = ""  # one plain line for the model card
    needs_priors = False

    def start(self, priors: dict[str, float]) -> None:
        """Receive, if `needs_priors`, each task's loss under the best prediction that ignores the text."""

    def needs_losses(self, names: tuple[str, ...]) -> bool:
        """Whether this step's factors depend on this step's losses, which keeps the tasks' gradients apart."""
        return False

    def factors(self, names: tuple[str, ...], losses: list[float] | None) -> list[float]:
        """Each task's multiplier. `losses` are the finite global losses, given only if `needs_losses`."""
        raise NotImplementedError
