"""Average the steps' metrics between two log entries."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import combinations

from .combining import StepResult


class MetricsLogger:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._cosines: defaultdict[str, list[float]] = defaultdict(list)
        self._draws: Counter[str] = Counter()

    def add(self, result: StepResult) -> None:
        self._draws.update(result.plan)
        if not result.non_finite:
            for name, value in (
                {f"{task}/loss": loss for task, loss in result.losses.items()} | result.metrics
            ).items():
                self._values[name].append(value)
            if result.gram is not None:
                self._add_cosines(list(result.units), result.gram.tolist())

    def _add_cosines(self, names: list[str], gram: list[list[float]]) -> None:
        for i, j in combinations(sorted(range(len(names)), key=names.__getitem__), 2):
            if gram[i][i] > 0 and gram[j][j] > 0:
                self._cosines[f"{names[i]}/cosine/{names[j]}"].append(gram[i][j] / math.sqrt(gram[i][i] * gram[j][j]))

    def flush(self) -> dict[str, float]:
        """Means over the steps in which each metric occurred, and each task's share of the draws."""
        metrics = _take_means(self._values)
        if draws := self._draws.total():
            metrics |= {f"{name}/share": self._draws[name] / draws for name in self._names}
        self._draws.clear()
        return dict(sorted(metrics.items()))

    def flush_cosines(self) -> dict[str, float]:
        """`<task>/cosine/<task>` of the gradients that were computed by task. There are too many pairs to print."""
        return _take_means(self._cosines)


def _take_means(collected: dict[str, list[float]]) -> dict[str, float]:
    means = {name: sum(values) / len(values) for name, values in collected.items()}
    collected.clear()
    return means
