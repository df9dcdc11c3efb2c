"""A stock script: a transformers task model with a tokenised dataset, trained and saved as it is."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import compat
from ..batching.collating import CollatedRows, as_task_batch, is_packable
from ..batching.loader import Loader, TrainerBatch, TrainerLoader
from ..batching.rows import RowSource
from ..batching.sources import DataSource
from ..errors import UserError
from ..modeling.families import family
from ..modeling.heads import backbone_of
from ..modeling.mean_pooling import refuse_pooling_layer
from ..options import is_one_of
from ..step.model_objective import ModelObjective
from ..step.objective import LossWeight, Objective
from ..step.task_objective import TaskObjective
from ..tasks import Task, check_names
from . import sft, task_data
from .arguments import check_stock_arguments, refuse_overrides
from .devices import compiler_options
from .script_setup import SOLE_TASK, ScriptSetup
from .stock_model import as_multi_task_model, is_transformers_own, without_peft
from .trusted_data import TokenisedTrustedData

logger = logging.getLogger("hf_mtl")

_NEEDS_UNIT_LOSSES = "trusted rows and methods need each row's own loss"


class StockSetup(ScriptSetup):
    """Without trusted rows and methods, the batches and the loss are `Trainer`'s own. With them, they are a task's.

    So they are with a dictionary of datasets, each of which is a task of the model's one head.
    """

    @property
    def is_plain(self) -> bool:
        args = self.args
        return (
            self.trainer.trusted_dataset is None
            and not self._is_keyed
            and is_one_of(args.sampler, "auto", "all")
            and is_one_of(args.loss_scaling, "auto", "none")
            and is_one_of(args.gradient_method, "auto", "sum")
        )

    def check_settings(self) -> None:
        check_stock_arguments(self.args)
        if self.is_plain:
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

    def read_sources(self) -> tuple[list[DataSource], dict[str, RowSource]]:
        trainer = self.trainer
        if trainer.train_dataset is None:
            return [], {}
        refuse_pooling_layer(trainer.model.config)
        without_peft(trainer.model).use_kernels = False  # as in every backbone
        datasets, declared = self._train_datasets(), {task.name: task for task in self._declared or ()}
        for task in declared.values():
            task_data.require_data(task, datasets)
        self.tasks = self._of_the_models_kind((declared | {k: Task(k) for k in datasets if k not in declared}).values())
        check_names(self.tasks)
        if not (trained := [task for task in self.tasks if task.weight]):
            raise task_data.nothing_trained()
        self.check_settings()
        if not self.is_plain:
            if any("labels" not in self._first_rows(1, key) for key in datasets):
                raise UserError("The collated batches have no `labels`. Name the label column `label` or `labels`.")
            if self.args.train_sampling_strategy not in ("random", "sequential"):
                strategy = self.args.train_sampling_strategy
                logger.warning("train_sampling_strategy=%r has no use: rows are packed, in random order.", strategy)
        given = task_data.by_task("trusted_dataset", trainer.trusted_dataset, self.tasks)
        self.trusted = TokenisedTrustedData(self.tasks, given)
        train, trusted = self.trusted.withhold(datasets, self.args)
        if (
            self.trusted.withheld.keys()
            - task_data.by_task("compute_metrics", trainer.compute_metrics, self.tasks).keys()
        ):
            raise UserError("trusted_holdout scores the withheld rows with compute_metrics. Pass that function.")

        def rows(task: Task, dataset: Any) -> RowSource:
            padding = getattr(trainer.model.config, "pad_token_id", None) or 0
            return CollatedRows(*self._collatable(task.name, dataset), task, padding)

        sources = [DataSource(rows(task, train[task.name]), [task]) for task in trained]
        return sources, {task.name: rows(task, trusted[task.name]) for task in trained if task.name in trusted}

    def backbone(self) -> nn.Module:
        return self.trainer.model if self.is_plain else without_peft(self.trainer.model).base_model

    def loader(self) -> Loader[Any]:
        return TrainerLoader(self.sources, self.layout, self.data_seed) if self.is_plain else super().loader()

    def dataloader(self, super_call: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        return super_call() if self.is_plain else super().dataloader(super_call)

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

    @property
    def needs_finite_losses(self) -> bool:
        return self._is_keyed  # as where these datasets go through the script's own loss

    def _task_objective(self) -> TaskObjective:
        smoother = self.trainer.label_smoother  # `Trainer` has none for multi-label targets
        model = as_multi_task_model(self.trainer.model, self.tasks)
        return self.task_objective(model, smoother.epsilon if smoother else 0.0)

    # `Trainer`'s own loss

    def _loss_share(self, batch: TrainerBatch) -> Tensor:
        """What `Trainer.training_step` would backpropagate."""
        if isinstance(loss := self._loss(batch.inputs, batch.num_items_in_batch), Mapping):
            raise UserError(f"compute_loss gave {list(loss)}, but failed before training. Pass `tasks` to see why.")
        return loss / self._divisor(batch)

    @property
    def _may_pack(self) -> bool:
        """Whether nothing in the model or the trainer is known to change the loss, or to need padded batches."""
        trainer, stock = self.trainer, without_peft(self.trainer.model)
        return bool(
            is_transformers_own(stock)
            and family(backbone_of(stock))
            and not (self.has_user_loss or compat.has_custom_loss_function(stock))
            and trainer.loss_is_scaled_for_ga is None
            and (not sft.is_sft(trainer) or sft.has_plain_loss(trainer))
            and not (trainer.is_fsdp_enabled or self.args.neftune_noise_alpha or _has_hooks(stock))
            and getattr(trainer.model, "active_peft_config", None) in (None, *_lora_configs(trainer.model))
        )

    def packs_datasets(self) -> bool:
        """Whether the batches of a dictionary's datasets can run as one, without padding."""
        if not self._may_pack or getattr(config := self.trainer.model.config, "output_router_logits", False):
            return False
        [task] = self._of_the_models_kind([Task(SOLE_TASK)])
        return all(is_packable(self._first_rows(8, key), task, config) for key in self._train_datasets())

    def _packed(self) -> TaskObjective | None:
        """The same loss without padding, if it is sure to be the same."""
        trainer, [task], stock = self.trainer, self.tasks, without_peft(self.trainer.model)
        if self._may_pack and "labels" in self._sample and not sft.is_sft(trainer):  # whose loss also feeds its log
            objective = self._task_objective()
            fits = objective.packed and is_packable(self._sample, task, stock.config) and self._has_same_loss(objective)
            if not trainer.process_group.any(torch.tensor(not fits)):
                return objective
        logger.info("Training on padded batches, with the model's own loss.")
        if compiler_options(trainer.accelerator):
            logger.warning("torch_compile has no effect on padded batches.")
        return None

    def _has_same_loss(self, objective: TaskObjective) -> bool:
        task, config = self.tasks[0], objective.model.config
        if getattr(config, "output_router_logits", False):  # its term may be too small to see
            return False
        with self._probing():
            inputs = self._sample
            if not is_packable(inputs, task, config):  # a row alone has no padding
                inputs = self._first_rows(1)
            batches = [[as_task_batch(inputs, task, config)]]
            expected, units = self._loss(inputs).item(), objective.units(batches).get(task.name)
            if not units or not math.isfinite(expected):  # blank labels show nothing
                return True
            found = objective.losses(batches, {task.name: LossWeight(0, 1.0)}, [0])[task.name] / units
        is_exact = objective.model.backbone.dtype == torch.float32 and self.trainer.accelerator.mixed_precision == "no"
        return math.isclose(found, expected, rel_tol=1e-3 if is_exact else 5e-2, abs_tol=1e-5 if is_exact else 1e-2)

    def logged(self, metrics: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in metrics.items() if self._is_keyed or "/" not in name}


def _has_hooks(model: nn.Module) -> bool:
    """A user's hook would see packed shapes, or not be called. transformers' own only collect outputs."""
    hooks = (
        hook for module in model.modules() for hook in (module._forward_hooks | module._forward_pre_hooks).values()
    )
    return not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _lora_configs(model: Any) -> list[Any]:
    """Other adapters, such as learned prompts, change the inputs outside the stock model."""
    return [config for config in getattr(model, "peft_config", {}).values() if config.peft_type == "LORA"]
