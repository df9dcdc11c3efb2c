"""What trusted rows, votes, unlabelled rows and `audit` gain.

Results are kept in HF_MTL_RESULTS (by default runs/quality), so the command can be stopped and continued.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
lazy from cleanlab.rank import get_label_quality_scores

from ..quality.command import print_table
from .runs import Runs
from .sets import SETS

_REAL = ("trec_rules", "agnews_crowd", "semeval_llm", "medical_cause_distant")
_MADE = [name for name in SETS if "+" in name]


class Tables:
    """Figures are means over the seeds."""

    def __init__(self, model: str, seeds: int, names: Sequence[str]) -> None:
        self._model, self._seeds, self._names = model, seeds, names

    def _each(self, default: Sequence[str]) -> Iterator[tuple[str, list[Runs]]]:
        for name in self._names or default:
            yield name, [Runs(self._model, SETS[name], seed) for seed in range(self._seeds)]

    def trusted(self) -> Iterator[list[Any]]:
        yield ["data", "noisy", "then fine-tuned", "auto", "reference", "% of the gap", "auto's time, in plain runs"]
        for name, runs in self._each([*_REAL, *_MADE]):
            noisy, auto, reference = (_mean(runs, run) for run in ("noisy", "method", "reference"))
            fine_tuned = float(np.mean([one.kept("noisy")["fine_tuned"]["test"] for one in runs]))
            time = _mean(runs, "method", key="seconds") / _mean(runs, "noisy", key="seconds")
            yield [name, noisy, fine_tuned, auto, reference, 100 * (auto - noisy) / (reference - noisy), time]

    def methods(self) -> Iterator[list[Any]]:
        others = ("none", "masking", "projection", "correction")
        yield ["data", "auto", *others]
        for name, runs in self._each(_REAL[:2]):
            yield [name, _mean(runs, "method"), *(_mean(runs, "method", other) for other in others)]

    def votes(self) -> Iterator[list[Any]]:
        yield ["data", "majority", "Snorkel", "Dawid-Skene", "auto", "with trusted rows", "on the majority alone"]
        for name, runs in self._each(["trec_votes", "agnews_votes"]):
            peers = (_mean(runs, "label_model", peer) for peer in ("snorkel", "dawid_skene"))
            checked = _mean(runs, "votes", True), _mean(runs, "method")
            yield [name, _mean(runs, "noisy"), *peers, _mean(runs, "votes"), *checked]

    def unlabelled(self) -> Iterator[list[Any]]:
        yield ["data", "200 labelled rows", "and the others unlabelled"]
        for name, runs in self._each(["trec", "semeval_llm", "ewt+missed"]):
            yield [name, _mean(runs, "few_labels", False), _mean(runs, "few_labels", True)]

    def review(self) -> Iterator[list[Any]]:
        yield ["data", "100 random rows", "two rounds of 50"]
        for name, runs in self._each(_REAL[:3]):
            yield [name, _mean(runs, "method"), _mean(runs, "method", "auto", "review")]

    def audit(self) -> Iterator[list[Any]]:
        """AUROC in points, over the rows that are not trusted."""
        yield ["data", "cleanlab", "audit", "with trusted rows", "cleanlab, s", "audit, s"]
        for name, runs in self._each([*_REAL, "banking77+rules"]):
            seconds = _mean(runs, "cross_validated", key="seconds"), _mean(runs, "audit", True, key="seconds")
            yield [name, *np.mean([_aurocs(one) for one in runs], 0), *seconds]

    def rate(self) -> Iterator[list[Any]]:
        yield ["data", "% wrong", "estimated", "with trusted rows", "intervals that hold it"]
        for name, runs in self._each([*_REAL, *_MADE]):
            true = float(np.mean(np.hstack(_wrong(runs[0]))))
            rates = (100 * _mean(runs, "audit", checked, key="noise_rate") for checked in (False, True))
            held = [
                low <= true <= high for low, high in (one.kept("audit", True)["noise_rate_interval"] for one in runs)
            ]
            yield [name, 100 * true, *rates, f"{sum(held)} of {len(held)}"]


def _mean(runs: Sequence[Runs], *run: Any, key: str = "test") -> float:
    return float(np.mean([one.kept(*run)[key] for one in runs]))


def _wrong(runs: Runs) -> list[Any]:
    """For each row, or for each of its words."""
    pairs = [(row["label"], row["gold"]) for row in runs.data.records("train")]
    if runs.data.case.kind == "multi_label":
        return [set(label) != set(gold) for label, gold in pairs]
    return [np.array(label) != np.array(gold) for label, gold in pairs]


def _aurocs(runs: Runs) -> list[float]:
    records = runs.data.records("train")
    rows = np.setdiff1d([row for row, record in enumerate(records) if record["label"] is not None], runs.random_rows())
    given = np.searchsorted(sorted({record["gold"] for record in records}), [records[row]["label"] for row in rows])
    quality = get_label_quality_scores(given, np.array(runs.kept("cross_validated")["probabilities"])[rows])
    ours = (np.array(runs.kept("audit", checked)["suspicion"])[rows] for checked in (False, True))
    return [100 * roc_auc_score(np.array(_wrong(runs))[rows], scores) for scores in (-quality, *ours)]


if __name__ == "__main__":
    print_table(Tables, __doc__, SETS)
