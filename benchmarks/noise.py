"""Accuracy and cost of the noise methods: python -m benchmarks.noise. Stopping it loses only the present run."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import transformers

from .measuring import machine
from .noise_runs import MINI, Result, Runs, data

REAL = ("trec_rules", "agnews_crowd")
INJECTED = ("snips+keyword", "banking77+random", "snips+random", "banking77+keyword")
NOTHING_TO_GAIN = ("trec", "medical_cause_distant", "sst2")
RATES = (2e-4, 5e-4, 1e-3)
MINI_RATE = 1e-4

Arm = Callable[[Runs], Result]
ARMS: dict[str, Arm] = {
    "noisy labels only": lambda runs: runs.noisy(),
    "then fine-tuned on trusted": lambda runs: runs.fine_tuned("noisy", 100),
    "auto": lambda runs: runs.method("auto", 100),
    "reference labels": lambda runs: runs.ceiling(),
}
OTHER_ARMS: dict[str, Arm] = {
    "cleanlab": lambda runs: runs.cleanlab(),
    "cleanlab, then fine-tuned": lambda runs: runs.fine_tuned("cleanlab", 100),
    "trusted rows only": lambda runs: runs.trusted_only(100),
    "masking": lambda runs: runs.method("masking", 100),
    "correction": lambda runs: runs.method("correction", 100),
    "projection": lambda runs: runs.method("projection", 100),
}


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--results", type=Path, default=Path("runs/noise-benchmark"), help="where runs are kept")
    parser.add_argument("--seeds", type=int, default=3, help="for the main table")
    parser.add_argument("--side-seeds", type=int, default=1, help="for everything else")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    return parser.parse_args()


def tuned_rate(folder: Path) -> float:
    """The rate that suits the baseline best on validation. Every arm uses it."""
    baseline = ARMS["then fine-tuned on trusted"]
    return max(RATES, key=lambda rate: sum(baseline(Runs(folder, name, 0, rate))["validation"] for name in REAL))


def table(title: str, columns: Sequence[str], rows: Iterator[tuple[str, list[str]]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}", flush=True)
    for name, cells in rows:
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def accuracies(
    arms: dict[str, Arm], names: Sequence[str], seeds: int, runs: Callable[[str, int], Runs]
) -> Iterator[tuple[str, list[str]]]:
    for label, arm in arms.items():
        scores = np.array([[arm(runs(name, seed))["test"] for seed in range(seeds)] for name in names])
        yield label, [f"{own.mean():.1f}" + (f" ± {own.std(ddof=1):.1f}" if seeds > 1 else "") for own in scores]


def with_trusted(checked: int | str) -> dict[str, Arm]:
    return {
        f"{checked}: then fine-tuned on trusted": lambda runs: runs.fine_tuned("noisy", checked),
        f"{checked}: auto": lambda runs: runs.method("auto", checked),
    }


def on_missing_classes(runs: Runs, arm: Arm) -> str:
    """Test accuracy on the classes that no trusted row has."""
    gold = np.array(list(data(runs.name, "test")["gold"]))
    missing = ~np.isin(gold, list(runs.rows.select(runs.checked_rows(100))["gold"]))
    right = np.array(runs.task.labels)[arm(runs)["predictions"]] == gold
    return f"{100 * right[missing].mean():.1f}"


def main() -> None:
    args = arguments(__doc__)
    rate = tuned_rate(args.results)
    tiny = partial(Runs, args.results, learning_rate=rate)
    mini = partial(Runs, args.results, learning_rate=MINI_RATE, model=MINI)
    few, auto, plain = args.side_seeds, ARMS["auto"], ARMS["noisy labels only"]
    print(f"{machine()}; learning rate {rate}")
    table("100 trusted rows", REAL, accuracies(ARMS, REAL, args.seeds, tiny))
    table("every method", REAL, accuracies(ARMS | OTHER_ARMS, REAL, few, tiny))
    table("nothing to gain", NOTHING_TO_GAIN, accuracies({"plain": plain, "auto": auto}, NOTHING_TO_GAIN, few, tiny))
    table("injected noise", INJECTED, accuracies(ARMS, INJECTED, few, tiny))
    banking = [name for name in INJECTED if name.startswith("banking")]
    missing = ((label, [on_missing_classes(tiny(name, 0), arm) for name in banking]) for label, arm in ARMS.items())
    table("classes without a trusted row", banking, missing)
    table(
        "trusted rows", REAL, accuracies(with_trusted("audit") | with_trusted(20) | with_trusted(500), REAL, few, tiny)
    )
    costs = [
        np.mean([auto(tiny(n, s))["seconds"] / plain(tiny(n, s))["seconds"] for s in range(args.seeds)]) for n in REAL
    ]
    masking = [tiny(name, 0).masking_cost()["ratio"] for name in REAL]
    ratios = {"auto, in plain trainings": costs, "a masking step, in plain steps": masking}
    table("processor time", REAL, ((label, [f"{ratio:.2f}" for ratio in own]) for label, own in ratios.items()))
    table("MiniLM", REAL[:1], accuracies(ARMS, REAL[:1], 1, mini))


if __name__ == "__main__":
    main()
