"""Compare samplers and methods with single-task training, to choose the `auto` defaults.

Each row gets the same learning rates to choose from, by validation score. Finished runs are reused.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import transformers

from .default_suites import STEPS, STEPS_WITH_AUXILIARIES, SUITES, Member, train
from .measuring import machine

RATES = {"four": (5e-4, 1e-3), "related": (2e-4, 5e-4), "sick": (2e-4, 5e-4)}
TUNING_SEEDS = {"four": 1, "related": 3, "sick": 1}  # `related` is the closest contest
PLAIN = {"sampler": "all", "loss_scaling": "none", "gradient_method": "sum", "max_steps": STEPS_WITH_AUXILIARIES}
ALONE = "single-task"

# Every row of a suite reads as many rows as the single-task models do together.
ALL_PRIMARY: dict[str, dict[str, Any]] = {
    ALONE: {"max_steps": STEPS},
    "proportional": {"sampler": "proportional", "max_steps": 4 * STEPS},
    "temperature": {"sampler": "temperature", "max_steps": 4 * STEPS},
    "uniform": {"sampler": "uniform", "max_steps": 4 * STEPS},
    "all, sum": {"max_steps": STEPS},
    "all, prior": {"loss_scaling": "prior", "max_steps": STEPS},
    "all, unit_norm": {"gradient_method": "unit_norm", "max_steps": STEPS},
}
WITH_AUXILIARIES: dict[str, dict[str, Any]] = {
    ALONE: {},
    **{name: {"gradient_method": name} for name in ("sum", "fade", "projection", "metabalance")},
    "metabalance, fading": {"gradient_method": {"name": "metabalance", "until": 0.7}},
}
ADAPTIVE = {
    f"{name}, {signal}": {"sampler": {"name": name, "signal": signal}, "gradient_method": "metabalance"}
    for name, published in {"exp3": "gain", "flad": "alignment", "counterfactual": "loss"}.items()
    for signal in (published, "learnability")
}

Result = dict[str, Any]


class Runs:
    def __init__(self, cache: Path) -> None:
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.touch()
        self._cache = cache
        self._results = dict(map(json.loads, cache.read_text().splitlines()))

    def _run(self, members: tuple[Member, ...], settings: dict[str, Any]) -> Result:
        key = repr((members, sorted(settings.items())))
        if key not in self._results:
            self._results[key] = train(members, settings)
            with self._cache.open("a") as file:
                print(json.dumps([key, self._results[key]]), file=file)
        return self._results[key]

    def at(self, rate: float, members: tuple[Member, ...], settings: dict[str, Any], seeds: int = 3) -> list[Result]:
        return [self._run(members, PLAIN | settings | {"learning_rate": rate, "seed": seed}) for seed in range(seeds)]

    def best_rate(self, suite: str, members: tuple[Member, ...], settings: dict[str, Any]) -> float:
        def validation(rate: float) -> float:
            results = self.at(rate, members, settings, TUNING_SEEDS[suite])
            return fmean(score for result in results for score in result["validation"].values())

        return max(RATES[suite], key=validation)


def _line(*cells: Any) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _heading(*cells: str) -> str:
    return _line(*cells) + "\n" + "|---" * len(cells) + "|"


def _spread(values: list[float]) -> str:
    return f"{fmean(values):.1f} ± {stdev(values):.1f}"


def scores(runs: Runs, suite: str) -> Iterator[str]:
    members = SUITES[suite]
    primaries = [member for member in members if member.role == "primary"]
    each = [member.name for member in primaries] if len(primaries) > 1 else []
    yield _heading(suite, "rate", "validation", "test", *each)
    for name, settings in (ALL_PRIMARY if primaries == list(members) else WITH_AUXILIARIES).items():
        models = [(member,) for member in primaries] if name == ALONE else [members]
        if suite == "shuffled":  # a user would not know that, so the rate is the one that suits the true labels
            chosen = [runs.best_rate("related", models[0] if name == ALONE else SUITES["related"], settings)]
        else:
            chosen = [runs.best_rate(suite, model, settings) for model in models]
        results = [runs.at(rate, model, settings) for rate, model in zip(chosen, models, strict=True)]
        validation, test = (
            [
                {task: score for model in seed for task, score in model[split].items()}
                for seed in zip(*results, strict=True)
            ]
            for split in ("validation", "test")
        )
        yield _line(
            name,
            ", ".join(f"{rate:g}" for rate in dict.fromkeys(chosen)),
            *(_spread([fmean(seed.values()) for seed in split]) for split in (validation, test)),
            *(f"{fmean(seed[task] for seed in test):.1f}" for task in each),
        )


def shares(runs: Runs, suite: str) -> Iterator[str]:
    """The shuffled task's part of the auxiliaries' draws, in per cent."""
    members = SUITES[suite]
    [shuffled] = [member.name for member in members if member.shuffled]
    yield _heading("sampler, signal", "whole run", "last third", "test")
    for name, settings in ADAPTIVE.items():
        results = runs.at(RATES["related"][-1], members, settings)
        thirds = [
            [100 * own / (1 - primary) for own, primary in zip(r["shares"][shuffled], r["shares"]["sst2"], strict=True)]
            for r in results
        ]
        figures = [fmean(own) for own in thirds], [own[-1] for own in thirds], [r["test"]["sst2"] for r in results]
        yield _line(name, *map(_spread, figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--cache", type=Path, default=Path("out/defaults.jsonl"))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    runs = Runs(args.cache)
    print(machine())
    for suite in args.suites:
        print()
        for line in (shares if suite == "one shuffled" else scores)(runs, suite):
            print(line, flush=True)


if __name__ == "__main__":
    main()
