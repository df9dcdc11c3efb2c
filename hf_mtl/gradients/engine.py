"""Backward passes that leave each slot's gradient in a `GradientStore`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import kernels
from .alignment import agreeing
from .rules import EmbeddingRule, Rule, rule_for
from .store import GradientStore


@dataclass
class Term:
    """Losses that come from one run of a pass's rows and belong to one slot."""

    slot: int
    rows: range
    losses: Tensor  # [units], with every weight applied
    unit_rows: np.ndarray  # [units]


# Runs the model and returns the losses. Before layers run, it marks the row of each of their inputs, in rising order.
Forward = Callable[[Callable[[np.ndarray], None]], Sequence[Term]]


class Unsplittable(RuntimeError):
    """The model does something that the one-pass engine cannot attribute to rows."""


class LoopEngine:
    """Plain autograd, for any model: one backward pass for each slot."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.tables: list[nn.Parameter] = []

    def backward(self, forward: Forward, store: GradientStore) -> None:
        terms = forward(lambda rows: None)
        slots = list(dict.fromkeys(term.slot for term in terms))
        for slot in slots:
            _backpropagate([term for term in terms if term.slot == slot], last=slot == slots[-1])
            self._collect(store, slot)

    def _collect(self, store: GradientStore, slot: int) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                store.add(slot, parameter, parameter.grad)
                parameter.grad = None


@dataclass
class Record:
    """What one layer saw and got back, a line for each token."""

    rule: Rule
    rows: np.ndarray
    inputs: Tensor
    gradient: Tensor

    def accumulate(self, store: GradientStore, terms: Iterable[Term]) -> None:
        spans: list[list[int]] = []
        for term in terms:
            start, stop = self.rows.searchsorted((term.rows.start, term.rows.stop)).tolist()
            if spans and spans[-1][0] == term.slot and start <= spans[-1][2]:
                spans[-1][2] = stop
            elif start < stop:
                spans.append([term.slot, start, stop])
        for slot, start, stop in spans:
            self.rule.accumulate(store, slot, self.inputs[start:stop], self.gradient[start:stop])


class _Tap(torch.autograd.Function):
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
        self._forwards = {rule.layer: partial(self._tapped, rule) for rule in rules}
        # With one slot nothing needs splitting, and only tables and large products still gain from their rules.
        self._worth_it = {rule.layer: self._forwards[rule.layer] for rule in rules if rule.beats_autograd}
        self._anchor = torch.zeros((), requires_grad=True)  # so that backward also reaches layers fed by constants
        self._rows = np.empty(0, dtype=np.int64)
        self._receive: Callable[[Record], None] | None = None

    def backward(self, forward: Forward, store: GradientStore) -> None:
        with kernels.replaced_forwards(self._forwards if store.slots > 1 else self._worth_it):
            rounds = _rounds(forward(self._set_row_ids))
            for terms in rounds:
                self._receive = partial(Record.accumulate, store=store, terms=terms)
                _backpropagate(terms, last=terms is rounds[-1])
        self._receive = None
        if store.slots == 1:
            self._collect(store, 0)
        elif any(parameter.grad is not None for parameter in self.parameters):
            raise Unsplittable("a weight is used outside its own layer")

    def masked_backward(self, forward: Forward, store: GradientStore, direction: Mapping[Tensor, Tensor]) -> Tensor:
        """For a pass with a single term: add only the rows whose gradient agrees with `direction`.

        Returns each row's inner product with it. That is the sum, over layers and the row's tokens, of the output
        gradient times the output's change along the direction, so no row's gradient is ever built.
        """
        records: list[Record] = []
        with kernels.replaced_forwards(self._forwards):
            (term,) = forward(self._set_row_ids)
            self._receive = records.append
            _backpropagate([term], last=True)
        self._receive = None
        device = term.losses.device
        rows = {id(record.rows): record.rows for record in records}  # few: layers share them
        owners = {key: torch.from_numpy(own).to(device) for key, own in rows.items()}
        alignments = torch.zeros(len(term.rows), device=device)
        for record in records:
            dots = (record.rule.change(record.inputs, direction) * record.gradient).sum(1)
            alignments.index_add_(0, owners[id(record.rows)], dots.float())
        masks = {key: agreeing(alignments)[own, None] for key, own in owners.items()}
        while records:
            record = records.pop()
            gradient = record.gradient * masks[id(record.rows)].to(record.gradient.dtype)
            record.rule.accumulate(store, term.slot, record.inputs, gradient)
        return alignments

    def _set_row_ids(self, rows: np.ndarray) -> None:
        self._rows = rows

    def _tapped(self, rule: Rule, inputs: Tensor, *others: Any, **named: Any) -> Tensor:
        if others or named:
            raise Unsplittable(f"a {type(rule.layer).__name__} takes more than one input")
        return _Tap.apply(rule.forward(inputs), inputs.detach(), self._anchor, partial(self._record, rule, self._rows))

    def _record(self, rule: Rule, rows: np.ndarray, inputs: Tensor, gradient: Tensor) -> None:
        # Tokens lie on the first axis, or on the second of a single sequence.
        axis = int(inputs.shape[:2] == (1, len(rows)) and gradient.ndim > 2)
        if inputs.shape[: axis + 1] != (1,) * axis + (len(rows),) or gradient.shape[axis] != len(rows):
            raise Unsplittable(f"a {type(rule.layer).__name__} got {tuple(inputs.shape)} for {len(rows)} tokens")
        inner = gradient.shape[axis + 1 : -1].numel()  # such as attention heads, each normalised on its own
        rows, leading = rows if inner == 1 else rows.repeat(inner), gradient.shape[:-1]
        assert self._receive is not None
        self._receive(Record(rule, rows, inputs.flatten(0, len(leading) - 1), gradient.flatten(0, -2)))


def _rounds(terms: Sequence[Term]) -> list[list[Term]]:
    """Slots that share rows need a backward pass each; all others go together."""
    slots: dict[range, list[int]] = {}
    rounds: dict[int, list[Term]] = {}
    for term in terms:
        on_these_rows = slots.setdefault(term.rows, [])
        if term.slot not in on_these_rows:
            on_these_rows.append(term.slot)
        rounds.setdefault(on_these_rows.index(term.slot), []).append(term)
    return list(rounds.values())


def _backpropagate(terms: Sequence[Term], *, last: bool) -> None:
    total = torch.stack([term.losses.sum() for term in terms]).sum()
    if total.requires_grad:
        total.backward(retain_graph=not last)
