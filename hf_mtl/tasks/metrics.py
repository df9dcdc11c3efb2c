"""The kinds' own metrics, as `evaluate` modules that need no network. Imported only when something is scored."""

from typing import Any

import evaluate
import numpy as np
from datasets import Features, List, Value
from scipy.stats import rankdata

from ..data.tag_schemes import entities, is_outside


class LocalMetric(evaluate.Metric):
    row: Any  # the feature of one prediction or reference

    def _info(self) -> evaluate.MetricInfo:
        features = Features({"predictions": self.row, "references": self.row})
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)


def compute(
    metric: type[LocalMetric], predictions: list[Any], references: list[Any], **options: Any
) -> dict[str, float]:
    """Score in memory, so that processes share no cache file. No rows give no scores."""
    if not references:
        return {}
    scores = metric(keep_in_memory=True).compute(predictions=predictions, references=references, **options)
    return {name: float(value) for name, value in scores.items()}


def _f1(hits: Any, predicted: Any, true: Any) -> Any:
    return 2 * hits / np.maximum(predicted + true, 1)


class ClassScores(LocalMetric):
    """Accuracy, and F1 averaged over the classes that are predicted or true at least once."""

    row = Value("int64")

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        predicted, true = np.array(predictions), np.array(references)
        classes = np.union1d(predicted, true)
        counts = (
            np.bincount(x, minlength=classes[-1] + 1)[classes] for x in (true[predicted == true], predicted, true)
        )
        return {"accuracy": np.mean(predicted == true), "macro_f1": _f1(*counts).mean()}


class MultiLabelScores(LocalMetric):
    """Micro-averaged F1 of multi-hot rows."""

    row = List(Value("int8"))

    def _compute(self, predictions: list[list[int]], references: list[list[int]]) -> dict[str, float]:
        predicted, true = np.array(predictions, dtype=bool), np.array(references, dtype=bool)
        return {"f1": _f1((predicted & true).sum(), predicted.sum(), true.sum())}


class Correlations(LocalMetric):
    """Pearson's and Spearman's correlation, both 0 if either side is constant."""

    row = Value("float64")

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        if np.ptp(predictions) == 0 or np.ptp(references) == 0:
            return {"pearson": 0.0, "spearman": 0.0}
        return {
            "pearson": np.corrcoef(predictions, references)[0, 1],
            "spearman": np.corrcoef(rankdata(predictions), rankdata(references))[0, 1],
        }


class TagScores(LocalMetric):
    """Micro-averaged F1 over whole entities, or else over the words not tagged O, and accuracy over all words."""

    row = List(Value("string"))

    def _compute(self, predictions: list[list[str]], references: list[list[str]], by_entity: bool) -> dict[str, float]:
        find = entities if by_entity else _tagged_words
        counts, right = np.zeros(3), 0
        for guesses, tags in zip(predictions, references, strict=True):
            predicted, true = find(guesses), find(tags)
            counts += len(predicted & true), len(predicted), len(true)
            right += sum(guess == tag for guess, tag in zip(guesses, tags, strict=True))
        return {"f1": _f1(*counts), "accuracy": right / sum(map(len, references))}


def _tagged_words(tags: list[str]) -> set[tuple[str, int, int]]:
    return {(tag, word, word + 1) for word, tag in enumerate(tags) if not is_outside(tag)}
