"""How each type of layer turns its inputs and output gradients into weight gradients.

A weight gradient is a sum over tokens, so a rule can be applied to any run of them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from .. import kernels
from .alignment import forward_mode_warning_off
from .segments import Segment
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

    def forward(self, inputs: Tensor) -> Tensor:
        """The layer's output, differentiable in the inputs only."""
        return self._call(inputs, {name: parameter.detach() for name, parameter in self.trained.items()})

    def accumulate(self, store: GradientStore, segments: Sequence[Segment], inputs: Tensor, gradient: Tensor) -> None:
        """Add each segment's weight gradients to its slot. `inputs` and `gradient` are [tokens, …].

        Every split by slot goes through here, so a rule with a grouped kernel overrides just this.
        """
        for slot, start, stop in segments:
            self._accumulate(store, slot, inputs[start:stop], gradient[start:stop])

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

    def forward(self, inputs: Tensor) -> Tensor:
        return kernels.constant_linear(self.layer, inputs)

    def _accumulate(self, store: GradientStore, slot: int, inputs: Tensor, gradient: Tensor) -> None:
        if "weight" in self.trained:
            store.add_product(slot, self.layer.weight, gradient, inputs.to(gradient.dtype))
        if "bias" in self.trained:
            store.add(slot, self.layer.bias, gradient.sum(0))

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        if "weight" not in self.trained:
            return direction[self.layer.bias]
        weight = direction[self.layer.weight]
        return kernels.linear(inputs.to(weight.dtype), weight, direction.get(self.layer.bias))


class Conv1DRule(LinearRule):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, inputs: Tensor) -> Tensor:
        return kernels.constant_conv1d(self.layer, inputs)

    def _accumulate(self, store: GradientStore, slot: int, inputs: Tensor, gradient: Tensor) -> None:
        if "weight" in self.trained:
            store.add_product(slot, self.layer.weight, inputs.to(gradient.dtype), gradient)
        if "bias" in self.trained:
            store.add(slot, self.layer.bias, gradient.sum(0))

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        return super().change(inputs, {parameter: direction[parameter].t() for parameter in self.trained.values()})


class EmbeddingRule(Rule):
    beats_autograd = True

    def _accumulate(self, store: GradientStore, slot: int, inputs: Tensor, gradient: Tensor) -> None:
        if self.layer.padding_idx is not None:
            gradient = gradient * (inputs != self.layer.padding_idx)[:, None]
        store.add_rows(slot, self.layer.weight, inputs, gradient)

    def change(self, inputs: Tensor, direction: Mapping[Tensor, Tensor]) -> Tensor:
        return direction[self.layer.weight].index_select(0, inputs)


class LayerNormRule(Rule):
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
