"""What a task's scores are held against: a constant answer, and a linear head on the frozen backbone."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

from datasets import Dataset

from ..batching.sources import DataSource
from ..reporting.card import Record
from ..reporting.logs import by_task
from ..reporting.standings import standings
from ..tasks import Task, label_cells, main_score
from ..tasks.constant import constant_answer, constant_scores
from .record import finite_scores

logger = logging.getLogger("hf_mtl.baselines")

type Datasets = Mapping[str, Dataset]  # by task
type Scorer = Callable[
    [str, Datasets], Mapping[str, float]
]  # from a split's name and data, to metrics without a prefix


class Baselines:
    """Keeps a record's baselines on the same rows as its scores."""

    def __init__(self, tasks: Sequence[Task], sources: Sequence[DataSource]) -> None:
        self._tasks = {task.name: task for task in tasks}
        self._answers = {
            task.name: constant_answer(task, (rows.targets[task.name] for rows in source.scan()))
            for source in sources
            for task in source.tasks
        }
        self._measured_on: dict[tuple[str, str], str] = {}  # fingerprints, by task and split

    def start(self, record: Record, splits: Mapping[str, Datasets], resumed: Record | None) -> None:
        """Before training. A task that is not trained keeps the constant answer of the run that trained it."""
        record.baselines, self._measured_on = {}, {}
        record.constants |= {name: answer for name, answer in self._answers.items() if answer is not None}
        for split, datasets in splits.items():
            self.follow(record, split, datasets)
            for name in datasets if resumed else ():
                earlier = resumed.baselines.get(name, {}).get(split, {})  # type: ignore[union-attr]
                self._add(record, name, split, "frozen", earlier.get("frozen", {}))

    def follow(self, record: Record, split: str, datasets: Datasets) -> None:
        """The split's scores come from these rows. If they are new, the frozen backbone's scores no longer apply."""
        for name, dataset in datasets.items():
            if self._measured_on.get((name, split)) == dataset._fingerprint:
                continue
            self._measured_on[name, split], task = dataset._fingerprint, self._tasks[name]
            record.baselines.get(name, {}).pop(split, None)
            if name in record.constants:
                scores = constant_scores(task, record.constants[name], label_cells(task, dataset))
                self._add(record, name, split, "constant", scores)

    def add_frozen(self, record: Record, splits: Mapping[str, Datasets], probed: Sequence[str], score: Scorer) -> None:
        """The scores of the heads that are linear probes, before the backbone has moved."""
        for split, given in splits.items():
            if data := {name: given[name] for name in probed if name in given}:
                for name, scores in _by_task(score(split, data), data).items():
                    self._add(record, name, split, "frozen", scores)

    def _add(self, record: Record, name: str, split: str, baseline: str, scores: dict[str, float]) -> None:
        if scores:
            record.baselines.setdefault(name, {}).setdefault(split, {})[baseline] = scores
            if baseline == "constant" or name not in record.constants:
                metric, task = next(iter(scores)), self._tasks[name]
                record.headlines[name] = metric, main_score(task, {metric: 2.0}) < main_score(task, {metric: 1.0})

    def check(self, record: Record, validation: Datasets, score: Scorer | None) -> None:
        """After training. `score` is called for the tasks whose last weights have not been validated."""
        names = [name for name in validation if record.baselines.get(name, {}).get("validation")]
        scores = {name: record.scores.get(name, {}) for name in names}
        if score and (data := {name: validation[name] for name in names if "validation" not in scores[name]}):
            scores |= {name: {"validation": found} for name, found in _by_task(score("validation", data), data).items()}
        warn_of_shortfalls(Record(scores=scores, baselines=record.baselines, headlines=record.headlines), names)


def warn_of_shortfalls(record: Record, tasks: Iterable[str]) -> None:
    for standing in standings(record, tasks, ["validation"]):
        if standing.shortfall:
            logger.warning("%s", standing.shortfall)


def _by_task(metrics: Mapping[str, float], data: Datasets) -> dict[str, dict[str, float]]:
    return by_task(finite_scores(metrics, ""), list(data))
