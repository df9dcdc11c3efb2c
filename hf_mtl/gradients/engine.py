"""Backward passes that leave each slot's gradient in a `GradientStore`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .. import kernels
from .alignment import agreeing, forward_mode_warning_off
from .rules import EmbeddingRule, Rule, rule_for
from .segments import Segment, SlotLoss, Unsplittable, segments_by_slot
from .store import GradientStore

# Runs the model and returns the losses. Before layers run, it marks the row of each of their inputs, in rising order.
Forward = Callable[[Callable[[Tensor], None]], Sequence[SlotLoss]]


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

    def release(self) -> bool:
        """Give up the memory that is kept between steps for speed alone. Returns whether there was any."""
        return False

    def _collect(self, store: GradientStore, slot: int) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                store.add(slot, parameter, parameter.grad)
                parameter.grad = None


@dataclass
class LayerCapture:
    """A layer's inputs and output gradient, a line for each token."""

    rule: Rule
    token_row_ids: Tensor
    inner: int  # lines for each token, such as attention heads that are each normalised on their own
    inputs: Tensor
    gradient: Tensor

    @property
    def row_ids(self) -> Tensor:
        """[lines]"""
        return self.token_row_ids if self.inner == 1 else _repeated(self.token_row_ids, self.inner)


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
        self._rules = rules = [rule for rule in map(rule_for, layers) if rule.trained]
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
                self._receive = self._receiver(store, losses)
                _backpropagate(losses, last=losses is passes[-1])
        self._receive = None
        if store.slots == 1:
            self._collect(store, 0)
        elif any(parameter.grad is not None for parameter in self.parameters):
            raise Unsplittable("a weight is used outside its own layer")

    def _receiver(self, store: GradientStore, losses: Sequence[SlotLoss]) -> Callable[[LayerCapture], None]:
        """What becomes of each layer's capture in the backward pass of these losses."""
        return partial(_accumulate, store, cache(partial(segments_by_slot, losses)))  # layers share row ids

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

    def masked_backward_by_unit(
        self,
        forward: Forward,
        store: GradientStore,
        direction: Mapping[Tensor, Tensor],
        pooled: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """The same for units that share a row, such as its tokens. Their inner products are `pooled` first.

        The forward pass carries each value's derivative along the direction, and so ends with those of the losses.
        """
        forwards = {rule.layer: partial(self._moving_forward, rule, direction) for rule in self._rules}
        with kernels.replaced_forwards(forwards), forward_mode_warning_off(), forward_ad.dual_level():
            (loss,) = forward(self._set_row_ids)
            losses, slopes = forward_ad.unpack_dual(loss.losses)
            alignments = pooled((torch.zeros_like(losses) if slopes is None else slopes).detach())
        del slopes
        kept = [replace(loss, losses=losses * agreeing(alignments))]
        self._receive = self._receiver(store, kept)
        _backpropagate(kept, last=True)
        self._receive = None
        return alignments

    def _moving_forward(self, rule: Rule, direction: Mapping[Tensor, Tensor], inputs: Tensor) -> Tensor:
        inputs, tangent = forward_ad.unpack_dual(inputs)
        output = self._capturing_forward(rule, inputs)
        with torch.no_grad():
            slope = rule.slope(inputs, tangent, direction).to(output.dtype).expand_as(output)
        return forward_ad.make_dual(output, slope)

    def _set_row_ids(self, row_ids: Tensor) -> None:
        self._row_ids = row_ids

    def _capturing_forward(self, rule: Rule, inputs: Tensor, *others: Any, **named: Any) -> Tensor:
        if others or named:
            raise Unsplittable(f"a {type(rule.layer).__name__} takes more than one input")
        inputs = rule.cast(inputs)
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
        inner = gradient.shape[axis + 1 : -1].numel()
        assert self._receive is not None
        self._receive(LayerCapture(rule, row_ids, inner, inputs.flatten(0, gradient.ndim - 2), gradient.flatten(0, -2)))


@lru_cache(maxsize=4)  # so that layers still share their row ids
def _repeated(row_ids: Tensor, times: int) -> Tensor:
    return torch.from_numpy(row_ids.numpy().repeat(times))


def _accumulate(store: GradientStore, segments: Callable[[Tensor], list[Segment]], capture: LayerCapture) -> None:
    capture.rule.accumulate(store, segments(capture.row_ids), capture.inputs, capture.gradient)


def _backward_passes(losses: Sequence[SlotLoss]) -> list[list[SlotLoss]]:
    """Slots that share rows need a backward pass each; all others go together. In a pass, slots rise with the rows."""
    passes: list[list[SlotLoss]] = []
    for loss in sorted(losses, key=lambda loss: (loss.rows.start, loss.slot)):
        for earlier in passes:
            if earlier[-1].slot == loss.slot or (earlier[-1].slot < loss.slot and earlier[-1].rows != loss.rows):
                earlier.append(loss)
                break
        else:
            passes.append([loss])
    return passes


def _backpropagate(losses: Sequence[SlotLoss], *, last: bool) -> None:
    total = torch.stack([loss.losses.sum() for loss in losses]).sum()
    if total.requires_grad:
        total.backward(retain_graph=not last)
