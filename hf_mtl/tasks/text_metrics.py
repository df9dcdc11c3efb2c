"""Metrics of predicted texts, as `evaluate` modules that need no network. Imported only when something is scored."""

import re
import string
from collections import Counter

import evaluate
import numpy as np
import sacrebleu
from datasets import Features, List, Value

from .metrics import LocalMetric, compute

__all__ = ["AnswerScores", "GenerationScores", "compute"]

_PUNCTUATION = str.maketrans("", "", string.punctuation)


class GenerationScores(LocalMetric):
    """sacrebleu's corpus chrF and BLEU with its default settings, as fractions."""

    row = Value("string")

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        scorers = {"chrf": sacrebleu.CHRF(), "bleu": sacrebleu.BLEU(force=True)}
        return {name: scorer.corpus_score(predictions, [references]).score / 100 for name, scorer in scorers.items()}


class AnswerScores(LocalMetric):
    """SQuAD's word overlap F1 and exact match, each against the nearest reference."""

    def _info(self) -> evaluate.MetricInfo:
        features = Features({"predictions": Value("string"), "references": List(Value("string"))})
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        scores = [
            np.max([_agreement(_words(guess), _words(answer)) for answer in answers or [""]], axis=0)
            for guess, answers in zip(predictions, references, strict=True)
        ]
        return dict(zip(("f1", "exact_match"), np.mean(scores, axis=0), strict=True))


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _agreement(guess: list[str], answer: list[str]) -> tuple[float, float]:
    common = (Counter(guess) & Counter(answer)).total()
    return 2 * common / len(guess + answer) if guess + answer else 1.0, float(guess == answer)
