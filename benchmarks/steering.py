"""The cost of a step that trusted rows steer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import Trainer

from . import one_head, tables
from .one_head_peers import OneHeadWorkload
from .settings import Settings
from .timing import compare
from .workload import TaskRows

_METHODS: dict[str, dict[str, Any]] = {
    "masking": {"name": "masking", "start": 0},
    "noise projection": {"name": "projection"},
}
_PLAIN = {"stock": None, "sum": None}
_TARGETS: tables.Targets = {
    "masking": {"double backward": 2, **_PLAIN},
    "noise projection": {"loop": 1, **_PLAIN},
    "sum": {"stock": 1},
}


def noisy_and_trusted(task: TaskRows, batch_size: int) -> list[TaskRows]:
    """The first batch becomes the trusted rows of every step, so that all contenders draw the same ones."""
    noisy = task.rows.skip(batch_size)
    trusted = task.rows.select([row % batch_size for row in range(len(noisy))])
    return [replace(task, rows=noisy), replace(task, name="trusted", rows=trusted)]


def build(name: str, workload: OneHeadWorkload, arguments: dict[str, Any]) -> Trainer:
    if name not in _METHODS:
        return one_head.build(name, workload, arguments)
    noisy, trusted = workload.tasks
    choices = {"noise_method": _METHODS[name] | {"batch_size": workload.batch_size}, "trusted_finish": "none"}
    alone = replace(workload, tasks=[noisy])
    return one_head.multi_task_trainer(alone, arguments | choices, trusted.rows.take(workload.batch_size))


def section(settings: Settings) -> Iterator[str]:
    yield "Each step has a batch of noisy rows and one of trusted rows. `sum` and `stock` simply train on both."
    schedule, size = settings.schedule(2, 4, seconds=5), settings.batch_size
    rows = (schedule.steps + 1) * size
    masking = ["masking", "sum", "double backward", "stock"]
    for title, kind, task, names in (
        ("Rows", "classification", one_head.task_rows("agnews_crowd", rows), ["noise projection", *masking, "loop"]),
        ("Tokens", "token_classification", one_head.task_rows("ewt", rows, "tokens", "upos"), masking),
    ):
        tasks = noisy_and_trusted(task, size)
        workload = OneHeadWorkload(settings.encoder, tasks, schedule.steps, size, settings.max_length, kind)
        timings = compare(build, names, workload, schedule, settings.rounds, slow=["double backward"])
        yield f"{tables.heading(title, workload, schedule)}\n\n{tables.training_table(timings, _TARGETS, 2)}"
