"""`Trainer` for several tasks at once. Each override hands its work to `super()` or to an object in `training/`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PredictionOutput, TrainOutput

from . import compat
from .config import CHOICES, MultiTaskConfig
from .errors import UserError
from .gradients.process_group import ProcessGroup
from .redaction import arguments_without_secrets
from .reporting.console import without_load_reports
from .tasks import Task
from .training import devices, sft
from .training.arguments import show_log, with_choices
from .training.checkpointer import Checkpointer
from .training.progress import prints_briefly, shorten_output
from .training.publisher import Publisher
from .training.run import TrainingRun
from .training.script_choice import script_setup
from .training.scripts import is_script
from .training.search import search_objective
from .training.setup import Setup
from .training.stock_setup import StockSetup
from .training.task_setup import TaskSetup


class MultiTaskMixin(compat.TrainerHooks):
    """The overrides that make a `Trainer` a `MultiTaskTrainer`. List it before the trainer class.

    That may be `Trainer`, `Seq2SeqTrainer` or TRL's `SFTTrainer`. Each dataset of a dictionary is then a task.
    """

    args: MultiTaskConfig
    model: Any
    hub_model_id: str
    run: TrainingRun  # the present call of `train`, or the last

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
        unlabeled_dataset: Any = None,
        peft_config: Any = None,
        data_is_checked: bool = False,
        **named: Any,
    ) -> None:
        """`named` may hold the six choices of `MultiTaskConfig`. The rest of it is for the trainer class."""
        args = sft.sft_config(args, model) if sft.is_sft(self) else args
        self.args = args = with_choices(args, {name: named.pop(name) for name in CHOICES if name in named})
        show_log(args)
        devices.avoid_data_parallel(args)
        args.enable_jit_checkpoint = False  # SIGTERM always saves, and at a point from which resuming is exact
        self.trusted_dataset, self.unlabeled_dataset = trusted_dataset, unlabeled_dataset
        self.process_group = ProcessGroup(args.world_size, args.process_index, args.device)
        self.publisher = Publisher(args, self.process_group)
        self.setup: Setup = (
            StockSetup(self, peft_config, tasks)
            if is_script(self, model, tasks, train_dataset, data_collator)
            else TaskSetup(self, peft_config, tasks, data_is_checked=data_is_checked)
        )
        given = {
            "model": model,
            "data_collator": data_collator,
            "train_dataset": train_dataset,
            "eval_dataset": eval_dataset,
            "processing_class": processing_class,
            "model_init": model_init,
            "compute_loss_func": compute_loss_func,
            "compute_metrics": compute_metrics,
            "callbacks": [_Events(self), *(callbacks or ())],
            "optimizers": optimizers,
            "preprocess_logits_for_metrics": preprocess_logits_for_metrics,
        }
        is_brief = isinstance(self.setup, TaskSetup) and prints_briefly(args, callbacks)
        with without_load_reports() if is_brief else nullcontext():
            super().__init__(args=args, **self.setup.trainer_arguments(given), **named)
        if sft.is_sft(self):
            sft.prepare_datasets(self, train_dataset)
        if is_brief:
            shorten_output(self.callback_handler.callbacks, [task.name for task in self.tasks])
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs  # which `Seq2SeqTrainer` would not take
        devices.check_devices(self.model, self.accelerator, is_model_parallel=self.is_model_parallel)
        self.checkpointer = Checkpointer(args, self.process_group, self.model, is_sharded=self.is_fsdp_enabled)
        self._declared_tasks, self._is_set_up = tasks, isinstance(self.setup, TaskSetup)
        if self._is_set_up:
            self.setup.load_data()
        self._finish_setup(may_call=False)
        self.publisher.describe(self.model, self.tasks)

    def _finish_setup(self, *, may_call: bool = True) -> None:
        if not self._is_set_up:
            self.setup, self._is_set_up = script_setup(self, self._declared_tasks, may_call=may_call)
            self.publisher.describe(self.model, self.tasks)

    @property
    def tasks(self) -> list[Task]:
        return self.setup.tasks

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self.setup.init_model(super().call_model_init(trial))

    # Training

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """As `Trainer.train`, but an earlier run in `output_dir` is only ever continued or replaced on request."""
        self._finish_setup()
        self.setup.follow_datasets()
        if not self.setup.sources:
            raise UserError("Training needs a train_dataset.")
        if self.args.push_to_hub:
            self.hub_model_id = self.publisher.open_repository(self.hub_model_id)
        self.publisher.begin_run()
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        folder = compat.trial_folder(self, trial)
        with self.checkpointer.training(folder, resume, self.setup.resuming) as checkpoint:
            try:
                output = super().train(checkpoint and str(checkpoint), trial, *args, **kwargs)
                # A signal may have come after the last step. The best model is in a checkpoint already.
                self.stop_if_interrupted(
                    folder, save=not (self.args.load_best_model_at_end and self.state.best_model_checkpoint)
                )
                sources = self.run.step.stages.sources()
                if sources and self.args.should_save and trial is None:
                    self.checkpointer.run_folder.save_sources(sources)
            finally:
                if hasattr(self, "run"):
                    self.run.end()
            if self.setup.finish_heads():
                self.publisher.weights_changed()
        self.setup.check_baselines()
        if scores := self.setup.holdout_scores():
            self.log(dict(scores))
        output.metrics.update(scores)
        return output

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        n_trials: int = 20,
        direction: str | list[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As `Trainer`'s. Without an objective and a direction, the trial with the best model wins."""
        objective, direction = search_objective(self.args, self.setup.best_metric, compute_objective, direction)
        return super().hyperparameter_search(hp_space, objective, n_trials, direction, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        self._finish_setup()
        return self.setup.dataloader(super().get_train_dataloader)

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        if isinstance(getattr(dataloader, "dataset", None), range):
            return sum(len(source.rows) for source in self.setup.sources)
        return super().num_examples(dataloader)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader[Any]) -> tuple[Any, ...]:
        """Stages before and after the user's schedule make the run longer."""
        epochs, epoch_steps, examples, samples, *sizes, steps = super().set_initial_training_values(args, dataloader)
        self.run = TrainingRun(self.setup, self.args, steps)
        if (total := self.run.total_steps) != steps:
            epochs, samples = -(-total // epoch_steps), samples * total // steps
            self.run.distrust_validation(self.callback_handler)
        return epochs, epoch_steps, examples, samples, *sizes, total

    def preparing_model(self) -> AbstractContextManager[None]:
        return devices.preparing_model(self.model, self.accelerator, self.args)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_users = self.optimizer is not None
        optimizer = super().create_optimizer(*args, **kwargs)
        if not is_users:
            self.setup.split_parameter_groups(optimizer)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        steps = self.run.main_steps if self.is_in_train else num_training_steps
        scheduler = super().create_scheduler(steps, optimizer)
        if self.is_in_train:
            self.run.learning_rates.start(optimizer or self.optimizer, scheduler)
        return scheduler

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        # `Trainer` would train one more step on resuming a run that ended within an epoch.
        finished = self.state.global_step >= self.state.max_steps
        return super().get_batch_samples(epoch_iterator, 0 if finished else num_batches, device)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The last call of an accumulation window runs all its micro-batches, and leaves the update in `.grad`."""
        self.run.loader.receive(inputs, num_items_in_batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        if self.is_fsdp_enabled:
            self.model.set_requires_gradient_sync(True)
        loss, flos = self.run.compute_gradients(self.state, self.optimizer, self.accelerator.scaler)
        self.current_flos += flos
        return loss

    def clip_gradients(self) -> Tensor | None:
        changed = type(self).training_step is not MultiTaskMixin.training_step  # a subclass may write anywhere
        return None if changed or self.accelerator.scaler or self.is_fsdp_enabled else self.run.clip_gradients()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        is_step = "loss" in logs and self.is_in_train
        if is_step:
            logs.update(self.run.flush_metrics())
        super().log(logs, start_time)
        if is_step:  # saved with the state, but neither printed nor reported
            self.state.log_history[-1].update(self.run.step.metrics_logger.flush_cosines())

    # Evaluating

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, float]:
        """`<prefix>_<task>_<metric>`, with `<prefix>_loss` and `<prefix>_score` averaging the primary tasks."""
        self._finish_setup()
        split = "test" if metric_key_prefix == "test" else "validation"
        if not isinstance(eval_dataset, str | None):
            self.setup.trusted.report_overlap(eval_dataset, split)
        given = {"eval_dataset": eval_dataset, "ignore_keys": ignore_keys, "metric_key_prefix": metric_key_prefix}
        super_call = partial(super().evaluate, **given, **generation)
        metrics = self.setup.evaluate(super_call, eval_dataset, metric_key_prefix, generation)
        self._publish_scores(metrics, metric_key_prefix, eval_dataset)
        return metrics

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> PredictionOutput:
        """Logits and label ids as dictionaries by task, and the metrics of the tasks whose labels are there."""
        self._finish_setup()
        self.setup.trusted.report_overlap(test_dataset, "test")
        super_call = partial(super().predict, test_dataset, ignore_keys, metric_key_prefix, **generation)
        output = self.setup.predict(super_call, test_dataset, metric_key_prefix, generation)
        self._publish_scores(output.metrics, metric_key_prefix, test_dataset)
        return output

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if self.setup.scorer:
            self.setup.scorer.begin()
        with devices.counting_rows_once(self):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        output.metrics.update(self.setup.loss_metrics(metric_key_prefix))
        return output

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **generation: Any,
    ) -> tuple[Any, Any, Any]:
        """The last batches are filled up with repeated rows, which must not count in the loss."""
        if self.setup.scorer:
            generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
            found = self.setup.scorer.step(inputs, prediction_loss_only or generates, ignore_keys)
            if not generates:
                return found
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, **generation)
        if loss is None or self.setup.scorer or sft.is_sft(self):  # which would log the batch's figures twice
            return loss, logits, labels
        rows = devices.real_rows(self.accelerator, self.args)
        if rows is not None and (first := devices.first_rows(inputs, max(rows, 1))):
            loss, _, _ = super().prediction_step(model, first, True)
        return loss, logits, labels

    def _publish_scores(self, metrics: Mapping[str, float], prefix: str, dataset: Any) -> None:
        split = self.setup.recorded_split(prefix, dataset)
        if split == "validation":
            self.publisher.add_validation(metrics, self.eval_dataset or dataset, self.state.global_step)
        elif split == "test":
            self.publisher.add_scores("test", metrics, prefix, self.eval_dataset if dataset is None else dataset)

    # Saving and resuming

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir).absolute()
        self.publisher.add_settings(self.state.global_step)
        self.checkpointer.save_model(self.model, folder, self._write_model)
        self.publisher.keep_card_current(folder)
        if self.args.push_to_hub and not _internal_call:
            self._upload_or_warn(folder, "Model save")

    def _write_model(self, folder: Path, state_dict: dict[str, Tensor]) -> None:
        args, self.args = self.args, arguments_without_secrets(self.args)  # `Trainer` pickles them, token and all
        try:
            draws = self.run.methods.planner.draws if hasattr(self, "run") and self.state.global_step else None
            self.setup.write_model(folder, state_dict, draws)
        finally:
            self.args = args
        self.publisher.write_card(folder, is_new=True)

    def save_checkpoint(self, folder: Path, *, resumable: bool = False) -> None:
        if self.hp_search_backend is None:
            self.store_flos()
        resumable |= not self.args.save_only_model
        callbacks = [*self.callback_handler.callbacks, self.control]
        with self.checkpointer.saving(folder, self.state, callbacks, resumable=resumable) as (staged, checkpoint):
            self.save_model(str(staged), _internal_call=True)
            if resumable:
                step_state, identity = self.run.step.state_dict(), self.setup.identity()
                self.checkpointer.save_optimizer(staged, self.optimizer, self.lr_scheduler, step_state, identity)
                compat.save_scaler_and_rng(self, staged)
        if self.args.push_to_hub and self.args.hub_strategy == "every_save" and not self.checkpointer.is_interrupted:
            self._upload_or_warn(checkpoint, f"Training in progress, step {self.state.global_step}")

    def stop_if_interrupted(self, folder: Path, *, save: bool = True) -> None:
        if self.checkpointer.any_rank_interrupted():
            if save and self.checkpointer.resumable_step != self.state.global_step:
                self.save_checkpoint(folder, resumable=True)
            self.checkpointer.exit(self.state.global_step, folder)

    def load_weights(self, checkpoint: Path) -> None:
        self.checkpointer.load_weights(self.model, checkpoint)

    def load_optimizer(self, checkpoint: Path) -> None:
        self.checkpointer.load_optimizer(checkpoint, self.optimizer, self.lr_scheduler)

    def load_best_weights(self) -> None:
        if self.run.keeps_last_model:
            self.state.best_model_checkpoint = None  # or `Trainer` would keep that checkpoint in place of the last
        else:
            self.checkpointer.load_best_weights(self.model, Path(self.state.best_model_checkpoint))
            self.publisher.go_back_to(self.state.best_global_step, self.eval_dataset)

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        if self.is_world_process_zero():
            self.checkpointer.run_folder.save_metrics(split, metrics, combined=combined)

    def save_state(self) -> None:
        if self.is_world_process_zero():
            self.checkpointer.run_folder.save_state(dataclasses.asdict(self.state))

    # Publishing

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the card into `output_dir`. Later cards, and those of exports, keep what is given here."""
        self.publisher.add_metadata(*args, **kwargs)
        if not self.checkpointer.run_folder.holds_other_model:
            self.publisher.write_card(Path(self.args.output_dir))

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Only check: the repository is made when training starts, so that building a trainer changes nothing."""
        self.hub_model_id = self.publisher.check_repository(token)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> CommitInfo | None:
        """Save to `output_dir`, and upload its model files. Call it on every rank. `card` is `create_model_card`'s."""
        if not blocking:
            raise UserError("blocking=False cannot be used: a failed upload would go unnoticed. Leave it out.")
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        self.create_model_card(**card)
        self.init_hf_repo(token)
        options = {"token": token, "revision": revision, "private": private, "commit_message": commit_message}
        return self.publisher.upload(Path(self.args.output_dir), self.hub_model_id, **options)

    def _upload_or_warn(self, folder: Path, message: str) -> None:
        if self.is_world_process_zero():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            self.publisher.upload_or_warn(folder, self.hub_model_id, message)


class MultiTaskTrainer(MultiTaskMixin, Trainer):
    """Trains one backbone on several tasks, with each task's exact gradient at hand.

    The arguments are `Trainer`'s. `model` may also be an id or a path. `train_dataset`, `eval_dataset`,
    `data_collator` and `compute_metrics` are dictionaries keyed by task name, or one value for all tasks. Without
    `tasks`, each dataset is one task. A stock task model with a tokenised dataset is trained and saved as it is.
    `trusted_dataset` holds checked rows, or a list of such datasets, and `unlabeled_dataset` inputs without labels.
    Any module whose `forward` returns `{"losses": {name: loss}}` is trained on those, with a task for each.
    `data_is_checked` skips the checks of `hf_mtl.checks`.
    """

    @wraps(MultiTaskMixin.__init__, assigned=())  # type: ignore[misc]  # for the class's signature
    def __new__(cls, *given: Any, **named: Any) -> Self:
        """With `Seq2SeqTrainingArguments` it is also the `Seq2SeqTrainer` that acts on them."""
        generates = any(isinstance(value, Seq2SeqTrainingArguments) for value in (*given, *named.values()))
        return super().__new__(_with_generation(cls) if generates and not issubclass(cls, Seq2SeqTrainer) else cls)  # type: ignore[arg-type]


@cache
def _with_generation(cls: type) -> type:
    return type(cls.__name__, (cls, Seq2SeqTrainer), {"__module__": cls.__module__})


class _Events(TrainerCallback):
    """The moments of `Trainer`'s loop that have no method to override."""

    def __init__(self, trainer: MultiTaskMixin) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, *others: Any, model: nn.Module, **kwargs: Any) -> None:
        trainer = self._trainer
        state.compute_steps(args, state.max_steps)  # a resumed state holds the earlier run's intervals
        trainer.publisher.describe(model, trainer.tasks)
        trainer.setup.start_heads(trainer.checkpointer.resumed)
        trainer.run.begin(model, trainer.get_decay_parameter_names(model), trainer.checkpointer.saved_step_state())
        trainer.publisher.add_training(trainer.run.methods, trainer.setup.noisy_tasks, trainer.train_dataset)

    def on_pre_optimizer_step(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
        self._trainer.run.before_optimizer(optimizer)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.run.step.after_optimizer()
        self._trainer.publisher.weights_changed()
