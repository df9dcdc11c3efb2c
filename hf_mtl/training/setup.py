"""What a trainer was given, as the parts that a step is made of."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import PredictionOutput

from ..batching.loader import BatchLayout, Loader, MultiTaskLoader
from ..batching.rows import RowSource
from ..batching.sources import DataSource
from ..config import MultiTaskConfig
from ..errors import UserError
from ..gradients.engine import LoopEngine, OnePassEngine
from ..modeling.model import MultiTaskModel
from ..sampling.draw_log import Draw
from ..step.engine_choice import choose_engine
from ..step.noisy_tasks import NoisyTask, noisy_tasks
from ..step.objective import Objective
from ..step.resolving import Methods, resolve_methods
from ..step.speedups import with_speedups
from ..step.task_objective import TaskObjective
from ..storage.checkpoint_folders import IDENTITY
from ..storage.formats import read_json
from ..tasks import Task
from .devices import compiler_options
from .identity import RunIdentity, as_checkpointed, described, run_identity
from .loss_scorer import LossScorer
from .trusted_data import TrustedData, with_standard_errors

logger = logging.getLogger("hf_mtl")

_USED_AT_CONSTRUCTION = ("max_length", "model_init_kwargs", "bottleneck", "trusted_holdout", "streaming")


class Setup(ABC):
    """The trainer calls `trainer_arguments` before `Trainer.__init__`, and `load_data` after it."""

    best_metric: str  # what says which model is best, unless the user does

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.args: MultiTaskConfig = trainer.args
        self.tasks: list[Task] = []
        self.sources: list[DataSource] = []
        self.trusted = TrustedData([], {})
        self.test_dataset: Mapping[str, Any] = {}  # by task; if set before training, it gets baselines too
        self.checks_baselines = True  # whether `train` ends by warning of the tasks that did not beat them
        self.breakdowns: dict[str, Any] | None = None  # if set, `evaluate` puts each task's here
        self.scorer: LossScorer | None = None  # takes the place of `Trainer`'s prediction step
        self.noisy_tasks: list[NoisyTask] = []
        self._trusted_rows: Mapping[str, RowSource] = {}
        self._noise_settings: Any = None
        self._constructed_with = {name: copy.copy(getattr(self.args, name)) for name in _USED_AT_CONSTRUCTION}

    # Constructing

    @abstractmethod
    def trainer_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """`Trainer`'s arguments, from the user's."""

    def load_data(self) -> None:
        """Also refuses now what could not be trained."""
        self._read = self._datasets()
        self.sources, self._trusted_rows = self.read_sources()
        self._noise_settings = None
        if self.trainer.eval_dataset is not None:
            self.trusted.report_overlap(self.trainer.eval_dataset, "validation")
        if self.sources:
            self.plan()

    @abstractmethod
    def read_sources(self) -> tuple[list[DataSource], dict[str, RowSource]]:
        """The training data, and each task's trusted rows."""

    def reload_data(self) -> None:
        """The user has given the trainer other training or trusted data."""
        self.load_data()

    def follow_datasets(self) -> None:
        if any(now is not read for now, read in zip(self._datasets(), self._read, strict=True)):
            self.reload_data()

    def _datasets(self) -> tuple[Any, ...]:
        return self.trainer.train_dataset, self.trainer.trusted_dataset, self.trainer.unlabeled_dataset

    def init_model(self, model: nn.Module) -> nn.Module:
        """The model to train, from what `model_init` returned."""
        return model

    # Training

    def resuming(self, checkpoint: Path) -> RunIdentity:
        """Take what is left open from the checkpoint. Returns what must then agree with it."""
        self._follow_arguments()
        self.noisy_tasks = as_checkpointed(self.args, self.noisy_tasks, read_json(checkpoint / IDENTITY))
        return self.identity()

    def start_heads(self, checkpoint: Path | None) -> None:  # noqa: B027
        """Called before the first step, with the model on its device."""

    def finish_heads(self) -> bool:
        """Called after the last step, with the weights that are kept. Returns whether it has changed them."""
        return False

    def check_baselines(self) -> None:  # noqa: B027
        """Called after training, with the final weights."""

    def split_parameter_groups(self, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """Called with an optimiser that `Trainer` has just made."""

    @abstractmethod
    def choose_settings(self) -> None:
        """Fill in the settings that the user has left open."""

    @abstractmethod
    def check_settings(self) -> None:
        """Refuse what cannot be honoured."""

    @abstractmethod
    def backbone(self) -> nn.Module: ...

    @property
    def layout(self) -> BatchLayout:
        args = self.args
        return BatchLayout(
            args.per_device_train_batch_size, args.gradient_accumulation_steps, args.world_size, args.process_index
        )

    @property
    def data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def plan(self) -> tuple[Loader[Any], Methods]:
        """A fresh loader and methods, by the arguments as they are now: a search changes them between runs."""
        self._follow_arguments()
        loader = self.loader()
        frozen = not any(parameter.requires_grad for parameter in self.backbone().parameters())
        return loader, resolve_methods(self.args, loader, [task.name for task in self.tasks], frozen_backbone=frozen)

    def _follow_arguments(self) -> None:
        self.choose_settings()
        self.check_settings()
        for name, value in self._constructed_with.items():
            if getattr(self.args, name) != value:
                raise UserError(
                    f"{name} was changed after the trainer was made, and would have no effect. Make another."
                )
        if (
            settings := [described(self.args.noise_method), described(self.args.trusted_finish)]
        ) != self._noise_settings:
            self.noisy_tasks = noisy_tasks(self.args, self.sources, self._trusted_rows)
            self._noise_settings = copy.deepcopy(settings)

    def loader(self) -> Loader[Any]:
        shuffle = self.args.train_sampling_strategy != "sequential"
        return MultiTaskLoader(self.sources, self.layout, self.data_seed, shuffle=shuffle)

    def dataloader(self, super_call: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        """Empty batches that only count steps. A loader reads ahead, so real rows are drawn within the step."""
        _, methods = self.plan()
        ticks: Any = range(methods.planner.steps_per_epoch * self.args.gradient_accumulation_steps)
        empty = dict.fromkeys(("input_ids", "attention_mask"), torch.zeros(0, dtype=torch.int64))
        return DataLoader(ticks, collate_fn=lambda _: dict(empty), generator=torch.Generator())

    @abstractmethod
    def objective(self, loader: Loader[Any]) -> Objective[Any]:
        """The losses of this loader's batches."""

    @property
    def needs_finite_losses(self) -> bool:
        """Whether a loss that is not finite ends the run. Otherwise its step is skipped."""
        return False

    def task_objective(self, model: MultiTaskModel, label_smoothing: float) -> TaskObjective:
        """With the fastest engine that is exact on every rank."""
        trainer, obstacle = self.trainer, None
        if self.args.neftune_noise_alpha:
            obstacle = "NEFTune scales its noise by the padded length"
        engine, path = choose_engine(model, obstacle, trainer.process_group)
        is_slow = type(engine) is LoopEngine
        if trainer.process_group.any(torch.tensor(is_slow)) and not is_slow:
            engine, path = choose_engine(model, "the probe failed on another rank")
        logger.log(logging.WARNING if type(engine) is LoopEngine else logging.INFO, path)
        autocast, compiler = trainer.accelerator.autocast, compiler_options(trainer.accelerator)
        if isinstance(engine, OnePassEngine) and self.args.static_shapes and not trainer.is_fsdp_enabled:
            engine = with_speedups(
                model, engine, autocast, trainer.process_group, compiler=compiler, graphs=self.args.cuda_graphs
            )
        elif compiler:
            logger.warning("torch_compile has no effect under FSDP, or without the one-pass path and static_shapes.")
        return TaskObjective(
            model,
            engine,
            trainer.process_group,
            seed=self.args.seed,
            label_smoothing=label_smoothing,
            autocast=autocast,
        )

    def logged(self, metrics: dict[str, float]) -> dict[str, float]:
        """Those of a step's metrics that go into the log."""
        return metrics

    def identity(self) -> RunIdentity:
        self._follow_arguments()
        return run_identity(self.args, self.trainer.model, self.sources, self.noisy_tasks, self.layout)

    @abstractmethod
    def write_model(self, folder: Path, state_dict: dict[str, Tensor], draws: Sequence[Draw] | None) -> None: ...

    # Evaluating. `super_call` is the same call of `Trainer`'s method.

    def recorded_split(self, prefix: str, dataset: Any) -> str | None:
        """Validation scores are those of the trainer's own `eval_dataset`, and test scores those named `test_…`."""
        validation = self.trainer.eval_dataset
        if prefix == "eval" and (dataset is None or dataset is validation or not validation):
            return "validation"
        return "test" if prefix == "test" else None

    @abstractmethod
    def evaluate(
        self, super_call: Callable[..., dict[str, float]], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> dict[str, float]: ...

    @abstractmethod
    def predict(
        self, super_call: Callable[[], PredictionOutput], dataset: Any, prefix: str, generation: Mapping[str, Any]
    ) -> PredictionOutput: ...

    def loss_metrics(self, prefix: str) -> dict[str, float]:
        """What the `scorer` has found in the evaluation loop that has just ended."""
        return {}

    @abstractmethod
    def holdout_scorer(self, task: str, withheld: Any) -> Callable[[np.ndarray], Mapping[str, float]]:
        """A function from row numbers to the scores of those withheld rows."""

    def holdout_scores(self) -> dict[str, float]:
        found = {}
        for task, rows in self.trusted.withheld.items():
            scores = with_standard_errors(len(rows), self.holdout_scorer(task, rows))
            found.update({f"holdout_{name}": value for name, value in scores.items()})
        return found
