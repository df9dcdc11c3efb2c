"""Check each task's splits, one by one and against each other."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from datasets import Dataset

from ..data import streaming
from ..data.row_numbers import is_selection, rows_in, source_name
from ..limits import CELL_TOO_LONG
from ..tasks import Task, input_columns, label_column
from ..tasks.cells import number
from ..tasks.classes import TOKEN_IDS
from ..tasks.columns import require_column
from ..tasks.infer.stray_rows import refuse_stray_rows
from ..tasks.placeholders import placeholders
from ..tasks.row_weights import row_weights
from ..tasks.scan import LabelColumn
from .merging import parts_of
from .problems import Problem, collecting, enforce
from .scan import MAX_BAD_CELLS, InputScan, LabelScan
from .unread import unread_columns

Datasets = Mapping[str, Dataset]

_LEARNED_FROM = ("train", "trusted")
_DISJOINT_SPLITS = (
    ("validation", "train"),
    ("test", "train"),
    ("test", "validation"),
    ("trusted", "validation"),
    ("trusted", "test"),
    ("validation", "unlabelled"),
    ("test", "unlabelled"),
)
_UNKNOWN_LABEL = {"trusted": "cannot be trusted", "train": "is not learned from"}
_LISTED = 10  # messages of one sort about one split
_SKEW = 10  # the commonest class's rows over the rarest's


def check_data(
    tasks: Sequence[Task],
    train: Datasets,
    validation: Datasets | None = None,
    test: Datasets | None = None,
    trusted: Datasets | None = None,
    unlabelled: Datasets | None = None,
) -> list[Problem]:
    """Every problem of these resolved tasks' datasets, which are keyed by task name. `enforce` acts on the result."""
    given = {"train": train, "validation": validation or {}, "test": test or {}, "trusted": trusted or {}}
    scan = cache(InputScan)  # tasks often share their input
    problems: list[Problem] = []
    label_names = {task.label for task in tasks}
    by_task: list[dict[str, _Split]] = [{} for _ in tasks]
    for task, splits in zip(tasks, by_task, strict=True):
        for name, dataset in ((name, datasets[task.name]) for name, datasets in given.items() if task.name in datasets):
            where, before = source_name(dataset, f"the {name} data"), len(problems)
            with collecting(problems, where, name):
                columns = tuple(input_columns(task, dataset.column_names))
            with collecting(problems, where, name):
                require_column(task, "label", dataset.column_names)
            if len(problems) == before:
                splits[name] = _Split(task, name, where, dataset, scan(dataset, columns), LabelScan(task, dataset))
                if parts_of(dataset):
                    for part in parts_of(dataset):
                        found = check_data([task], {}, validation, test, {task.name: part})
                        problems += (problem for problem in found if problem.split == name)
                    continue
                problems += splits[name].problems()
                # The training file was judged whole, with its held-out rows, when the task was resolved.
                judged = task.name in train and source_name(train[task.name], "the train data") == where
                if not judged and not any(problem.is_error for problem in problems[before:]):
                    problems += splits[name].ambiguities()
        if "train" in splits and task.row_weight:
            with collecting(problems, splits["train"].where, "train"):
                row_weights(task, train[task.name])
        if unlabelled and (inputs := unlabelled.get(task.name)) is not None:
            where, texts = source_name(inputs, "the unlabelled data"), tuple(input_columns(task, inputs.column_names))
            splits["unlabelled"] = _Unlabelled(
                task, "unlabelled", where, inputs, scan(inputs, texts), LabelScan(task, inputs)
            )
            problems += splits["unlabelled"].problems()
        for first, second in _DISJOINT_SPLITS:
            if first in splits and second in splits and not parts_of(splits[first].dataset):
                problems += splits[first].overlap(splits[second])
        if "train" in splits:
            problems += splits["train"].unread(label_names, splits["train"].held_out(splits))
    problems += _overlap_between_tasks(by_task)
    return list(dict.fromkeys(problems))


