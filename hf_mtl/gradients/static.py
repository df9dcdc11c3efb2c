"""The one-pass engine for a backbone whose inputs have few shapes, so that it can be compiled and replayed."""

import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import kernels
from ..errors import describe
from . import compiling
from .engine import Forward, LayerCapture, OnePassEngine
from .graphs import CudaGraphs, RecordedPass, Replay
from .grouping import SlotGroups, slot_ends
from .rules import Rule
from .segments import SlotLoss, Unsplittable, segments_by_slot
from .store import GradientStore

logger = logging.getLogger("hf_mtl")

_MOST_GRAPHS = 64
_OPTIMIZER_COPIES = 3  # of the trained weights, made only after the first pass: their gradient and two moments


@dataclass(frozen=True)
class Speedups:
    flash_attention: bool = False
    grouped_mm: bool = False
    compiler: Mapping[str, Any] | None = None  # options of `torch.compile`
    graphs: bool = False


def has_hooks(modules: Sequence[nn.Module]) -> bool:
    return bool(nn.modules.module._has_any_global_hook()) or any(
        m._forward_pre_hooks or m._forward_hooks or m._backward_pre_hooks or m._backward_hooks for m in modules
    )


def _attention_kernels() -> tuple[bool, ...]:
    """Which are allowed. Each has its own dropout, and neither a graph nor a compiled pass notices a change."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()


def _settings(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Where it keeps numbers that a callback may change, such as its mode, its dropout and LoRA's scale."""
    for holder in (vars(module), *(value for value in vars(module).values() if type(value) is dict)):
        yield from ((holder, name) for name, value in holder.items() if isinstance(value, int | float))


