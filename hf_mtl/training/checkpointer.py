"""Save and resume. A checkpoint holds whole tensors, so that any number of ranks can resume it."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from ..config import MultiTaskConfig
from ..errors import UserError
from ..gradients.process_group import ProcessGroup
from ..gradients.shards import full_tensor, reshard, sharded_like, stock_class
from ..modeling import adapters, storage
from ..modeling.model import MultiTaskModel
from ..storage import checkpoint_folders, model_files
from ..storage.checkpoint_folders import IDENTITY, RUN_STATE, read_run_state, read_tensors
from ..storage.formats import read_json, versioned
from ..storage.run_folder import RunFolder, is_shared
from .identity import RunIdentity
from .interruption import SIGNALS, Interruption
from .module_weights import module_weights, name_or_path

logger = logging.getLogger("hf_mtl")

type IdentityOf = Callable[[Path], RunIdentity]  # the run that would resume this checkpoint

# What loading an optimiser's state would overwrite, under the names of `TrainingArguments`.
_HYPERPARAMETERS = {
    "initial_lr": "learning_rate",
    "weight_decay": "weight_decay",
    "betas": "(adam_beta1, adam_beta2)",
    "eps": "adam_epsilon",
}


class Checkpointer:
    """Every rank calls every method."""

    def __init__(
        self, args: MultiTaskConfig, process_group: ProcessGroup, model: Any, *, is_sharded: bool = False
    ) -> None:
        self._args = args
        self._process_group = process_group
        self._is_sharded = is_sharded
        self._source, self._is_stock = name_or_path(model), not isinstance(model, MultiTaskModel)
        self._run_folder: RunFolder | None = None
        self.resumed: Path | None = None
        self.interruption = Interruption()
        self.resumable_step: int | None = None  # of this run's last checkpoint with an optimiser
        self._choose_saving_ranks()

    def _choose_saving_ranks(self) -> None:
        """Every machine must be able to read a checkpoint, and no two may write the same one."""
        args, group = self._args, self._process_group
        if group.gather(args.local_process_index).count(0) > 1:
            args.save_on_each_node = not is_shared(Path(args.output_dir), group.gather, is_first=group.rank == 0)
            if args.save_on_each_node:
                logger.info("The machines do not share output_dir, so each saves its own checkpoints and model.")

    @property
    def run_folder(self) -> RunFolder:
        if self._run_folder is None or not self._run_folder.is_at(self._args.output_dir):
            self._run_folder = RunFolder(self._args, self._process_group.gather, self._source, shared=self._is_stock)
        return self._run_folder

    # Starting and stopping

    @contextmanager
    def training(self, folder: Path, resume: str | bool | None, identity: IdentityOf) -> Iterator[Path | None]:
        """Hold the folder, and put off Ctrl-C and SIGTERM. Gives the checkpoint to resume, if any."""
        with self.run_folder.held(folder):
            self.resumed = None
            if resume:
                self.resumed = self.run_folder.to_resume(None if isinstance(resume, bool) else Path(resume))
                _refuse(self.resumed, identity(self.resumed).changes(read_json(self.resumed / IDENTITY)))
                logger.info("Resuming from %s.", self.resumed)
            self.run_folder.start(self.resumed)
            self.resumable_step = None
            with self.interruption.deferred():
                yield self.resumed

    @property
    def is_interrupted(self) -> bool:
        return self.interruption.received is not None

    def any_rank_interrupted(self) -> bool:
        received = self._process_group.any(torch.tensor([self.interruption.received == number for number in SIGNALS]))
        if received.any():
            self.interruption.received = SIGNALS[int(received.nonzero()[0])]
        return bool(received.any())

    def exit(self, step: int, folder: Path) -> None:
        logger.warning(
            "Stopped at step %d, with a checkpoint in %s. To continue, repeat the command with "
            "`--resume_from_checkpoint true`, or call train(resume_from_checkpoint=True).",
            *(step, folder),
        )
        self.interruption.exit_if_received()

    # Saving

    @contextmanager
    def saving(
        self, folder: Path, state: TrainerState, callbacks: Iterable[Any], *, resumable: bool
    ) -> Iterator[tuple[Path, Path]]:
        """Gives the place to write this step's checkpoint to, and the place where it will then be."""
        args, checkpoint = self._args, folder / f"checkpoint-{state.global_step}"
        self._process_group.barrier()
        with self.run_folder.saving_checkpoint(checkpoint) as staged:
            yield staged, checkpoint
            self._process_group.barrier()
            best = folder / f"checkpoint-{state.best_global_step}"
            if best == checkpoint or best.is_dir():  # the folder may have been moved since a resumed run noted it
                state.best_model_checkpoint = str(best)
            if args.should_save:
                exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
                state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
                state.save_to_json(str(staged / TRAINER_STATE_NAME))
        self._process_group.barrier()  # an older checkpoint may be the only one that all machines have
        if args.should_save and args.save_total_limit:
            keep = {checkpoint, Path(state.best_model_checkpoint or checkpoint)}
            checkpoint_folders.rotate(folder, args.save_total_limit, keep)
        self.resumable_step = state.global_step if resumable else None
        self._process_group.barrier()

    def save_model(self, model: nn.Module, folder: Path, write: Callable[[Path, dict[str, Tensor]], None]) -> None:
        """`write` gets an empty folder, which then takes the old model's place, and the whole weights."""
        reshard(model)
        if is_output_dir := self.run_folder.is_at(folder):
            self.run_folder.claim()
        with self.interruption.deferred():
            live = model.state_dict(keep_vars=True)
            gathered = {tensor: self._gathered(tensor.detach()) for tensor in dict.fromkeys(live.values())}
            if self._args.should_save:
                replacing = self.run_folder.saving_model() if is_output_dir else model_files.replacing(folder)
                with replacing as staged, storage.saving_on_any_rank(model):
                    write(staged, {name: gathered[tensor] for name, tensor in live.items()})  # ties stay one tensor

    def save_optimizer(
        self, folder: Path, optimizer: Any, scheduler: Any, step_state: Mapping[str, Any], identity: RunIdentity
    ) -> None:
        state = optimizer.state_dict()
        state["state"] = {
            number: {name: self._gathered(value) for name, value in moments.items()}
            for number, moments in sorted(state["state"].items())
        }
        if self._args.should_save:
            torch.save(state, folder / OPTIMIZER_NAME)
            torch.save(scheduler.state_dict(), folder / SCHEDULER_NAME)
            torch.save(versioned(step_state), folder / RUN_STATE)
            (folder / IDENTITY).write_text(json.dumps(versioned(identity.values), indent=2))

    def _gathered(self, value: Any) -> Any:
        """Whole, on the ranks that save. The others only help to gather."""
        if not self._is_sharded or not isinstance(value, Tensor):
            return value
        joined = full_tensor(value)
        return joined.cpu() if self._args.should_save else None

    # Loading

    def saved_step_state(self) -> dict[str, Any] | None:
        return None if self.resumed is None else read_run_state(self.resumed)

    def load_optimizer(self, checkpoint: Path, optimizer: Any, scheduler: Any) -> None:
        state = read_tensors(checkpoint / OPTIMIZER_NAME)
        changes = {
            f"{name} was {saved[key]} and is now {now[key]}": None
            for saved, now in zip(state["param_groups"], optimizer.param_groups, strict=False)
            for key, name in _HYPERPARAMETERS.items()
            if key in saved and key in now and saved[key] != now[key]
        }
        _refuse(checkpoint, list(changes))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for number, moments in sorted(state["state"].items()):
            tensors = {name: value for name, value in moments.items() if isinstance(value, Tensor)}
            moments.update({name: sharded_like(value, parameters[number]) for name, value in tensors.items()})
        optimizer.load_state_dict(state)
        scheduler.load_state_dict(read_tensors(checkpoint / SCHEDULER_NAME))

    def load_weights(self, model: Any, checkpoint: Path) -> None:
        reshard(model)
        live = model.state_dict()
        if isinstance(model, MultiTaskModel):
            saved = storage.read_state(checkpoint, model)
        elif adapters.has_adapter(model):
            saved = adapters.read_weights(checkpoint, model)
            live = {name: tensor for name, tensor in live.items() if name in saved}
        else:  # through `from_pretrained`, which knows the older names that weights are saved under
            saved = module_weights(checkpoint, model) or stock_class(model).from_pretrained(checkpoint).state_dict()
        for name, tensor in live.items():
            tensor.copy_(sharded_like(saved[name], tensor))

    def load_best_weights(self, model: Any, checkpoint: Path) -> None:
        self._process_group.barrier()
        model_files.verify(checkpoint)
        self.load_weights(model, checkpoint)


def _refuse(checkpoint: Path, changes: list[str]) -> None:
    if changes:
        raise UserError(f"Cannot resume from {checkpoint}: {'; '.join(changes)}. Undo that, or start a new run.")
