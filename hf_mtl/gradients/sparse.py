"""Plain autograd that skips what is zero: embedding rows that were not looked up, and tokens without a gradient."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from .. import kernels
from .engine import Forward, LoopEngine
from .store import GradientStore

_SMALLEST_PRODUCT = 2**21  # multiplications, below which looking for zeros costs more than it saves
_MOST_KEPT = 0.9


class _SkippingLinear(torch.autograd.Function):
    """Padding has no gradient, nor in the last layer have the tokens that no head reads."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return functional.linear(inputs, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (inputs, weight), (for_inputs, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        lines, gradient = inputs.reshape(-1, weight.shape[1]), gradient.reshape(-1, len(weight))
        kept, tokens = None, len(lines)
        if not torch.is_grad_enabled():  # a second derivative needs the zeros too
            found = ((gradient.amax(1) != 0) | (gradient.amin(1) != 0)).nonzero()[:, 0]
            if len(found) <= _MOST_KEPT * tokens:
                kept, gradient = found, gradient.index_select(0, found)
                lines = lines.index_select(0, kept) if for_weight else lines
        onward = gradient @ weight if for_inputs else None
        if onward is not None and kept is not None:
            onward = onward.new_zeros(tokens, weight.shape[1]).index_copy_(0, kept, onward)
        return (
            None if onward is None else onward.view(inputs.shape),
            gradient.T @ lines if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _skipping_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    """On an accelerator, counting the tokens would wait for the device."""
    skips = (
        not torch.compiler.is_compiling()
        and type(input) is Tensor
        and type(layer.weight) is nn.Parameter
        and input.is_cpu
        and input.layout == torch.strided
        and not input.is_nested
        and input.is_floating_point()
        and input.numel() * len(layer.weight) >= _SMALLEST_PRODUCT
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )
    return (_SkippingLinear.apply if skips else functional.linear)(input, layer.weight, layer.bias)


class SparseEngine(LoopEngine):
    """For any model, and losses that may couple rows. A table that is also used in another way stays exact."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
        self._embeddings = [
            layer
            for layer in model.modules()
            if type(layer) is nn.Embedding
            and holders[id(layer.weight)] == 1
            and layer.weight.requires_grad
            and not (layer.sparse or layer.scale_grad_by_freq)
        ]
        self.tables = [layer.weight for layer in self._embeddings]  # type: ignore[misc]
        self._forwards: dict[nn.Module, Any] = {
            layer: partial(_skipping_forward, layer)
            for layer in model.modules()
            if type(layer) is nn.Linear and layer.weight.is_cpu and "forward" not in vars(layer)
        }

    def backward(self, forward: Forward, store: GradientStore) -> None:
        for layer in self._embeddings:
            layer.sparse = True
        try:
            with kernels.replaced_forwards(self._forwards):
                super().backward(forward, store)
        finally:
            for layer in self._embeddings:
                layer.sparse = False

    def _collect(self, store: GradientStore, slot: int) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                store.add_rows(slot, parameter, parameter.grad._indices()[0], parameter.grad._values())
                parameter.grad = None
        super()._collect(store, slot)
