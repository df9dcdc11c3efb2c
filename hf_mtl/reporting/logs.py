"""Read what a run has logged."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Curve = dict[int, float]  # by step


class RunLog:
    """`curves[figure][task]` holds the training figures, which are logged as `<task>/<figure>`."""

    def __init__(self, history: Iterable[Mapping[str, Any]], tasks: Iterable[str]) -> None:
        self.plain: defaultdict[str, Curve] = defaultdict(dict)
        self.curves: defaultdict[str, dict[str, Curve]] = defaultdict(dict)
        names = dict.fromkeys(tasks)
        for entry in history:
            for key, value in entry.items():
                if not isinstance(value, int | float):
                    continue
                if "/" in key and not key.startswith(("eval_", "test_")):  # a user's metric may have a slash too
                    task, _, figure = key.partition("/")
                    self.curves[figure].setdefault(task, {})[entry["step"]] = value
                    names[task] = None
                else:
                    self.plain[key][entry["step"]] = value
        self.tasks = list(names)

    def cosines(self) -> np.ndarray:
        """Each pair's mean over the log's entries, or NaN if there is none."""
        means = np.full((len(self.tasks), len(self.tasks)), np.nan)
        for column, other in enumerate(self.tasks):
            for task, curve in self.curves[f"cosine/{other}"].items():
                row = self.tasks.index(task)
                means[row, column] = means[column, row] = np.mean(list(curve.values()))
        return means


def by_task(values: Mapping[str, Any], tasks: Sequence[str], prefix: str = "") -> dict[str, dict[str, Any]]:
    """From `<prefix><task>_<metric>`. The keys of a task `topic_fine` also begin like those of `topic`."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if task := max((task for task in tasks if key.startswith(f"{prefix}{task}_")), key=len, default=None):
            found.setdefault(task, {})[key.removeprefix(f"{prefix}{task}_")] = value
    return found
