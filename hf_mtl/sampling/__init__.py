"""Policies that choose the tasks of each step."""

from typing import Any

from ..options import choose
from .all_tasks import AllTasks
from .base import SIGNALS, Arm, Outcome, TaskSampler
from .counterfactual import Counterfactual
from .exp3 import Exp3
from .fixed import Fixed
from .flad import Flad
from .planner import Planner
from .proportional import Proportional
from .temperature import Temperature
from .uniform import Uniform

__all__ = ["SIGNALS", "Arm", "Outcome", "Planner", "TaskSampler", "task_sampler"]

SAMPLERS: dict[str, type[TaskSampler]] = {
    cls.name: cls for cls in (AllTasks, Fixed, Uniform, Proportional, Temperature, Exp3, Flad, Counterfactual)
}


def task_sampler(choice: Any) -> TaskSampler:
    """Build the sampler given as a name, a mapping or an object."""
    return choose("sampler", choice, TaskSampler, SAMPLERS)
