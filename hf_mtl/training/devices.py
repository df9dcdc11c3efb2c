"""Run on several devices, with the exchange of gradients left to the gradient store."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.utils import DistributedType, DynamoBackend, parse_flag_from_env
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from transformers import Trainer, TrainingArguments

from .. import compat
from ..errors import UserError
from ..gradients.shards import reshard
from ..modeling import quantization
from ..modeling.loading import require_one_device
from ..modeling.model import MultiTaskModel

logger = logging.getLogger("hf_mtl")

_CANNOT_COMPARE = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


def avoid_data_parallel(args: TrainingArguments) -> None:
    """Without a launcher, `Trainer` would spread batches with `nn.DataParallel`, and multiply their size."""
    if args.n_gpu > 1:
        logger.warning("Training on one of %d GPUs. To use all, start with `accelerate launch`.", args.n_gpu)
        compat.use_one_gpu(args)


def check_devices(model: nn.Module, accelerator: Accelerator, *, is_model_parallel: bool = False) -> None:
    state = accelerator.state
    require_one_device(model)
    quantization.make_trainable(model)
    if state.distributed_type in _CANNOT_COMPARE or is_model_parallel:
        kind = "A device_map" if is_model_parallel else state.distributed_type.value
        raise UserError(f"{kind} cannot keep the tasks' gradients apart. Launch with DDP or FSDP2 instead.")
    if state.parallelism_config is not None:
        raise UserError("Only data parallelism is supported. Take parallelism_config out of the launcher's file.")
    if _uses_fsdp(accelerator):
        _set_up_fsdp(state.fsdp_plugin, model)
    if accelerator.num_processes == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError(
            "Several processes were launched, but they are not connected, and would each train alone. Without "
            "GPUs, set use_cpu to true."
        )


def compiler_options(accelerator: Accelerator) -> dict[str, Any] | None:
    """What `torch_compile` or the launcher asks of `torch.compile`, if anything."""
    plugin = accelerator.state.dynamo_plugin
    return None if plugin.backend == DynamoBackend.NO or plugin.disable else plugin.to_kwargs()


def _uses_fsdp(accelerator: Accelerator) -> bool:
    return getattr(accelerator.state, "fsdp_plugin", None) is not None


def _set_up_fsdp(plugin: Any, model: nn.Module) -> None:
    if plugin.fsdp_version != 2:
        raise UserError("FSDP version 1 flattens the tasks' gradients together. Set fsdp_version to 2.")
    if quantization.quantized_layers(model):
        raise UserError("A quantised model cannot be sharded here. Launch with DDP instead.")
    if plugin.ignored_modules is not None:
        raise UserError("The gradients of modules that FSDP ignores would differ by rank. Leave ignored_modules out.")
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise UserError("The tasks' gradients are combined on the accelerator. Turn FSDP's parameter offloading off.")
    if plugin.transformer_cls_names_to_wrap is None:
        # accelerate shards the embedding table itself, and fails if the module around it is sharded already.
        present = {type(module).__name__ for module in model.modules()} & set(compat.layer_classes(model))
        plugin.transformer_cls_names_to_wrap = sorted(name for name in present if "Embedding" not in name)


@contextmanager
def preparing_model(model: nn.Module, accelerator: Accelerator, args: TrainingArguments) -> Iterator[None]:
    """Surrounds `Trainer`'s own preparation of the model."""
    _log_layout(accelerator, args)
    if args.world_size > 1 and not isinstance(model, FSDPModule):
        for tensor in model.state_dict().values():
            if tensor.device.type == args.device.type:
                distributed.broadcast(tensor, 0)
    with ExitStack() as undo:
        # accelerate would compile the whole model, with its planning on the host. The engine compiles the backbone.
        plugin = accelerator.state.dynamo_plugin
        undo.callback(setattr, plugin, "backend", plugin.backend)
        plugin.backend = DynamoBackend.NO
        if not _uses_fsdp(accelerator):
            # Prepared in this way, the model is never wrapped in DDP, whose buckets would hold one more gradient.
            accelerator.prepare_model(model, evaluation_mode=True)
            if isinstance(model, MultiTaskModel):
                # Steps turn autocast on themselves. The probe for the one-pass path needs it off.
                accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        elif isinstance(model, MultiTaskModel):
            # accelerate would shard the table apart from the heads that are tied to it. Unseen, it stays with them.
            vars(model)["get_input_embeddings"] = lambda: None
            undo.callback(vars(model).pop, "get_input_embeddings")
        yield


def _log_layout(accelerator: Accelerator, args: TrainingArguments) -> None:
    size, device, is_sharded = args.world_size, args.device.type, _uses_fsdp(accelerator)
    if (args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")) and not is_sharded:
        logger.warning("FSDP was asked for, but is not running: accelerate shards only over several accelerators.")
    if args.fp16 and accelerator.scaler is None:
        logger.warning("fp16 has no gradient scaler on %s, so small gradients may be lost. Prefer bf16.", device)
    if size > 1:
        holding = "a shard of the model (FSDP2)" if is_sharded else "the whole model (DDP)"
        logger.info("Training in %d processes on %s, each with %s.", size, device, holding)


@contextmanager
def counting_rows_once(trainer: Trainer) -> Iterator[None]:
    """Surrounds `Trainer`'s evaluation loop."""
    accepts = trainer.model_accepts_loss_kwargs
    # Otherwise the loss is multiplied by the number of ranks, for a count of labels that most heads ignore.
    trainer.model_accepts_loss_kwargs = False
    # `Seq2SeqTrainer` has swapped in a gather that keeps the rows repeated to fill the last batches.
    objects = trainer.args.eval_use_gather_object
    trainer.gather_function = partial(trainer.accelerator.gather_for_metrics, use_gather_object=objects)
    try:
        yield
    finally:
        trainer.model_accepts_loss_kwargs = accepts
    reshard(trainer.model)


def real_rows(accelerator: Accelerator, args: TrainingArguments) -> int | None:
    """If this evaluation batch may have been filled up with repeats, the rows before them."""
    loader = accelerator.gradient_state
    if args.world_size > 1 and loader.end_of_dataloader and loader.remainder > 0:
        return max(loader.remainder - args.process_index * args.per_device_eval_batch_size, 0)
    return None


def first_rows(inputs: Mapping[str, Any], rows: int) -> dict[str, Tensor] | None:
    """None unless each of the batch's values is a tensor with a line for each row."""
    sizes = {len(value) if isinstance(value, Tensor) and value.ndim else None for value in inputs.values()}
    return {name: inputs[name][:rows] for name in inputs} if len(sizes) == 1 and None not in sizes else None
