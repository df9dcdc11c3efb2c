"""`Trainer` with a run that may have stages before and after the user's schedule."""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, TrainingArguments

from .checkpoints import ResumableTrainer
from .course import Stage, plan_stages
from .noisy_tasks import NoisyTask

logger = logging.getLogger("hf_mtl")


class StagedTrainer(ResumableTrainer):
    """The user's scheduler runs the main stage. In any other, the learning rate falls linearly to zero."""

    _noisy: Sequence[NoisyTask] = ()
    _stages: Sequence[Stage] = ()

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader[Any]) -> tuple[Any, ...]:
        epochs, epoch_steps, examples, samples, *sizes, steps = super().set_initial_training_values(args, dataloader)
        self._stages, self._schedule_steps = plan_stages(self._noisy, steps), steps
        total = self._stages[-1].steps.stop
        if total != steps:
            epochs, samples = math.ceil(total / epoch_steps), samples * total // steps
            self._keep_validation_from_deciding()
        return epochs, epoch_steps, examples, samples, *sizes, total

    def _keep_validation_from_deciding(self) -> None:
        noisy = not all(own.task.clean_validation for own in self._noisy)
        if (noisy or self._stages[0].name != "main") and self.pop_callback(EarlyStoppingCallback) is not None:
            logger.warning("Early stopping is off: it would end the run before the trusted rows have done their work.")
        if noisy and self.args.load_best_model_at_end:
            logger.warning(
                "The last model is kept, not the best on validation, whose labels count as noisy. If they are right, "
                "set clean_validation on the task."
            )

    def _load_best_model(self) -> None:
        if len(self._stages) == 1 or all(own.task.clean_validation for own in self._noisy):
            super()._load_best_model()
        else:  # or `Trainer` would keep that checkpoint in place of the last
            self.state.best_model_checkpoint = None

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        main = next((len(stage.steps) for stage in self._stages if stage.name == "main"), num_training_steps)
        scheduler = super().create_scheduler(main, optimizer)
        groups = (optimizer or self.optimizer).param_groups
        self._first_rates = [(group["lr"], group.get("initial_lr", group["lr"])) for group in groups]
        self._first_scheduler_state = copy.deepcopy(scheduler.state_dict()) if len(self._stages) > 1 else None
        return scheduler

    def _follow_stage(self, stage: Stage, *, begins: bool) -> None:
        """Set the optimiser up for the present step."""
        if begins:
            self.optimizer.state.clear()
        if stage.name == "main" and not begins:
            return
        self.lr_scheduler.load_state_dict(copy.deepcopy(self._first_scheduler_state))
        done, length = self.state.global_step - stage.steps.start, len(stage.steps)
        warm = (
            0
            if stage.trusted_only
            else self.args.get_warmup_steps(self._schedule_steps) / self._schedule_steps * length
        )
        share = done / warm if done < warm else (length - done) / (length - warm)
        for group, (first, peak) in zip(self.optimizer.param_groups, self._first_rates, strict=True):
            group["lr"] = first if stage.name == "main" else peak * stage.learning_rate_factor * share

    def _get_learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"]) if len(self._stages) > 1 else super()._get_learning_rate()
