"""`Trainer` that turns its datasets into sources of rows."""

import logging
from functools import partial
from typing import Any

import torch

from ..data.collating import CollatedRows
from ..data.feed import Feed, Layout, Source
from ..data.rows import RowSource
from ..errors import UserError
from ..modeling.model import MultiTaskModel
from ..tasks import describe
from . import task_data
from .choices import Choices, settle
from .course import plan_stages
from .evaluating import EvaluatingTrainer
from .identity import described, explain_change, identity
from .stock_script import as_one_task
from .tokens import Tokenizer
from .trusted_data import TokenisedTrustedData, TrustedData

logger = logging.getLogger("hf_mtl")


class SourcingTrainer(EvaluatingTrainer):
    trusted_dataset: Any
    _sources: list[Source]

    def _task_sources(self, collators: Any) -> tuple[list[Source], dict[str, RowSource]]:
        self.tasks = [self.model.task(task.name) for task in self.tasks]
        self.processing_class = self.callback_handler.processing_class = self.model.tokenizer
        for task in self.tasks:
            logger.info(describe(task))
        self._tokenizer = Tokenizer(
            self.model.tokenizer, self._team, self.args.local_process_index, self.args.output_dir
        )
        self._prepare_validation()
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

    @torch.no_grad()
    def _start_new_heads(self, model: MultiTaskModel) -> None:
        """A bias moves slowly, so a head that starts far from its labels' average would bend the backbone instead."""
        for source in self._sources:
            for task in source.tasks:
                if (bias := model.head(task.name).untrained_bias(task.spec.outputs(task))) is None:
                    continue
                if (start := task.spec.starting_bias(task, source.some_targets(task))) is not None:
                    bias.copy_(start)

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
        return feed, settle(args, feed, [task.name for task in self.tasks], frozen_backbone=frozen)

    def _identity(self) -> dict[str, Any]:
        trusted = {f"the trusted rows of task {own.task.name!r}": own.rows.fingerprint()[-12:] for own in self._noisy}
        trusted |= {f"the noise method of task {own.task.name!r}": described(own.method) for own in self._noisy}
        if len(plan_stages(self._noisy, 1000)) > 1:  # the stages' bounds follow from the schedule's length
            trusted |= {name: getattr(self.args, name) for name in ("max_steps", "num_train_epochs")}
        return identity(self.args, self._sources, self._layout) | trusted

    def _explain_change(self, name: str, saved: Any, now: Any) -> str:
        prompted = [task for task in self.tasks if task.prompt_format == "chat" and task.label != task.text]
        hint = " (up to 0.2.0 prompts were read with prompt_format 'plain', so set that to resume such a run)"
        is_prompted = any(name == f"the data of task {task.name!r}" for task in prompted)
        return explain_change(name, saved, now, self._layout) + hint * is_prompted
