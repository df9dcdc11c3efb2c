"""Add to the one-pass engine each faster way that the device offers, if it passes a probe on this very model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..batching.packing import PackedBatch, SetRowIds, TaskInputs
from ..errors import describe
from ..gradients.engine import OnePassEngine
from ..gradients.process_group import ProcessGroup
from ..gradients.segments import SlotLoss, Unsplittable
from ..gradients.static import Speedups, StaticEngine, has_hooks
from ..gradients.store import GradientStore
from ..modeling import probe
from ..modeling.families import family
from ..modeling.model import MultiTaskModel
from .engine_choice import dummy_losses, probed_tasks

logger = logging.getLogger("hf_mtl")

type Autocast = Callable[[], AbstractContextManager[Any]]


class _Level(NamedTuple):
    name: str
    setting: dict[str, Any]  # of `Speedups`
    same_dropout: bool  # whether it drops the same elements as the level before it


def offered(device: torch.device, dtype: torch.dtype) -> Speedups | None:
    """What the device has kernels for, in this precision. None where static shapes gain nothing."""
    if device.type != "cuda":
        return None
    generation = torch.cuda.get_device_capability(device)[0]
    return Speedups(
        flash_attention=generation >= 8 and dtype in (torch.bfloat16, torch.float16),
        # Elsewhere `grouped_mm` is a loop that reads its offsets on the host.
        grouped_mm=generation in (9, 10) and dtype == torch.bfloat16 and torch.version.hip is None,
        graphs=True,
    )


def with_speedups(
    model: MultiTaskModel,
    engine: OnePassEngine,
    autocast: Autocast,
    process_group: ProcessGroup,
    *,
    compiler: Mapping[str, Any] | None = None,
    graphs: bool = True,
) -> OnePassEngine:
    """`engine` has passed its own probe. All ranks end up with the same levels."""
    with autocast():
        kind = model.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.backbone.dtype
    offer = offered(model.device, dtype)
    if offer is None and compiler is None:
        return engine
    if getattr(family(model.backbone), "forwards", None):
        _without("static shapes", "relative positions need attention with a bias", compiler)
        return engine
    offer = replace(offer or Speedups(), compiler=compiler)
    if obstacle := _obstacle_to_recording(model):
        _without("compiling and CUDA graphs", obstacle, compiler)
        offer = replace(offer, compiler=None, graphs=False)
    levels = [
        _Level("static shapes", {}, same_dropout=False),
        _Level("flash attention", {"flash_attention": offer.flash_attention}, same_dropout=False),
        _Level("grouped products", {"grouped_mm": offer.grouped_mm}, same_dropout=True),
        _Level("torch.compile", {"compiler": offer.compiler}, same_dropout=True),
        _Level("CUDA graphs", {"graphs": offer.graphs and graphs}, same_dropout=True),
    ]
    passed = []
    best, static = Speedups(), StaticEngine(model, model.backbone)  # just one, since what is compiled is tied to it
    check = _Probe(model, engine, static, autocast, dtype)
    for level in levels:
        if process_group.any(torch.tensor(not all(level.setting.values()))):
            continue
        candidate = replace(best, **level.setting)
        fault = check.fault(candidate, best if level.same_dropout else None)
        if not process_group.any(torch.tensor(fault is not None)):
            best = candidate
            passed.append(level.name)
            continue
        logger.warning("Training without %s, because %s.", level.name, fault or "the probe failed on another rank")
        if not passed:
            return engine
    logger.info("With %s. Each matched the slower way on a probe.", ", ".join(passed))
    static.use(best)
    return static


def _without(what: str, reason: str, compiler: Mapping[str, Any] | None) -> None:
    ignored = " So torch_compile has no effect." if compiler else ""
    logger.log(
        logging.WARNING if compiler else logging.INFO, "Training without %s, because %s.%s", what, reason, ignored
    )


def _obstacle_to_recording(model: MultiTaskModel) -> str | None:
    if model.backbone.is_activation_checkpointing:
        return "activation checkpointing runs Python in the backward pass"
    if has_hooks(list(model.backbone.modules())):
        return "the backbone has hooks, which would no longer be called"
    if not any(parameter.requires_grad for parameter in model.backbone.parameters()):
        return "the backbone is frozen"
    return None


class _Probe:
    """Compares two engines' gradients on dummy rows, tensor by tensor, at the precision of training."""

    def __init__(
        self, model: MultiTaskModel, plain: OnePassEngine, static: StaticEngine, autocast: Autocast, dtype: torch.dtype
    ) -> None:
        self._model, self._plain, self._static, self._autocast = model, plain, static, autocast
        # In half precision, two right answers differ by several per cent. A faulty kernel is off by far more.
        self._tolerance = 0.15 if dtype.itemsize < 4 else 1e-3 if model.device.type == "cpu" else 5e-2
        first, second = probed_tasks(model)[:2]
        long = max(probe.longest(model, task) for task in (first, second))
        # The same shape with other boundaries, which a recorded pass must follow.
        self._batches = [
            PackedBatch(
                [
                    TaskInputs(
                        probe.dummy_rows(model, task, [min(size, task.max_length or size), 5], size), (task.name,)
                    )
                    for task, size in zip((first, second), sizes, strict=True)
                ]
            )
            for sizes in ((long, 7), (6, long))
        ]

    def fault(self, speedups: Speedups, reference: Speedups | None) -> str | None:
        """Against other speed-ups, which drop the same elements, or else without dropout against the plain engine."""
        model = self._model
        try:
            with probe.probing(model), kernels.keeping_random_state(model.device):
                if reference is None:
                    self._compare(speedups, None)
                model.train()
                self._compare(speedups, reference or speedups)  # with dropout it must at least run, and repeat itself
                reasons = [found for found in self._static.recorded.values() if isinstance(found, str)]
                return f"no pass could be recorded: {reasons[0]}" if reasons else None
        except Unsplittable as error:
            return str(error)
        except Exception as error:
            return f"its probe met {describe(error)}"
        finally:
            model.zero_grad()

    def _compare(self, speedups: Speedups, reference: Speedups | None) -> None:
        """The two gradients are added with opposite signs, which leaves the error in the store."""
        store = GradientStore(self._model.parameter_table())
        store.begin(2)
        norms, errors = self._add(store, reference, 1.0), self._add(store, speedups, -1.0)
        floor = 0.01 * norms.max()  # some gradients, such as a key bias's, are nothing but rounding
        wrong = ~(errors <= self._tolerance * norms.clamp(min=floor)).all(1)
        if wrong.any():
            names: dict[Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
            name = [*(names[parameter] for parameter in store.shared), "a head"][int(wrong.int().argmax())]
            raise Unsplittable(f"the gradient of {name} differed on a probe")

    def _add(self, store: GradientStore, speedups: Speedups | None, sign: float) -> Tensor:
        """Returns the norms in the store, [shared parameters and then the heads, slots]."""
        self._static.use(speedups or Speedups())
        engine = self._static if speedups else self._plain
        with self._model.packing(static=self._static if speedups else None):
            for number, packed in enumerate(self._batches):
                kernels.seed(number, self._model.device)
                engine.backward(partial(self._losses, packed, sign), store)
        store.finish()
        shared, own = kernels.to_host(store.gram(per_tensor=True), store.task_specific_squares())
        return torch.cat([shared.diagonal(dim1=1, dim2=2), own[None]]).sqrt()

    def _losses(self, packed: PackedBatch, sign: float, set_row_ids: SetRowIds) -> Sequence[SlotLoss]:
        """The second slot also learns from the first one's rows. That takes another pass, with an empty slot."""
        with self._autocast():
            first, second = (sign * dummy_losses(output.logits) for output in self._model(packed, set_row_ids))
        return [
            SlotLoss(0, packed.rows(0), first),
            SlotLoss(1, packed.rows(0), first[:1]),
            SlotLoss(1, packed.rows(1), second),
        ]