def doubts_of_block(task: Task, block: Dataset, inputs: InputScan, labels: LabelScan) -> dict[str, Problem]:
    """The first warning of each sort for a stream's rows. What may be misread is refused, as in any file."""
    split = _Split(task, "train", source_name(block), block, inputs, labels)
    enforce(split.ambiguities())
    found = {"text": [*split.without_text()], "label": [*split.left_out()]}
    return {sort: problems[0] for sort, problems in found.items() if problems}


def _overlap_between_tasks(by_task: Sequence[Mapping[str, _Split]]) -> Iterator[Problem]:
    """The shared backbone has seen a text whichever task learned from it."""
    trained = [splits for splits in by_task if "train" in splits and splits["train"].task.weight]
    learned = [splits[name] for splits in trained for name in (*_LEARNED_FROM, "unlabelled") if name in splits]
    # Test rows are compared with whole training files, so that the count does not depend on the hold-out.
    held_out = [split for splits in trained for split in splits["train"].held_out(splits)]
    for name, sources in (("validation", learned), ("test", learned + held_out)):
        if len(by_task) < 2 or not sources:
            continue
        keys, firsts = np.unique(np.concatenate([source.keys for source in sources]), return_index=True)
        owners = np.repeat(np.arange(len(sources)), [len(source.keys) for source in sources])[firsts]
        for scored in (splits[name] for splits in by_task if name in splits and len(keys)):
            places = np.searchsorted(keys, scored.inputs.keys).clip(max=len(keys) - 1)
            shared = (keys[places] == scored.inputs.keys) & scored.labels.labelled & ~scored.empty
            for source in (source for source in sources if source.task is scored.task):  # reported already
                shared &= ~np.isin(scored.inputs.keys, source.keys)
            if shared.any():
                others = dict.fromkeys(sources[owner].task.name for owner in np.unique(owners[places[shared]]))
                yield scored.seen_by(list(others), np.flatnonzero(shared))


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


