"""Each loss's derivative along one direction in weight space, from a single forward-mode pass."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed.fsdp import FSDPModule

from .shards import is_sharded


def forward_mode_warning_off() -> warnings.catch_warnings[None]:
    """torch's forward mode scripts its own decompositions on first use, and then warns of `torch.jit.script`."""
    return warnings.catch_warnings(action="ignore", category=FutureWarning)


@torch.no_grad()
def loss_alignments(
    model: nn.Module, direction: Mapping[Tensor, Tensor], losses: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """⟨∇ℓ, direction⟩ for every element ℓ of the tensors that `losses` computes by calling `model`."""
    with forward_mode_warning_off(), forward_ad.dual_level(), _moving_along(model, direction):
        duals = [forward_ad.unpack_dual(loss) for loss in losses()]
        return [torch.zeros_like(dual.primal) if dual.tangent is None else dual.tangent for dual in duals]


@contextmanager
def _moving_along(model: nn.Module, direction: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Parameters become dual numbers for as long as they are whole, which under FSDP is one layer at a time."""
    tangents = {
        (module, name): direction[parameter]
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in direction
    }
    swapped: list[dict[tuple[nn.Module, str], Any]] = []

    def enter(unit: nn.Module, inputs: Any) -> None:
        inside = set(unit.modules())
        values = {(module, name): module._parameters[name] for module, name in tangents if module in inside}
        swapped.append({at: v for at, v in values.items() if isinstance(v, nn.Parameter) and not is_sharded(v)})
        for (module, name), value in swapped[-1].items():
            module._parameters[name] = forward_ad.make_dual(value.detach(), tangents[module, name].to(value.dtype))  # type: ignore[assignment]

    def leave(*_: Any) -> None:
        for (module, name), value in swapped.pop().items():
            module._parameters[name] = value

    with ExitStack() as hooks:
        for unit in (module for module in model.modules() if module is model or isinstance(module, FSDPModule)):
            hooks.enter_context(unit.register_forward_pre_hook(enter))
            hooks.enter_context(unit.register_forward_hook(leave, prepend=True, always_call=True))
        yield


def agreeing(alignments: Tensor) -> Tensor:
    """1 where the alignment is positive, otherwise 0. Overflow stays visible, so that the step is skipped."""
    return (alignments > 0) + 0 * alignments
