"""A backbone with tasks, whose datasets hold text."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import EarlyStoppingCallback, set_seed
from transformers.trainer_utils import PredictionOutput

from .. import compat
from ..batching.loader import Loader
from ..batching.rows import RowSource
from ..batching.sources import DataSource
from ..checks import check_data, enforce
from ..errors import UserError, unknown
from ..modeling.loading import assemble, saved_model
from ..modeling.model import MultiTaskModel
from ..sampling.draw_log import Draw, write_draws
from ..step.task_objective import TaskObjective
from ..storage.formats import versioned
from ..tasks import Task, describe
from . import task_data
from .arguments import check_task_arguments, refuse_overrides
from .evaluation import EvaluationSet
from .evaluator import Evaluator
from .setup import Setup
from .tokens import Tokenizer
from .trusted_data import TrustedData

logger = logging.getLogger("hf_mtl")


class TaskSetup(Setup):
    best_metric = "score"

    def __init__(self, trainer: Any, peft_config: Any, tasks: Sequence[Task] | None, *, data_is_checked: bool) -> None:
        super().__init__(trainer)
        self._peft_config = peft_config
        self._declared = tasks
        self._data_is_checked = data_is_checked

    def check_settings(self) -> None:
        check_task_arguments(self.args)
        refuse_overrides(self.trainer, ["compute_loss"], "its loss cannot be split by task. Define a TaskKind")
        loaders = ["get_train_dataloader", compat.TRAIN_SAMPLER_HOOK]
        refuse_overrides(self.trainer, loaders, "rows are drawn by the task sampler. Define a TaskSampler")
        loops = ["get_eval_dataloader", "get_test_dataloader", "evaluation_loop", "prediction_step"]
        refuse_overrides(self.trainer, loops, "each task is evaluated whole. Use compute_metrics")

    def trainer_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        args = self.args
        self.check_settings()
        if given["compute_loss_func"] is not None:
            raise UserError("compute_loss_func cannot be split by task. Define a TaskKind instead.")
        model = saved_model(given["model"], self._declared or (), args.model_init_kwargs)
        saved_tasks = getattr(model, "tasks", ())
        declared = task_data.declared_tasks(self._declared, given["train_dataset"], saved_tasks, args.max_length)
        train = task_data.datasets_by_task("train_dataset", given["train_dataset"], declared)
        validation = task_data.datasets_by_task("eval_dataset", given["eval_dataset"], declared)
        self.tasks = task_data.resolved_tasks(declared, train, validation)
        if not self._data_is_checked:
            enforce(check_data(self.tasks, train, validation))
        self._collators = given["data_collator"]
        self._assemble = partial(
            assemble,
            tasks=self.tasks,
            tokenizer=given["processing_class"],
            max_length=args.max_length,
            init_kwargs=args.model_init_kwargs or {},
            peft_config=self._peft_config,
            bottleneck=args.bottleneck,
        )
        set_seed(args.seed)  # for the new heads
        if model is not None:
            earlier = set(model.parameters()) if isinstance(model, nn.Module) else set()
            model = self._assemble(model)
            if (optimizer := given["optimizers"][0]) is not None:  # it was made before the heads were
                optimizer.param_groups[0]["params"] += [p for p in model.parameters() if p not in earlier]
        datasets = {"train_dataset": train or None, "eval_dataset": validation or None}
        return given | datasets | {"model": model, "data_collator": None}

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
        self._prepare_validation()
        super().load_data()
        self._start_new_heads(model)

    def _prepare_validation(self) -> None:
        trainer, args = self.trainer, self.args
        task_data.by_task("compute_metrics", trainer.compute_metrics, self.tasks)
        self._validation = (
            self.evaluator.prepare(trainer.eval_dataset, "eval_dataset") if trainer.eval_dataset else None
        )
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

    def read_sources(self) -> tuple[list[DataSource], dict[str, RowSource]]:
        trained = [task for task in self.tasks if task.weight]
        if self.trainer.train_dataset and not trained:
            raise UserError("Every task has weight 0, so nothing would be trained. Give one a weight above 0.")
        collators = task_data.by_task("data_collator", self._collators, self.tasks)
        trusted = task_data.datasets_by_task("trusted_dataset", self.trainer.trusted_dataset, self.tasks)
        self.trusted = TrustedData(self.tasks, trusted)
        train, trusted = self.trusted.withhold(self.trainer.train_dataset or {}, self.args)
        trusted_sources = task_data.sources(self._tokenizer, trained, trusted, collators, trusted)
        sources = task_data.sources(self._tokenizer, trained, train, collators, trusted)
        return sources, {source.tasks[0].name: source.rows for source in trusted_sources}

    def init_model(self, model: nn.Module) -> MultiTaskModel:
        assembled = self._assemble(model)
        self._start_new_heads(assembled)
        return assembled

    @torch.no_grad()
    def _start_new_heads(self, model: MultiTaskModel) -> None:
        """A bias moves slowly, so a head that starts far from its labels' average would bend the backbone instead."""
        for source in self.sources:
            for task in source.tasks:
                if (bias := model.head(task.name).untrained_bias(task.spec.outputs(task))) is None:
                    continue
                if (start := task.spec.starting_bias(task, source.some_targets(task))) is not None:
                    bias.copy_(start)

    def backbone(self) -> nn.Module:
        return self.trainer.model.backbone

    def objective(self, loader: Loader[Any]) -> TaskObjective:
        return self.task_objective(self.trainer.model, self.args.label_smoothing_factor)

    def write_model(self, folder: Path, state_dict: dict[str, Tensor], draws: Sequence[Draw] | None) -> None:
        self.trainer.model.save_pretrained(folder, state_dict)
        settings = json.dumps(versioned(self.trainer.args.to_dict()), indent=2, default=repr)
        (folder / "training_args.json").write_text(settings)
        if draws is not None:
            write_draws(folder, draws)

    def evaluate(
        self, stock: Callable[[], dict[str, float]], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> dict[str, float]:
        _refuse_generation_options(generation)
        trainer = self.trainer
        data = self._validation if dataset is None else self.evaluator.prepare(dataset, "eval_dataset")
        if data is None:
            raise UserError("There is nothing to evaluate on. Pass an eval_dataset.")
        _, metrics = self._score(data, prefix)
        trainer.log(metrics)
        trainer.control = trainer.callback_handler.on_evaluate(self.args, trainer.state, trainer.control, metrics)
        return metrics

    def predict(
        self, stock: Callable[[], PredictionOutput], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> PredictionOutput:
        _refuse_generation_options(generation)
        trainer, data = self.trainer, self.evaluator.prepare(dataset, "test_dataset", scored=False)
        logits, metrics = self._score(data, prefix)
        trainer.control = trainer.callback_handler.on_predict(self.args, trainer.state, trainer.control, metrics)
        arrays = {task.name: data.arrays(task, logits[task.name]) for task in data.tasks}
        labels = {task.name: arrays[task.name].label_ids for task in data.labelled}
        return PredictionOutput({name: arrays[name].predictions for name in arrays}, labels, metrics)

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
