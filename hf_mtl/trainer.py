"""`Trainer` for several tasks at once."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainer, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import EvalPrediction, PredictionOutput, TrainOutput, speed_metrics

from .checks import check_data, enforce
from .config import MultiTaskConfig
from .data.collating import CollatedRows
from .data.feed import Feed, Layout, Source
from .data.rows import RowSource
from .errors import UserError, unknown
from .gradients.engine import LoopEngine
from .modeling.loading import assemble, saved_model
from .modeling.model import MultiTaskModel
from .sampling.draw_log import write_draws
from .step import Step
from .step.passes import Passes
from .step.paths import choose_engine
from .step.progress import needs_task_gradients
from .tasks import Task, describe
from .tasks.language import LanguageKind
from .training import task_data
from .training.arguments import check_arguments
from .training.choices import Choices, settle
from .training.course import Course
from .training.devices import use_one_gpu
from .training.evaluation import EvaluationSet, spread_over
from .training.identity import explain_change, identity
from .training.looking import look
from .training.noisy_tasks import noisy_tasks
from .training.publishing import PublishingTrainer
from .training.stepper import Stepper
from .training.stock_script import as_one_task, is_stock_script, with_adapter
from .training.tokens import Tokenizer
from .training.trusted_data import TokenisedTrustedData, TrustedData, with_standard_errors

logger = logging.getLogger("hf_mtl")


class MultiTaskTrainer(PublishingTrainer, Seq2SeqTrainer):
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
        check_arguments(args, stock_script=self._stock_script)
        if compute_loss_func is not None or type(self).compute_loss is not Trainer.compute_loss:
            raise UserError("compute_loss and compute_loss_func cannot be split by task. Define a TaskKind instead.")
        use_one_gpu(args)
        args.enable_jit_checkpoint = False  # SIGTERM always saves, and at a point from which resuming is exact
        if self._stock_script and peft_config is not None:
            model = with_adapter(model, peft_config)
        if not self._stock_script:
            model = saved_model(model, tasks or (), args.model_init_kwargs)
            declared = task_data.declared_tasks(tasks, train_dataset, getattr(model, "tasks", ()))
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
            model = None if model is None else self._assemble(model)
            train_dataset, eval_dataset = train or None, validation or None
        collators, data_collator = data_collator, data_collator if self._stock_script else None
        self._stepper: Stepper | None = None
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

    # Setting up

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        return model if self._stock_script else self._assemble(model)

    def _task_sources(self, collators: Any) -> tuple[list[Source], dict[str, RowSource]]:
        self.tasks = [self.model.task(task.name) for task in self.tasks]
        self.processing_class = self.callback_handler.processing_class = self.model.tokenizer
        for task in self.tasks:
            logger.info(describe(task))
        self._tokenizer = Tokenizer(
            self.model.tokenizer, self._team, self.args.local_process_index, self.args.output_dir
        )
        task_data.by_task("compute_metrics", self.compute_metrics, self.tasks)
        self._validation = self._evaluation_set(self.eval_dataset, "eval_dataset") if self.eval_dataset else None
        self._choose_best_metric()
        generating = [t.name for t in self.tasks if isinstance(t.spec, LanguageKind) and t.spec.generates(t)]
        if self.is_fsdp_enabled and generating:
            raise UserError(
                f"FSDP cannot generate texts to score {generating[0]!r}. Set the task's metric to 'perplexity'."
            )
        if self.optimizer is not None:  # it was made before the heads were
            known = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
            if known.isdisjoint(self.model.heads.parameters()):
                self.optimizer.param_groups[0]["params"].extend(self.model.heads.parameters())
        trained = [task for task in self.tasks if task.weight]
        if self.train_dataset and not trained:
            raise UserError("Every task has weight 0, so nothing would be trained. Give one a weight above 0.")
        collators = task_data.by_task("data_collator", collators, self.tasks)
        checked = task_data.datasets_by_task("trusted_dataset", self.trusted_dataset, self.tasks)
        self._trusted = TrustedData(self.tasks, checked)
        train, checked = self._trusted.withhold(self.train_dataset or {}, self.args)
        trusted = task_data.sources(self._tokenizer, trained, checked, collators, checked)
        sources = task_data.sources(self._tokenizer, trained, train, collators, checked)
        return sources, {source.tasks[0].name: source.rows for source in trusted}

    def _stock_sources(self) -> tuple[list[Source], dict[str, RowSource]]:
        if self.train_dataset is None:
            return [], {}
        dataset, collator = self._model_inputs(self.train_dataset)
        self._as_one_task = partial(as_one_task, dataset=dataset, collator=collator)
        self.tasks = [task] = self._as_one_task(self.model).tasks
        self._trusted = TokenisedTrustedData(
            self.tasks, task_data.by_task("trusted_dataset", self.trusted_dataset, [task])
        )
        train, checked = self._trusted.withhold({task.name: self.train_dataset}, self.args)
        if self._trusted.withheld and self.compute_metrics is None:
            raise UserError("trusted_holdout scores the withheld rows with compute_metrics. Pass that function.")
        padding = self.model.config.pad_token_id or 0
        trusted: dict[str, RowSource] = {
            n: CollatedRows(*self._model_inputs(own), task, padding) for n, own in checked.items()
        }
        return [Source(CollatedRows(*self._model_inputs(train[task.name]), task, padding), self.tasks)], trusted

    def _model_inputs(self, dataset: Any) -> tuple[Any, Any]:
        """A stock script's dataset and collator, without the columns that the model does not take."""
        if hasattr(dataset, "column_names"):
            return self._remove_unused_columns(dataset, description="training"), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, description="training")

    def _choose_best_metric(self) -> None:
        args = self.args
        if args.best_metric_is_default and args.load_best_model_at_end:
            args.metric_for_best_model, args.greater_is_better = "score", True
        if self._validation is not None and args.metric_for_best_model and self.compute_metrics is None:
            names = self._validation.metric_names(self.model)
            if args.metric_for_best_model.removeprefix("eval_") not in names:
                raise unknown("metric_for_best_model", args.metric_for_best_model, names)

    def _network(self) -> MultiTaskModel:
        return self._as_one_task(self.model) if self._stock_script else self.model

    @property
    def _layout(self) -> Layout:
        args = self.args
        return Layout(
            args.per_device_train_batch_size, args.gradient_accumulation_steps, self._team.size, self._team.rank
        )

    def _settle(self) -> tuple[Feed, Choices]:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        feed = Feed(self._sources, self._layout, seed, shuffle=args.train_sampling_strategy != "sequential")
        frozen = not any(parameter.requires_grad for parameter in self._network().backbone.parameters())
        return feed, settle(args, feed, frozen_backbone=frozen)

    # Training

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """As `Trainer.train`, but an earlier run in `output_dir` is only ever continued or replaced on request."""
        if not self._sources:
            raise UserError("Training needs a train_dataset.")
        try:
            output = super().train(*args, **kwargs)
        finally:
            self._stepper = None  # frees the gradient buffers
        for name, rows in self._trusted.withheld.items():
            scores = with_standard_errors(len(rows), self._holdout_scorer(name, rows))
            output.metrics.update({f"holdout_{key}": value for key, value in scores.items()})
        if self._trusted.withheld:
            self.log({key: value for key, value in output.metrics.items() if key.startswith("holdout_")})
        return output

    def _holdout_scorer(self, name: str, withheld: Any) -> Callable[[Any], dict[str, float]]:
        """A function from row numbers to the scores of those withheld rows."""
        if self._stock_script:
            logits, labels, _ = super().predict(withheld)
            return lambda rows: self.compute_metrics(EvalPrediction(logits[rows], labels[rows]))  # type: ignore[misc,index]

        def scores(rows: Any) -> dict[str, float]:
            _, found = self._score(self._evaluation_set({name: withheld.select(rows)}, "trusted_dataset"), "")
            return {key[1:]: value for key, value in found.items() if key.startswith(f"_{name}_")}

        return scores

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

    def _begin(self) -> None:
        args, choices, network = self.args, self._choices, self._network()
        obstacle = "NEFTune scales its noise by the padded length" if args.neftune_noise_alpha else None
        if self.is_fsdp_enabled:
            obstacle = "FSDP shards each task's gradient as it is computed"
        engine, path = choose_engine(network, obstacle)
        if self._on_any_rank(type(engine) is LoopEngine) and type(engine) is not LoopEngine:
            engine, path = choose_engine(network, "the probe failed on another rank")
        choices.log()
        self._start_record()
        logger.log(logging.INFO if path.startswith("Fast") else logging.WARNING, path)
        passes = Passes(
            network,
            engine,
            self._team,
            seed=args.seed,
            label_smoothing=args.label_smoothing_factor,
            autocast=self.accelerator.autocast,
        )
        choices.planner.start(self.state.max_steps)
        keep_apart = needs_task_gradients(choices.planner.signal)
        step = Step(passes, self._feed, choices.method, choices.scaling, keep_apart=keep_apart)
        for own in self._noisy:
            finish = "none" if own.finish is None else own.finish
            logger.info("%s: noise_method: %s, trusted_finish: %s", own.task.name, own.method.name, finish)
        course = Course(self._stages, self._noisy, self._feed, engine.parameters, partial(look, passes), self._team)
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

    # Evaluating

    def _evaluation_set(self, dataset: Any, what: str, *, scored: bool = True) -> EvaluationSet:
        datasets = task_data.datasets_by_task(what, dataset, self.tasks)
        return EvaluationSet(self._tokenizer, self.tasks, datasets, scored=scored)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, float]:
        """`<prefix>_<task>_<metric>`, with `<prefix>_loss` and `<prefix>_score` averaging the primary tasks."""
        if not isinstance(eval_dataset, str | None):
            self._trusted.report_overlap(eval_dataset, "test" if metric_key_prefix == "test" else "validation")
        if self._stock_script:
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **generation)
        data = self._validation if eval_dataset is None else self._evaluation_set(eval_dataset, "eval_dataset")
        if data is None:
            raise UserError("There is nothing to evaluate on. Pass an eval_dataset.")
        _, metrics = self._score(data, metric_key_prefix)
        self._note_scores(metrics, metric_key_prefix, eval_dataset)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)  # type: ignore[has-type]
        return metrics

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> PredictionOutput:
        """Logits and label ids as dictionaries by task, and the metrics of the tasks whose labels are there."""
        self._trusted.report_overlap(test_dataset, "test")
        if self._stock_script:
            return super().predict(test_dataset, ignore_keys, metric_key_prefix, **generation)
        data = self._evaluation_set(test_dataset, "test_dataset", scored=False)
        logits, metrics = self._score(data, metric_key_prefix)
        self._note_scores(metrics, metric_key_prefix, test_dataset)
        arrays = {task.name: data.arrays(task, logits[task.name]) for task in data.tasks}
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        labels = {task.name: arrays[task.name].label_ids for task in data.labelled}
        return PredictionOutput({name: own.predictions for name, own in arrays.items()}, labels, metrics)

    def _score(self, data: EvaluationSet, prefix: str) -> tuple[dict[str, Tensor], dict[str, float]]:
        start = time.time()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        size, smoothing = self.args.per_device_eval_batch_size, self.args.label_smoothing_factor
        with self.accelerator.autocast():
            logits = data.logits(self.model, self._team, size)
            spread = partial(spread_over, self._team)
            scores = data.scores(self.model, logits, label_smoothing=smoothing, batch_size=size, spread=spread)
        functions = task_data.by_task("compute_metrics", self.compute_metrics, self.tasks)
        for task in (task for task in data.labelled if task.name in functions):
            own = functions[task.name](data.arrays(task, logits[task.name], self.preprocess_logits_for_metrics))
            scores.update({f"{task.name}_{name}": float(value) for name, value in own.items()})
        if self.args.prediction_loss_only:
            scores = {name: value for name, value in scores.items() if name.endswith(("loss", "score"))}
        metrics = {f"{prefix}_{name}": value for name, value in scores.items()}
        return logits, metrics | speed_metrics(prefix, start, num_samples=data.rows)

    # Resuming

    def _run_state(self) -> dict[str, Any]:
        assert self._stepper is not None
        return self._stepper.state_dict()

    def _identity(self) -> dict[str, Any]:
        trusted = {f"the trusted rows of task {own.task.name!r}": own.rows.fingerprint()[-12:] for own in self._noisy}
        return identity(self.args, self._sources, self._layout) | trusted

    def _explain_change(self, name: str, saved: Any, now: Any) -> str:
        return explain_change(name, saved, now, self._layout)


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