@dataclass
class _Split:
    task: Task
    name: str
    where: str
    dataset: Dataset
    inputs: InputScan
    labels: LabelScan

    @property
    def empty(self) -> np.ndarray:
        """An instruction's further input is optional."""
        return self.inputs.first_empty if self.task.spec.language_model else self.inputs.empty

    @cached_property
    def keys(self) -> np.ndarray:
        """Of the labelled rows' texts."""
        return self.inputs.keys[self.labels.labelled]

    def held_out(self, splits: Mapping[str, _Split]) -> list[_Split]:
        """The validation split, if it is the rest of this one's file."""
        rest = splits.get("validation")
        return [rest] if rest and rest.where == self.where and is_selection(rest.dataset) else []

    def _problem(self, text: str, rows: Sequence[int] | np.ndarray = (), *, is_error: bool = False) -> Problem:
        place = f"{self.where}, {rows_in(self.dataset, rows)}" if len(rows) else self.where
        return Problem(f"{place}: {text}", is_error, self.name, tuple(np.asarray(rows).tolist()))

    def _for_task(self, text: str, rows: Sequence[int] | np.ndarray = (), *, is_error: bool = False) -> Problem:
        return self._problem(f"Task {self.task.name!r}: {text}", rows, is_error=is_error)

    def problems(self) -> Iterator[Problem]:
        if self.inputs.oversized:
            yield self._problem(CELL_TOO_LONG, self.inputs.oversized, is_error=True)
            return
        if not self.labels.labelled.any():
            yield self._for_task(f"no row has a label. Fill in {self.task.label!r}, or leave it out.", is_error=True)
            return
        targets, faults = self.labels.encode(self.inputs)
        yield from self._faults(faults)
        yield from self.without_text()
        yield from self.left_out()
        yield from self._unknown_labels()
        if self.name in _LEARNED_FROM and not faults:
            yield from self._conflicts(targets)
        if self.name == "train" and self.task.spec.categorical and self.task.spec.reads == "rows":
            yield from self._odd_classes()
            yield from list(self._sorted_stream()) or self._skew()
        if self.name == "train" and (self.task.has_votes or self.task.label_format == "probabilities"):
            yield from self._losing_classes()

    def without_text(self) -> Iterator[Problem]:
        if len(empty := np.flatnonzero(self.empty & self.labels.labelled)):
            advice = f"there is a label but no text in {_rows(len(empty))}. Fill in the text, or delete the row."
            yield self._problem(advice, empty, is_error=len(empty) == self.labels.labelled.sum())

    def left_out(self) -> Iterator[Problem]:
        split = f"of the {self.name} data"
        marks = " -100 counts as blank, and so does -1 unless `labels` lists it." * bool(self.labels.index.classes)
        rows = np.flatnonzero(~self.labels.labelled)
        if len(rows) and self.name == "train" and self.task.has_votes:
            yield self._for_task(f"no source has voted on {_rows(len(rows))}, which count as unlabelled.", rows)
        elif len(rows):
            yield self._for_task(
                f"leaving out {_rows(len(rows))} {split} with a blank {self.task.label!r}.{marks}", rows
            )
        if len(rows := self.labels.rows_with_gaps) and self.task.text != TOKEN_IDS:
            yield self._for_task(f"leaving out the blank labels within {_rows(len(rows))} {split}.{marks}", rows)

    def unread(self, label_names: Collection[str | None], held_out: Sequence[_Split]) -> Iterator[Problem]:
        labels = {*label_names, label_column(self.task, self.dataset.column_names)}
        for name, holds_tags in unread_columns(self.task, self.dataset, labels):
            filled = sum(LabelColumn(split.dataset, name).count_labelled() for split in (self, *held_out))
            if holds_tags:
                advice = f"holds tags too, which are not learned. To learn them instead, set `label: {name}`."
            else:
                advice = 'holds prose that is not read. Name it as `text` or `text_pair`, or set `text_pair: ""`.'
            yield self._for_task(f"column {name!r} ({_rows(filled)}) {advice}")

    def _faults(self, faults: dict[int, str]) -> Iterator[Problem]:
        rows = sorted(faults)
        yield from (self._for_task(f"{faults[row]}.", [row], is_error=True) for row in rows[:_LISTED])
        if rest := rows[_LISTED:]:
            later = " Later rows were not checked." if len(rows) == MAX_BAD_CELLS else ""
            yield self._for_task(f"these labels cannot be read either.{later}", rest, is_error=True)

    def ambiguities(self) -> list[Problem]:
        found: list[Problem] = []
        column = LabelColumn(self.dataset, require_column(self.task, "label", self.dataset.column_names))
        with collecting(found, self.where, self.name):
            if column.is_whole:
                refuse_stray_rows(self.task, self.dataset)
            self.task.spec.check_column(self.task, column)
        return found

    def _unknown_labels(self) -> Iterator[Problem]:
        index = self.labels.index
        unknown = [label for label in self.labels.rows if label >= index.classes]
        strict = self.name == "trusted"
        consequence = _UNKNOWN_LABEL.get(self.name, "counts as a miss")
        doubtful = set(placeholders(index.names, per_word=self.task.spec.per_word)) if unknown else set()
        unknown.sort(key=lambda label: index.names[label] not in doubtful)
        for label in unknown[:_LISTED]:
            name, rows = index.names[label], np.unique(self.labels.rows[label])
            advice = f"{consequence} in {_rows(len(rows))}. Correct it, or add training rows."
            if name in doubtful:
                advice = 'may mean "no label". Leave such cells blank.'
            is_error = strict or name in doubtful
            yield self._for_task(f"{name!r:.80} is no training label, and {advice}", rows, is_error=is_error)
        if rest := unknown[_LISTED:]:
            rows = np.unique(np.concatenate([self.labels.rows[label] for label in rest]))
            yield self._for_task(f"{len(rest):,} more labels, in {_rows(len(rows))}, are no training labels.", rows)

    def _conflicts(self, targets: np.ndarray) -> Iterator[Problem]:
        rows = np.flatnonzero(self.labels.labelled & ~self.inputs.empty)
        rows = rows[np.argsort(self.inputs.keys[rows], kind="stable")]
        keys = self.inputs.keys[rows]
        disputed = keys[1:][(keys[1:] == keys[:-1]) & (targets[rows][1:] != targets[rows][:-1])]
        involved = np.isin(keys, disputed)
        if len(rows := rows[involved]):
            _, firsts, groups = np.unique(keys[involved], return_index=True, return_inverse=True)
            yield self._for_task(
                f"{len(firsts):,} duplicate {'text has' if len(firsts) == 1 else 'texts have'} conflicting labels. "
                f"Correct the wrong ones{'' if self.name == 'trusted' else ', unless the disagreement is real'}.",
                rows[np.argsort(rows[firsts][groups], kind="stable")],  # a text's rows stand together
                is_error=self.name == "trusted",
            )

    def _odd_classes(self) -> Iterator[Problem]:
        """Classes that look like slips: on one row only, a word among numbers, or another class with a full stop."""
        names, rows = self.labels.index.names, self.labels.rows
        numeric = 2 * sum(len(rows[label]) for label in rows if number(names[label]) is not None) > len(self.dataset)
        if odd := [
            label
            for label, name in ((label, names[label]) for label in rows)
            if len(rows[label]) == 1
            or (numeric and number(name) is None)
            or (name.endswith(".") and name[:-1] in self.labels.counts)
        ]:
            yield self._for_task(
                f"rare or odd labels become classes of their own: {', '.join(repr(names[i]) for i in odd):.300}. "
                "If they are slips, correct them or leave them blank.",
                np.concatenate([rows[label] for label in odd]),
            )

    def _losing_classes(self) -> Iterator[Problem]:
        """A slip in an outvoted answer or an unlikely class shows nowhere else."""
        if names := [name for name, count in self.labels.counts.items() if not count]:
            yield self._for_task(
                f"these classes are never a row's best label: {', '.join(map(repr, names)):.300}. If they are slips, "
                "correct them."
            )

    def _sorted_stream(self) -> Iterator[Problem]:
        """Rows are shuffled only within a block, so the model would see one class after another."""
        if streaming.stream_of(self.dataset) and len(self.dataset) == streaming.BLOCK_ROWS:
            spans = sorted((rows[0], rows[-1]) for rows in self.labels.rows.values())
            if all(end < start for (_, end), (start, _) in pairwise(spans)):
                yield self._for_task(
                    f"the stream seems sorted by label: in its first {len(self.dataset):,} rows, no class returns "
                    "after another. Shuffle it beforehand, or the model will favour the class that it saw last."
                )

    def _skew(self) -> Iterator[Problem]:
        counts = {name: count for name, count in self.labels.counts.items() if count}
        if counts and self.task.class_weights is None:
            rarest, commonest = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
            if counts[commonest] >= _SKEW * counts[rarest]:
                yield self._for_task(
                    f"the labels are skewed: {commonest!r} has {counts[commonest]:,} rows and {rarest!r} "
                    f"{counts[rarest]:,}. If rare classes matter as much, set `class_weights: balanced`."
                )

    def seen_by(self, tasks: Sequence[str], rows: np.ndarray) -> Problem:
        return self._for_task(
            f"{len(rows):,} of {self.labels.labelled.sum():,} {self.name} texts overlap with the training data of "
            f"{', '.join(map(repr, tasks)):.300}, so scores may be too high. Split all tasks' texts in the same way.",
            rows,
        )

    def overlap(self, other: _Split) -> Iterator[Problem]:
        rows = np.flatnonzero(np.isin(self.inputs.keys, other.keys) & self.labels.labelled & ~self.empty)
        if len(rows):
            named = "" if other.where == f"the {other.name} data" else f" ({other.where})"
            yield self._problem(
                f"{len(rows):,} of {self.labels.labelled.sum():,} {self.name} rows overlap with the {other.name} data"
                f"{named}, so scores may be too high. Keep each text in one split.",
                rows,
            )


class _Unlabelled(_Split):
    @cached_property
    def keys(self) -> np.ndarray:
        return self.inputs.keys

    def problems(self) -> Iterator[Problem]:
        if self.inputs.oversized:
            yield self._problem(CELL_TOO_LONG, self.inputs.oversized, is_error=True)
        elif len(empty := np.flatnonzero(self.empty)):
            advice = f"there is no text in {_rows(len(empty))}. Fill in the text, or delete the row."
            yield self._problem(advice, empty, is_error=len(empty) == len(self.dataset))
