"""What the samplers add to a step, on the same batches as `proportional`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback

from . import contenders, tables
from .settings import Settings
from .timing import compare
from .workload import Workload, real_tasks

Plan = dict[str, int]
_FREE = ("exp3", "counterfactual", "temperature", "uniform", "fixed")  # to choose any task


class _Replay(TrainerCallback):
    """The sampler still draws and learns, but the steps go through `plans` again and again."""

    def __init__(self, trainer: Any, plans: Sequence[Plan]) -> None:
        self.trainer, self.plans = trainer, plans

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        planner = self.trainer.run.methods.planner
        draw = planner.plan

        def replay(step: int) -> Plan:
            draw(step)
            return dict(self.plans[step % len(self.plans)])

        planner.plan = replay


def build(plans: Sequence[Plan], sampler: str, workload: Workload, arguments: dict[str, Any]) -> Trainer:
    trainer = contenders.build(f"sum/{sampler}", workload, arguments)
    trainer.add_callback(_Replay(trainer, plans))
    return trainer


def section(settings: Settings) -> Iterator[str]:
    schedule = settings.schedule(4, 24)
    tasks = real_tasks("mixed", 4, schedule.steps * settings.batch_size)
    workload = Workload(settings.encoder, tasks, schedule.steps, settings.batch_size, settings.max_length)
    primary, *auxiliaries = names = [task.name for task in tasks]
    for others, title, plans in (
        (_FREE, "One of four tasks a step", [{name: 1} for name in names]),
        (["flad"], "The primary and one of three auxiliaries a step", [{primary: 1, name: 1} for name in auxiliaries]),
    ):
        timings = compare(partial(build, plans), [*others, "proportional"], workload, schedule, settings.rounds)
        targets = {sampler: {"proportional": 0.9} for sampler in others} | {"proportional": {}}
        table = tables.training_table(timings, targets, len(plans[0]))
        yield f"{tables.heading(f'{title}, with `sum`', workload, schedule)}\n\n{table}"
