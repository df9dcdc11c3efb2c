"""The one-pass engine under FSDP, which gathers each layer's weights only while it runs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard
from torch.nn import functional

from .. import kernels
from .engine import Forward, LayerCapture, LoopEngine, OnePassEngine
from .process_group import ProcessGroup
from .rules import Rule, rule_for
from .segments import SlotLoss, Unsplittable
from .shards import local
from .store import GradientStore


class ShardedEngine(OnePassEngine):
    """Rules give whole gradients. Those of each of FSDP's units are scattered as soon as backward has left it.

    All ranks must pass through the same units in the same order, as FSDP itself requires.
    """

    def __init__(self, model: nn.Module, process_group: ProcessGroup) -> None:
        super().__init__(model)
        if any(getattr(parameter, "placements", None) != (Shard(0),) for parameter in self.parameters):
            raise Unsplittable("FSDP does not shard every weight by its rows over all ranks")
        self.tables = []
        self._root = model
        units = (module for module in model.modules() if isinstance(module, FSDPModule))
        self._unit_of = {layer: unit for unit in units for layer in unit.modules()}  # the innermost comes last
        self._trained: dict[nn.Module, dict[Tensor, None]] = defaultdict(dict)
        for rule in self._rules:
            self._trained[self._unit_of[rule.layer]].update(dict.fromkeys(rule.trained.values()))
        self._forwards = {rule.layer: partial(self._gathered_forward, rule) for rule in self._rules}
        self._whole = _WholeGradients(process_group)

    def backward(self, forward: Forward, store: GradientStore) -> None:
        if store.slots == 1:  # FSDP's own reduction will do
            return LoopEngine.backward(self, forward, store)
        self._store, self._slots, self._open, self._obstacle = store, list[int](), self._root, ""
        super().backward(forward, store)
        self._end_pass()
        if self._obstacle:  # only now, since FSDP cannot recover from half a backward pass
            raise Unsplittable(self._obstacle)

    def _gathered_forward(self, sharded: Rule, inputs: Tensor, *others: Any, **named: Any) -> Tensor:
        if others or named:  # its weights then get a `.grad`, which is noticed
            return type(sharded.layer).forward(sharded.layer, inputs, *others, **named)
        rule = rule_for(sharded.layer)  # which now holds other parameters
        self._whole.sharded.update(zip(rule.trained.values(), sharded.trained.values(), strict=True))
        return self._capturing_forward(rule, inputs)

    def _capture(self, rule: Rule, row_ids: Tensor, inputs: Tensor, gradient: Tensor) -> None:
        try:
            super()._capture(rule, row_ids, inputs, gradient)
        except Unsplittable as error:
            self._obstacle = str(error)

    def _receiver(self, store: GradientStore, losses: Sequence[SlotLoss]) -> Callable[[LayerCapture], None]:
        self._end_pass()
        self._slots = list(dict.fromkeys(loss.slot for loss in losses))
        accumulate = super()._receiver(cast("GradientStore", self._whole), losses)

        def receive(capture: LayerCapture) -> None:
            if (unit := self._unit_of[capture.rule.layer]) not in (self._root, self._open):
                self._leave_unit()
                self._open = unit
            accumulate(capture)

        return receive

    def _leave_unit(self) -> None:
        for slot in self._slots if self._open is not self._root else ():
            self._whole.scatter(self._store, slot, list(self._trained[self._open]))
        self._open = self._root

    def _end_pass(self) -> None:
        """The root holds the heads, of which each slot reaches only some, and not the same on every rank."""
        self._leave_unit()
        parameters = list(self._trained[self._root])
        for slot in self._slots if parameters else ():
            self._whole.scatter(self._store, slot, self._whole.reached(slot, parameters))
        self._slots = []


class _WholeGradients:
    """Takes the place of a `GradientStore` for the rules, and holds this rank's sums until they are scattered."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self.sharded: dict[Tensor, Tensor] = {}  # the parameter that each gathered one stands for
        self._sums: dict[tuple[int, Tensor], Tensor] = {}
        self._lookups: dict[tuple[int, Tensor], list[tuple[Tensor, Tensor]]] = {}

    def _key(self, slot: int, parameter: Tensor) -> tuple[int, Tensor]:
        return slot, self.sharded.get(parameter, parameter)

    def _sum(self, slot: int, parameter: Tensor) -> Tensor:
        if (key := self._key(slot, parameter)) not in self._sums:
            dtype = torch.promote_types(key[1].dtype, torch.float32)
            self._sums[key] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
        return self._sums[key]

    def add(self, slot: int, parameter: Tensor, gradient: Tensor) -> None:
        self._sum(slot, parameter).add_(gradient)

    def add_product(self, slot: int, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        kernels.add_product(self._sum(slot, parameter), left, right, fresh=False)

    def add_rows(self, slot: int, parameter: Tensor, ids: Tensor, rows: Tensor) -> None:
        self._lookups.setdefault(self._key(slot, parameter), []).append((ids, rows))

    def reached(self, slot: int, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Those that have a gradient on some rank."""
        here = torch.tensor([(slot, p) in self._sums or (slot, p) in self._lookups for p in parameters])
        return [p for p, flag in zip(parameters, self._process_group.any(here).tolist(), strict=True) if flag]

    def scatter(self, store: GradientStore, slot: int, parameters: Sequence[Tensor]) -> None:
        """Add the sum over ranks of this rank's shards to the store."""
        if not parameters:
            return
        group, blocks = self._process_group, []
        for parameter in parameters:
            gradient = self._sum(slot, parameter)
            del self._sums[slot, parameter]
            for ids, rows in self._lookups.pop((slot, parameter), ()):
                gradient.index_add_(0, ids, rows.to(gradient.dtype))
            # FSDP gives each rank equally many rows, and the last ones what is left.
            rows = functional.pad(gradient.view(len(gradient), -1), (0, 0, 0, -len(gradient) % group.size))
            blocks.append(rows.view(group.size, -1))
        sizes, vector = [block.shape[1] for block in blocks], torch.cat(blocks, 1).flatten()
        del blocks, gradient, rows
        group.reduce_scatter(vector)
        for parameter, piece in zip(parameters, vector[group.share(len(vector))].split(sizes), strict=True):
            shard = local(parameter)
            store.add(slot, parameter, piece[: shard.numel()].view_as(shard))
