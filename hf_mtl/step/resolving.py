"""Resolve a config's sampler, loss scaling and gradient method for a run's tasks, and refuse what cannot work."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import methods
from ..batching.loader import Loader
from ..config import MultiTaskConfig
from ..errors import UserError
from ..methods import GradientMethod, LossScaling, StepTasks
from ..options import is_one_of
from ..sampling import Arm, Planner, task_sampler

logger = logging.getLogger("hf_mtl")


@dataclass
class Methods:
    planner: Planner
    scaling: LossScaling
    method: GradientMethod
    l2: str

    def log(self) -> None:
        logger.info(
            "sampler: %s, loss_scaling: %s, gradient_method: %s, tuning_free_l2: %s",
            *(self.planner.sampler.name, self.scaling.name, self.method.name, self.l2),
        )
        for note in self.planner.notes:
            logger.info(note)


def _automatic(args: MultiTaskConfig, loader: Loader[Any], frozen_backbone: bool) -> dict[str, str]:
    """What `auto` means in each field. benchmarks/README.md has the measurements."""
    plain = {"sampler": "all", "loss_scaling": "none", "gradient_method": "sum"}
    tasks = loader.tasks
    if len(tasks) == 1 or frozen_backbone or not is_one_of(args.gradient_method, "auto"):
        return plain
    if not all(task.primary for task in tasks):
        # `fade` would split any other sampler's draws by role, and so change the shares that the user asked for.
        sampler = task_sampler("all" if is_one_of(args.sampler, "auto") else args.sampler)
        return plain | {"gradient_method": "fade"} if sampler.takes_all or sampler.takes_primaries else plain
    # With one task in a step, clipping would undo weights and scalings, and no encoder pass could be shared.
    weighted = any(task.weight != 1 for task in tasks) or not is_one_of(args.loss_scaling, "auto", "none")
    by_size = "uniform" if None in loader.row_counts() else "temperature"
    return plain if weighted or len(loader.sources) < len(tasks) else plain | {"sampler": by_size}


def resolve_methods(
    args: MultiTaskConfig, loader: Loader[Any], order: Sequence[str], *, frozen_backbone: bool
) -> Methods:
    """Fresh objects, in their initial state. `order` is that in which the user listed the tasks."""
    automatic = _automatic(args, loader, frozen_backbone)

    def given(name: str) -> Any:
        choice = getattr(args, name)
        return automatic[name] if is_one_of(choice, "auto") else choice

    tasks = sorted(loader.tasks, key=lambda task: order.index(task.name))
    if not any(task.primary for task in tasks):
        raise UserError("Every run needs a primary task with a weight above 0. Set one task's role to 'primary'.")
    method = methods.gradient_method(given("gradient_method"))
    names, primary, weights = zip(*((task.name, task.primary, task.weight) for task in tasks), strict=True)
    method.check(StepTasks(names, primary, weights))
    if frozen_backbone and method.needs_gram:
        raise UserError(
            f"The backbone is frozen, or the losses share no parameter, so {method.name!r} has no shared gradients to "
            "weigh. Use 'sum'."
        )

    scaling = methods.loss_scaling(given("loss_scaling"))
    if scaling.needs_priors:
        scaling.start({task.name: source.prior_loss(task) for source in loader.sources for task in source.tasks})

    l2 = methods.tuning_free_l2(args.tuning_free_l2)
    if l2 != "off" and args.weight_decay > 0:
        raise UserError("tuning_free_l2 takes the place of weight decay. Set weight_decay to 0, or turn it off.")

    arms = [
        Arm(task.name, task.primary, rows, loader.layout.rows_per_draw(task), number)
        for number, (source, rows) in enumerate(zip(loader.sources, loader.row_counts(), strict=True))
        for task in source.tasks
    ]
    distinct = 2 if method.compares_peers else 1
    planner = Planner(
        task_sampler(given("sampler")), arms, by_role=method.uses_roles, min_distinct=distinct, seed=loader.seed
    )
    return Methods(planner, scaling, method, l2)
