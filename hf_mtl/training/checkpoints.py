"""`Trainer` with checkpoints that are complete or ignored, and that resume exactly."""

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput

from .. import checkpoint_folders, model_files
from ..checkpoint_folders import IDENTITY, RUN_STATE, read_run_state, read_tensors
from ..errors import UserError
from ..formats import read_json, versioned
from ..gradients.shards import reshard, sharded_like, stock_class, whole
from ..interruption import SIGNALS, Interruption
from ..modeling import adapters, storage
from ..modeling.model import MultiTaskModel
from ..redaction import arguments_without_secrets
from ..run_folder import RunFolder
from .devices import DeviceTrainer

logger = logging.getLogger("hf_mtl")


class ResumableTrainer(DeviceTrainer):
    """Checkpoints hold whole tensors and nothing that belongs to one rank, so any layout can resume them."""

    args: Any
    _checkpoint: Path | None = None  # that this run started from
    _run_folder: RunFolder | None = None
    _staged: Path | None = None  # where the checkpoint that is being saved is written
    _resumable_step: int | None = None  # of this run's last checkpoint with an optimiser

    def _run_state(self) -> dict[str, Any]:
        """What the run needs beside the model and the optimiser: plain values and tensors."""
        raise NotImplementedError

    def _identity(self) -> dict[str, Any]:
        """What must not change between a checkpoint and its resumption, as JSON values under readable names."""
        raise NotImplementedError

    def _whole_identity(self) -> dict[str, Any]:
        trainable = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        return self._identity() | {"the number of trainable parameters": trainable}

    def _explain_change(self, name: str, saved: Any, now: Any) -> str:
        return f"{name} was {saved} and is now {now}"

    @property
    def run_folder(self) -> RunFolder:
        if self._run_folder is None or not self._run_folder.is_at(self.args.output_dir):
            source, is_stock = self.model.config.name_or_path, not isinstance(self.model, MultiTaskModel)
            self._run_folder = RunFolder(self.args, self._team.gather, source, shared=is_stock)
        return self._run_folder

    @cached_property
    def interruption(self) -> Interruption:
        return Interruption()

    # Starting

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """As `Trainer.train`, but an earlier run in `output_dir` is only ever continued or replaced on request."""
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with self.run_folder.held(Path(self._get_output_dir(trial))):
            self._checkpoint = self._find_checkpoint(resume) if resume else None
            self.run_folder.start(self._checkpoint)
            self._resumable_step = None
            with self.interruption.deferred():
                output = super().train(self._checkpoint and str(self._checkpoint), trial, *args, **kwargs)
                # A signal may have come after the last step. The best model is in a checkpoint already.
                is_best = self.args.load_best_model_at_end and self.state.best_model_checkpoint
                self._stop_if_interrupted(self.model_wrapped, trial, save=not is_best)
        return output

    def _find_checkpoint(self, resume: str | bool) -> Path:
        checkpoint = self.run_folder.to_resume(None if isinstance(resume, bool) else Path(resume))
        saved, now = read_json(checkpoint / IDENTITY), json.loads(json.dumps(self._whole_identity()))
        changed = [name for name in now if name in saved and saved[name] != now[name]]
        if changed:
            changes = "; ".join(self._explain_change(name, saved[name], now[name]) for name in changed)
            raise UserError(f"Cannot resume from {checkpoint}: {changes}. Undo that, or start a new run.")
        logger.info("Resuming from %s.", checkpoint)
        return checkpoint

    def _saved_run_state(self) -> dict[str, Any] | None:
        return None if self._checkpoint is None else read_run_state(self._checkpoint)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        # `Trainer` would train one more step on resuming a run that ended within an epoch.
        finished = self.state.global_step >= self.state.max_steps
        return super().get_batch_samples(epoch_iterator, 0 if finished else num_batches, device)

    # Ctrl-C and SIGTERM

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self._stop_if_interrupted(model, trial)

    def _stop_if_interrupted(self, model: nn.Module, trial: Any, *, save: bool = True) -> None:
        received = self._team.any(torch.tensor([self.interruption.received == number for number in SIGNALS]))
        if not received.any():
            return
        self.interruption.received = SIGNALS[int(received.nonzero()[0])]
        if save and self._resumable_step != self.state.global_step:
            self.args.save_only_model = False
            self._save_checkpoint(model, trial)
        logger.warning(
            "Stopped at step %d, with a checkpoint in %s. To continue, repeat the command with "
            "`--resume_from_checkpoint true`, or call train(resume_from_checkpoint=True).",
            *(self.state.global_step, self._get_output_dir(trial)),
        )
        self.interruption.exit_if_received()

    # Saving

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staged.parent) if self._staged else super()._get_output_dir(trial)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        self.accelerator.wait_for_everyone()
        with self.run_folder.saving_checkpoint(checkpoint) as staged:
            self._staged = staged
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._staged = None
            self.accelerator.wait_for_everyone()
            if self.state.best_global_step == self.state.global_step:
                self.state.best_model_checkpoint = str(checkpoint)
            if self.args.should_save:
                self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
        if self.args.should_save and self.args.save_total_limit:
            keep = {checkpoint, Path(self.state.best_model_checkpoint or checkpoint)}
            checkpoint_folders.rotate(checkpoint.parent, self.args.save_total_limit, keep)
        self._resumable_step = None if self.args.save_only_model else self.state.global_step
        self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        reshard(self.model)
        folder = Path(output_dir or self.args.output_dir)
        if is_output_dir := self.run_folder.is_at(folder):
            self.run_folder.claim()
        with self.interruption.deferred():
            live = self.model.state_dict(keep_vars=True)
            gathered = {tensor: self._gathered(tensor.detach()) for tensor in dict.fromkeys(live.values())}
            state = {name: gathered[tensor] for name, tensor in live.items()}  # tied weights stay one tensor
            if self.args.should_save:
                with self.run_folder.saving_model() if is_output_dir else model_files.replacing(folder) as staged:
                    self._write_model(staged, state)

    def _write_model(self, staged: Path, state: Mapping[str, Tensor]) -> None:
        args, self.args = self.args, arguments_without_secrets(self.args)  # `Trainer` pickles them, token and all
        try:
            if isinstance(self.model, MultiTaskModel):
                self.model.save_pretrained(staged, state)
                settings = json.dumps(versioned(self.args.to_dict()), indent=2, default=repr)
                (staged / "training_args.json").write_text(settings)
            else:
                self._save(str(staged), state)
        finally:
            self.args = args

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        if self.is_world_process_zero():
            self.run_folder.save_metrics(split, metrics, combined=combined)

    def save_state(self) -> None:
        if self.is_world_process_zero():
            self.run_folder.save_state(dataclasses.asdict(self.state))

    def _gathered(self, value: Any) -> Any:
        """Whole, on the ranks that save. The others only help to gather."""
        if not self.is_fsdp_enabled or not isinstance(value, Tensor):
            return value
        joined = whole(value)
        return joined.cpu() if self.args.should_save else None

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = self.optimizer.state_dict()
        moments = sorted(optimizer["state"].items())
        optimizer["state"] = {number: {k: self._gathered(v) for k, v in own.items()} for number, own in moments}
        run_state = self._run_state()
        if self.args.should_save:
            torch.save(optimizer, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
            torch.save(versioned(run_state), Path(output_dir, RUN_STATE))
            Path(output_dir, IDENTITY).write_text(json.dumps(versioned(self._whole_identity()), indent=2))

    # Loading

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer = read_tensors(Path(checkpoint, OPTIMIZER_NAME))
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for number, own in sorted(optimizer["state"].items()):
            own.update({k: sharded_like(v, parameters[number]) for k, v in own.items() if isinstance(v, Tensor)})
        self.optimizer.load_state_dict(optimizer)
        self.lr_scheduler.load_state_dict(read_tensors(Path(checkpoint, SCHEDULER_NAME)))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        reshard(self.model)
        folder = Path(resume_from_checkpoint)
        if isinstance(self.model, MultiTaskModel):
            saved, live = storage.read_state(folder, self.model), self.model.state_dict()
        elif adapters.has_adapter(self.model):
            saved = adapters.read_weights(folder, self.model)
            live = {name: tensor for name, tensor in self.model.state_dict().items() if name in saved}
        else:  # through `from_pretrained`, which knows the older names that weights are saved under
            saved, live = stock_class(self.model).from_pretrained(folder).state_dict(), self.model.state_dict()
        for name, tensor in live.items():
            tensor.copy_(sharded_like(saved[name], tensor))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        model_files.verify(Path(self.state.best_model_checkpoint))
        self._load_from_checkpoint(self.state.best_model_checkpoint)
