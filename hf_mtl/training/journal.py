"""Average the steps' figures between two log entries."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ..step import StepResult


class Journal:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._draws: Counter[str] = Counter()

    def add(self, result: StepResult) -> None:
        self._draws.update(result.plan)
        if not result.non_finite:
            for name, value in (
                {f"{task}/loss": loss for task, loss in result.losses.items()} | result.figures
            ).items():
                self._values[name].append(value)

    def flush(self) -> dict[str, float]:
        """Means over the steps in which each figure occurred, and each task's share of the draws."""
        figures = {name: sum(values) / len(values) for name, values in self._values.items()}
        if draws := self._draws.total():
            figures |= {f"{name}/share": self._draws[name] / draws for name in self._names}
        self._values.clear()
        self._draws.clear()
        return dict(sorted(figures.items()))
