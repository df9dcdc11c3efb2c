"""What accelerate offers only on accelerators, switched on for the CPU, and faults on demand."""

import torch
from accelerate import PartialState
from accelerate.utils import AutocastKwargs, DistributedType, FullyShardedDataParallelPlugin
from transformers import Trainer, TrainerCallback


def create_fsdp_accelerator(trainer):
    """In place of `create_accelerator_and_postprocess`, this makes a trainer use FSDP2."""
    Trainer.create_accelerator_and_postprocess(trainer)
    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    trainer.is_fsdp_enabled = True


def with_scaler(trainer, scale, *, half=False):
    """fp16's gradient scaler. Unless `half`, the arithmetic stays in float32, so that runs compare closely."""
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    accelerator.autocast_handler = AutocastKwargs(enabled=half)
    return trainer


class Poison(TrainerCallback):
    """In these steps, counted from 0, the gradient through one head is infinite, on the last rank only."""

    def __init__(self, trainer, task, steps):
        self.steps, self.active = steps, False
        trainer.add_callback(self)
        trainer.model.head(task).register_forward_hook(self.spoil)

    def on_step_begin(self, args, state, control, **kwargs):
        self.active = state.global_step in self.steps and args.process_index == args.world_size - 1

    def spoil(self, module, inputs, logits):
        if self.active and logits.requires_grad:
            logits.register_hook(lambda gradient: gradient * torch.inf)


class After(TrainerCallback):
    """Calls `action(control)` at the end of one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(control)


def save_and_stop(control):
    control.should_save = control.should_training_stop = True
