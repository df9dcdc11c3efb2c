"""The learning rate of a run with several stages."""

import copy
from typing import Any

from ..step.stages import Stage


class StageLearningRates:
    """The user's scheduler runs the main stage. In any other, the rate falls linearly to zero."""

    def __init__(self, warmup_share: float) -> None:
        self._warmup_share = warmup_share
        self.last = 0.0  # of the latest step

    def start(self, optimizer: Any, scheduler: Any) -> None:
        """Call while both are new."""
        self._optimizer, self._scheduler = optimizer, scheduler
        self._first_rates = [(group["lr"], group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self._first_state = copy.deepcopy(scheduler.state_dict())

    def end(self) -> None:
        self._optimizer = self._scheduler = None

    def follow(self, stage: Stage, step: int, *, begins: bool) -> None:
        """Set the optimiser up for this step. A stage that `begins` with it gets fresh moments."""
        groups = self._optimizer.param_groups
        if begins:
            self._optimizer.state.clear()
        if begins or stage.name != "main":
            self._scheduler.load_state_dict(copy.deepcopy(self._first_state))
            done, length = step - stage.steps.start, len(stage.steps)
            warmup = 0 if stage.trusted_only else self._warmup_share * length
            share = done / warmup if done < warmup else (length - done) / (length - warmup)
            for group, (first, peak) in zip(groups, self._first_rates, strict=True):
                group["lr"] = first if stage.name == "main" else peak * stage.learning_rate_factor * share
        self.last = float(groups[0]["lr"])
