"""Watch the tasks' gradients during one joint run, without changing it."""

from typing import Any

import numpy as np
from transformers import TrainerCallback

from ..methods.weighted_sum import Sum
from ..step import Step, StepResult
from ..trainer import MultiTaskTrainer


class _SumApart(Sum):
    needs_gram = True  # keeps each task's gradient


class Probe(TrainerCallback):
    _sums: np.ndarray  # made by `start`, and added to by `observe`
    _counts: np.ndarray

    def attach(self, trainer: MultiTaskTrainer) -> None:
        self.trainer = trainer
        self.names = [task.name for task in trainer.tasks]
        trainer.args.gradient_method = _SumApart()
        trainer.add_callback(self)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start(self.trainer.state.max_steps)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        stepper = self.trainer._stepper
        assert stepper is not None
        result = stepper.result
        if result.gram is not None and not result.non_finite and min(result.losses.values()) > 0:
            self.observe(stepper.step, result, result.gram.numpy(), [self.names.index(name) for name in result.units])

    def start(self, steps: int) -> None:
        raise NotImplementedError

    def observe(self, step: Step, result: StepResult, gram: np.ndarray, present: list[int]) -> None:
        """`present` holds the places in `names` of the step's tasks, which are those of `gram`."""
        raise NotImplementedError

    def means(self) -> np.ndarray:
        """What was measured, with a column for each task."""
        return self._sums / np.maximum(self._counts, 1)
