"""The stages of a run with trusted rows: what changes, in data and in weights, as each begins."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from ..batching.loader import BatchLayout, Loader, MultiTaskLoader, split_batch
from ..batching.relabelling import RelabelledRows
from ..batching.sources import DataSource
from ..batching.streams import TaskStream
from ..gradients.shards import full_tensor, sharded_like
from ..noise import Finish, Masking, NoiseContext, Projection, StageData, StageName
from ..noise.posterior import soft
from ..noise.sources import source_report
from .model_outputs import model_outputs
from .noisy_tasks import NoisyTask
from .objective import Objective
from .trusted_gradients import TrustedBatch

logger = logging.getLogger("hf_mtl")

_STAGES: tuple[StageName, ...] = get_args(StageName)
_TRUSTED_ONLY = ("calibration", "finish")


@dataclass(frozen=True)
class Stage:
    name: StageName
    steps: range
    learning_rate_factor: float = 1.0

    @property
    def trusted_only(self) -> bool:
        return self.name in _TRUSTED_ONLY


def plan_stages(noisy_tasks: Sequence[NoisyTask], steps: int) -> list[Stage]:
    """Every stage that some task needs, as long as the longest asks, for a schedule of `steps`."""
    asked: list[Mapping[StageName, int]] = [noisy.method.stages(steps, noisy.labels) for noisy in noisy_tasks]
    asked += [{"finish": noisy.finish_steps(steps)} for noisy in noisy_tasks] or [{"main": steps}]
    finish = next((noisy.finish for noisy in noisy_tasks if noisy.finish), Finish())
    stages, start = [], 0
    for name in _STAGES:
        if length := max(lengths.get(name, 0) for lengths in asked):
            factor = finish.learning_rate_factor if name in _TRUSTED_ONLY else 1.0
            stages.append(Stage(name, range(start, start + length), factor))
            start += length
    return stages


class StageScheduler:
    """A run without trusted rows has the main stage alone, and nothing here changes it."""

    def __init__(
        self, stages: Sequence[Stage], noisy_tasks: Sequence[NoisyTask], loader: Loader[Any], objective: Objective[Any]
    ) -> None:
        self.stages = stages
        self.stage: Stage | None = None
        self._noisy_tasks = noisy_tasks
        self._loader = loader
        self._process_group = objective.process_group
        self._parameters = objective.engine.parameters
        self._contexts = {
            noisy.task.name: NoiseContext(noisy.labels, partial(model_outputs, objective, noisy))
            for noisy in noisy_tasks
        }
        self._data: dict[str, StageData] = {}
        self._weights: list[Tensor] = []  # whole and on the CPU: the initial ones, later those before the finish
        self._kept_of_finish = 1.0

    def enter(self, step: int) -> bool:
        """Make ready for this step. True if a later stage begins with it, which takes a fresh optimiser."""
        if self.stage is not None and step in self.stage.steps:
            return False
        self.stage = stage = next(stage for stage in self.stages if step in stage.steps)
        if len(self.stages) > 1:
            logger.info("Steps %d to %d: %s.", step + 1, stage.steps.stop, stage.name.replace("_", " "))
        for noisy in self._noisy_tasks:
            context = self._contexts[noisy.task.name]
            if stage.name != "finish":
                data = noisy.method.stage_data(stage.name, context)
            elif noisy.finish:
                data = noisy.finish.stage_data(context)
            else:
                continue
            # Other processors may round a fit differently, and would then draw other rows.
            data, context.memory = self._process_group.broadcast((data, context.memory))
            self._load(noisy, data)
        if stage.name == "main" and self._weights:
            self._move_weights(1.0)
        if stage.name == "finish":
            self._kept_of_finish = self._process_group.broadcast(self._finish_weight())
        if stage.name == "warm_up" or self._kept_of_finish < 1:
            self._weights = [full_tensor(parameter.detach()).to("cpu", copy=True) for parameter in self._parameters]
        return step > 0

    def leave(self, step: int) -> None:
        """Call after each step."""
        if self.stage and self.stage.name == "finish" and step == self.stage.steps[-1] and self._weights:
            self._move_weights(1 - self._kept_of_finish)

    def elapsed(self, step: int) -> float:
        """Each stage that runs the schedule counts from 0 to 1. One on trusted rows alone comes after such a stage."""
        assert self.stage is not None
        return 1.0 if self.stage.trusted_only else (step - self.stage.steps.start) / len(self.stage.steps)

    def required_tasks(self) -> list[str]:
        """The tasks that this stage is for, whatever the sampler draws."""
        trusted_only = self.stage is not None and self.stage.trusted_only
        return [name for name, data in self._data.items() if trusted_only and data.batch_size]

    def trusted_batches(self, step: int, names: Sequence[str]) -> dict[str, TrustedBatch]:
        """For the tasks among `names` whose noise method uses the trusted rows' gradient in this step."""
        assert self.stage is not None
        found = {}
        for noisy in self._noisy_tasks if self.stage.name == "main" else ():
            method, rows = noisy.method, noisy.labels.trusted_rows
            if noisy.task.name in names and method.uses_gradient(step - self.stage.steps.start, len(self.stage.steps)):
                assert isinstance(method, Masking | Projection)
                size = min(method.batch_size, len(rows))
                stream = TaskStream(rows, (self._loader.seed, noisy.source, len(_STAGES)))
                stream.cursor = step * size
                layout = BatchLayout(size, 1, self._loader.layout.ranks, self._loader.layout.rank)
                [batch] = split_batch(DataSource(noisy.rows, [noisy.task]), stream.take(size), layout)
                found[noisy.task.name] = TrustedBatch(method, batch)
        return found

    def _load(self, noisy: NoisyTask, data: StageData) -> None:
        """Give the loader the task's rows and targets for this stage."""
        assert self.stage is not None and isinstance(self._loader, MultiTaskLoader)
        self._data[noisy.task.name] = data
        if self._loader.sources[noisy.source].stream and not data.batch_size:
            return  # a stream runs on until the finish
        labels = noisy.labels
        targets = labels.targets() if data.targets is None else data.targets
        trusted = labels.trusted
        if targets.ndim > trusted.ndim:
            trusted = soft(trusted, targets.shape[1]) if labels.soft is None else labels.soft[len(targets) :]
        rows = RelabelledRows(noisy.rows, noisy.task, labels.unit_counts, torch.cat([targets, trusted]))
        shuffle = self._loader.shuffle or len(self.stages) > 1
        stream = TaskStream(data.rows, (self._loader.seed, noisy.source), shuffle=shuffle)
        stream.cursor = len(data.rows) * self.stage.steps.start  # another order in each stage
        self._loader.replace(noisy.source, DataSource(rows, [noisy.task], data.batch_size), stream)

    def _finish_weight(self) -> float:
        return max(
            noisy.method.finish_weight(self._contexts[noisy.task.name]) if noisy.finish_is_automatic else 1.0
            for noisy in self._noisy_tasks
            if noisy.finish
        )

    @torch.no_grad()
    def _move_weights(self, share: float) -> None:
        """Move the model this share of the way to the kept weights, and forget them."""
        for parameter, kept in zip(self._parameters, self._weights, strict=True):
            parameter.lerp_(sharded_like(kept.to(parameter.device), parameter), share)
        self._weights = []

    def sources(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By task and source of votes, how reliable it is by what the run has come to believe."""
        return {
            name: source_report(noisy.labels, context.memory.get("targets"), noisy.task.output_names)
            for noisy, (name, context) in zip(self._noisy_tasks, self._contexts.items(), strict=True)
            if noisy.labels.votes
        }

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "stage": self.stage and self.stage.name,
            "weights": self._weights,
            "kept_of_finish": self._kept_of_finish,
            "memory": {name: context.memory for name, context in self._contexts.items()},
            "lessons": {
                name: (torch.from_numpy(data.rows), data.targets, data.batch_size) for name, data in self._data.items()
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call before the loader's own state is loaded."""
        self.stage = next((stage for stage in self.stages if stage.name == state["stage"]), None)
        self._weights, self._kept_of_finish = state["weights"], state["kept_of_finish"]
        for noisy in self._noisy_tasks if self.stage else ():
            self._contexts[noisy.task.name].memory = state["memory"][noisy.task.name]
            rows, targets, batch_size = state["lessons"][noisy.task.name]
            self._load(noisy, StageData(rows.numpy(), targets, batch_size))
