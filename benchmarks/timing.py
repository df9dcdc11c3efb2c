"""Time contenders, each in a process of its own, and training step by step."""

import sys
import tempfile
import timeit
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import transformers
from transformers import PrinterCallback, Trainer, TrainerCallback

from . import measuring
from .turns import in_turns, own_time, pass_turn
from .workload import Workload

Build = Callable[[str, Any, dict[str, Any]], Trainer]  # from a name, a workload and training arguments
_TURNS = 10  # quick steps run a few in a row, or each would find the caches cold


@dataclass(frozen=True)
class Schedule:
    warmup: int
    timed: int
    seconds: float = 12.0  # after two timed steps, a contender stops once they have taken this long

    @property
    def steps(self) -> int:
        return self.warmup + self.timed


@dataclass
class Timing:
    seconds: list[float]  # of each timed step or call. The same place means the same rows for all contenders.
    peak_bytes: float
    first_seconds: float | None = None  # of the very first step
    train_seconds: float | None = None  # of `train()`, if it ran the whole schedule
    gradient_bytes: float = 0

    @property
    def mean(self) -> float:
        return sum(self.seconds) / len(self.seconds)

    def speed_against(self, other: Timing) -> float:
        """Over the steps that both ran."""
        common = min(len(self.seconds), len(other.seconds))
        return sum(other.seconds[:common]) / sum(self.seconds[:common])


def median_timing(rounds: Sequence[Timing]) -> Timing:
    def middle(field: str) -> Any:
        values = [getattr(timing, field) for timing in rounds]
        return None if None in values else median(values)

    steps = list(map(median, zip(*(timing.seconds for timing in rounds), strict=False)))
    return Timing(steps, *map(middle, ("peak_bytes", "first_seconds", "train_seconds", "gradient_bytes")))


def take_turns(jobs: Mapping[str, Callable[[], Timing]], rounds: int) -> dict[str, Timing]:
    """Medians over the rounds."""
    runs = []
    for _ in range(rounds):
        runs.append(in_turns(jobs))
        print(", ".join(f"{name}: {timing.mean * 1000:.0f} ms" for name, timing in runs[-1].items()), file=sys.stderr)
    return {name: median_timing([run[name] for run in runs]) for name in jobs}


def time_calls(*calls: Callable[[], Any], in_a_turn: int = 1) -> Timing:
    seconds = []
    for number, call in enumerate(calls):
        if number % in_a_turn == 0:
            pass_turn()
        seconds.append(timeit.timeit(call, timer=own_time, number=1))
    return Timing(seconds, measuring.peak_bytes())


class _Clock(TrainerCallback):
    """Readings are a whole turn of the loop apart, so fetching and collating rows count."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.seconds: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.reading = own_time()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        earlier, self.reading = self.reading, own_time()
        self.seconds.append(self.reading - earlier)
        timed = self.seconds[self.schedule.warmup :]
        control.should_training_stop |= len(timed) >= 2 and sum(timed) >= self.schedule.seconds
        if len(self.seconds) % max(self.schedule.timed // _TURNS, 1) == 0:
            pass_turn()


def with_one_warmup_step(workload: Workload, schedule: Schedule) -> tuple[Workload, Schedule]:
    """The timed steps keep their rows."""
    skipped = max(schedule.warmup - 1, 0)
    tasks = [replace(task, rows=task.rows.skip(skipped * workload.batch_size)) for task in workload.tasks]
    return replace(workload, tasks=tasks, steps=workload.steps - skipped), replace(schedule, warmup=1)


def time_training(build: Build, name: str, workload: Workload, schedule: Schedule, *, slow: bool = False) -> Timing:
    """A `slow` contender warms up for one step only."""
    planned = schedule.steps
    if slow and schedule.warmup > 1:
        workload, schedule = with_one_warmup_step(workload, schedule)
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = build(name, workload, workload.arguments(folder)), _Clock(schedule)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        start = own_time()
        trainer.train()
        whole = own_time() - start
    return Timing(
        clock.seconds[schedule.warmup :],
        measuring.peak_bytes(),
        clock.seconds[0],
        whole if len(clock.seconds) == planned else None,
        sum(parameter.nbytes for parameter in trainer.model.parameters() if parameter.requires_grad),
    )


def compare(
    build: Build, names: Sequence[str], workload: Workload, schedule: Schedule, rounds: int, slow: Collection[str] = ()
) -> dict[str, Timing]:
    jobs = {name: partial(time_training, build, name, workload, schedule, slow=name in slow) for name in names}
    return take_turns(jobs, rounds)
