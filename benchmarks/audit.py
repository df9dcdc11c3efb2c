"""`audit` against cleanlab's cross-validated ranking on the same backbone: python -m benchmarks.audit."""

from collections.abc import Iterator

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import roc_auc_score

from .measuring import machine
from .noise import REAL, arguments, table, tuned_rate
from .noise_runs import Runs

SETS = (*REAL, "medical_cause_distant")
RANKINGS = ("cleanlab", "audit", "audit with 100 trusted rows")


def measures(runs: Runs) -> Iterator[tuple[float, float, float]]:
    """AUROC, precision at 200 and processor seconds of each ranking, over the rows that are not trusted."""
    folds = runs.cross_validated()
    quality = get_label_quality_scores(runs.label_ids, np.array(folds["probabilities"]))
    unchecked = np.setdiff1d(np.arange(len(runs.rows)), runs.checked_rows(100))
    wrong = (np.array(list(runs.rows["label"])) != np.array(list(runs.rows["gold"])))[unchecked]
    for result in (folds | {"suspicion": -quality}, runs.audit(0), runs.audit(100)):
        suspicion = np.array(result["suspicion"])[unchecked]
        yield roc_auc_score(wrong, suspicion), wrong[np.argsort(-suspicion)[:200]].mean(), result["seconds"]


def main() -> None:
    args = arguments(__doc__)
    rate = tuned_rate(args.results)
    print(f"{machine()}; learning rate {rate}")
    runs = [[Runs(args.results, name, seed, rate) for seed in range(args.seeds)] for name in SETS]
    means = np.array([[list(measures(one)) for one in own] for own in runs]).mean(1)
    cells = ([f"{a:.3f}, {p:.3f}, {s:.0f} s" for a, p, s in own] for own in means.swapaxes(0, 1))
    table("AUROC, precision at 200, time", SETS, zip(RANKINGS, cells, strict=True))
    rates = {"true": [np.mean(np.array(list(own[0].rows["label"])) != list(own[0].rows["gold"])) for own in runs]}
    for label, checked in zip(RANKINGS[1:], (0, 100), strict=True):
        rates[label] = [np.mean([one.audit(checked)["noise_rate"] for one in own]) for own in runs]
    table("noise rate", SETS, ((label, [f"{value:.0%}" for value in own]) for label, own in rates.items()))


if __name__ == "__main__":
    main()
