"""Watch the tasks' gradients during one joint run, without changing it."""

from typing import Any

import numpy as np
from transformers import TrainerCallback

from ..methods.weighted_sum import Sum
from ..step.combining import GradientCombiner, StepResult
from ..trainer import MultiTaskTrainer


class _SumWithGram(Sum):
    needs_gram = True  # keeps each task's gradient


class Probe(TrainerCallback):
    _sums: np.ndarray  # made by `start`, and added to by `observe`
    _counts: np.ndarray

    def attach(self, trainer: MultiTaskTrainer) -> None:
        self.trainer = trainer
        self.names = [task.name for task in trainer.tasks]
        trainer.args.gradient_method = _SumWithGram()
        trainer.add_callback(self)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start(self.trainer.state.max_steps)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.trainer.run.step
        result = step.result
        if result.gram is not None and not result.non_finite and min(result.losses.values()) > 0:
            self.observe(step.combiner, result, result.gram.numpy(), [self.names.index(name) for name in result.units])

    def start(self, steps: int) -> None:
        raise NotImplementedError

    def observe(self, combiner: GradientCombiner, result: StepResult, gram: np.ndarray, present: list[int]) -> None:
        """`present` holds the indices in `names` of the step's tasks, which are those of `gram`."""
        raise NotImplementedError

    def means(self) -> np.ndarray:
        """What was measured, with a column for each task."""
        return self._sums / np.maximum(self._counts, 1)
