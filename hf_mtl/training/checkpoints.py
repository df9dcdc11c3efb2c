"""`Trainer` with checkpoints that are complete or ignored, and that resume exactly."""

import json
import logging
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput

from .. import run_folder
from ..errors import UserError
from ..gradients.shards import reshard, sharded_like, stock_class, whole
from ..modeling import adapters, storage
from ..modeling.model import MultiTaskModel
from ..whole_files import write_whole
from .devices import DeviceTrainer

logger = logging.getLogger("hf_mtl")

_RUN_STATE = "hf_mtl_state.pt"
_IDENTITY = "hf_mtl_identity.json"
_STAGING = "_saving"


class ResumableTrainer(DeviceTrainer):
    """Checkpoints hold whole tensors and nothing that belongs to one rank, so any layout can resume them."""

    _checkpoint: Path | None = None  # that this run started from
    _owns_output_dir = _has_trained = False
    _staging = False
    _terminated = False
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

    # Starting

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As `Trainer.train`, but an earlier run in `output_dir` is only ever continued or replaced on request."""
        folder = Path(self.args.output_dir)
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        self._checkpoint = self._find_checkpoint(resume) if resume else None
        if self._checkpoint is None or self._checkpoint.resolve().parent != folder.resolve():
            # This trainer's own checkpoints would mix with those of a second run just as another's would.
            if not self.args.overwrite_output_dir:
                self._refuse_earlier_run(unless=self._owns_output_dir and not run_folder.complete_checkpoints(folder))
            if self.args.overwrite_output_dir and self.args.should_save:
                run_folder.clear_earlier_run(folder)
        self._owns_output_dir, self._has_trained, self._resumable_step = True, True, None
        with self._catching_sigterm():
            return super().train(self._checkpoint and str(self._checkpoint), *args, **kwargs)

    def _refuse_earlier_run(self, *, unless: bool) -> None:
        """The ranks that save decide for all, since the others may already see what those have written."""
        folder = Path(self.args.output_dir)
        if self._on_any_rank(self.args.should_save and not unless and bool(run_folder.earlier_run(folder))):
            raise run_folder.taken(folder)

    def _find_checkpoint(self, resume: str | bool) -> Path:
        if isinstance(resume, bool):
            complete = run_folder.complete_checkpoints(Path(self.args.output_dir))
            checkpoint = complete[-1] if complete else None
        else:
            checkpoint = Path(resume) if run_folder.is_complete(Path(resume)) else None
        if len(set(self._team.gather(checkpoint and checkpoint.name))) > 1:
            raise UserError("The machines see different checkpoints. Use a shared output_dir, or save_on_each_node.")
        if checkpoint is None:
            where = f"{self.args.output_dir} holds no" if resume is True else f"{resume} is not a"
            raise UserError(f"{where} complete checkpoint. Name another, or start without resume_from_checkpoint.")
        if not (checkpoint / _RUN_STATE).is_file():
            raise UserError(f"{checkpoint} was saved with save_only_model. Pass it as the model of a new run instead.")
        saved, now = json.loads((checkpoint / _IDENTITY).read_bytes()), json.loads(json.dumps(self._whole_identity()))
        changed = [name for name in now if name in saved and saved[name] != now[name]]
        if changed:
            changes = "; ".join(self._explain_change(name, saved[name], now[name]) for name in changed)
            raise UserError(f"Cannot resume from {checkpoint}: {changes}. Undo that, or start a new run.")
        logger.info("Resuming from %s.", checkpoint)
        return checkpoint

    def _saved_run_state(self) -> dict[str, Any] | None:
        return None if self._checkpoint is None else _load(self._checkpoint / _RUN_STATE)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        # `Trainer` would train one more step on resuming a run that ended within an epoch.
        finished = self.state.global_step >= self.state.max_steps
        return super().get_batch_samples(epoch_iterator, 0 if finished else num_batches, device)

    # SIGTERM

    @contextmanager
    def _catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
            yield
            return
        self._terminated = False
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
        if self._terminated:  # after the last step's check
            raise SystemExit(128 + signal.SIGTERM)

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        if self._on_any_rank(self._terminated):
            if self._resumable_step != self.state.global_step:
                self.args.save_only_model = False
                self._save_checkpoint(model, trial)
            logger.warning("Terminated at step %d. Continue with resume_from_checkpoint.", self.state.global_step)
            raise SystemExit(128 + signal.SIGTERM)

    # Saving

    def _get_output_dir(self, trial: Any) -> str:
        folder = super()._get_output_dir(trial)
        return str(Path(folder, _STAGING)) if self._staging else folder

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial))
        name = f"checkpoint-{self.state.global_step}"
        staged = folder / _STAGING / name
        self._clear_staging(folder)
        self._staging = True
        try:
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            if self.state.best_global_step == self.state.global_step:
                self.state.best_model_checkpoint = str(folder / name)
            if self.args.should_save:
                self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
                run_folder.commit(staged, folder / name)
                if self.args.save_total_limit:
                    keep = {folder / name, Path(self.state.best_model_checkpoint or folder / name)}
                    run_folder.rotate(folder, self.args.save_total_limit, keep, folder / _STAGING)
        except Exception as error:  # a full disk is an OSError, a SafetensorError or a RuntimeError
            error.add_note(f"{folder / name} was not saved. Earlier checkpoints are intact, and can be resumed.")
            raise
        finally:
            self._staging = False
            if self.args.should_save:
                shutil.rmtree(folder / _STAGING, ignore_errors=True)
        self._resumable_step = None if self.args.save_only_model else self.state.global_step
        self.accelerator.wait_for_everyone()

    def _clear_staging(self, folder: Path) -> None:
        if self.args.should_save:
            shutil.rmtree(folder / _STAGING, ignore_errors=True)
        self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        reshard(self.model)
        folder = Path(output_dir or self.args.output_dir)
        if folder.resolve() == Path(self.args.output_dir).resolve():
            self._claim_output_dir(folder)
        if self.args.should_save and not isinstance(self.model, MultiTaskModel):
            for name in (run_folder.MANIFEST, run_folder.HEADS):  # or they would pass for the new model's
                (folder / name).unlink(missing_ok=True)
        live = self.model.state_dict(keep_vars=True)
        gathered = {tensor: self._gathered(tensor.detach()) for tensor in dict.fromkeys(live.values())}
        state = {name: gathered[tensor] for name, tensor in live.items()}  # tied weights stay one tensor
        if self.args.should_save and isinstance(self.model, MultiTaskModel):
            self.model.save_pretrained(folder, state)
            write_whole(folder / "training_args.json", json.dumps(self.args.to_dict(), indent=2, default=repr))
        elif self.args.should_save:
            self._save(str(folder), state)

    def _claim_output_dir(self, folder: Path) -> None:
        loaded_from = Path(self.model.config.name_or_path).resolve() if self.model.config.name_or_path else None
        if not (self._has_trained or self.args.overwrite_output_dir) and loaded_from != folder.resolve():
            self._refuse_earlier_run(unless=self._owns_output_dir)
            self._owns_output_dir = True

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        """Scores of the untrained model do not make the folder another run's."""
        self._owns_output_dir |= not run_folder.earlier_run(Path(self.args.output_dir))
        super().save_metrics(split, metrics, combined)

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
            torch.save(run_state, Path(output_dir, _RUN_STATE))
            Path(output_dir, _IDENTITY).write_text(json.dumps(self._whole_identity(), indent=2))

    # Loading

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer = _load(Path(checkpoint, OPTIMIZER_NAME))
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for number, own in sorted(optimizer["state"].items()):
            own.update({k: sharded_like(v, parameters[number]) for k, v in own.items() if isinstance(v, Tensor)})
        self.optimizer.load_state_dict(optimizer)
        self.lr_scheduler.load_state_dict(_load(Path(checkpoint, SCHEDULER_NAME)))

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
        self._load_from_checkpoint(self.state.best_model_checkpoint)


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)
