"""The stages of a run with trusted rows: what changes, in data and in weights, as each begins."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ..data.feed import Feed, Layout, Source, deal
from ..data.relabelling import Relabelled
from ..data.streams import RowStream
from ..gradients.shards import sharded_like, whole
from ..gradients.team import Team
from ..noise import Finish, Lesson, Masking, Projection, Situation, StageName, View
from ..noise.posterior import soft
from ..step.steering import Steer
from .noisy_tasks import NoisyTask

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


def plan_stages(noisy: Sequence[NoisyTask], steps: int) -> list[Stage]:
    """Every stage that some task needs, as long as the longest asks, for a schedule of `steps`."""
    asked: list[Mapping[StageName, int]] = [own.method.stages(steps, own.labels) for own in noisy] or [{"main": steps}]
    asked += [{"finish": own.finish_steps(steps)} for own in noisy]
    finish = next((own.finish for own in noisy if own.finish), Finish())
    stages, start = [], 0
    for name in _STAGES:
        if length := max(lengths.get(name, 0) for lengths in asked):
            factor = finish.learning_rate_factor if name in _TRUSTED_ONLY else 1.0
            stages.append(Stage(name, range(start, start + length), factor))
            start += length
    return stages


class Course:
    """A run without trusted rows has the main stage alone, and nothing here changes it."""

    def __init__(
        self,
        stages: Sequence[Stage],
        noisy: Sequence[NoisyTask],
        feed: Feed,
        parameters: Sequence[nn.Parameter],
        look: Callable[..., View],
        team: Team,
    ) -> None:
        self.stages = stages
        self.stage: Stage | None = None
        self._noisy = noisy
        self._feed = feed
        self._team = team
        self._parameters = parameters
        self._situations = {own.task.name: Situation(own.labels, partial(look, own)) for own in noisy}
        self._lessons: dict[str, Lesson] = {}
        self._weights: list[Tensor] = []  # whole and on the CPU: the initial ones, later those before the finish
        self._kept_of_finish = 1.0

    def enter(self, step: int) -> bool:
        """Make ready for this step. True if a later stage begins with it, which takes a fresh optimiser."""
        if self.stage is not None and step in self.stage.steps:
            return False
        self.stage = stage = next(stage for stage in self.stages if step in stage.steps)
        if len(self.stages) > 1:
            logger.info("Steps %d to %d: %s.", step + 1, stage.steps.stop, stage.name.replace("_", " "))
        for own in self._noisy:
            situation = self._situations[own.task.name]
            if stage.name != "finish":
                lesson = own.method.lesson(stage.name, situation)
            elif own.finish:
                lesson = own.finish.lesson(situation)
            else:
                continue
            lesson, situation.memory = self._agreed((lesson, situation.memory))
            self._teach(own, lesson)
        if stage.name == "main" and self._weights:
            self._move_weights(1.0)
        if stage.name == "finish":
            self._kept_of_finish = self._agreed(self._finish_weight())
        if stage.name == "warm_up" or self._kept_of_finish < 1:
            self._weights = [whole(parameter.detach()).to("cpu", copy=True) for parameter in self._parameters]
        return step > 0

    def leave(self, step: int) -> None:
        """Call after each step."""
        if self.stage and self.stage.name == "finish" and step == self.stage.steps[-1] and self._weights:
            self._move_weights(1 - self._kept_of_finish)

    def required_tasks(self) -> list[str]:
        """The tasks that this stage is for, whatever the sampler draws."""
        trusted_only = self.stage is not None and self.stage.trusted_only
        return [name for name, lesson in self._lessons.items() if trusted_only and lesson.batch_size]

    def steers(self, step: int, names: Sequence[str]) -> dict[str, Steer]:
        """The tasks among `names` whose trusted rows steer this step, each with this rank's part of a trusted batch."""
        assert self.stage is not None
        steers = {}
        for own in self._noisy if self.stage.name == "main" else ():
            method, rows = own.method, own.labels.trusted_rows
            if own.task.name in names and method.steers(step - self.stage.steps.start, len(self.stage.steps)):
                assert isinstance(method, Masking | Projection)
                size = min(method.batch_size, len(rows))
                stream = RowStream(rows, (self._feed.seed, own.source, len(_STAGES)))
                stream.cursor = step * size
                layout = Layout(size, 1, self._feed.layout.ranks, self._feed.layout.rank)
                [batch] = deal(Source(own.rows, [own.task]), stream.take(size), layout)
                steers[own.task.name] = Steer(method, batch)
        return steers

    def _agreed(self, conclusion: Any) -> Any:
        """The first rank's. Other processors may round a fit differently, and would then draw other rows."""
        return self._team.gather(conclusion if self._team.rank == 0 else None)[0]

    def _teach(self, own: NoisyTask, lesson: Lesson) -> None:
        assert self.stage is not None
        labels = own.labels
        targets = labels.checked() if lesson.targets is None else lesson.targets
        trusted = soft(labels.trusted, targets.shape[1]) if targets.ndim > labels.trusted.ndim else labels.trusted
        rows = Relabelled(own.rows, own.task, labels.unit_counts, torch.cat([targets, trusted]))
        stream = RowStream(
            lesson.rows, (self._feed.seed, own.source), shuffle=self._feed.shuffle or len(self.stages) > 1
        )
        stream.cursor = len(lesson.rows) * self.stage.steps.start  # another order in each stage
        self._feed.replace(own.source, Source(rows, [own.task], lesson.batch_size), stream)
        self._lessons[own.task.name] = lesson

    def _finish_weight(self) -> float:
        return max(
            own.method.finish_weight(self._situations[own.task.name]) if own.finish_is_automatic else 1.0
            for own in self._noisy
            if own.finish
        )

    @torch.no_grad()
    def _move_weights(self, share: float) -> None:
        """Move the model this share of the way to the kept weights, and forget them."""
        for parameter, kept in zip(self._parameters, self._weights, strict=True):
            parameter.lerp_(sharded_like(kept.to(parameter.device), parameter), share)
        self._weights = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "stage": self.stage and self.stage.name,
            "weights": self._weights,
            "kept_of_finish": self._kept_of_finish,
            "memory": {name: situation.memory for name, situation in self._situations.items()},
            "lessons": {
                n: (torch.from_numpy(own.rows), own.targets, own.batch_size) for n, own in self._lessons.items()
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call before the feed's own state is loaded."""
        self.stage = next((stage for stage in self.stages if stage.name == state["stage"]), None)
        self._weights, self._kept_of_finish = state["weights"], state["kept_of_finish"]
        for own in self._noisy if self.stage else ():
            self._situations[own.task.name].memory = state["memory"][own.task.name]
            rows, targets, batch_size = state["lessons"][own.task.name]
            self._teach(own, Lesson(rows.numpy(), targets, batch_size))
