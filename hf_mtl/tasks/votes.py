"""Several sources' votes on each row, and their majority, which stands in wherever one label is needed."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
lazy from datasets import Dataset

from ..data.row_numbers import rows_in, source_name, with_columns
from .answers import (
    TALLIED,
    Answer,
    answer_error,
    answers_in_columns,
    answers_in_rows,
    has_answer_rows,
    input_texts,
    item_numbers,
    vote_columns,
)
from .base import BLANK, BadCell, Task
from .columns import label_cells, label_column, require_column
from .infer.columns import plain_label_column
from .kinds.multi_label import MultiLabel, is_one_label
from .labels import LabelIndex, require_flat
from .row_weights import row_weights

logger = logging.getLogger("hf_mtl")


@dataclass
class Votes:
    """One entry for each vote that was cast, in the order of the rows."""

    units: Tensor  # [votes] the training unit (row or word), in the order of the tokenised table's targets
    sources: Tensor  # [votes] an index into `names`
    labels: Tensor  # [votes] the class, or for multi-label [votes, labels] zeros and ones
    names: list[str]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.names).encode())
        for values in (self.units, self.sources, self.labels):
            digest.update(values.contiguous().numpy())
        return digest.hexdigest()


def tallied(task: Task, dataset: Dataset, *, training: bool = False) -> Dataset:
    """The resolved task's dataset with one row for each item, and the majority in its label column.

    Outside training, a table that has a label column beside its votes keeps those labels.
    """
    if not task.has_votes or TALLIED in dataset.column_names:
        return dataset
    if has_answer_rows(task, dataset) or (training and task.annotator):
        dataset, answers = _by_item(task, dataset, weighted=training and bool(task.row_weight))
        dropped = [require_column(task, "annotator", dataset.column_names)]
    else:
        dropped = vote_columns(task, dataset, required=training)
        if not training and label_column(task, dataset.column_names):
            return dataset
        if not training and (plain := plain_label_column(task, dataset)):  # the training data could not name it
            return with_columns(dataset, {}, renamed={plain: str(task.label)})
        if not dropped:
            return dataset
        answers = answers_in_columns(task, dataset, dropped)
    by_row: list[dict[str, str]] = [{} for _ in range(len(dataset))]
    for row, source, label in answers:
        by_row[row][source] = label
    added = {
        label_column(task, dataset.column_names) or str(task.label): _majority(_Ballots(task, dataset, answers)),
        TALLIED: pa.array((json.dumps(votes) if votes else None for votes in by_row), pa.large_string()),
    }
    items = with_columns(dataset, added, dropped)
    if task.votes and label_column(task, dataset.column_names):
        _warn_of_ignored_labels(task, dataset, items)
    return items


def _warn_of_ignored_labels(task: Task, dataset: Dataset, items: Dataset) -> None:
    """They may be an expert's, who would not expect to be outvoted."""
    index = LabelIndex(task)

    def classes(cell: object) -> list[int]:
        found = [] if cell is None else [index[str(label)] for label in task.spec.cell_labels(task, cell)]
        return [label for label in (found if task.spec.categorical else sorted(found)) if label != BLANK]

    pairs = enumerate(zip(label_cells(task, dataset), label_cells(task, items), strict=True))
    if rows := [row for row, (own, majority) in pairs if classes(own) and classes(own) != classes(majority)]:
        logger.warning(
            "%s, %s: column %r differs from the votes, and is ignored in training. To learn from it, list it among "
            "the `votes` columns or, if its labels were checked, give those rows as trusted.",
            *(source_name(dataset), rows_in(dataset, rows), task.label),
        )


def all_tallied(
    tasks: Sequence[Task], datasets: Mapping[str, Dataset], *, training: bool = False
) -> dict[str, Dataset]:
    """`tallied` for datasets that are keyed by task name."""
    voted = (task for task in tasks if task.name in datasets)
    return {**datasets, **{task.name: tallied(task, datasets[task.name], training=training) for task in voted}}


def _by_item(task: Task, dataset: Dataset, *, weighted: bool) -> tuple[Dataset, list[Answer]]:
    """Each item's first row, with the mean of its rows' weights, and the answers by item."""
    answers, items = answers_in_rows(task, dataset), item_numbers(task, dataset)
    _Ballots(task, dataset, answers)  # so that a fault is reported on its own row
    given: defaultdict[tuple[int, str], list[Answer]] = defaultdict(list)
    for answer in answers:
        given[int(items[answer.row]), answer.source].append(answer)
    if isinstance(task.spec, MultiLabel) and all(is_one_label(answer.label) for answer in answers):
        labels = [json.dumps([one.label for one in own], ensure_ascii=False) for own in given.values()]
    else:
        labels = [own[-1].label for own in given.values()]
        if changed := [new.row for own in given.values() for old, new in pairwise(own) if old.label != new.label]:
            logger.warning(
                "%s, %s: an annotator answers the same input again, and differently. The later answer counts.%s",
                *(source_name(dataset), rows_in(dataset, sorted(changed))),
                " If each row adds a label, set `kind` to multi_label." * (task.spec.name == "classification"),
            )
    added = {}
    if weighted:
        means = np.bincount(items, row_weights(task, dataset)) / np.bincount(items)
        added[require_column(task, "row_weight", dataset.column_names)] = pa.array(means)
    firsts = with_columns(dataset, added, rows=np.unique(items, return_index=True)[1])
    return firsts, sorted(Answer(*key, label) for key, label in zip(given, labels, strict=True))


