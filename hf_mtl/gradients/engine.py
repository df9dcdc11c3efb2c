"""Backward passes that leave each slot's gradient in a `GradientStore`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import kernels
from .alignment import agreeing
from .rules import EmbeddingRule, Rule, rule_for
from .segments import Segment, SlotLoss, segments_by_slot
from .store import GradientStore

# Runs the model and returns the losses. Before layers run, it marks the row of each of their inputs, in rising order.
Forward = Callable[[Callable[[Tensor], None]], Sequence[SlotLoss]]


class Unsplittable(RuntimeError):
    """The model does something that the one-pass engine cannot attribute to rows."""


class LoopEngine:
    """Plain autograd, for any model: one backward pass for each slot."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.tables: list[nn.Parameter] = []

    def backward(self, forward: Forward, store: GradientStore) -> None:
        losses = forward(lambda row_ids: None)
        slots = list(dict.fromkeys(loss.slot for loss in losses))
        for slot in slots:
            _backpropagate([loss for loss in losses if loss.slot == slot], last=slot == slots[-1])
            self._collect(store, slot)

    def _collect(self, store: GradientStore, slot: int) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                store.add(slot, parameter, parameter.grad)
                parameter.grad = None


@dataclass
class LayerCapture:
    """A layer's inputs and output gradient, a line for each token."""

    rule: Rule
    row_ids: Tensor
    inputs: Tensor
    gradient: Tensor


class _CaptureBackward(torch.autograd.Function):
    """Passes a layer's output through, and in backward hands its input and output gradient to `receive`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, anchor: Tensor, receive: Callable[..., None]) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.receive = receive
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.receive(ctx.saved_tensors[0], gradient)
        return gradient, None, None, None


class OnePassEngine(LoopEngine):
    """One backward pass for all slots whose rows are their own.

    Rows do not interact, so each token's output gradient already belongs to one slot. Layers with a rule run with
    constant weights, and their weight gradients are summed over each slot's tokens separately.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        # A weight held by a module that is no layer cannot be split. That is caught after backward, if it is used.
        layers = (module for module in model.modules() if next(module.children(), None) is None)
        rules = [rule for rule in map(rule_for, layers) if rule.trained]
        dense = {p for rule in rules if not isinstance(rule, EmbeddingRule) for p in rule.trained.values()}
        self.tables = [
            rule.layer.weight for rule in rules if isinstance(rule, EmbeddingRule) and rule.layer.weight not in dense
        ]
        self._forwards = {rule.layer: partial(self._capturing_forward, rule) for rule in rules}
        # With one slot nothing needs splitting, and only tables and large products still gain from their rules.
        self._faster_forwards = {rule.layer: self._forwards[rule.layer] for rule in rules if rule.beats_autograd}
        self._anchor = torch.zeros((), requires_grad=True)  # so that backward also reaches layers fed by constants
        self._row_ids = torch.empty(0, dtype=torch.long)
        self._receive: Callable[[LayerCapture], None] | None = None

    def backward(self, forward: Forward, store: GradientStore) -> None:
        with kernels.replaced_forwards(self._forwards if store.slots > 1 else self._faster_forwards):
            passes = _backward_passes(forward(self._set_row_ids))
            for losses in passes:
                self._receive = partial(
                    _accumulate, store, cache(partial(segments_by_slot, losses))
                )  # layers share row ids
                _backpropagate(losses, last=losses is passes[-1])
        self._receive = None
        if store.slots == 1:
            self._collect(store, 0)
        elif any(parameter.grad is not None for parameter in self.parameters):
            raise Unsplittable("a weight is used outside its own layer")

    def masked_backward(self, forward: Forward, store: GradientStore, direction: Mapping[Tensor, Tensor]) -> Tensor:
        """For a pass with a single `SlotLoss`: add only the rows whose gradient agrees with `direction`.

        Returns each row's inner product with it. That is the sum, over layers and the row's tokens, of the output
        gradient times the output's change along the direction, so no row's gradient is ever built.
        """
        captures: list[LayerCapture] = []
        with kernels.replaced_forwards(self._forwards):
            (loss,) = forward(self._set_row_ids)
            self._receive = captures.append
            _backpropagate([loss], last=True)
        self._receive = None
        device = loss.losses.device
        on_device = {
            row_ids: kernels.to_device(row_ids, device) for row_ids in {capture.row_ids for capture in captures}
        }
        alignments = torch.zeros(len(loss.rows), device=device)
        for capture in captures:
            dots = (capture.rule.change(capture.inputs, direction) * capture.gradient).sum(1)
            alignments.index_add_(0, on_device[capture.row_ids], dots.float())
        masks = {row_ids: agreeing(alignments)[index, None] for row_ids, index in on_device.items()}
        while captures:
            capture = captures.pop()
            gradient = capture.gradient * masks[capture.row_ids].to(capture.gradient.dtype)
            capture.rule.accumulate(store, [Segment(loss.slot, 0, len(gradient))], capture.inputs, gradient)
        return alignments

    def _set_row_ids(self, row_ids: Tensor) -> None:
        self._row_ids = row_ids

    def _capturing_forward(self, rule: Rule, inputs: Tensor, *others: Any, **named: Any) -> Tensor:
        if others or named:
            raise Unsplittable(f"a {type(rule.layer).__name__} takes more than one input")
        output = rule.forward(inputs)
        return _CaptureBackward.apply(
            output, inputs.detach(), self._anchor, partial(self._capture, rule, self._row_ids)
        )

    def _capture(self, rule: Rule, row_ids: Tensor, inputs: Tensor, gradient: Tensor) -> None:
        # Tokens lie on the first axis, or on the second of a single sequence.
        tokens = row_ids.numel()
        axis = int(inputs.shape[:2] == (1, tokens) and gradient.ndim > 2)
        if inputs.shape[: axis + 1] != (1,) * axis + (tokens,) or gradient.shape[axis] != tokens:
            raise Unsplittable(f"a {type(rule.layer).__name__} got {tuple(inputs.shape)} for {tokens} tokens")
        inner = gradient.shape[axis + 1 : -1].numel()  # such as attention heads, each normalised on its own
        if inner > 1:
            row_ids = _repeated(row_ids, inner)
        assert self._receive is not None
        self._receive(LayerCapture(rule, row_ids, inputs.flatten(0, gradient.ndim - 2), gradient.flatten(0, -2)))


@lru_cache(maxsize=4)  # so that layers still share their row ids
def _repeated(row_ids: Tensor, times: int) -> Tensor:
    return torch.from_numpy(row_ids.numpy().repeat(times))


def _accumulate(store: GradientStore, segments: Callable[[Tensor], list[Segment]], capture: LayerCapture) -> None:
    capture.rule.accumulate(store, segments(capture.row_ids), capture.inputs, capture.gradient)


def _backward_passes(losses: Sequence[SlotLoss]) -> list[list[SlotLoss]]:
    """Slots that share rows need a backward pass each; all others go together."""
    slots: dict[range, list[int]] = {}
    passes: dict[int, list[SlotLoss]] = {}
    for loss in losses:
        on_these_rows = slots.setdefault(loss.rows, [])
        if loss.slot not in on_these_rows:
            on_these_rows.append(loss.slot)
        passes.setdefault(on_these_rows.index(loss.slot), []).append(loss)
    return list(passes.values())


def _backpropagate(losses: Sequence[SlotLoss], *, last: bool) -> None:
    total = torch.stack([loss.losses.sum() for loss in losses]).sum()
    if total.requires_grad:
        total.backward(retain_graph=not last)
