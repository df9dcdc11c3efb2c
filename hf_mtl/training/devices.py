"""`Trainer` on several devices, leaving the exchange of gradients to us."""

import logging
import os
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import DistributedType, parse_flag_from_env
from torch import distributed, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from transformers import Trainer, TrainingArguments

from ..errors import UserError
from ..gradients.shards import reshard
from ..gradients.team import Team
from ..modeling.loading import require_one_device
from ..modeling.model import MultiTaskModel

logger = logging.getLogger("hf_mtl")

_CANNOT_COMPARE = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


def use_one_gpu(args: TrainingArguments) -> None:
    """Without a launcher, `Trainer` would spread batches with `nn.DataParallel`, and multiply their size."""
    if args.n_gpu > 1:
        logger.warning("Training on one of %d GPUs. To use all, start with `accelerate launch`.", args.n_gpu)
        args._n_gpu = 1


def _set_up_fsdp(plugin: Any, model: nn.Module) -> None:
    if plugin.fsdp_version != 2:
        raise UserError("FSDP version 1 flattens the tasks' gradients together. Set fsdp_version to 2.")
    if plugin.ignored_modules is not None:
        raise UserError("The gradients of modules that FSDP ignores would differ by rank. Leave ignored_modules out.")
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise UserError("The tasks' gradients are combined on the accelerator. Turn FSDP's parameter offloading off.")
    if plugin.transformer_cls_names_to_wrap is None:
        # accelerate shards the embedding table itself, and fails if the module around it is sharded already.
        blocks = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
        present = {type(module).__name__ for module in model.modules()}
        plugin.transformer_cls_names_to_wrap = sorted(name for name in blocks & present if "Embedding" not in name)


class DeviceTrainer(Trainer):
    @cached_property
    def _team(self) -> Team:
        return Team(self.args.world_size, self.args.process_index, self.args.device)

    def _check_devices(self) -> None:
        state = self.accelerator.state
        require_one_device(self.model)
        if state.distributed_type in _CANNOT_COMPARE or self.is_model_parallel:
            kind = "A device_map" if self.is_model_parallel else state.distributed_type.value
            raise UserError(f"{kind} cannot keep the tasks' gradients apart. Launch with DDP or FSDP2 instead.")
        if state.parallelism_config is not None:
            raise UserError("Only data parallelism is supported. Take parallelism_config out of the launcher's file.")
        if self.is_fsdp_enabled:
            _set_up_fsdp(state.fsdp_plugin, self.model)
        if state.dynamo_plugin.backend != "NO":
            raise UserError("The shapes of packed batches change at every step. Set dynamo_backend to 'no'.")
        if self._team.size == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError(
                "Several processes were launched, but they are not connected, and would each train alone. Without "
                "GPUs, set use_cpu to true."
            )

    def _log_layout(self) -> None:
        size, device = self._team.size, self.args.device.type
        if (self.args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")) and not self.is_fsdp_enabled:
            logger.warning("FSDP was asked for, but is not running: accelerate shards only over several accelerators.")
        if self.args.fp16 and self.accelerator.scaler is None:
            logger.warning("fp16 has no gradient scaler on %s, so small gradients may be lost. Prefer bf16.", device)
        if size > 1:
            holding = "a shard of the model (FSDP2)" if self.is_fsdp_enabled else "the whole model (DDP)"
            logger.info("Training in %d processes on %s, each with %s.", size, device, holding)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if training:
            self._log_layout()
        if training and self._team.size > 1 and not isinstance(model, FSDPModule):
            for tensor in model.state_dict().values():
                if tensor.device.type == self.args.device.type:
                    distributed.broadcast(tensor, 0)
        if training and not self.is_fsdp_enabled:
            # Prepared in this way, the model is never wrapped in DDP, whose buckets would hold one more gradient.
            self.accelerator.prepare_model(model, evaluation_mode=True)
            if isinstance(model, MultiTaskModel):
                # Steps turn autocast on themselves. The probe for the one-pass path needs it off.
                self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        return super()._wrap_model(model, training, dataloader)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.is_fsdp_enabled and isinstance(self.model, MultiTaskModel)):
            return super()._prepare_for_training(*args, **kwargs)
        # accelerate would shard the table apart from the heads that are tied to it. Unseen, it stays with them.
        vars(self.model)["get_input_embeddings"] = lambda: None
        try:
            return super()._prepare_for_training(*args, **kwargs)
        finally:
            del vars(self.model)["get_input_embeddings"]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """A stock script's evaluation."""
        # Otherwise the loss is multiplied by the number of ranks, for a count of labels that most heads ignore.
        self.model_accepts_loss_kwargs = False
        # `Seq2SeqTrainer` has swapped in a gather that keeps the rows repeated to fill the last batches.
        objects = self.args.eval_use_gather_object
        self.gather_function = partial(self.accelerator.gather_for_metrics, use_gather_object=objects)
        output = super().evaluation_loop(*args, **kwargs)
        reshard(self.model)
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """The last batches are filled up with repeated rows, which must not count in the loss."""
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        loader = self.accelerator.gradient_state
        if self._team.size > 1 and loader.end_of_dataloader and loader.remainder > 0 and loss is not None:
            rows = max(loader.remainder - self._team.rank * self.args.per_device_eval_batch_size, 1)
            loss, _, _ = super().prediction_step(model, {name: own[:rows] for name, own in inputs.items()}, True)
        return loss, logits, labels

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self._team.any(torch.tensor(condition)))
