"""Match labels, however they are spelt, to a task's classes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .base import BLANK, BadCell, Task
from .cells import is_blank, label_key, label_name, number

UNLABELLED = ("-1", str(BLANK))  # these mean "no label", unless the task has a class of that name


class LabelIndex(dict[Any, int]):
    """Maps a label to its class, and a blank to `BLANK`. Unknown labels get further numbers, after the classes."""

    def __init__(self, task: Task) -> None:
        self.names = list(task.labels or ())
        self.classes = len(self.names)
        self._exact, self._by_key = _spellings(tuple(self.names), task.label_format in ("indices", "probabilities"))
        self._unknown: dict[str, int] = {}

    def __missing__(self, label: Any) -> int:
        if is_blank(label):
            return BLANK
        key = label_key(label)
        index = self._exact.get(label, self._by_key.get(key))
        if index is None:
            index = self._unknown.setdefault(key, len(self.names))
            if index == len(self.names):
                self.names.append(label_name(label))
        self[label] = index
        return index

    def is_unknown(self, label: Any) -> bool:
        return self[label] >= self.classes

    def target(self, label: Any) -> int:
        """The label's class, or `BLANK` if there is none to learn."""
        return BLANK if self.is_unknown(label) else self[label]


@lru_cache(maxsize=64)
def _spellings(names: tuple[str, ...], indices: bool) -> tuple[dict[str, int], dict[str, int]]:
    by_key = dict.fromkeys(UNLABELLED, BLANK)
    if indices and all(number(name) is None for name in names):
        by_key |= {str(index): index for index in range(len(names))}
    by_key |= {label_key(name): index for index, name in enumerate(names)}
    return {name: index for index, name in enumerate(names)}, by_key


def require_flat(labels: Sequence[Any], row: int) -> None:
    if not {list, dict}.isdisjoint(map(type, labels)):
        raise BadCell(row, "the label is a nested value; give a flat list of names or numbers")


def label_config(names: Sequence[str]) -> dict[str, Any]:
    """The stock config's attributes that name a head's outputs."""
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
