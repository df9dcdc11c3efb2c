"""Data sets whose training rows have a noisy `label` beside the reference, `gold`. Some noise is real, some made."""

import codecs
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from datasets import Dataset

from .. import shared_data
from ..quality.cases import Case

MOST_ROWS = {"train": 3000, "validation": 500, "test": 1000}
Row = dict[str, Any]


@dataclass(frozen=True)
class NoisySet:
    name: str
    case: Case = field(repr=False)  # its kind, columns and score
    noise: Callable[[list[Row]], list[Any]] | None = field(default=None, repr=False)
    enciphered: bool = field(default=False, repr=False)  # stands for a language that the backbone barely knows

    def records(self, split: str) -> list[Row]:
        """Only the training rows' `label` is noisy."""
        return _records(self, split)

    def rows(self, split: str, label: str = "label") -> Dataset:
        """The inputs, with the column `label` as the label."""
        inputs = [name for name in (self.case.text, self.case.text_pair) if name]
        return Dataset.from_list(
            [{name: row[name] for name in inputs} | {self.case.label: row[label]} for row in self.records(split)]
        )


@cache
def _records(one: NoisySet, split: str) -> list[Row]:
    rows = shared_data.records(one.case.data, split)
    rows = [rows[row] for row in np.random.default_rng(0).permutation(len(rows))[: MOST_ROWS[split]]]
    for row in rows:
        row["gold"] = row.get("gold", row[one.case.label])
        row["label"] = row[one.case.label] if split == "train" else row["gold"]
        if one.enciphered:
            row["text"] = codecs.encode(row["text"], "rot13")
    if one.noise and split == "train":
        return [row | {"label": label} for row, label in zip(rows, one.noise(rows), strict=True)]
    return rows


def _keyword_rules(rows: list[Row]) -> list[Any]:
    """A keyword forces its commonest class. Random keywords are added until 30% of the labels are wrong."""
    classes, gold = np.unique([row["gold"] for row in rows], return_inverse=True)
    holders, labels = defaultdict(list), gold.copy()
    for number, row in enumerate(rows):
        for word in sorted(set(row["text"].lower().split())):
            holders[word].append(number)
    keywords = [word for word in holders if 0.005 < len(holders[word]) / len(rows) < 0.08]
    for word in np.random.default_rng(0).permutation(keywords):
        labels[holders[word]] = np.bincount(gold[holders[word]]).argmax()
        if (labels != gold).mean() > 0.3:
            break
    return classes[labels].tolist()


def _missed_entities(rows: list[Row]) -> list[Any]:
    """Each sentence's annotator misses entities at a rate of their own, 40% on average."""
    random, found = np.random.default_rng(0), []
    for row in rows:
        rate, missed, tags = random.beta(2, 3), False, []
        for tag in row["gold"]:
            missed = missed if tag.startswith("I-") else random.random() < rate
            tags.append("O" if missed else tag)
        found.append(tags)
    return found


def _missed_and_confused_labels(rows: list[Row]) -> list[Any]:
    """A fifth of the labels are missed, and a fifth are taken for the next label in the alphabet."""
    random, names = np.random.default_rng(0), sorted({label for row in rows for label in row["gold"]})
    other = dict(zip(names, [*names[1:], names[0]], strict=True))
    return [
        sorted({other[label] if draw < 0.4 else label for label in row["gold"] if (draw := random.random()) > 0.2})
        for row in rows
    ]


def _other_rows_scores(rows: list[Row]) -> list[Any]:
    """30% of the rows get another row's score."""
    random, gold = np.random.default_rng(0), np.array([row["gold"] for row in rows])
    return np.where(random.random(len(gold)) < 0.3, random.permutation(gold), gold).tolist()


def _real(name: str, **columns: Any) -> NoisySet:
    return NoisySet(name, Case(name, name, **columns))


SETS = {
    one.name: one
    for one in (
        *map(_real, ("trec_rules", "trec_votes", "agnews_crowd", "agnews_votes", "semeval_llm")),
        _real("medical_cause_distant", text_pair="text_pair"),
        NoisySet("banking77+rules", Case("", "banking77"), _keyword_rules),
        NoisySet("snips+cipher", Case("", "snips"), _keyword_rules, enciphered=True),
        NoisySet("ewt+missed", Case("", "ewt", "token_classification", "tokens", "tags"), _missed_entities),
        NoisySet("snips+missed", Case("", "snips", "token_classification", "tokens", "tags"), _missed_entities),
        NoisySet(
            "goemotions+missed", Case("", "goemotions", "multi_label", label="labels"), _missed_and_confused_labels
        ),
        NoisySet("stsb+swapped", Case("", "stsb", "regression", text_pair="text_pair"), _other_rows_scores),
        _real("trec"),
    )
}
