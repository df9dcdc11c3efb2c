"""A stock script: a transformers task model with a tokenised dataset, trained and saved as it is."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import set_seed
from transformers.trainer_utils import EvalPrediction, PredictionOutput

from .. import compat
from ..batching.collating import CollatedRows, as_task_batch, fetch, is_packable
from ..batching.loader import Loader, TrainerBatch, TrainerLoader
from ..batching.rows import RowSource
from ..batching.sources import DataSource
from ..config import fill_in, plain_settings
from ..errors import UserError
from ..gradients.shards import reshard
from ..modeling.families import family
from ..modeling.mean_pooling import refuse_pooling_layer
from ..options import is_one_of
from ..sampling.draw_log import Draw
from ..step.model_objective import ModelObjective
from ..step.objective import LossWeight, Objective
from ..step.task_objective import TaskObjective
from . import task_data
from .arguments import check_stock_arguments, is_overridden, refuse_overrides
from .devices import compiler_options
from .setup import Setup
from .stock_model import as_multi_task_model, is_transformers_own, stock_task, with_adapter, without_peft
from .trusted_data import TokenisedTrustedData

logger = logging.getLogger("hf_mtl")

_NEEDS_UNIT_LOSSES = "trusted rows and methods need each row's own loss"
_SAMPLE_ROWS = 2


class StockSetup(Setup):
    """Without trusted rows and methods, the batches and the loss are `Trainer`'s own. With them, they are a task's."""

    best_metric = "loss"

    def __init__(self, trainer: Any, peft_config: Any) -> None:
        super().__init__(trainer)
        self._peft_config = peft_config

    @property
    def _is_plain(self) -> bool:
        args = self.args
        return (
            self.trainer.trusted_dataset is None
            and is_one_of(args.sampler, "auto", "all")
            and is_one_of(args.loss_scaling, "auto", "none")
            and is_one_of(args.gradient_method, "auto", "sum")
        )

    def choose_settings(self) -> None:
        fill_in(self.args, plain_settings(self.args))

    def check_settings(self) -> None:
        check_stock_arguments(self.args)
        if self._is_plain:
            return
        names = ["compute_loss", "get_train_dataloader", compat.TRAIN_SAMPLER_HOOK]
        refuse_overrides(self.trainer, names, f"{_NEEDS_UNIT_LOSSES}, on rows that they choose. Use a TaskKind")
        if getattr(self.trainer, "compute_loss_func", None) is not None:
            raise UserError(f"compute_loss_func gives one loss for a batch, but {_NEEDS_UNIT_LOSSES}. Use a TaskKind.")
        if self.tasks and self.tasks[0].kind is None:
            raise UserError(
                f"A {type(without_peft(self.trainer.model)).__name__} can only be trained plainly: "
                f"{_NEEDS_UNIT_LOSSES}, which is known for sequence and token classification, causal language "
                "modelling and seq2seq. To use its backbone, pass tasks=[Task(…)]."
            )

    def trainer_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        args = self.args
        self.choose_settings()
        self.check_settings()
        if args.metric_for_best_model == "score" and (args.best_metric_is_default or not given["compute_metrics"]):
            args.metric_for_best_model, args.greater_is_better = self.best_metric, False
        if self._peft_config is None:
            return given
        if given["optimizers"][0] is not None:
            raise UserError("The optimiser was made before the adapter. Apply peft.get_peft_model first instead.")
        set_seed(args.seed)  # for the adapter
        return given | {"model": with_adapter(given["model"], self._peft_config)}

    def read_sources(self) -> tuple[list[DataSource], dict[str, RowSource]]:
        trainer = self.trainer
        vars(self).pop("_sample", None)
        if trainer.train_dataset is None:
            return [], {}
        refuse_pooling_layer(trainer.model.config)
        without_peft(trainer.model).use_kernels = False  # as in every backbone
        self.tasks = [task] = [stock_task(trainer.model, lambda: self._sample)]
        self.check_settings()
        if not self._is_plain:
            if "labels" not in self._sample:
                raise UserError("The collated batches have no `labels`. Name the label column `label` or `labels`.")
            if self.args.train_sampling_strategy not in ("random", "sequential"):
                strategy = self.args.train_sampling_strategy
                logger.warning("train_sampling_strategy=%r has no use: rows are packed, in random order.", strategy)
        if trainer.unlabeled_dataset is not None:
            raise UserError("unlabeled_dataset needs tasks that read raw text. Pass `tasks` and untokenised data.")
        given = task_data.by_task("trusted_dataset", trainer.trusted_dataset, self.tasks)
        self.trusted = TokenisedTrustedData(self.tasks, given)
        train, trusted = self.trusted.withhold({task.name: trainer.train_dataset}, self.args)
        if self.trusted.withheld and trainer.compute_metrics is None:
            raise UserError("trusted_holdout scores the withheld rows with compute_metrics. Pass that function.")

        def rows(dataset: Any) -> RowSource:
            padding = getattr(trainer.model.config, "pad_token_id", None) or 0
            return CollatedRows(*compat.without_unused_columns(trainer, dataset), task, padding)

        return [DataSource(rows(train[task.name]), self.tasks)], {name: rows(trusted[name]) for name in trusted}

    @cached_property
    def _sample(self) -> dict[str, Any]:
        """A collated batch to probe with."""
        dataset, collator = compat.without_unused_columns(self.trainer, self.trainer.train_dataset)
        with _keeping_random_state():
            return dict(collator(fetch(dataset, list(range(min(_SAMPLE_ROWS, len(dataset)))))))

    def backbone(self) -> nn.Module:
        return self.trainer.model if self._is_plain else without_peft(self.trainer.model).base_model

    def loader(self) -> Loader[Any]:
        return TrainerLoader(self.sources, self.layout, self.data_seed) if self._is_plain else super().loader()

    def dataloader(self, super_call: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        return super_call() if self._is_plain else super().dataloader(super_call)

    def objective(self, loader: Loader[Any]) -> Objective[Any]:
        trainer = self.trainer
        if isinstance(loader, TrainerLoader):
            self._average_micro_batches()
            return ModelObjective(trainer.model, self.tasks[0], self._loss_share, trainer.process_group, self._packed())
        objective = self._task_objective()
        if not self._has_same_loss(objective):
            raise UserError(
                f"This {type(without_peft(trainer.model)).__name__}'s loss is not the plain mean of its labels' losses "
                f"(it may add a router's loss, say), but {_NEEDS_UNIT_LOSSES}. Turn the term off, or train plainly."
            )
        return objective

    def _task_objective(self) -> TaskObjective:
        smoother = self.trainer.label_smoother  # `Trainer` has none for multi-label targets
        model = as_multi_task_model(self.trainer.model, self.tasks[0])
        return self.task_objective(model, smoother.epsilon if smoother else 0.0)

    # `Trainer`'s own loss

    @property
    def _has_user_loss(self) -> bool:
        return self.trainer.compute_loss_func is not None or is_overridden(self.trainer, "compute_loss")

    def _loss(self, inputs: dict[str, Any], num_items_in_batch: Tensor | None = None) -> Tensor:
        trainer = self.trainer
        inputs = compat.to_device(trainer, dict(inputs))
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, inputs, num_items_in_batch=num_items_in_batch)

    def _loss_share(self, batch: TrainerBatch) -> Tensor:
        """What `Trainer.training_step` would backpropagate."""
        trainer, count = self.trainer, batch.num_items_in_batch
        if (is_share := trainer.loss_is_scaled_for_ga) is None:
            is_share = (
                trainer.model_accepts_loss_kwargs and count is not None
            ) or trainer.compute_loss_func is not None
        return self._loss(batch.inputs, count) / (1 if is_share else batch.accumulation)

    def _average_micro_batches(self) -> None:
        """`Trainer` trusts any model with `**kwargs` to divide by the global count of labels. Most heads do not."""
        trainer = self.trainer
        if self._has_user_loss or not trainer.model_accepts_loss_kwargs:
            return
        with self._probing():
            one, two = (self._loss(self._sample, count) for count in torch.tensor([1.0, 2.0], device=self.args.device))
        if trainer.process_group.any(torch.isclose(one, two, rtol=0.1)):
            if self.layout.accumulation * self.layout.ranks > 1:
                logger.info("The model ignores num_items_in_batch, so its losses are averaged over micro-batches.")
            trainer.model_accepts_loss_kwargs = False

    def _packed(self) -> TaskObjective | None:
        """The same loss without padding, if it is sure to be the same."""
        trainer, [task], stock = self.trainer, self.tasks, without_peft(self.trainer.model)
        if (
            is_transformers_own(stock)
            and family(stock if stock.config.is_encoder_decoder else stock.base_model)
            and not (self._has_user_loss or compat.has_custom_loss_function(stock))
            and trainer.loss_is_scaled_for_ga is None
            and not (trainer.is_fsdp_enabled or self.args.neftune_noise_alpha or _has_hooks(stock))
            and getattr(trainer.model, "active_peft_config", None) in (None, *_lora_configs(trainer.model))
            and "labels" in self._sample
        ):
            objective = self._task_objective()
            fits = objective.packed and is_packable(self._sample, task, stock.config) and self._has_same_loss(objective)
            if not trainer.process_group.any(torch.tensor(not fits)):
                return objective
        logger.info("Training on padded batches, with the model's own loss.")
        if compiler_options(trainer.accelerator):
            logger.warning("torch_compile has no effect on padded batches.")
        return None

    def _has_same_loss(self, objective: TaskObjective) -> bool:
        [task], config = self.tasks, objective.model.config
        if getattr(config, "output_router_logits", False):  # its term may be too small to see
            return False
        with self._probing():
            inputs = self._sample
            if not is_packable(inputs, task, config):  # a row alone has no padding
                dataset, collator = compat.without_unused_columns(self.trainer, self.trainer.train_dataset)
                inputs = dict(collator(fetch(dataset, [0])))
            batches = [[as_task_batch(inputs, task, config)]]
            expected, units = self._loss(inputs).item(), objective.units(batches).get(task.name)
            if not units or not math.isfinite(expected):  # blank labels show nothing
                return True
            found = objective.losses(batches, {task.name: LossWeight(0, 1.0)}, [0])[task.name] / units
        is_exact = objective.model.backbone.dtype == torch.float32 and self.trainer.accelerator.mixed_precision == "no"
        return math.isclose(found, expected, rel_tol=1e-3 if is_exact else 5e-2, abs_tol=1e-5 if is_exact else 1e-2)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        model = self.trainer.model
        with torch.no_grad(), _keeping_random_state():
            model.eval()
            yield
        reshard(model)

    def logged(self, metrics: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in metrics.items() if "/" not in name}  # the task has no name

    def write_model(self, folder: Path, state_dict: dict[str, Tensor], draws: Sequence[Draw] | None) -> None:
        compat.save_stock_model(self.trainer, folder, state_dict)

    def evaluate(
        self, super_call: Callable[[], dict[str, float]], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> dict[str, float]:
        return super_call()

    def predict(
        self, super_call: Callable[[], PredictionOutput], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> PredictionOutput:
        return super_call()

    def holdout_scorer(self, task: str, withheld: Any) -> Callable[[np.ndarray], Mapping[str, float]]:
        trainer = self.trainer
        output = trainer.evaluation_loop(trainer.get_test_dataloader(withheld), "Holdout", metric_key_prefix="holdout")
        return lambda rows: trainer.compute_metrics(EvalPrediction(output.predictions[rows], output.label_ids[rows]))


def _has_hooks(model: nn.Module) -> bool:
    """A user's hook would see packed shapes, or not be called. transformers' own only collect outputs."""
    hooks = (
        hook for module in model.modules() for hook in (module._forward_hooks | module._forward_pre_hooks).values()
    )
    return not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _lora_configs(model: Any) -> list[Any]:
    """Other adapters, such as learned prompts, change the inputs outside the stock model."""
    return [config for config in getattr(model, "peft_config", {}).values() if config.peft_type == "LORA"]


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """So that a probe does not change what the script's own run draws."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.accelerator.current_device_index()] if torch.accelerator.is_available() else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
