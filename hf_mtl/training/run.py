"""One call of `train`: its stages, its step, and the learning rates between them."""

import logging
import math
from collections.abc import Collection
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import EarlyStoppingCallback, TrainerState
from transformers.trainer_callback import CallbackHandler

from ..config import MultiTaskConfig
from ..errors import UserError
from ..step.combining import StepResult
from ..step.objective import Objective
from ..step.stages import StageScheduler, plan_stages
from ..step.train_step import TrainStep
from .defaults import log_chosen
from .heads import HEADS_GROUP
from .learning_rates import StageLearningRates
from .setup import Setup

logger = logging.getLogger("hf_mtl")


class TrainingRun:
    step: TrainStep  # from `begin` to `end`

    def __init__(self, setup: Setup, args: MultiTaskConfig, schedule_steps: int) -> None:
        """`schedule_steps` is the length that the user asked for."""
        self._setup = setup
        self._args = args
        self.schedule_steps = schedule_steps
        self.loader, self.methods = setup.plan()
        self.stages = plan_stages(setup.noisy_tasks, schedule_steps)
        self.total_steps = self.stages[-1].steps.stop
        self.main_steps = next((len(stage.steps) for stage in self.stages if stage.name == "main"), self.total_steps)
        self.learning_rates = StageLearningRates(args.get_warmup_steps(schedule_steps) / max(schedule_steps, 1))
        self._has_warned_of_skips = False
        self._validation_is_noisy = any(noisy.has_noisy_validation for noisy in setup.noisy_tasks)

    @property
    def keeps_last_model(self) -> bool:
        """Whether the best model on validation is of no use, since the labels there are noisy."""
        return len(self.stages) > 1 and self._validation_is_noisy

    def distrust_validation(self, callbacks: CallbackHandler) -> None:
        """Keep validation from ending or undoing the stages in which the labels are corrected."""
        stops_too_soon = self._validation_is_noisy or self.stages[0].name != "main"
        if stops_too_soon and callbacks.pop_callback(EarlyStoppingCallback) is not None:
            logger.warning("Early stopping is off: it would end the run before its later stages have done their work.")
        if self.keeps_last_model and self._args.load_best_model_at_end:
            logger.warning(
                "The last model is kept, not the best on validation, whose labels count as noisy. If they are right, "
                "set clean_validation on the task."
            )

    def begin(self, model: nn.Module, decayed: Collection[str], saved_state: dict[str, Any] | None) -> None:
        """`decayed` names the parameters that weight decay would act on."""
        self._model = model
        log_chosen(self._args)
        self.methods.log()
        for noisy in self._setup.noisy_tasks:
            logger.info(
                "%s: noise_method: %s, trusted_finish: %s", noisy.task.name, noisy.method.name, noisy.finish or "none"
            )
        objective = self._objective()
        self.methods.planner.start(self.total_steps)
        stages = StageScheduler(self.stages, self._setup.noisy_tasks, self.loader, objective)
        parameters, decayed = dict(model.named_parameters()), set(decayed)
        self.step = TrainStep(
            self.loader, objective, self.methods, stages, [parameters[name] for name in parameters if name in decayed]
        )
        self._dense_parameters = sum(parameters[name].numel() for name in parameters if "embed" not in name)
        if saved_state is not None:
            self.step.load_state_dict(saved_state)

    def end(self) -> None:
        """Free the gradient buffers."""
        if hasattr(self, "step"):
            self.step.objective.engine.release()
        for name in ("step", "_model", "_trainable"):
            vars(self).pop(name, None)
        self.learning_rates.end()

    def _objective(self) -> Objective[Any]:
        self._trainable = {parameter: parameter.requires_grad for parameter in self._model.parameters()}
        return self._setup.objective(self.loader)

    def compute_gradients(self, state: TrainerState, optimizer: Any, scaler: Any) -> tuple[Tensor, float]:
        """Set `.grad`. Returns the loss, and the floating-point operations that `Trainer` has not counted."""
        args, step, number = self._args, self.step, state.global_step
        if any(parameter.requires_grad != was for parameter, was in self._trainable.items()):  # a callback's doing
            step.objective.engine.release()
            step.combiner.use(self._objective())
        begins = step.stages.enter(number)
        assert step.stages.stage is not None
        self.learning_rates.follow(step.stages.stage, number, begins=begins)
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()
        if args.torch_empty_cache_steps and number % args.torch_empty_cache_steps == 0:
            clear_device_cache()
        loss_scale = None if scaler is None else scaler.scale(torch.ones((), device=args.device)).item()
        result = step.compute_gradients(number, loss_scale)
        if result.non_finite and scaler is None:  # a scaler overflows on purpose
            self._report_non_finite(result)
        tokens = step.objective.tokens(result.micro_batches)
        if args.include_num_input_tokens_seen != "no":
            state.num_input_tokens_seen += int(step.objective.process_group.sum(torch.tensor(tokens)))
        loss = torch.full((), math.nan if result.non_finite else result.loss, device=args.device)
        return loss, 6.0 * tokens * self._dense_parameters

    def _report_non_finite(self, result: StepResult) -> None:
        names, number = ", ".join(map(repr, result.non_finite)), result.number + 1
        if self._setup.needs_finite_losses and not math.isfinite(loss := result.losses[result.non_finite[0]]):
            raise UserError(
                f"Task {names}: its loss is not finite ({loss}) in step {number}, which was not applied. "
                "Check its labels and the learning rate. A mean over no labelled rows is NaN: return zero instead."
            )
        if not self._has_warned_of_skips:
            self._has_warned_of_skips = True
            logger.warning(
                "Step %d is skipped: the gradient of %s is not finite. The log counts skipped_steps.", number, names
            )

    def before_optimizer(self, optimizer: Any) -> None:
        rates = [float(group["lr"]) for group in optimizer.param_groups if not group.get(HEADS_GROUP)]
        self.step.before_optimizer(max(rates))

    def clip_gradients(self) -> Tensor | None:
        """The store clips faster than torch, while `.grad` is as it has left it."""
        as_assigned = self.methods.l2 != "coupled" and self.step.result.applies
        return self.step.combiner.store.clip(self._args.max_grad_norm) if as_assigned else None

    def flush_metrics(self) -> dict[str, float]:
        metrics = self._setup.logged(self.step.flush_metrics())
        return metrics | ({"learning_rate": self.learning_rates.last} if len(self.stages) > 1 else {})