class _Ballots:
    """The answers as numbers. A *mark* is a class that a vote names: one, or for multi-label any number."""

    def __init__(self, task: Task, dataset: Dataset, answers: Sequence[Answer]) -> None:
        self.task, self.index = task, LabelIndex(task)
        self.unit_counts, self.seeds = np.ones(len(dataset), np.int64), np.zeros(len(dataset), np.uint64)
        for row, texts in enumerate(input_texts(task, dataset)):
            self.unit_counts[row] = len(texts[0]) if task.spec.per_word else 1
            self.seeds[row] = int.from_bytes(hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).digest())
        self.first_units = np.cumsum(self.unit_counts) - self.unit_counts
        read: dict[str, np.ndarray | None] = {}
        cast = []
        for answer in answers:
            try:
                if answer.label not in read:
                    read[answer.label] = self._classes(answer.label)
                classes, units = read[answer.label], self.unit_counts[answer.row]
                if classes is not None and task.spec.per_word and len(classes) != units:
                    raise BadCell(0, f"there are {units} words but {len(classes)} tags; give each word one tag")
            except BadCell as error:
                raise answer_error(task, dataset, answer.row, f"in the vote of {answer.source!r}, {error}.") from None
            if classes is not None:
                cast.append((answer.row, answer.source, classes))
        self.names = sorted({source for _, source, _ in cast})
        numbers = {name: number for number, name in enumerate(self.names)}
        sizes = np.array([len(classes) for *_, classes in cast], np.int64)
        self.units = self.first_units[np.array([row for row, *_ in cast], np.int64)]
        self.sources = np.array([numbers[source] for _, source, _ in cast], np.int64)
        self.marks = np.concatenate([sizes[:0], *(classes for *_, classes in cast)])
        self.mark_votes = np.repeat(np.arange(len(cast)), sizes)
        if task.spec.categorical:
            places = np.arange(len(self.marks)) - (np.cumsum(sizes) - sizes)[self.mark_votes]
            kept = self.marks != BLANK
            self.units, self.sources = (self.units[self.mark_votes] + places)[kept], self.sources[self.mark_votes][kept]
            self.marks, self.mark_votes = self.marks[kept], np.arange(kept.sum())

    def _classes(self, label: str) -> np.ndarray | None:
        """None if the source abstains."""
        kind = self.task.spec
        if isinstance(kind, MultiLabel):
            classes = kind.classes(self.task, self.index, label, 0)
            return None if classes is None else np.array(sorted(classes), np.int64)
        require_flat(labels := kind.cell_labels(self.task, label), 0)
        found = np.array([self.index[label] for label in labels], np.int64)
        return found if (found != BLANK).any() else None

    def lots(self, units: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Random numbers that break ties, and depend only on the input, the word and the class (SplitMix64)."""
        rows = np.searchsorted(self.first_units, units, side="right") - 1
        place = (units - self.first_units[rows]) << 32 | classes
        bits = self.seeds[rows] + place.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
        return bits ^ bits >> np.uint64(31)


def _majority(ballots: _Ballots) -> pa.Array:
    task, names, total = ballots.task, ballots.index.names, int(ballots.unit_counts.sum())
    pairs, counts = np.unique(ballots.units[ballots.mark_votes] * len(names) + ballots.marks, return_counts=True)
    units, classes = np.divmod(pairs, len(names))
    lots, voters = ballots.lots(units, classes), np.bincount(ballots.units, minlength=total)
    if not task.spec.categorical:
        won = 2 * counts + (lots >> np.uint64(63)).astype(np.int64) > voters[units]
        sets = np.split(classes[won], np.searchsorted(units[won], np.arange(1, total)))
        if task.label_format == "multi_hot":
            cells = [np.bincount(found, minlength=len(names)).astype(str).tolist() for found in sets]
        else:
            cells = [[names[label] for label in found] for found in sets]
        return pa.array([cell if n else None for cell, n in zip(cells, voters, strict=True)], pa.list_(pa.string()))
    winners: list[str | None] = [None] * total
    order = np.lexsort((lots, counts))
    for unit, label in zip(units[order].tolist(), classes[order].tolist(), strict=True):
        winners[unit] = names[label]  # the last one stays
    if not task.spec.per_word:
        return pa.array(winners, pa.string())
    rows = (winners[start:stop] for start, stop in pairwise([*ballots.first_units.tolist(), total]))
    return pa.array([tags if any(tags) else None for tags in rows], pa.list_(pa.string()))


def read_votes(task: Task, dataset: Dataset, targets: Tensor) -> Votes:
    """Of a tallied training set. A word that the tokenizer drops is blank in `targets`, and has no votes."""
    ballots = _Ballots(task, dataset, answers_in_columns(task, dataset, [TALLIED]))
    units, sources, labels = map(torch.from_numpy, (ballots.units, ballots.sources, ballots.marks))
    if not task.spec.categorical:
        labels = torch.zeros(len(units), ballots.index.classes)
        labels.numpy()[ballots.mark_votes, ballots.marks] = 1
        return Votes(units, sources, labels, ballots.names)
    kept = targets[units] != BLANK
    return Votes(units[kept], sources[kept], labels[kept], ballots.names)
