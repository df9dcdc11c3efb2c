"""The kinds' built-in metrics. Each takes predictions and references, of one row or more, and needs no network."""

import re
import string
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import sacrebleu
lazy from scipy.stats import rankdata
lazy from sklearn.metrics import f1_score

from ..data.tag_schemes import entities, is_outside

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def compute(
    metric: Callable[..., dict[str, Any]], predictions: list[Any], references: list[Any], **options: Any
) -> dict[str, float]:
    """No rows give no scores."""
    scores = metric(predictions, references, **options) if references else {}
    return {name: float(value) for name, value in scores.items()}


def class_scores(predictions: list[int], references: list[int]) -> dict[str, Any]:
    """Accuracy, and F1 averaged over the classes that are predicted or true at least once."""
    accuracy = np.equal(predictions, references).mean()
    return {"accuracy": accuracy, "macro_f1": f1_score(references, predictions, average="macro")}


def multi_label_scores(predictions: list[list[int]], references: list[list[int]]) -> dict[str, Any]:
    """Micro-averaged F1 of multi-hot rows."""
    predicted, true = np.array(predictions, dtype=bool), np.array(references, dtype=bool)
    return {"f1": _f1((predicted & true).sum(), predicted.sum(), true.sum())}


def correlations(predictions: list[float], references: list[float]) -> dict[str, Any]:
    """Pearson's and Spearman's correlation, both 0 if either side is constant."""
    if np.ptp(predictions) == 0 or np.ptp(references) == 0:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": np.corrcoef(predictions, references)[0, 1],
        "spearman": np.corrcoef(rankdata(predictions), rankdata(references))[0, 1],
    }


def tag_scores(predictions: list[list[str]], references: list[list[str]], by_entity: bool) -> dict[str, Any]:
    """Micro-averaged F1 over whole entities, or else over the words not tagged O, and accuracy over all words."""
    find = entities if by_entity else _tagged_words
    counts, right = np.zeros(3), 0
    for guesses, tags in zip(predictions, references, strict=True):
        predicted, true = find(guesses), find(tags)
        counts += len(predicted & true), len(predicted), len(true)
        right += sum(guess == tag for guess, tag in zip(guesses, tags, strict=True))
    return {"f1": _f1(*counts), "accuracy": right / sum(map(len, references))}


def generation_scores(predictions: list[Any], references: list[Any]) -> dict[str, Any]:
    """sacrebleu's corpus chrF and BLEU with its default settings, as fractions."""
    predicted, true = list(map(str, predictions)), list(map(str, references))  # a column of targets may hold numbers
    scorers = {"chrf": sacrebleu.CHRF(), "bleu": sacrebleu.BLEU(force=True)}
    return {name: scorer.corpus_score(predicted, [true]).score / 100 for name, scorer in scorers.items()}


def answer_scores(predictions: list[str], references: list[list[str]]) -> dict[str, Any]:
    """SQuAD's word overlap F1 and exact match, each against the nearest reference."""
    scores = [
        np.max([_agreement(_words(guess), _words(answer)) for answer in answers or [""]], axis=0)
        for guess, answers in zip(predictions, references, strict=True)
    ]
    return dict(zip(("f1", "exact_match"), np.mean(scores, axis=0), strict=True))


def _f1(hits: Any, predicted: Any, true: Any) -> Any:
    return 2 * hits / np.maximum(predicted + true, 1)


def _tagged_words(tags: list[str]) -> set[tuple[str, int, int]]:
    return {(tag, word, word + 1) for word, tag in enumerate(tags) if not is_outside(tag)}


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _agreement(guess: list[str], answer: list[str]) -> tuple[float, float]:
    common = (Counter(guess) & Counter(answer)).total()
    return 2 * common / len(guess + answer) if guess + answer else 1.0, float(guess == answer)
