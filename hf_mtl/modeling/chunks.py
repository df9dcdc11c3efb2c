"""A language model's losses, without its logits for all tokens at once. They would be the step's largest tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

MOST_LOGITS = 2**26
_TOKEN_STEP = 128  # such a count needs no filler


def chunk_size(vocabulary: int) -> int:
    """In tokens."""
    return max(MOST_LOGITS // vocabulary // _TOKEN_STEP, 1) * _TOKEN_STEP


def chunked_losses(losses: Callable[[slice, Tensor], Tensor], features: Tensor, size: int, *, frozen: bool) -> Tensor:
    """`losses(tokens, their features)` for all tokens. It is `frozen` if only the features take a gradient."""
    found = []
    for number, piece in enumerate(features.split(size)):
        compute = partial(losses, slice(number * size, number * size + len(piece)))
        if not torch.is_grad_enabled() or forward_ad.unpack_dual(piece).tangent is not None:
            found.append(compute(piece))
        elif frozen:
            found.append(_LossesWithGradients.apply(piece, compute))
        else:  # the weights' gradient depends on how each loss is weighted later, so backward needs the logits again
            found.append(checkpoint(compute, piece, use_reentrant=False))
    return torch.cat(found)


class _LossesWithGradients(torch.autograd.Function):
    """Each token's loss depends on its own features alone, so its gradient can be taken now and scaled later."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.enable_grad():
            leaf = features.detach().requires_grad_()
            losses = compute(leaf)
            ctx.save_for_backward(*torch.autograd.grad(losses, leaf, torch.ones_like(losses)))
        return losses.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.view(-1, 1) * ctx.saved_tensors[0], None
