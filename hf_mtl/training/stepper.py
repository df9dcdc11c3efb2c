"""Everything that happens around the optimiser in one run."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..gradients.shards import local
from ..methods import cancel_growth_in_gradients, cancel_growth_in_update
from ..step import Step, StepResult
from ..step.progress import Progress
from .choices import Choices
from .course import Course
from .journal import Journal

logger = logging.getLogger("hf_mtl")

_MOST_SKIPS_IN_A_ROW = 25  # mixed precision may need 16 to find its loss scale


class Stepper:
    """Plan → gradients → coupled L2, then after the optimiser decoupled L2 → sampler feedback."""

    def __init__(self, step: Step, choices: Choices, course: Course, decayed: Sequence[nn.Parameter]) -> None:
        self.step = step
        self.choices = choices
        self.course = course
        self.journal = Journal(arm.name for arm in choices.planner.arms)
        self.skipped = self._skips_in_a_row = 0
        self._decayed = decayed
        signal = choices.planner.signal
        self._progress = Progress(step, signal, step.feed.seed) if signal else None

    def compute_gradients(self, number: int, loss_scale: float | None) -> StepResult:
        """Set `.grad` for step `number`. `loss_scale` is the gradient scaler's, if there is one."""
        plan, required = self.choices.planner.plan(number), self.course.required_tasks()
        plan |= dict.fromkeys(required, 1)
        self._as_drawn = not required
        steers = self.course.steers(number, list(plan))
        # One gradient for all tasks cannot show which is to blame.
        self.step.keep_apart |= self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW - 1
        self.result = result = self.step.run(plan, number, loss_scale or 1.0, steers, self._elapsed(number))
        self.journal.add(result)
        self._count_skips(result)
        if self.applies and self._as_drawn:
            self.choices.planner.record(number, plan, result.losses)
        if loss_scale is not None and not self.applies:
            # A scaler needs some gradient to look at, and skips the step itself on finding this one.
            first = self.step.passes.engine.parameters[0]
            first.grad = torch.full_like(first, torch.inf)
        self._moving = [parameter for parameter in self._decayed if parameter.grad is not None and self.applies]
        if self.choices.l2 == "coupled":
            gradients = [local(parameter.grad) for parameter in self._moving if parameter.grad is not None]
            cancel_growth_in_gradients(self._moving_shards(), gradients, self.step.passes.shards.total)
        return result

    def _elapsed(self, number: int) -> float:
        """Each stage that runs the schedule counts from 0. One on trusted rows alone comes after such a stage."""
        stage = self.course.stage
        assert stage is not None
        return 1.0 if stage.trusted_only else (number - stage.steps.start) / len(stage.steps)

    def before_optimizer(self, learning_rate: float) -> None:
        self._learning_rate = learning_rate if self.applies and self._as_drawn else 0.0
        if self.choices.l2 == "decoupled":
            self._before = [shard.clone() for shard in self._moving_shards()]
        if self._progress and self._learning_rate:
            self._progress.before(self.result)

    def after_optimizer(self) -> None:
        if self.choices.l2 == "decoupled":
            cancel_growth_in_update(self._before, self._moving_shards(), self.step.passes.shards.total)
            del self._before
        if self._progress and self._learning_rate:
            progress = self._progress.after(self.result, self._learning_rate)
            self.choices.planner.feedback(self.result.plan, progress, self._longest_sequences())
        self.course.leave(self.result.number)

    def _longest_sequences(self) -> dict[str, int]:
        """Over the global batch. The rewards are global too, so every rank's sampler learns the same."""
        names, team = list(self.result.plan), self.step.passes.team
        longest = torch.zeros(team.size, len(names), dtype=torch.int64)
        for number, name in enumerate(names):
            batches = (batch for batches in self.result.micro_batches for batch in batches if name in batch.tasks)
            longest[team.rank, number] = max(int(batch.rows.lengths.max()) for batch in batches)
        return dict(zip(names, team.total(longest).amax(0).tolist(), strict=True))

    def figures(self) -> dict[str, float]:
        """For the log: what has happened since the last call."""
        figures = self.journal.flush()
        if self._progress:
            figures |= {f"{name}/probability": share for name, share in self.choices.planner.probabilities().items()}
        return figures | ({"skipped_steps": self.skipped} if self.skipped else {})

    def _moving_shards(self) -> list[Tensor]:
        return [local(parameter) for parameter in self._moving]

    @property
    def applies(self) -> bool:
        return bool(self.result.losses) and not self.result.non_finite

    def _count_skips(self, result: StepResult) -> None:
        self._skips_in_a_row = self._skips_in_a_row + 1 if result.non_finite else 0
        self.skipped += bool(result.non_finite)
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"The gradient of {', '.join(map(repr, result.non_finite))} was not finite in {self._skips_in_a_row} "
                "steps in a row. Check the labels for extreme values, lower the learning rate, or prefer bf16 to fp16."
            )

    def _stateful(self) -> dict[str, Any]:
        choices = self.choices
        return {
            "feed": self.step.feed,
            "sampler": choices.planner,
            "scaling": choices.scaling,
            "method": choices.method,
        }

    def state_dict(self) -> dict[str, Any]:
        # As JSON, since checkpoints are loaded without unpickling objects such as numpy's numbers.
        return {name: json.dumps(part.state_dict()) for name, part in self._stateful().items()} | {
            "course": self.course.state_dict(),
            "skipped": [self.skipped, self._skips_in_a_row],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.course.load_state_dict(state["course"])
        for name, part in self._stateful().items():
            part.load_state_dict(json.loads(state[name]))
        self.skipped, self._skips_in_a_row = state["skipped"]
