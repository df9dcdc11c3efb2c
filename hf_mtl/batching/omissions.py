"""Count and report the rows that were cut, or otherwise not used whole."""

import logging
from collections import Counter

from ..tasks import Task
from ..tasks.kinds.sequence import Omission

logger = logging.getLogger("hf_mtl")


class Omissions:
    """Filled in while rows are tokenised and answered, over any number of batches."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, Omission]] = Counter()
        self._tasks: dict[str, Task] = {}

    def add(self, task: Task, omission: Omission, rows: int = 1) -> None:
        if rows:
            self.counts[task.name, omission] += rows
            self._tasks[task.name] = task

    def report(self, rows: int, what: str = "rows") -> None:
        for (name, omission), count in self.counts.items():
            advice = omission.value.format(max_length=self._tasks[name].max_length)
            logger.warning("Task %r: %s of %s %s %s.", name, f"{count:,}", f"{rows:,}", what, advice)
