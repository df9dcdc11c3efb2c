"""Tuning-free L2: cancel the part of a step that would lengthen the parameter vector θ."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..errors import unknown

MODES = {
    "off": "off",
    "coupled": "coupled",
    "decoupled": "decoupled",
    "true": "decoupled",
    "false": "off",
    "auto": "off",
}


def tuning_free_l2(choice: Any) -> str:
    """Normalise the setting to "off", "coupled" or "decoupled"."""
    key = "off" if choice is None else str(choice).lower()
    if key not in MODES:
        raise unknown("tuning_free_l2", choice, MODES)
    return MODES[key]


def _identity(partial: Tensor) -> Tensor:
    return partial


@torch.no_grad()
def cancel_growth_in_gradients(
    parameters: list[Tensor], gradients: list[Tensor], total: Callable[[Tensor], Tensor] = _identity
) -> Tensor:
    """Add c·θ to `gradients` in place and return c = max(0, −⟨g, θ⟩)/‖θ‖². `total` sums over parameter shards."""
    coefficient = _component(parameters, gradients, total).neg().clamp(min=0)
    for gradient, parameter in zip(gradients, parameters, strict=True):
        gradient.addcmul_(parameter, coefficient)
    return coefficient


@torch.no_grad()
def cancel_growth_in_update(
    before: list[Tensor], after: list[Tensor], total: Callable[[Tensor], Tensor] = _identity
) -> Tensor:
    """Subtract c·θ from `after` in place and return c = max(0, ⟨θ′ − θ, θ⟩)/‖θ‖². `total` sums over shards."""
    # Subtract first: ⟨θ′, θ⟩ − ‖θ‖² would be lost to rounding.
    moves = (new - old for new, old in zip(after, before, strict=True))
    coefficient = _component(before, moves, total).clamp(min=0)
    for new, old in zip(after, before, strict=True):
        new.addcmul_(old, coefficient, value=-1)
    return coefficient


def _component(parameters: list[Tensor], directions: Iterable[Tensor], total: Callable[[Tensor], Tensor]) -> Tensor:
    """⟨direction, θ⟩/‖θ‖², in float32 or better, without leaving the device."""
    if not parameters:
        return torch.zeros(())
    products = []
    for parameter, direction in zip(parameters, directions, strict=True):
        theta = parameter.flatten().to(torch.promote_types(parameter.dtype, torch.float32))
        products += [theta.dot(direction.flatten().to(theta.dtype)), theta.dot(theta)]
    dot, squared_norm = total(torch.stack(products).view(-1, 2).sum(0))
    return torch.where(squared_norm > 0, dot / squared_norm, 0.0)
