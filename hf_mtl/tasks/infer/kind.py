"""Tell a task's kind from its labels."""

import re
from collections import Counter
from typing import Any

lazy from datasets import Dataset

from ...data.tag_schemes import marks_entities
from ...limits import MAX_CLASSES
from ..base import Task
from ..cells import as_list, as_nested, label_key, number, words
from ..classes import TOKEN_IDS
from ..columns import column_key
from ..kinds.multi_label import listed_labels
from ..labels import UNLABELLED
from ..scan import LabelColumn
from ..soft_labels import TOLERANCE, as_mapping
from .columns import SCORE_COLUMNS, WORD_COLUMNS

_FEW_CLASSES = 20  # whole numbers with no more values than this are classes, like the stars of a review
_VOTES = re.compile("vote|annotat|rater|worker", re.IGNORECASE)


def infer_kind(task: Task, dataset: Dataset, column: LabelColumn, word_column: str) -> str:
    """`word_column` is where the words would be if the labels were tags."""
    cells = list(column.sample.values())
    if any(as_mapping(cell) is not None for cell in cells):
        return _soft_kind(task, column)
    if any(dict in map(type, as_list(as_nested(cell)) or ()) for cell in cells):
        return "token_classification"
    listed = 2 * sum(as_list(cell) is not None for cell in cells) > len(cells)
    if _are_tags(dataset, column, word_column, listed):
        return "token_classification"
    if task.label_format == "multi_hot":
        return "multi_label"
    if listed:
        _refuse_votes(task, column)
        if not any(len(listed_labels(cell)) > 1 for _, cell in column.labelled()):
            raise task.error(
                f"column {column.name!r} holds lists, but none has two labels. If each row has one class, write it "
                "without the list, and null for an empty list. If [] means that none applies, set `kind: multi_label`."
            )
        return "multi_label"
    if column.class_names:
        return "classification"
    counts = column.count(lambda cell: [cell], MAX_CLASSES)
    if not task.labels and _are_scores(task, column, counts):
        return "regression"
    _refuse_votes(task, column)
    return "multi_label" if _are_joined_labels(task, counts) else "classification"


def _soft_kind(task: Task, column: LabelColumn) -> str:
    """Probabilities of classes add up to 1, and those of labels that may apply together often to more."""
    mappings = {row: mapping for row, cell in column.sample.items() if (mapping := as_mapping(cell))}
    sums = {row: sum(number(value) or 0 for value in mapping.values()) for row, mapping in mappings.items()}
    odd = [row for row, total in sums.items() if abs(total - 1) > max(TOLERANCE, 0.005 * len(mappings[row])) + 1e-9]
    if any(as_list(cell) is not None for cell in column.sample.values()) or 5 * sum(sums[r] > 1 for r in odd) > len(
        sums
    ):
        return "multi_label"
    if odd:
        raise task.error(
            f"{column.place(*odd)}: the probabilities add up to {sums[odd[0]]:.3g}. Set `kind` to classification, "
            "which scales them to add up to 1, or to multi_label if each label applies or not on its own."
        )
    return "classification"


def _refuse_votes(task: Task, column: LabelColumn) -> None:
    """A row has each of its labels once, but its annotators often agree."""
    votes = {row: [label_key(label) for label in listed_labels(cell)] for row, cell in column.sample.items()}
    repeating = [row for row, keys in votes.items() if len(set(keys)) < len(keys)]
    vectors = all(set(keys) <= {"0", "1"} for keys in votes.values()) and not _VOTES.search(column.name)
    fractions = any((number(key) or 0) % 1 for keys in votes.values() for key in keys)  # refused as scores later
    if 5 * len(repeating) > len(votes) and not vectors and not fractions:
        raise task.error(
            f"{column.place(*repeating)}: a label is repeated, as in {column.sample[repeating[0]]!r:.80}, so these may "
            "be annotators' votes. Name the column as `votes`. If they are no votes, set `kind`."
        )


def _are_tags(dataset: Dataset, column: LabelColumn, word_column: str, listed: bool) -> bool:
    tags = {row: as_list(cell) or str(cell).split() for row, cell in column.sample.items() if cell != []}
    if all(len(items) < 2 for items in tags.values()):
        return False
    distinct = {str(tag) for items in tags.values() for tag in items}
    if marks_entities(distinct) and "O" in distinct:
        return True
    texts = dataset.select_columns([word_column]).with_format(None)[list(tags)][word_column]
    matched = [len(items) for items, text in zip(tags.values(), texts, strict=True) if len(items) == len(words(text))]
    # Labels of two words beside texts of two words are a coincidence, unless the lengths vary together.
    telling = len(set(matched)) > 1 or column_key(word_column) in (*WORD_COLUMNS, TOKEN_IDS)
    repeats = listed and len(distinct) > 2 and any(len(set(map(str, items))) < len(items) for items in tags.values())
    return 2 * len(matched) > len(tags) and (telling or repeats)


def _are_scores(task: Task, column: LabelColumn, counts: Counter[Any]) -> bool:
    values = {cell: value for cell in counts if (value := number(cell)) is not None}
    if 2 * sum(counts[cell] for cell in values) <= counts.total():
        return False
    if any(value % 1 for value in values.values()):
        return True  # even beside a stray "n/a", which is then refused with its row
    whole = {value for cell, value in values.items() if label_key(cell) not in UNLABELLED}
    if len(whole) <= _FEW_CLASSES or any(label_key(cell).startswith("0") and values[cell] for cell in values):
        return False  # codes such as 007 are names
    if column_key(column.name) in SCORE_COLUMNS:
        return True
    if min(whole) in (0, 1) and max(whole) < 2 * len(whole):
        return False
    raise task.error(
        f"column {column.name!r} holds many different whole numbers, which could be scores, classes or ids. "
        "Set `kind` to regression or classification, or set `label` to the right column."
    )


def _are_joined_labels(task: Task, counts: Counter[Any]) -> bool:
    """Whether cells such as "joy, anger" mostly join labels that also occur alone."""
    cells = [{label_key(label) for label in listed_labels(cell)} for cell in counts if cell not in (task.labels or ())]
    alone = {key for keys in cells if len(keys) == 1 for key in keys} | set(map(label_key, task.labels or ()))
    joined = [keys <= alone for keys in cells if len(keys) > 1]
    return 2 * sum(joined) > len(joined)
