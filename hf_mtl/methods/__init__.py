"""Gradients or losses in, weights out."""

from collections.abc import Mapping
from typing import Any

from ..options import choose
from .base import GradientMethod, LossScaling, Stateful, StepTasks
from .fade import Fade
from .l2 import cancel_growth_in_gradients, cancel_growth_in_update, tuning_free_l2
from .metabalance import MetaBalance
from .mgda import MGDA
from .projection import Projection, projection_coefficient
from .scalings import CurrentScaling, InitialScaling, NoScaling, PowerMeanScaling, PriorScaling
from .torchjd_aggregator import PREFIX, TorchJDAggregator
from .unit_norm import UnitNorm
from .weighted_sum import Sum

__all__ = [
    "GradientMethod",
    "LossScaling",
    "Stateful",
    "StepTasks",
    "cancel_growth_in_gradients",
    "cancel_growth_in_update",
    "gradient_method",
    "loss_scaling",
    "projection_coefficient",
    "tuning_free_l2",
]

GRADIENT_METHODS: dict[str, type[GradientMethod]] = {
    **{cls.name: cls for cls in (Sum, Fade, Projection, MetaBalance, MGDA, UnitNorm)},
    PREFIX + "<Aggregator>": TorchJDAggregator,  # listed when a name is unknown
}
LOSS_SCALINGS: dict[str, type[LossScaling]] = {
    cls.name: cls for cls in (NoScaling, InitialScaling, PriorScaling, CurrentScaling, PowerMeanScaling)
}


def gradient_method(choice: Any) -> GradientMethod:
    """Build the gradient method given as a name, a mapping or an object."""
    options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    name = options.pop("name", None)
    if isinstance(name, str) and name.startswith(PREFIX):
        return TorchJDAggregator(name.removeprefix(PREFIX), options)
    return choose("gradient_method", choice, GradientMethod, GRADIENT_METHODS)


def loss_scaling(choice: Any) -> LossScaling:
    """Build the loss scaling given as a name, a mapping or an object."""
    return choose("loss_scaling", choice, LossScaling, LOSS_SCALINGS)