class StaticEngine(OnePassEngine):
    """The backbone's layers add all slots' gradients at once, and nothing waits for the device. Heads run as before.

    Replayed or not, a pass launches the same kernels on the same random numbers. So whether one is recorded, which
    depends on the free memory, has no bearing on the result.
    """

    def __init__(self, model: nn.Module, backbone: nn.Module) -> None:
        super().__init__(model)
        self.tables = []  # to find the rows that a step used, one would have to wait for the device
        self._faster_forwards = self._forwards  # a graph cannot leave anything to `.grad`
        self._modules = list(backbone.modules())
        self._weights = [held for module in self._modules for held in (module._parameters, module._buffers) if held]
        self._settings = [place for module in self._modules for place in _settings(module)]
        self._attention_kernels = _attention_kernels()
        self._device = next(backbone.parameters()).device
        self._handles = {rule: compiling.Handle(partial(self._capture_static, rule)) for rule in self._rules}
        self._store: GradientStore | None = None  # during `backward`
        self._static_row_ids = self._row_ids
        self._losses: Sequence[SlotLoss] = ()  # of the present backward pass
        self.use(Speedups())

    def use(self, speedups: Speedups) -> None:
        self.speedups = speedups
        self.recorded: dict[Hashable, RecordedPass | str] = {}  # a pass, or the reason why there is none
        self._graphs = CudaGraphs(self._device) if speedups.graphs else None
        self._compiled = cache(partial(compiling.compiled, options=speedups.compiler or {}))

    def release(self) -> bool:
        had_graphs = any(isinstance(recorded, RecordedPass) for recorded in self.recorded.values())
        self._graphs, self.recorded = None, {}
        if had_graphs:
            gc.collect()
        return had_graphs

    def backward(self, forward: Forward, store: GradientStore) -> None:
        store.zero_unwritten()
        self._store = store
        try:
            with compiling.keeping_activations() if self.speedups.compiler else nullcontext():
                super().backward(forward, store)
        finally:
            self._store, self._losses, self._receive = None, (), None

    def run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], constants: tuple[Hashable, ...]) -> Tensor:
        """`function(*inputs, *constants)`, which runs the backbone on the tokens whose rows were just marked."""
        self._static_row_ids = self._row_ids
        store = self._store
        if store is None or has_hooks(self._modules) or _attention_kernels() != self._attention_kernels:
            return function(*inputs, *constants)
        call = partial(self._call, self._compiled(function) if self.speedups.compiler else function, constants)
        recorded = self._recorded(call, inputs, (function, constants), store)
        if recorded is None:
            return call(*inputs)
        return Replay.apply(self._anchor, partial(recorded.forward, inputs), partial(self._replay_backward, recorded))

    def _call(self, function: Callable[..., Tensor], constants: tuple[Hashable, ...], *inputs: Tensor) -> Tensor:
        # A new one each time: autograd ties a leaf to the stream on which it was first used.
        self._anchor = torch.zeros((), device=self._device, requires_grad=True)
        return function(*inputs, *constants)

    # Adding up

    def _receiver(self, store: GradientStore, losses: Sequence[SlotLoss]) -> Callable[[LayerCapture], None]:
        self._losses = losses
        store.zero_unwritten()

        def groups(capture: LayerCapture) -> SlotGroups:
            segments = segments_by_slot(losses, capture.row_ids)
            ends = kernels.to_device(slot_ends(segments, store.slots), self._device)
            return SlotGroups(ends, len(capture.gradient), segments, grouped_mm=self.speedups.grouped_mm)

        grouped, by_segment = _grouped_receiver(store, groups), super()._receiver(store, losses)
        return lambda capture: (grouped if capture.token_row_ids is self._static_row_ids else by_segment)(capture)

    def _capturing_forward(self, rule: Rule, inputs: Tensor, *others: Any, **named: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            return super()._capturing_forward(rule, inputs, *others, **named)
        inputs = rule.cast(inputs)
        handle = self._handles[rule].number
        return compiling.CaptureBackward.apply(rule.forward(inputs), inputs.detach(), self._anchor, handle)

    def _capture_static(self, rule: Rule, inputs: Tensor, gradient: Tensor) -> None:
        self._capture(rule, self._static_row_ids, inputs, gradient)

    # Replaying

    def _recorded(
        self, call: Callable[..., Tensor], inputs: Sequence[Tensor], name: Hashable, store: GradientStore
    ) -> RecordedPass | None:
        if self._graphs is None:
            return None
        # A graph holds addresses, and the values that Python had when it was recorded.
        settings = tuple(holder.get(setting) for holder, setting in self._settings)
        addresses = tuple(own.data_ptr() for held in self._weights for own in held.values() if own is not None)
        key = name, tuple(tensor.shape for tensor in inputs), store.slots, store.address, addresses, settings
        if key not in self.recorded and len(self.recorded) < _MOST_GRAPHS:
            try:
                backward = partial(self._backward_to_record, store)
                spare = _OPTIMIZER_COPIES * sum(parameter.nbytes for parameter in self.parameters)
                self.recorded[key] = RecordedPass(self._graphs, call, backward, inputs, store.slots, spare)
            except Unsplittable as reason:
                self.recorded[key] = str(reason)
            except Exception as error:
                self._graphs, self.recorded = None, {key: describe(error)}
                logger.warning("Training goes on without CUDA graphs, because of %s.", self.recorded[key])
            self._anchor = torch.zeros((), requires_grad=True)
        recorded = self.recorded.get(key)
        return recorded if isinstance(recorded, RecordedPass) else None

    def _backward_to_record(self, store: GradientStore, output: Tensor, gradient: Tensor, ends: Tensor) -> set[Tensor]:
        if not output.requires_grad:
            raise Unsplittable("the backbone is frozen")
        reached: set[Tensor] = set()

        def groups(capture: LayerCapture) -> SlotGroups:
            return SlotGroups(ends * capture.inner, len(capture.gradient), None, grouped_mm=self.speedups.grouped_mm)

        def receive(capture: LayerCapture) -> None:
            reached.update(capture.rule.trained.values())
            grouped(capture)

        grouped, self._receive = _grouped_receiver(store, groups), receive
        with torch.autocast(self._device.type, enabled=False):  # this is called from within a forward pass
            # Tasks that share rows go backward more than once, so no activation's memory may be reused meanwhile.
            torch.autograd.grad(output, self._anchor, gradient, retain_graph=True, allow_unused=True)
        return reached

    def _replay_backward(self, recorded: RecordedPass, gradient: Tensor) -> None:
        assert self._store is not None
        ends = slot_ends(segments_by_slot(self._losses, self._static_row_ids), self._store.slots)
        recorded.backward(gradient, kernels.to_device(ends, self._device))
        self._store.note_written(recorded.reached)


def _grouped_receiver(
    store: GradientStore, find_groups: Callable[[LayerCapture], SlotGroups]
) -> Callable[[LayerCapture], None]:
    found: dict[int, SlotGroups] = {}  # layers with equally many lines share them

    def receive(capture: LayerCapture) -> None:
        if capture.inner not in found:
            found[capture.inner] = find_groups(capture)
        capture.rule.accumulate_grouped(store, found[capture.inner], capture.inputs, capture.gradient)

    return receive
