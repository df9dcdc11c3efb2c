"""The flow of one optimiser step."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..batching.loader import Loader, MultiTaskLoader
from ..errors import UserError
from ..gradients.shards import local
from ..methods import cancel_growth_in_gradients, cancel_growth_in_update
from .combining import GradientCombiner, StepResult
from .metrics_logger import MetricsLogger
from .objective import Objective
from .resolving import Methods
from .rewards import Rewards, needs_task_gradients
from .stages import StageScheduler

_MOST_SKIPS_IN_A_ROW = 25  # mixed precision may need 16 to find its loss scale


class TrainStep:
    """Sampler → loader → objective → per-task gradients → noise method → gradient method → coupled L2 → `.grad`.

    After the optimiser: decoupled L2 → sampler feedback. For each step, call `stages.enter`, `compute_gradients`,
    `before_optimizer` and `after_optimizer`. `decayed` are the parameters that tuning-free L2 acts on.
    """

    def __init__(
        self,
        loader: Loader[Any],
        objective: Objective[Any],
        methods: Methods,
        stages: StageScheduler,
        decayed: Sequence[nn.Parameter] = (),
    ) -> None:
        self.loader = loader
        self.methods = methods
        self.stages = stages
        signal = methods.planner.signal
        self.combiner = GradientCombiner(
            objective, loader.tasks, methods.method, methods.scaling, per_task=needs_task_gradients(signal)
        )
        self.metrics_logger = MetricsLogger(arm.name for arm in methods.planner.arms)
        self.skipped = self._skips_in_a_row = 0
        self._decayed = decayed
        self._rewards: Rewards | None = None
        if signal:
            assert isinstance(loader, MultiTaskLoader)  # only it has tasks to choose among
            self._rewards = Rewards(signal, self.combiner, loader)

    @property
    def objective(self) -> Objective[Any]:
        return self.combiner.objective

    def compute_gradients(self, number: int, loss_scale: float | None = None) -> StepResult:
        """Set `.grad` for step `number`. `loss_scale` is the gradient scaler's, if there is one."""
        plan, required = self.methods.planner.plan(number), self.stages.required_tasks()
        plan |= dict.fromkeys(required, 1)
        self._as_sampled = not required
        trusted = self.stages.trusted_batches(number, list(plan))
        # One gradient for all tasks cannot show which is to blame.
        self.combiner.per_task |= self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW - 1
        self.objective.model.train()
        self.result = result = StepResult(number, plan, self.loader.draw(plan), loss_scale or 1.0)
        self.combiner.run(result, trusted, self.stages.elapsed(number))
        self.metrics_logger.add(result)
        self._count_skips(result)
        if result.applies and self._as_sampled:
            self.methods.planner.record(number, plan, result.losses)
        if loss_scale is not None and not result.applies:
            # A scaler needs some gradient to look at, and skips the step itself on finding this one.
            first = self.objective.engine.parameters[0]
            first.grad = torch.full_like(first, torch.inf)
        self._moving = [parameter for parameter in self._decayed if parameter.grad is not None and result.applies]
        if self.methods.l2 == "coupled":
            gradients = [local(parameter.grad) for parameter in self._moving if parameter.grad is not None]
            cancel_growth_in_gradients(self._moving_shards(), gradients, self.objective.shard_group.sum)
        return result

    def before_optimizer(self, learning_rate: float) -> None:
        self._learning_rate = learning_rate if self.result.applies and self._as_sampled else 0.0
        if self.methods.l2 == "decoupled":
            self._before = [shard.clone() for shard in self._moving_shards()]
        if self._rewards and self._learning_rate:
            self._rewards.before(self.result)

    def after_optimizer(self) -> None:
        if self.methods.l2 == "decoupled":
            cancel_growth_in_update(self._before, self._moving_shards(), self.objective.shard_group.sum)
            del self._before
        if self._rewards and self._learning_rate:
            rewards = self._rewards.after(self.result, self._learning_rate)
            self.methods.planner.feedback(self.result.plan, rewards, self._rewards.longest_sequences(self.result))
        self.stages.leave(self.result.number)

    def flush_metrics(self) -> dict[str, float]:
        """For the log: what has happened since the last call."""
        metrics = self.metrics_logger.flush()
        if self._rewards:
            metrics |= {f"{name}/probability": share for name, share in self.methods.planner.probabilities().items()}
        return metrics | ({"skipped_steps": self.skipped} if self.skipped else {})

    def _moving_shards(self) -> list[Tensor]:
        return [local(parameter) for parameter in self._moving]

    def _count_skips(self, result: StepResult) -> None:
        self._skips_in_a_row = self._skips_in_a_row + 1 if result.non_finite else 0
        self.skipped += bool(result.non_finite)
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"The gradient of {', '.join(map(repr, result.non_finite))} was not finite in {self._skips_in_a_row} "
                "steps in a row. Check the labels for extreme values, lower the learning rate, or prefer bf16 to fp16."
            )

    # The keys below are part of the checkpoint format.

    def _stateful(self) -> dict[str, Any]:
        methods = self.methods
        return {"feed": self.loader, "sampler": methods.planner, "scaling": methods.scaling, "method": methods.method}

    def state_dict(self) -> dict[str, Any]:
        # As JSON, since checkpoints are loaded without unpickling objects such as numpy's numbers.
        return {name: json.dumps(part.state_dict()) for name, part in self._stateful().items()} | {
            "course": self.stages.state_dict(),
            "skipped": [self.skipped, self._skips_in_a_row],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stages.load_state_dict(state["course"])
        for name, part in self._stateful().items():
            part.load_state_dict(json.loads(state[name]))
        self.skipped, self._skips_in_a_row = state["skipped"]
