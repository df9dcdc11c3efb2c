"""How each type of layer turns its inputs and output gradients into weight gradients.

A weight gradient is a sum over tokens, so a rule can be applied to any run of them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from .. import kernels
from .alignment import forward_mode_warning_off
from .grouping import SlotGroups
from .segments import Segment, Unsplittable
from .store import GradientStore


class Rule:
    """For any layer that treats each token on its own. It runs the layer a second time, so common ones specialise."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.trained = {name: p for name, p in layer.named_parameters(recurse=False) if p.requires_grad}

    @property
    def beats_autograd(self) -> bool:
        """Whether the rule is the faster way even to a single gradient."""
        return False

    def cast(self, inputs: Tensor) -> Tensor:
        """The inputs as the layer computes with them, which is how they are kept for the backward pass."""
        return inputs

    def forward(self, inputs: Tensor) -> Tensor:
        """The layer's output, differentiable in the inputs only."""
        return self._call(inputs, {name: parameter.detach() for name, parameter in self.trained.items()})

    def accumulate(self, store: GradientStore, segments: Sequence[Segment], inputs: Tensor, gradient: Tensor) -> None:
        """Add each segment's weight gradients to its slot. `inputs` and `gradient` are [tokens, …]."""
        for slot, start, stop in segments:
            self._accumulate(store, slot, inputs[start:stop], gradient[start:stop])

    def accumulate_grouped(self, store: GradientStore, groups: SlotGroups, inputs: Tensor, gradient: Tensor) -> None:
        """The same for all slots at once. Here each token gets a copy of the weights, which suits a norm's."""
        if any(parameter.ndim != 1 for parameter in self.trained.values()):
            raise Unsplittable(f"a {type(self.layer).__name__} has no rule for all slots at once")
        copies = {name: p.detach().expand(len(inputs), -1).requires_grad_() for name, p in self.trained.items()}
        with torch.enable_grad():
            output = self._call(inputs, copies)
            by_token = torch.autograd.grad(output, list(copies.values()), gradient)
        for parameter, found in zip(self.trained.values(), by_token, strict=True):
            groups.add_sums(store.by_slot(parameter), found)

    def _accumulate(self, store: GradientStore, slot: int, inputs: Tensor, gradient: Tensor) -> None:
        parameters = list(self.trained.values())
        with torch.enable_grad():
            output = self._call(inputs.to(parameters[0].dtype) if inputs.is_floating_point() else inputs, {})
        for parameter, found in zip(parameters, torch.autograd.grad(output, parameters, gradient), strict=True):
            store.add(slot, parameter, found)

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        """How fast the output changes as the weights move along `direction`."""
        weights = {name: parameter.detach() for name, parameter in self.trained.items()}
        tangents = {name: direction[parameter].to(parameter.dtype) for name, parameter in self.trained.items()}
        inputs = inputs.to(next(iter(weights.values())).dtype) if inputs.is_floating_point() else inputs
        with forward_mode_warning_off():
            return torch.func.jvp(partial(self._call, inputs), (weights,), (tangents,))[1]

    def slope(self, inputs: Tensor, tangent: Tensor | None, direction: Mapping[Tensor, Tensor]) -> Tensor:
        """The same while the inputs change too, at the rate `tangent`. Call it within a level of forward mode."""
        weights = {
            name: forward_ad.make_dual(parameter.detach(), direction[parameter].to(parameter.dtype))
            for name, parameter in self.trained.items()
            if parameter in direction
        }
        output = self._call(
            inputs if tangent is None else forward_ad.make_dual(inputs.detach(), tangent.detach()), weights
        )
        found = forward_ad.unpack_dual(output).tangent
        return torch.zeros_like(output) if found is None else found

    def _call(self, inputs: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
        # `functional_call` would come back to the replaced `forward`.
        self.layer._parameters.update(parameters)
        try:
            return type(self.layer).forward(self.layer, inputs)
        finally:
            self.layer._parameters.update(self.trained)


class LinearRule(Rule):
    @property
    def beats_autograd(self) -> bool:
        return self.layer.weight.numel() >= kernels.LARGE_WEIGHT

    def cast(self, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        is_cast = torch.is_autocast_enabled(kind) and inputs.dtype == torch.float32
        return inputs.to(torch.get_autocast_dtype(kind)) if is_cast else inputs

    def forward(self, inputs: Tensor) -> Tensor:
        return kernels.constant_linear(self.layer, inputs)

    def _factors(self, inputs: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The weight's gradient is `left.T @ right`."""
        return gradient, inputs.to(gradient.dtype)

    def accumulate_grouped(self, store: GradientStore, groups: SlotGroups, inputs: Tensor, gradient: Tensor) -> None:
        if "weight" in self.trained:
            groups.add_products(store.by_slot(self.layer.weight), *self._factors(inputs, gradient))
        if "bias" in self.trained:
            groups.add_sums(store.by_slot(self.layer.bias), gradient)

    def _accumulate(self, store: GradientStore, slot: int, inputs: Tensor, gradient: Tensor) -> None:
        if "weight" in self.trained:
            store.add_product(slot, self.layer.weight, *self._factors(inputs, gradient))
        if "bias" in self.trained:
            store.add(slot, self.layer.bias, gradient.sum(0))

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        if "weight" not in self.trained:
            return direction[self.layer.bias]
        weight = direction[self.layer.weight]
        return kernels.linear(inputs.to(weight.dtype), weight, direction.get(self.layer.bias))

    def slope(self, inputs: Tensor, tangent: Tensor | None, direction: Mapping[Tensor, Tensor]) -> Tensor:
        if tangent is None or not all(parameter in direction for parameter in self.trained.values()):
            return super().slope(inputs, tangent, direction)
        return kernels.linear(tangent, self._weight.detach()).add_(self.change(inputs, direction))

    @property
    def _weight(self) -> Tensor:
        """[outputs, inputs]"""
        return self.layer.weight


class Conv1DRule(LinearRule):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, inputs: Tensor) -> Tensor:
        return kernels.constant_conv1d(self.layer, inputs)

    @property
    def _weight(self) -> Tensor:
        return self.layer.weight.T

    def _factors(self, inputs: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return inputs.to(gradient.dtype), gradient

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        return super().change(inputs, {parameter: direction[parameter].t() for parameter in self.trained.values()})


class EmbeddingRule(Rule):
    beats_autograd = True

    def forward(self, inputs: Tensor) -> Tensor:
        layer = self.layer
        return functional.embedding(inputs, layer.weight.detach(), None, layer.max_norm, layer.norm_type)

    def accumulate_grouped(self, store: GradientStore, groups: SlotGroups, inputs: Tensor, gradient: Tensor) -> None:
        groups.add_rows(store.by_slot(self.layer.weight), inputs, self._without_padding(inputs, gradient))

    def _accumulate(self, store: GradientStore, slot: int, inputs: Tensor, gradient: Tensor) -> None:
        store.add_rows(slot, self.layer.weight, inputs, self._without_padding(inputs, gradient))

    def _without_padding(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        return gradient if self.layer.padding_idx is None else gradient * (inputs != self.layer.padding_idx)[:, None]

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        return direction[self.layer.weight].index_select(0, inputs)


class LayerNormRule(Rule):
    def forward(self, inputs: Tensor) -> Tensor:
        layer = self.layer
        bias = None if layer.bias is None else layer.bias.detach()
        return functional.layer_norm(inputs, layer.normalized_shape, layer.weight.detach(), bias, layer.eps)

    def accumulate_grouped(self, store: GradientStore, groups: SlotGroups, inputs: Tensor, gradient: Tensor) -> None:
        if "weight" in self.trained:
            groups.add_sums(store.by_slot(self.layer.weight), gradient * self._normalized(inputs))
        if "bias" in self.trained:
            groups.add_sums(store.by_slot(self.layer.bias), gradient)

    def _accumulate(self, store: GradientStore, slot: int, inputs: Tensor, gradient: Tensor) -> None:
        if "weight" in self.trained:
            store.add(slot, self.layer.weight, (gradient * self._normalized(inputs)).sum(0))
        if "bias" in self.trained:
            store.add(slot, self.layer.bias, gradient.sum(0))

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        if "weight" not in self.trained:
            return direction[self.layer.bias]
        weight, bias = direction[self.layer.weight], direction.get(self.layer.bias)
        return functional.layer_norm(inputs.to(weight.dtype), self.layer.normalized_shape, weight, bias, self.layer.eps)

    def _normalized(self, inputs: Tensor) -> Tensor:
        return functional.layer_norm(inputs, self.layer.normalized_shape, eps=self.layer.eps)


def rule_for(layer: nn.Module) -> Rule:
    # By exact type: a subclass may scale its output.
    rules: dict[type, type[Rule]] = {
        nn.Linear: LinearRule,
        Conv1D: Conv1DRule,
        nn.Embedding: EmbeddingRule,
        nn.LayerNorm: LayerNormRule,
    }
    return rules.get(type(layer), Rule)(layer)
