"""Check each task's splits, one by one and against each other."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from datasets import Dataset

from ..limits import CELL_TOO_LONG
from ..places import rows_in, source_name
from ..tasks import Task, input_columns
from ..tasks.cells import number
from ..tasks.columns import require_column
from ..tasks.scan import LabelColumn
from .problems import Problem, collecting
from .scan import MAX_BAD_CELLS, Inputs, Labels

Datasets = Mapping[str, Dataset]

_LEARNED_FROM = ("train", "trusted")
_KEPT_APART = (
    ("validation", "train"),
    ("test", "train"),
    ("test", "validation"),
    ("trusted", "validation"),
    ("trusted", "test"),
)
_SUMMARY_ROW = re.compile(r"(grand )?total|sum|average|mean")
_LISTED = 10  # messages of one sort about one split
_SKEW = 10  # the commonest class's rows over the rarest's


def check_data(
    tasks: Sequence[Task],
    train: Datasets,
    validation: Datasets | None = None,
    test: Datasets | None = None,
    trusted: Datasets | None = None,
) -> list[Problem]:
    """Every problem of these resolved tasks' datasets, which are keyed by task name. `enforce` acts on the result."""
    given = {"train": train, "validation": validation or {}, "test": test or {}, "trusted": trusted or {}}
    scan_inputs = cache(Inputs)  # tasks often share their input
    problems: list[Problem] = []
    for task in tasks:
        splits = {}
        for name, dataset in ((name, datasets[task.name]) for name, datasets in given.items() if task.name in datasets):
            where, before = source_name(dataset, f"the {name} data"), len(problems)
            with collecting(problems, where, name):
                columns = tuple(input_columns(task, dataset.column_names))
            with collecting(problems, where, name):
                require_column(task, "label", dataset.column_names)
            if len(problems) == before:
                splits[name] = _Split(task, name, where, dataset, scan_inputs(dataset, columns), Labels(task, dataset))
                problems += splits[name].problems()
                # The training file was judged whole, with its held-out rows, when the task was resolved.
                judged = task.name in train and source_name(train[task.name], "the train data") == where
                if not judged and not any(problem.is_error for problem in problems[before:]):
                    problems += splits[name].ambiguities()
        for first, second in _KEPT_APART:
            if first in splits and second in splits:
                problems += splits[first].overlap(splits[second])
    return list(dict.fromkeys(problems))


