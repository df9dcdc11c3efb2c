"""A backbone with tasks, whose datasets hold text."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import EarlyStoppingCallback, set_seed
from transformers.trainer_utils import PredictionOutput

from .. import compat
from ..batching.loader import Loader
from ..batching.rows import RowSource
from ..batching.sources import DataSource
from ..checks import check_data, enforce
from ..checks.streams import NOT_STREAMED
from ..config import MultiTaskConfig, fill_in
from ..data.streaming import stream_of
from ..errors import UserError, unknown
from ..gradients.shards import local
from ..modeling.adapters import has_adapter
from ..modeling.loading import assemble, saved_model
from ..modeling.mean_pooling import choose_pooling
from ..modeling.model import MultiTaskModel
from ..modeling.scoring import task_breakdown
from ..reporting.card import Record
from ..sampling.draw_log import Draw, write_draws
from ..step.model_outputs import gathered_logits
from ..step.resolving import Methods
from ..step.task_objective import TaskObjective
from ..storage.formats import read_json, versioned
from ..tasks import Task, describe
from ..tasks.votes import all_tallied
from . import defaults, task_data
from .arguments import check_task_arguments, refuse_overrides
from .baselines import Baselines
from .evaluation import EvaluationSet
from .evaluator import Evaluator
from .heads import give_heads_their_rate, restoring, start_as_probes, start_at_prior
from .identity import RunIdentity
from .setup import Setup
from .streamed import refuse_relabelling
from .thresholds import best_logit_cut
from .tokens import Tokenizer
from .trusted_data import TrustedData

logger = logging.getLogger("hf_mtl")

_ARGUMENTS = "training_args.json"
_THRESHOLD_ROWS = 2048


class TaskSetup(Setup):
    best_metric = "score"

    def __init__(self, trainer: Any, peft_config: Any, tasks: Sequence[Task] | None, *, data_is_checked: bool) -> None:
        super().__init__(trainer)
        self._peft_config = peft_config
        self._declared = tasks
        self._data_is_checked = data_is_checked
        self._of_checkpoint: dict[str, Any] = {}
        self._streamed: list[Task] = []

    def choose_settings(self) -> None:
        model = getattr(self.trainer, "model", None)
        self._facts.config = self._facts.config if model is None else model.config
        fill_in(self.args, defaults.choose(self.args, self._facts) | self._of_checkpoint)

    def check_settings(self) -> None:
        check_task_arguments(self.args)
        refuse_overrides(self.trainer, ["compute_loss"], "its loss cannot be split by task. Define a TaskKind")
        loaders = ["get_train_dataloader", compat.TRAIN_SAMPLER_HOOK]
        refuse_overrides(self.trainer, loaders, "rows are drawn by the task sampler. Define a TaskSampler")
        loops = ["get_eval_dataloader", "get_test_dataloader", "evaluation_loop", "prediction_step"]
        refuse_overrides(self.trainer, loops, "each task is evaluated whole. Use compute_metrics")
        self._check_streams()

    def _check_streams(self) -> None:
        if self._streamed and self.args.max_steps <= 0:
            raise self._streamed[0].error("a stream has no epochs to count. Set max_steps.")
        if self._streamed and self.args.trusted_holdout:
            trusted = task_data.by_task("trusted_dataset", self.trainer.trusted_dataset, self.tasks)
            for task in (task for task in self._streamed if task.name in trusted):
                raise task.error(f"trusted_holdout {NOT_STREAMED} Give validation data instead.")

    def plan(self) -> tuple[Loader[Any], Methods]:
        loader, methods = super().plan()
        if self._streamed:
            refuse_relabelling(self.sources, self.noisy_tasks)
            methods.planner.steps_per_epoch = self.args.max_steps
        return loader, methods

    def trainer_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        args = self.args
        self.check_settings()
        if given["compute_loss_func"] is not None:
            raise UserError("compute_loss_func cannot be split by task. Define a TaskKind instead.")
        model = saved_model(given["model"], self._declared or (), args.model_init_kwargs)
        saved_tasks = getattr(model, "tasks", ())
        declared = task_data.declared_tasks(
            self._declared,
            given["train_dataset"],
            saved_tasks,
            args.max_length,
            trains=given["train_dataset"] is not None,
        )
        train = task_data.training_by_task(
            given["train_dataset"], declared, self.trainer.process_group, streaming=args.streaming
        )
        self._streamed = [task for task in declared if task.weight and stream_of(train.get(task.name))]
        self._check_streams()
        validation = task_data.datasets_by_task("eval_dataset", given["eval_dataset"], declared)
        self.tasks = task_data.resolved_tasks(declared, train, validation)
        train, validation = all_tallied(self.tasks, train, training=True), all_tallied(self.tasks, validation)
        self._unlabelled = task_data.unlabelled_by_task(self.trainer.unlabeled_dataset, self.tasks)
        if not self._data_is_checked:
            enforce(check_data(self.tasks, train, validation, unlabelled=self._unlabelled))
        self._collators = given["data_collator"]
        self._facts = self._run_facts(train, validation)
        self.choose_settings()
        self._assemble = partial(
            assemble,
            tasks=self.tasks,
            tokenizer=given["processing_class"],
            max_length=args.max_length,
            init_kwargs=args.model_init_kwargs or {},
            peft_config=self._peft_config,
            bottleneck=args.bottleneck,
            pooling=args.pooling,
        )
        set_seed(args.seed)  # for the new heads
        if model is not None:
            earlier = set(model.parameters()) if isinstance(model, nn.Module) else set()
            model = self._assemble(model)
            if (optimizer := given["optimizers"][0]) is not None:  # it was made before the heads were
                optimizer.param_groups[0]["params"] += [p for p in model.parameters() if p not in earlier]
        datasets = {"train_dataset": train or None, "eval_dataset": validation or None}
        return given | datasets | {"model": model, "data_collator": None}

    def _run_facts(self, train: Mapping[str, Dataset], validation: Mapping[str, Dataset]) -> defaults.RunFacts:
        primary = [task for task in self.tasks if task.primary]
        trusted = task_data.by_task("trusted_dataset", self.trainer.trusted_dataset, self.tasks)
        is_noisy = any((task.name in trusted or task.has_votes) and not task.clean_validation for task in self.tasks)
        rows = {id(train[task.name]): len(train[task.name]) for task in primary if task.weight and task.name in train}
        return defaults.RunFacts(
            rows=list(rows.values()),
            has_validation=any(task.name in validation for task in primary) and not is_noisy,
            generates=any(task.spec.language_model for task in primary),
            uses_adapter=self._peft_config is not None,
        )

    def load_data(self) -> None:
        trainer, model = self.trainer, self.trainer.model
        self.tasks = [model.task(task.name) for task in self.tasks]
        trainer.processing_class = trainer.callback_handler.processing_class = model.tokenizer
        for task in self.tasks:
            logger.info(describe(task))
        self._tokenizer = Tokenizer(
            model.tokenizer, trainer.process_group, self.args.local_process_index, self.args.output_dir
        )
        self.evaluator = Evaluator(self.args, self.tasks, self._tokenizer, trainer.process_group)
        self._facts.uses_adapter = has_adapter(model.backbone)
        self._prepare_validation()
        super().load_data()
        start_at_prior(model, self.sources)
        self._baselines = Baselines(self.tasks, self.sources)

    def reload_data(self) -> None:
        raise UserError("The training data was changed after the tasks were inferred from it. Make another trainer.")

    def _prepare_validation(self) -> None:
        trainer, args = self.trainer, self.args
        task_data.by_task("compute_metrics", trainer.compute_metrics, self.tasks)
        self._prepared: tuple[Any, EvaluationSet | None] = None, None
        stops_early = any(
            isinstance(callback, EarlyStoppingCallback) for callback in trainer.callback_handler.callbacks
        )
        if stops_early and args.metric_for_best_model is None:
            args.metric_for_best_model, args.greater_is_better = self.best_metric, True
        if self._validation is not None and args.metric_for_best_model and trainer.compute_metrics is None:
            names = self._validation.metric_names(trainer.model)
            if args.metric_for_best_model.removeprefix("eval_") not in names:
                raise unknown("metric_for_best_model", args.metric_for_best_model, names)
        if trainer.is_fsdp_enabled:
            self.evaluator.refuse_generating("FSDP")

    @property
    def _validation(self) -> EvaluationSet | None:
        """The trainer's `eval_dataset` as it is now, tokenised once."""
        if (given := self.trainer.eval_dataset) is not self._prepared[0]:
            self._prepared = given, None if given is None else self.evaluator.prepare(given, "eval_dataset")
        return self._prepared[1]

    def read_sources(self) -> tuple[list[DataSource], dict[str, RowSource]]:
        trained = [task for task in self.tasks if task.weight]
        if self.trainer.train_dataset and not trained:
            raise task_data.nothing_trained()
        collators = task_data.by_task("data_collator", self._collators, self.tasks)
        self.trusted = TrustedData(self.tasks, task_data.trusted_by_task(self.trainer.trusted_dataset, self.tasks))
        train, trusted = self.trusted.withhold(self.trainer.train_dataset or {}, self.args)
        unlabelled = self.trusted.without_withheld(self._unlabelled)
        sources = task_data.sources(self._tokenizer, trained, train, collators, trusted, unlabelled)
        return sources, task_data.trusted_rows(self._tokenizer, trained, trusted, collators)

    def init_model(self, model: nn.Module) -> MultiTaskModel:
        assembled = self._assemble(model)
        start_at_prior(assembled, self.sources)
        return assembled

    def resuming(self, checkpoint: Path) -> RunIdentity:
        self._of_checkpoint = defaults.of_checkpoint(read_json(checkpoint / _ARGUMENTS))
        self.choose_settings()
        model, options = self.trainer.model, self._assemble.keywords
        if self.args.pooling != options["pooling"] and self.trainer.optimizer is None:
            options["pooling"] = self.args.pooling
            for task, declared in zip(self.tasks, options["tasks"], strict=True):
                pooling = choose_pooling(declared, model.backbone, self.args.pooling)
                if pooling != task.pooling and model.head(task.name).is_new(task):
                    task.pooling = pooling
                    model.reset_head(task)
        return super().resuming(checkpoint)

    def start_heads(self, checkpoint: Path | None) -> None:
        trainer, model = self.trainer, self.trainer.model
        splits = {"validation": self._validation.datasets if self._validation else {}, "test": self.test_dataset}
        self._baselines.start(model.record, splits, Record.read(checkpoint) if checkpoint else None)
        if checkpoint is None and self.args.head_init == "linear_probe":
            with trainer.accelerator.autocast():
                probed = start_as_probes(model, self.sources, trainer.process_group)
            if any(name in data for name in probed for data in splits.values()):
                with restoring([bias for _, bias in self._thresholded()]):
                    self.finish_heads()
                    self._baselines.add_frozen(model.record, splits, probed, self._score_quietly)

    def check_baselines(self) -> None:
        if self.checks_baselines and self._validation is not None:
            # Plain `TrainingArguments` evaluate only when `Trainer` would.
            score = self._score_quietly if isinstance(self.args, MultiTaskConfig) else None
            self._baselines.check(self.trainer.model.record, self._validation.datasets, score)

    def _score_quietly(self, split: str, data: Mapping[str, Dataset]) -> dict[str, float]:
        rows = self._validation if split == "validation" else None
        rows = rows if rows and len(data) == len(rows.datasets) else self.evaluator.prepare(data, split, quiet=True)
        return self.evaluator.score(self.trainer.model, rows, "", autocast=self.trainer.accelerator.autocast)[1]

    def _thresholded(self) -> list[tuple[Task, Tensor]]:
        """The trained multi-label tasks, with their output biases."""
        tasks = [task for source in self.sources for task in source.tasks if task.kind == "multi_label"]
        layers = [(task, self.trainer.model.head(task.name).output_layer(task)) for task in tasks]
        return [
            (task, layer.bias)
            for task, layer in layers
            if self.args.tune_thresholds and layer and layer.bias is not None and layer.bias.requires_grad
        ]

    def finish_heads(self) -> bool:
        """Cut multi-label scores where the validation rows, or else some training rows, get the best F1."""
        model, process_group, size = (
            self.trainer.model,
            self.trainer.process_group,
            self.args.per_device_eval_batch_size,
        )
        for task, bias in (thresholded := self._thresholded()):
            if self._validation is not None and task.name in self._validation.tables:
                rows: RowSource = self._validation.tables[task.name]
                index = np.arange(len(rows))
            else:
                source = next(source for source in self.sources if task in source.tasks)
                rows, index = source.rows, source.sample(_THRESHOLD_ROWS)
            with self.trainer.accelerator.autocast():
                logits = gathered_logits(model, rows, [task], process_group, size, index)[task.name]
            local(bias).sub_(process_group.broadcast(best_logit_cut(logits, rows.take(index).targets[task.name])))
        return bool(thresholded)

    def split_parameter_groups(self, optimizer: torch.optim.Optimizer) -> None:
        heads = self.trainer.model.parameter_table().task_specific
        give_heads_their_rate(optimizer, heads, self.args.head_learning_rate_factor)

    def backbone(self) -> nn.Module:
        return self.trainer.model.backbone

    def objective(self, loader: Loader[Any]) -> TaskObjective:
        return self.task_objective(self.trainer.model, self.args.label_smoothing_factor)

    def write_model(self, folder: Path, state_dict: dict[str, Tensor], draws: Sequence[Draw] | None) -> None:
        self.trainer.model.save_pretrained(folder, state_dict)
        settings = json.dumps(versioned(self.trainer.args.to_dict()), indent=2, default=repr)
        (folder / _ARGUMENTS).write_text(settings)
        if draws is not None:
            write_draws(folder, draws)

    def evaluate(
        self, super_call: Callable[[], dict[str, float]], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> dict[str, float]:
        _refuse_generation_options(generation)
        trainer = self.trainer
        data = self._validation if dataset is None else self.evaluator.prepare(dataset, "eval_dataset")
        if data is None:
            raise UserError("There is nothing to evaluate on. Pass an eval_dataset.")
        logits, metrics = self._score(data, prefix)
        self._note(data, logits, self.recorded_split(prefix, dataset))
        trainer.log(metrics)
        trainer.control = trainer.callback_handler.on_evaluate(self.args, trainer.state, trainer.control, metrics)
        return metrics

    def predict(
        self, super_call: Callable[[], PredictionOutput], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> PredictionOutput:
        _refuse_generation_options(generation)
        trainer, data = self.trainer, self.evaluator.prepare(dataset, "test_dataset", scored=False)
        logits, metrics = self._score(data, prefix)
        self._note(data, logits, self.recorded_split(prefix, dataset))
        trainer.control = trainer.callback_handler.on_predict(self.args, trainer.state, trainer.control, metrics)
        arrays = {task.name: data.arrays(task, logits[task.name]) for task in data.tasks}
        labels = {task.name: arrays[task.name].label_ids for task in data.labelled}
        return PredictionOutput({name: arrays[name].predictions for name in arrays}, labels, metrics)

    def _note(self, data: EvaluationSet, logits: Mapping[str, Tensor], split: str | None) -> None:
        """What goes with the scores of a split."""
        if split is None:
            return
        model = self.trainer.model
        self._baselines.follow(model.record, split, {task.name: data.datasets[task.name] for task in data.labelled})
        for task in data.labelled:
            outputs = data.datasets[task.name], data.tables[task.name], logits[task.name]
            if self.breakdowns is not None and (found := task_breakdown(model, task, *outputs)):
                self.breakdowns[task.name] = {"split": split, **found}

    def holdout_scorer(self, task: str, withheld: Any) -> Callable[[np.ndarray], dict[str, float]]:
        self.evaluator.prepare({task: withheld}, "trusted_dataset")  # reports cut rows once, not for every resample

        def scores(rows: np.ndarray) -> dict[str, float]:
            data = self.evaluator.prepare({task: withheld.select(rows)}, "trusted_dataset", quiet=True)
            return {key[1:]: value for key, value in self._score(data, "")[1].items() if key.startswith(f"_{task}_")}

        return scores

    def _score(self, data: EvaluationSet, prefix: str) -> tuple[dict[str, Tensor], dict[str, float]]:
        trainer = self.trainer
        if callable(getattr(trainer.optimizer, "eval", None)):
            trainer.optimizer.eval()
        return self.evaluator.score(
            trainer.model,
            data,
            prefix,
            autocast=trainer.accelerator.autocast,
            compute_metrics=trainer.compute_metrics,
            preprocess=trainer.preprocess_logits_for_metrics,
        )


def _refuse_generation_options(options: Mapping[str, Any]) -> None:
    if options:
        raise UserError(f"Only a stock script takes {min(options)}. Tasks generate greedily, up to their max_length.")
