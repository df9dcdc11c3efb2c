"""What all scripts have in common: their own model, collator and evaluation loop."""

import copy
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import set_seed
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import EvalPrediction, PredictionOutput

from .. import compat
from ..batching.collating import fetch
from ..batching.loader import Loader, TrainerBatch, TrainerLoader
from ..config import fill_in, plain_settings
from ..errors import UserError
from ..gradients.shards import reshard
from ..sampling.draw_log import Draw
from ..step.resolving import Methods
from ..storage.formats import parse_json
from ..tasks import Task, check_names
from .arguments import check_stock_arguments, is_overridden
from .identity import RunIdentity
from .scripts import is_indexed, is_plain_module, settings_for_text
from .setup import Setup
from .sft import is_sft, sft_arguments
from .stock_model import stock_task, with_adapter
from .task_data import refuse_splits

logger = logging.getLogger("hf_mtl")

SOLE_TASK = "task"
_SAMPLE_ROWS = 2
_STREAMED_SAMPLE_ROWS = 64
_BY_DATASET = ("data_collator", "compute_metrics")


class ScriptSetup(Setup):
    best_metric = "loss"

    def __init__(self, trainer: Any, peft_config: Any, tasks: Sequence[Task] | None) -> None:
        super().__init__(trainer)
        self._peft_config = peft_config
        self._declared = tasks
        self._beginnings: dict[int, tuple[Any, list[Any]]] = {}
        self._evaluated: str | None = None  # the key of the dataset that is being scored
        if tasks is not None and not (tasks and all(isinstance(task, Task) for task in tasks)):
            raise UserError('tasks must be a list of one or more Task objects, such as [Task("intent")].')
        check_names(tasks or ())
        for task in tasks or ():
            if unused := settings_for_text(task):
                raise task.error(f"`{unused[0]}` has no use where the script makes the batches and losses. Remove it.")
        self.tasks = list(tasks or ())

    def choose_settings(self) -> None:
        fill_in(self.args, plain_settings(self.args))

    def trainer_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        args = self.args
        self.choose_settings()
        check_stock_arguments(args)
        if args.metric_for_best_model == "score" and (args.best_metric_is_default or not given["compute_metrics"]):
            args.metric_for_best_model, args.greater_is_better = self.best_metric, False
        if is_sft(self.trainer):
            return sft_arguments(given, args, self._peft_config, self.trainer.trusted_dataset)
        if self._peft_config is None:
            return given
        if given["optimizers"][0] is not None:
            raise UserError("The optimiser was made before the adapter. Apply peft.get_peft_model first instead.")
        set_seed(args.seed)  # for the adapter
        return given | {"model": with_adapter(given["model"], self._peft_config)}

    # Data

    @property
    def _is_keyed(self) -> bool:
        return isinstance(self.trainer.train_dataset, Mapping)

    def _train_datasets(self) -> dict[str, Any]:
        """By their keys. A lone dataset has that of the sole task."""
        trainer = self.trainer
        if trainer.unlabeled_dataset is not None:
            raise UserError("unlabeled_dataset needs tasks that read raw text. Pass `tasks` and untokenised data.")
        datasets = dict(trainer.train_dataset) if self._is_keyed else {SOLE_TASK: trainer.train_dataset}
        refuse_splits(list(datasets))
        for key, dataset in datasets.items():
            where = f"train_dataset[{key!r}]" if self._is_keyed else "train_dataset"
            if isinstance(dataset, IterableDataset):
                dataset = datasets[key] = self._beginning(dataset)
            if not is_indexed(dataset):
                raise UserError(
                    f"{where} is a {type(dataset).__name__}, which a script cannot read. Pass a "
                    "torch or `datasets` dataset: frames and paths serve only tasks that read raw text."
                )
            if not len(dataset):
                raise UserError(f"{where} has no rows. Add some, or leave it out.")
        return datasets

    def _beginning(self, stream: Any) -> list[Any]:
        """A stream's first rows stand for it in probes. `Trainer`'s own loader reads it."""
        if id(stream) not in self._beginnings:
            with keeping_random_state():
                rows = list(islice(stream, _STREAMED_SAMPLE_ROWS))
            self._beginnings[id(stream)] = stream, self.trainer.process_group.broadcast(rows)
        return self._beginnings[id(stream)][1]

    def plan(self) -> tuple[Loader[Any], Methods]:
        loader, methods = super().plan()
        given = self.trainer.train_dataset
        for key, dataset in given.items() if self._is_keyed else [(self.tasks[0].name, given)]:
            if isinstance(dataset, IterableDataset) and not isinstance(loader, TrainerLoader):
                raise UserError(
                    f"Task {key!r}: with a script's own model, several datasets, a sampler or trusted rows need "
                    "indexed rows, which a stream lacks. Pass one stream alone, or tasks that read raw text."
                )
        return loader, methods

    def resuming(self, checkpoint: Path) -> RunIdentity:
        if self._beginnings and parse_json(checkpoint / TRAINER_STATE_NAME)["epoch"] > 1:
            raise UserError(
                f"Cannot resume from {checkpoint}: its stream had started again, and Trainer's loader would lose the "
                "place. Pass the checkpoint as the model of a new run, with the stream's `.repeat(None)`."
            )
        return super().resuming(checkpoint)

    @contextmanager
    def _serving(self, key: str | None) -> Iterator[None]:
        """Of the trainer's dictionaries of collators and metrics, those of this dataset take their place."""
        trainer = self.trainer
        given = {name: value for name in _BY_DATASET if isinstance(value := getattr(trainer, name), Mapping)}
        if "data_collator" in given and key not in given["data_collator"]:
            which = "a dataset without a name" if key in (None, SOLE_TASK) else repr(key)
            raise UserError(f"data_collator is a dictionary, and has nothing for {which}. Give both the same keys.")
        vars(trainer).update({name: values.get(key) for name, values in given.items()})
        try:
            yield
        finally:
            vars(trainer).update(given)

    def _collatable(self, key: str, dataset: Any) -> tuple[Any, Any]:
        """The dataset and its collator, which together give only what the model takes."""
        with self._serving(key):
            return compat.without_unused_columns(self.trainer, dataset)

    def _first_rows(self, count: int, key: str | None = None) -> dict[str, Any]:
        """Collated, and by default of the first dataset."""
        datasets = self._train_datasets()
        key = key or next(iter(datasets))
        dataset, collator = self._collatable(key, datasets[key])
        with keeping_random_state():
            return dict(collator(fetch(dataset, list(range(min(count, len(dataset)))))))

    @cached_property
    def _sample(self) -> dict[str, Any]:
        """A collated batch to probe with."""
        return self._first_rows(_SAMPLE_ROWS)

    def _of_the_models_kind(self, tasks: Iterable[Task]) -> list[Task]:
        """Tasks that the stock model's one head serves."""
        head = stock_task(self.trainer.model, lambda: self._sample)
        return [replace(task, kind=head.kind, text=head.text, label=head.label, labels=head.labels) for task in tasks]

    def load_data(self) -> None:
        vars(self).pop("_sample", None)
        super().load_data()

    # `Trainer`'s own loss

    @property
    def has_user_loss(self) -> bool:
        return self.trainer.compute_loss_func is not None or is_overridden(self.trainer, "compute_loss")

    def _loss(self, inputs: Mapping[str, Any], num_items_in_batch: Tensor | None = None, **options: Any) -> Any:
        trainer = self.trainer
        inputs = compat.to_device(trainer, dict(inputs))
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, inputs, num_items_in_batch=num_items_in_batch, **options)

    def _divisor(self, batch: TrainerBatch) -> int:
        """What `Trainer.training_step` would divide the loss by."""
        trainer, count = self.trainer, batch.num_items_in_batch
        if (is_share := trainer.loss_is_scaled_for_ga) is None:
            is_share = (
                trainer.model_accepts_loss_kwargs and count is not None
            ) or trainer.compute_loss_func is not None
        return 1 if is_share else batch.accumulation

    def _average_micro_batches(self) -> None:
        """`Trainer` trusts any model with `**kwargs` to divide by the global count of labels. Most heads do not."""
        trainer = self.trainer
        if self.has_user_loss or not trainer.model_accepts_loss_kwargs:
            return
        with self._probing():
            one, two = (self._loss(self._sample, count) for count in torch.tensor([1.0, 2.0], device=self.args.device))
        if trainer.process_group.any(torch.isclose(one, two, rtol=0.1).all()):
            if self.layout.accumulation * self.layout.ranks > 1:
                logger.info("The model ignores num_items_in_batch, so its losses are averaged over micro-batches.")
            trainer.model_accepts_loss_kwargs = False

    @contextmanager
    def _probing(self, *, training: bool = False) -> Iterator[None]:
        """Puts back what a loss may change: random generators, buffers and the trainer's attributes."""
        trainer, model = self.trainer, self.trainer.model
        attributes, modes = dict(vars(trainer)), {module: module.training for module in model.modules()}
        buffers = [(module, dict(module._buffers)) for module in model.modules() if training]
        for module, kept in buffers:
            module._buffers.update({name: kept[name].clone() for name in kept if kept[name] is not None})  # type: ignore[union-attr]
        state = trainer.state = copy.deepcopy(trainer.state)
        state.max_steps, state.epoch = state.max_steps or 1, state.epoch or 0.0  # a loss may follow a schedule
        trainer.current_gradient_accumulation_steps = 1
        if is_sft(trainer):
            compat.detach_sft_metrics(trainer)
        try:
            with torch.set_grad_enabled(training), keeping_random_state():
                model.train(training)
                yield
        finally:
            vars(trainer).clear()
            vars(trainer).update(attributes)
            for module, kept in buffers:
                module._buffers.update(kept)
            for module, mode in modes.items():
                module.training = mode
        reshard(model)

    # Saving and evaluating

    def write_model(self, folder: Path, state_dict: dict[str, Tensor], draws: Sequence[Draw] | None) -> None:
        if is_plain_module(self.trainer.model):  # safetensors refuses tensors that share memory, or have gaps
            state_dict = {
                name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                for name, tensor in state_dict.items()
            }
        compat.save_stock_model(self.trainer, folder, state_dict)

    def evaluate(
        self, super_call: Callable[..., dict[str, float]], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> dict[str, float]:
        """Each of a dictionary's datasets is scored as the trainer would score it alone."""
        trainer = self.trainer
        given = trainer.eval_dataset if dataset is None else dataset
        if not (self._is_keyed and isinstance(given, Mapping)):
            with self._serving(dataset if isinstance(dataset, str) else None):
                return super_call()
        metrics: dict[str, float] = {}
        try:
            for self._evaluated in given:
                key = self._evaluated
                with self._serving(key):
                    one = key if dataset is None else given[key]
                    metrics |= super_call(eval_dataset=one, metric_key_prefix=f"{prefix}_{key}")
        finally:
            self._evaluated = None
        primary = [f"{prefix}_{task.name}_loss" for task in self.tasks if task.primary]
        counted = primary if metrics.keys() & primary else [f"{prefix}_{key}_loss" for key in given]
        if losses := [metrics[name] for name in counted if name in metrics]:
            metrics[f"{prefix}_loss"] = mean = fmean(losses)
            trainer.log(logs := {f"{prefix}_loss": mean})
            trainer.control = trainer.callback_handler.on_evaluate(self.args, trainer.state, trainer.control, logs)
        return metrics

    def predict(
        self, super_call: Callable[[], PredictionOutput], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> PredictionOutput:
        if isinstance(dataset, Mapping):
            raise UserError("With a script's own model, predict takes one dataset. Call it for each.")
        with self._serving(prefix.partition("_")[2] or None):
            return super_call()

    def holdout_scorer(self, task: str, withheld: Any) -> Callable[[np.ndarray], Mapping[str, float]]:
        trainer, prefix = self.trainer, f"{task}_" * self._is_keyed
        with self._serving(task):
            loader, compute_metrics = trainer.get_test_dataloader(withheld), trainer.compute_metrics
            output = trainer.evaluation_loop(loader, "Holdout", metric_key_prefix="holdout")

        def scores(rows: np.ndarray) -> dict[str, float]:
            found = compute_metrics(EvalPrediction(output.predictions[rows], output.label_ids[rows]))
            return {prefix + name: value for name, value in found.items()}

        return scores


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """So that a probe does not change what the script's own run draws."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.accelerator.current_device_index()] if torch.accelerator.is_available() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