@dataclass
class _Split:
    task: Task
    name: str
    where: str
    dataset: Dataset
    inputs: Inputs
    labels: Labels

    @property
    def empty(self) -> np.ndarray:
        """An instruction's further input is optional."""
        return self.inputs.first_empty if self.task.spec.language_model else self.inputs.empty

    def _problem(self, text: str, rows: Sequence[int] | np.ndarray = (), *, is_error: bool = False) -> Problem:
        place = f"{self.where}, {rows_in(self.dataset, rows)}" if len(rows) else self.where
        return Problem(f"{place}: {text}", is_error, self.name, tuple(np.asarray(rows).tolist()))

    def _of_task(self, text: str, rows: Sequence[int] | np.ndarray = (), *, is_error: bool = False) -> Problem:
        return self._problem(f"Task {self.task.name!r}: {text}", rows, is_error=is_error)

    def problems(self) -> Iterator[Problem]:
        if self.inputs.oversized:
            yield self._problem(CELL_TOO_LONG, self.inputs.oversized, is_error=True)
            return
        if not self.labels.labelled.any():
            yield self._of_task(f"no row has a label. Fill in {self.task.label!r}, or leave it out.", is_error=True)
            return
        targets, faults = self.labels.encode(self.inputs)
        yield from self._faults(faults)
        if len(empty := np.flatnonzero(self.empty & self.labels.labelled)):
            advice = "there is a label but no text. Fill in the text, or delete the row."
            yield self._problem(advice, empty, is_error=len(empty) == self.labels.labelled.sum())
        if self.labels.labelled[-1] and _SUMMARY_ROW.fullmatch(self.inputs.last_text.rstrip(":")):
            yield self._problem("the last row looks like a total. If it is one, delete it.", [len(self.dataset) - 1])
        yield from self._unknown_labels()
        if self.name in _LEARNED_FROM and not faults:
            yield from self._conflicts(targets)
        if self.name == "train" and self.task.spec.categorical and self.task.spec.reads == "rows":
            yield from self._strays()
            yield from self._skew()

    def _faults(self, faults: dict[int, str]) -> Iterator[Problem]:
        rows = sorted(faults)
        yield from (self._of_task(f"{faults[row]}.", [row], is_error=True) for row in rows[:_LISTED])
        if rest := rows[_LISTED:]:
            later = " Later rows were not checked." if len(rows) == MAX_BAD_CELLS else ""
            yield self._of_task(f"these labels cannot be read either.{later}", rest, is_error=True)

    def ambiguities(self) -> list[Problem]:
        found: list[Problem] = []
        column = LabelColumn(self.dataset, require_column(self.task, "label", self.dataset.column_names))
        with collecting(found, self.where, self.name):
            self.task.spec.check_column(self.task, column)
        return found

    def _unknown_labels(self) -> Iterator[Problem]:
        index = self.labels.index
        unknown = [label for label in self.labels.rows if label >= index.classes]
        strict = self.name == "trusted"
        fate = (
            "cannot be trusted"
            if strict
            else "is not learned from"
            if self.name in _LEARNED_FROM
            else "counts as a miss"
        )
        for label in unknown[:_LISTED]:
            yield self._of_task(
                f"{index.names[label]!r:.80} is no training label, and {fate}. Correct it, or add training rows.",
                np.unique(self.labels.rows[label]),
                is_error=strict,
            )
        if rest := unknown[_LISTED:]:
            rows = np.unique(np.concatenate([self.labels.rows[label] for label in rest]))
            yield self._of_task(f"{len(rest):,} more labels are no training labels.", rows)

    def _conflicts(self, targets: np.ndarray) -> Iterator[Problem]:
        rows = np.flatnonzero(self.labels.labelled & ~self.inputs.empty)
        rows = rows[np.argsort(self.inputs.keys[rows], kind="stable")]
        keys = self.inputs.keys[rows]
        disputed = keys[1:][(keys[1:] == keys[:-1]) & (targets[rows][1:] != targets[rows][:-1])]
        involved = np.isin(keys, disputed)
        if len(rows := rows[involved]):
            _, firsts, groups = np.unique(keys[involved], return_index=True, return_inverse=True)
            yield self._of_task(
                f"{len(firsts):,} duplicate {'text has' if len(firsts) == 1 else 'texts have'} conflicting labels. "
                f"Correct the wrong ones{'' if self.name == 'trusted' else ', unless the disagreement is real'}.",
                rows[np.argsort(rows[firsts][groups], kind="stable")],  # a text's rows stand together
                is_error=self.name == "trusted",
            )

    def _strays(self) -> Iterator[Problem]:
        """Classes that look like slips: on one row only, a word among numbers, or another class with a full stop."""
        names, rows = self.labels.index.names, self.labels.rows
        numeric = 2 * sum(len(rows[label]) for label in rows if number(names[label]) is not None) > len(self.dataset)
        if strays := [
            label
            for label, name in ((label, names[label]) for label in rows)
            if len(rows[label]) == 1
            or (numeric and number(name) is None)
            or (name.endswith(".") and name[:-1] in self.labels.counts)
        ]:
            yield self._of_task(
                f"rare or odd labels become classes of their own: {', '.join(repr(names[i]) for i in strays):.300}. "
                "If they are slips, correct them or leave them blank.",
                np.concatenate([rows[label] for label in strays]),
            )

    def _skew(self) -> Iterator[Problem]:
        counts = {name: count for name, count in self.labels.counts.items() if count}
        if counts and self.task.class_weights is None:
            rarest, commonest = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
            if counts[commonest] >= _SKEW * counts[rarest]:
                yield self._of_task(
                    f"the labels are skewed: {commonest!r} has {counts[commonest]:,} rows and {rarest!r} "
                    f"{counts[rarest]:,}. If rare classes matter as much, set `class_weights: balanced`."
                )

    def overlap(self, other: _Split) -> Iterator[Problem]:
        theirs = other.inputs.keys[other.labels.labelled]
        rows = np.flatnonzero(np.isin(self.inputs.keys, theirs) & self.labels.labelled & ~self.empty)
        if len(rows):
            named = "" if other.where == f"the {other.name} data" else f" ({other.where})"
            yield self._problem(
                f"{len(rows):,} of {self.labels.labelled.sum():,} {self.name} rows overlap with the {other.name} data"
                f"{named}, so scores may be too high. Keep each text in one split.",
                rows,
            )
