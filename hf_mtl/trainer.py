"""`Trainer` for several tasks at once."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import TrainOutput

from .checks import check_data, enforce
from .config import MultiTaskConfig
from .errors import UserError
from .gradients.engine import LoopEngine
from .modeling.loading import assemble, saved_model
from .sampling.draw_log import write_draws
from .step import Step
from .step.passes import Passes
from .step.paths import choose_engine
from .step.progress import needs_task_gradients
from .tasks import Task
from .training import task_data
from .training.arguments import check_arguments, show_log
from .training.course import Course
from .training.devices import use_one_gpu
from .training.looking import look
from .training.noisy_tasks import noisy_tasks
from .training.sourcing import SourcingTrainer
from .training.stepper import Stepper
from .training.stock_script import is_stock_script, with_adapter
from .training.trusted_data import TrustedData

logger = logging.getLogger("hf_mtl")


class MultiTaskTrainer(SourcingTrainer):
    """Trains one backbone on several tasks, with each task's exact gradient at hand.

    The arguments are `Trainer`'s. `model` may also be an id or a path. `train_dataset`, `eval_dataset`,
    `data_collator` and `compute_metrics` are dictionaries keyed by task name, or one value for all tasks. Without
    `tasks`, each dataset is one task. A stock task model with a tokenised dataset is trained and saved as it is.
    `data_is_checked` skips the checks of `hf_mtl.checks`.
    """

    args: MultiTaskConfig
    model: Any

    def __init__(
        self,
        model: str | PathLike[str] | nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        tasks: Sequence[Task] | None = None,
        trusted_dataset: Any = None,
        peft_config: Any = None,
        data_is_checked: bool = False,
    ) -> None:
        self.args = args = MultiTaskConfig.of(args)
        self._stock_script = is_stock_script(model, tasks, train_dataset)
        show_log(args)
        check_arguments(args, stock_script=self._stock_script)
        if compute_loss_func is not None or type(self).compute_loss is not Trainer.compute_loss:
            raise UserError("compute_loss and compute_loss_func cannot be split by task. Define a TaskKind instead.")
        use_one_gpu(args)
        args.enable_jit_checkpoint = False  # SIGTERM always saves, and at a point from which resuming is exact
        if self._stock_script and peft_config is not None:
            if optimizers[0] is not None:
                raise UserError("The optimiser was made before the adapter. Apply peft.get_peft_model first instead.")
            model = with_adapter(model, peft_config)
        if (
            self._stock_script
            and args.metric_for_best_model == "score"
            and (args.best_metric_is_default or not compute_metrics)
        ):
            args.metric_for_best_model, args.greater_is_better = "loss", False  # a stock evaluation has no score
        if not self._stock_script:
            model = saved_model(model, tasks or (), args.model_init_kwargs)
            declared = task_data.declared_tasks(tasks, train_dataset, getattr(model, "tasks", ()), args.max_length)
            train = task_data.datasets_by_task("train_dataset", train_dataset, declared)
            validation = task_data.datasets_by_task("eval_dataset", eval_dataset, declared)
            self.tasks = task_data.resolved_tasks(declared, train, validation)
            if not data_is_checked:
                enforce(check_data(self.tasks, train, validation))
            self._assemble = partial(
                assemble,
                tasks=self.tasks,
                tokenizer=processing_class,
                max_length=args.max_length,
                init_kwargs=args.model_init_kwargs or {},
                peft_config=peft_config,
                bottleneck=args.bottleneck,
            )
            set_seed(args.seed)  # for the new heads
            given = set(model.parameters()) if isinstance(model, nn.Module) else set()
            model = None if model is None else self._assemble(model)
            if optimizers[0] is not None and isinstance(model, nn.Module):  # it was made before these were
                optimizers[0].param_groups[0]["params"] += [p for p in model.parameters() if p not in given]
            train_dataset, eval_dataset = train or None, validation or None
        collators, data_collator = data_collator, data_collator if self._stock_script else None
        self._stepper: Stepper | None = None
        self._sources = []
        Trainer.__init__(
            self,
            *(model, args, data_collator, train_dataset, eval_dataset, processing_class, model_init, None),
            *(compute_metrics, [_Hooks(self), *(callbacks or ())], optimizers, optimizer_cls_and_kwargs),
            preprocess_logits_for_metrics,
        )
        self._check_devices()
        if args.generation_config is not None:
            self.model.generation_config = self.load_generation_config(args.generation_config)
        self.trusted_dataset = trusted_dataset
        self._trusted = TrustedData([], {})
        self._sources, trusted = self._stock_sources() if self._stock_script else self._task_sources(collators)
        if self.eval_dataset is not None:
            self._trusted.report_overlap(self.eval_dataset, "validation")
        if self._sources:
            self._noisy = noisy_tasks(args, self._sources, trusted)
            self._settle()
            if not self._stock_script:
                self._start_new_heads(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        if self._stock_script:
            return model
        network = self._assemble(model)
        self._start_new_heads(network)
        return network

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """As `Trainer.train`, but an earlier run in `output_dir` is only ever continued or replaced on request."""
        if not self._sources:
            raise UserError("Training needs a train_dataset.")
        try:
            output = super().train(*args, **kwargs)
        finally:
            self._stepper = None  # frees the gradient buffers
        output.metrics.update(self._holdout_scores())
        return output

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Empty batches that only count steps. A loader reads ahead, so real rows are drawn in `training_step`."""
        self._feed, self._choices = self._settle()
        length = self._choices.planner.steps_per_epoch * self.args.gradient_accumulation_steps
        ticks: Any = range(length)
        return DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        if isinstance(dataloader.dataset, range):
            return sum(len(source.rows) for source in self._sources)
        return super().num_examples(dataloader)

    def _new_passes(self) -> Passes:
        args, network = self.args, self._network()
        obstacle = "NEFTune scales its noise by the padded length" if args.neftune_noise_alpha else None
        if self.is_fsdp_enabled:
            obstacle = "FSDP shards each task's gradient as it is computed"
        engine, path = choose_engine(network, obstacle)
        if self._on_any_rank(type(engine) is LoopEngine) and type(engine) is not LoopEngine:
            engine, path = choose_engine(network, "the probe failed on another rank")
        logger.log(logging.INFO if path.startswith("Fast") else logging.WARNING, path)
        self._trainable = {parameter: parameter.requires_grad for parameter in network.parameters()}
        smoothing, autocast = args.label_smoothing_factor, self.accelerator.autocast
        return Passes(network, engine, self._team, seed=args.seed, label_smoothing=smoothing, autocast=autocast)

    def _begin(self) -> None:
        choices = self._choices
        choices.log()
        self._start_record()
        passes = self._new_passes()
        choices.planner.start(self.state.max_steps)
        keep_apart = needs_task_gradients(choices.planner.signal)
        step = Step(passes, self._feed, choices.method, choices.scaling, keep_apart=keep_apart)
        for own in self._noisy:
            finish = "none" if own.finish is None else own.finish
            logger.info("%s: noise_method: %s, trusted_finish: %s", own.task.name, own.method.name, finish)
        course = Course(
            self._stages, self._noisy, self._feed, passes.engine.parameters, partial(look, passes), self._team
        )
        names = set(self.get_decay_parameter_names(self.model))
        self._stepper = Stepper(
            step, choices, course, [p for name, p in self.model.named_parameters() if name in names]
        )
        self._dense_parameters = sum(p.numel() for name, p in self.model.named_parameters() if "embed" not in name)
        if (state := self._saved_run_state()) is not None:
            self._stepper.load_state_dict(state)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The last call of an accumulation window runs all its micro-batches, and leaves the update in `.grad`."""
        assert self._stepper is not None
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        if any(parameter.requires_grad != was for parameter, was in self._trainable.items()):  # a callback's doing
            self._stepper.step.use(self._new_passes())
        course = self._stepper.course
        begins = course.enter(self.state.global_step)
        assert course.stage is not None
        self._follow_stage(course.stage, begins=begins)
        self._stepper.step.passes.model.train()
        if self.is_fsdp_enabled:
            model.set_requires_gradient_sync(True)  # type: ignore[operator]
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        scaler = self.accelerator.scaler
        loss_scale = None if scaler is None else scaler.scale(torch.ones((), device=self.args.device)).item()
        result = self._stepper.compute_gradients(self.state.global_step, loss_scale)
        tokens = sum(len(batch.rows.input_ids) for batches in result.micro_batches for batch in batches)
        self.current_flos += 6.0 * tokens * self._dense_parameters
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += int(self._team.total(torch.tensor(tokens)))
        return torch.tensor(math.nan if result.non_finite else result.loss, device=self.args.device)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        stepper = self._stepper
        assert stepper is not None
        as_assigned = stepper.choices.l2 != "coupled" and type(self).training_step is MultiTaskTrainer.training_step
        if as_assigned and stepper.applies and self.accelerator.scaler is None and not self.is_fsdp_enabled:
            return stepper.step.store.clip(self.args.max_grad_norm)
        return super()._clip_grad_norm(model)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """`training_step` counts them."""

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._stepper is not None:
            figures = self._stepper.figures()
            logs.update({name: value for name, value in figures.items() if not (self._stock_script and "/" in name)})
        super().log(logs, start_time)
        if "loss" in logs and self._stepper is not None:  # saved with the state, but neither printed nor reported
            self.state.log_history[-1].update(self._stepper.journal.flush_cosines())

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save and self.state.global_step and not self._stock_script:
            write_draws(Path(output_dir or self.args.output_dir), self._choices.planner.draws)

    def _run_state(self) -> dict[str, Any]:
        assert self._stepper is not None
        return self._stepper.state_dict()


class _Hooks(TrainerCallback):
    """The moments of `Trainer`'s loop that have no method to override."""

    def __init__(self, trainer: MultiTaskTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._begin()

    def on_pre_optimizer_step(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
        assert self._trainer._stepper is not None
        self._trainer._stepper.before_optimizer(float(max(group["lr"] for group in optimizer.param_groups)))

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        assert self._trainer._stepper is not None
        self._trainer._stepper.after_optimizer()
