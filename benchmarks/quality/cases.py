"""The data of each comparison, and scores that do not come from hf_mtl."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.stats import pearsonr
from seqeval.metrics import f1_score as entity_f1

from .. import shared_data

MODELS = {
    "tiny": "google/bert_uncased_L-2_H-128_A-2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
_SCORED_ROWS = {"validation": 500, "test": 1000}
_load = cache(shared_data.load)


@dataclass(frozen=True)
class Case:
    """`size` is a number of rows, "<n>-shot" for n rows a class, or "full"."""

    name: str
    data: str
    kind: str = "classification"
    text: str = "text"
    label: str = "label"
    text_pair: str | None = None
    size: int | str = "full"

    def of_size(self, size: int | str) -> Case:
        return replace(self, size=size)

    def rows(self, split: str, seed: int = 0) -> Dataset:
        """The seed chooses the training rows. Validation and test rows are always the same."""
        rows = _load(self.data, split)
        order = np.random.default_rng(seed if split == "train" else 0).permutation(len(rows))
        if split != "train":
            order = order[: _SCORED_ROWS[split]]
        elif isinstance(self.size, int):
            order = order[: self.size]
        elif self.size != "full":
            labels, shots = np.array(rows[:][self.label])[order], int(self.size.removesuffix("-shot"))
            order = order[np.sort(np.concatenate([np.flatnonzero(labels == y)[:shots] for y in np.unique(labels)]))]
        columns = [self.text, self.text_pair, self.label, "question" if self.kind == "multiple_choice" else None]
        return Dataset.from_dict(rows.select_columns([name for name in columns if name])[order])

    def classes(self) -> list[str]:
        return _classes(self.data, self.label)

    def score(self, predictions: list[Any], rows: Dataset) -> float:
        """Accuracy, micro F1, Pearson's correlation, entity F1 or SQuAD's F1, in points."""
        true = rows[:][self.label]
        pairs = list(zip(predictions, true, strict=True))
        match self.kind:
            case "regression":
                value = pearsonr(predictions, true)[0]
            case "token_classification":
                value = entity_f1(true, predictions)
            case "multi_label":
                value = 2 * sum(len({*a} & {*b}) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)
            case "question_answering":
                value = np.mean([_word_f1(guess, answers["text"][0]) for guess, answers in pairs])
            case _:
                value = np.mean([guess == label for guess, label in pairs])
        return 100 * float(np.nan_to_num(value))


@dataclass(frozen=True)
class Shuffled(Case):
    """Its training labels say nothing of their texts."""

    def rows(self, split: str, seed: int = 0) -> Dataset:
        rows = super().rows(split, seed)[:]
        order = np.random.default_rng(seed).permutation(len(rows[self.label]))
        return Dataset.from_dict(rows | {self.label: [rows[self.label][row] for row in order]})


@cache
def _classes(data: str, label: str) -> list[str]:
    return np.unique(np.hstack(_load(data, "train")[:][label])).tolist()


def _word_f1(*texts: str) -> float:
    guess, answer = (Counter(re.findall(r"\b(?!(?:a|an|the)\b)\w+", text.lower())) for text in texts)
    return 2 * (guess & answer).total() / max(guess.total() + answer.total(), 1)


CASES = {
    case.name: case
    for case in (
        Case("trec", "trec"),
        Case("sst2", "sst2"),
        Case("banking77", "banking77"),
        Case("intents", "snips"),
        Case("sick", "sick", text_pair="text_pair"),
        Case("rte", "rte", text_pair="text_pair"),
        Case("mrpc", "mrpc", text_pair="text_pair"),
        Case("stsb", "stsb", "regression", text_pair="text_pair"),
        Case("emotions", "goemotions", "multi_label", label="labels"),
        Case("slots", "snips", "token_classification", "tokens", "tags"),
        Case("entities", "ewt", "token_classification", "tokens", "tags"),
        Case("copa", "copa", "multiple_choice", text_pair="choices"),
        Case("xquad", "xquad_en", "question_answering", "question", "answers", "context"),
    )
}
