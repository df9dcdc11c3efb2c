"""Choose between the one-pass engine and one pass for each task."""

from functools import partial

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ..batching.packing import PackedBatch, SetRowIds, TaskInputs
from ..gradients.engine import LoopEngine, OnePassEngine
from ..gradients.process_group import ProcessGroup
from ..gradients.segments import SlotLoss, Unsplittable
from ..gradients.sharded import ShardedEngine
from ..gradients.shards import full_tensor, stock_class
from ..gradients.store import GradientStore
from ..modeling import probe
from ..modeling.families import family
from ..modeling.heads import cannot_serve, refusing
from ..modeling.model import MultiTaskModel
from ..modeling.padded import Padding
from ..modeling.quantization import is_full_precision
from ..tasks import Task

_PACKING_DIFFERS = "the answers of a packed pass differed from the plain ones on a probe"


def choose_engine(
    model: MultiTaskModel, obstacle: str | None = None, process_group: ProcessGroup | None = None
) -> tuple[LoopEngine, str]:
    """The fastest engine that is shown to be exact for this model, and a line for the log."""
    model.probed.clear()  # the model may have been changed since
    for task in probe.distinct_tasks(model):
        probe.require_sound(model, task)
    if model.is_sharded:
        for task in probe.distinct_tasks(model):
            _require_padding(model, task)
        obstacle = obstacle or _obstacle_under_fsdp(model)
    elif obstacle is None and not model.can_pack:
        obstacle = f"the one-pass path does not cover this {type(model.backbone).__name__}"
        if model.probed.get("packing") is False:
            obstacle = _PACKING_DIFFERS
    if obstacle is None:
        try:
            ranks = process_group if process_group and model.is_sharded else ProcessGroup()
            engine = ShardedEngine(model, ranks) if model.is_sharded else OnePassEngine(model)
            _probe(model, engine, ranks)
            return engine, "Fast path: packed rows, one pass for all tasks. It matched one pass per task on a probe."
        except Unsplittable as error:
            obstacle = str(error)
        finally:
            model.zero_grad()
    path = f"Slower exact path, with one padded pass per task, because {obstacle}."
    for task in probe.distinct_tasks(model):
        _require_trainable(model, task)
        if (padding := model.padding(task)) is not Padding.RIGHT:
            path += f" For {task.spec.name}, texts are {padding.value}, so that no answer depends on its batch."
    return LoopEngine(model), path


def _require_padding(model: MultiTaskModel, task: Task) -> None:
    if model.padding(task).side is None:
        reason = "padding changes its answers, and FSDP needs equally many passes on all ranks"
        raise cannot_serve(task, model.config, reason, "Launch with DDP instead.")


def _obstacle_under_fsdp(model: MultiTaskModel) -> str | None:
    if not isinstance(model, FSDPModule):
        return "FSDP gathers a stock script's weights only in the model's own forward"
    # Replaced forwards read a layer's weights from outside it, where FSDP has not gathered them.
    if (covered := family(model.backbone)) is None or covered.forwards:
        return f"under FSDP the one-pass path does not cover this {stock_class(model.backbone).__name__}"
    if any(isinstance(module, FSDPModule) for module in model.heads.modules()):
        return "FSDP wraps a head on its own, which ranks would call unequally often"
    return None if probe.packs_exactly(model) else _PACKING_DIFFERS


def _require_trainable(model: MultiTaskModel, task: Task) -> None:
    if model.is_sharded:
        return
    packed = PackedBatch([TaskInputs(probe.dummy_rows(model, task, [7, 5]), (task.name,))])
    model.padding(task)
    with probe.probing(model), refusing(task, model.config, "training"):
        for module in model.train().modules():  # training may update them in place
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            module._buffers.update({name: buffer.clone() for name, buffer in buffers})
        if (logits := model(packed)[0].logits).requires_grad:
            logits.sum().backward()
    model.zero_grad()


def probed_tasks(model: MultiTaskModel) -> list[Task]:
    """At least two, which may be the same."""
    tasks = probe.distinct_tasks(model)
    return tasks if len(tasks) > 1 else [model.tasks[0], model.tasks[-1]]


def _probe(model: MultiTaskModel, engine: OnePassEngine, ranks: ProcessGroup) -> None:
    """Compare the engine with plain autograd on dummy rows, tensor by tensor."""
    parts = [
        TaskInputs(probe.dummy_rows(model, task, [7 if slot else probe.longest(model, task), 5], slot), (task.name,))
        for slot, task in enumerate(probed_tasks(model))
    ]

    def forward(packed: PackedBatch, set_row_ids: SetRowIds, padding: Padding | None = None) -> list[SlotLoss]:
        return [
            SlotLoss(output.part, packed.rows(output.part), dummy_losses(output.logits))
            for output in model(packed, set_row_ids, padding=padding)
        ]

    with probe.probing(model):
        store = GradientStore(model.parameter_table(), engine.tables, ranks)
        store.begin(len(parts))
        with model.packing():
            engine.backward(partial(forward, PackedBatch(parts)), store)
        store.finish()
        for slot, part in enumerate(parts):
            (loss,) = forward(PackedBatch([part]), lambda row_ids: None, Padding.ALONE)
            if loss.losses.requires_grad:
                (loss.losses.sum() * ranks.size).backward()  # FSDP averages what the store adds up
                _compare(model, store.gradient(slot))
                model.zero_grad()


def dummy_losses(logits: Tensor) -> Tensor:
    return (logits * torch.arange(logits.numel(), device=logits.device).view_as(logits).cos()).sum(1)


def _compare(model: MultiTaskModel, split: dict[Tensor, Tensor]) -> None:
    full_precision = is_full_precision(model.backbone) and model.device.type == "cpu" and not model.is_sharded
    tolerance = 1e-3 if full_precision else 5e-2  # an accelerator may round float32 products to 10 bits
    plain = {
        name: (parameter, full_tensor(parameter.grad))
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    norms = {name: gradient.norm().item() for name, (_, gradient) in plain.items()}
    floor = 0.01 * max(norms.values())  # some gradients, such as a key bias's, are nothing but rounding
    for name, (parameter, gradient) in plain.items():
        error = gradient.sub_(split[parameter]).norm().item() if parameter in split else norms[name]
        if not error <= tolerance * max(norms[name], floor):
            model.probed["packing"] = False  # the packed pass may compute something else, so scoring avoids it too
            raise Unsplittable(f"the one-pass gradient of {name} differed from the plain one on a probe")
