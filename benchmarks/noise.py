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
    parser.add_argument("--seeds", type=int, default=3)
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


def on_missing_classes(runs: Runs, arm: Arm) -> float:
    """Test accuracy on the classes that no trusted row has."""
    gold = np.array(list(data(runs.name, "test")["gold"]))
    missing = ~np.isin(gold, list(runs.rows.select(runs.checked_rows(100))["gold"]))
    right = np.array(runs.task.labels)[arm(runs)["predictions"]] == gold
    return 100 * right[missing].mean()


def main() -> None:
    args = arguments(__doc__)
    rate = tuned_rate(args.results)
    tiny = partial(Runs, args.results, learning_rate=rate)
    mini = partial(Runs, args.results, learning_rate=MINI_RATE, model=MINI)
    seeds, harmless = args.seeds, {"plain": ARMS["noisy labels only"], "auto": ARMS["auto"]}
    print(f"{machine()}; learning rate {rate}")
    table("100 trusted rows", REAL, accuracies(ARMS | OTHER_ARMS, REAL, seeds, tiny))
    table("nothing to gain", NOTHING_TO_GAIN, accuracies(harmless, NOTHING_TO_GAIN, seeds, tiny))
    table("injected noise", INJECTED, accuracies(ARMS, INJECTED, seeds, tiny))
    banking = [name for name in INJECTED if name.startswith("banking")]
    missing = (
        (label, [f"{np.mean([on_missing_classes(tiny(name, s), arm) for s in range(seeds)]):.1f}" for name in banking])
        for label, arm in ARMS.items()
    )
    table("classes without a trusted row", banking, missing)
    others = with_trusted("audit") | with_trusted(20) | with_trusted(500)
    table("trusted rows", REAL, accuracies(others, REAL, seeds, tiny))
    costs = {"auto, in plain trainings": Runs.auto_cost, "a masking step, in plain steps": Runs.masking_cost}
    ratios = ((label, [f"{cost(tiny(name, 0))['ratio']:.2f}" for name in REAL]) for label, cost in costs.items())
    table("processor time", REAL, ratios)
    table("MiniLM", REAL[:1], accuracies(ARMS, REAL[:1], seeds, mini))
    table("MiniLM, one seed", REAL[1:], accuracies(ARMS, REAL[1:], 1, mini))


if __name__ == "__main__":
    main()
