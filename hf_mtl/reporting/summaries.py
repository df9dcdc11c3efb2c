"""A comparison or a grouping in words and tables, for the console and the page alike."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines) + "\n"


def number(value: float | None, form: str = ".4f") -> str:
    return "-" if value is None else format(value, form)


def _with_interval(estimate: Mapping[str, float | None] | None, form: str) -> str:
    if estimate is None:
        return ""
    mean, high = estimate["mean"], estimate["high"]
    return number(mean, form) + ("" if mean is None or high is None else f" ± {high - mean:.4f}")


def comparison_summary(comparison: Mapping[str, Any]) -> list[str | Table]:
    baseline, winner, seeds = comparison["baseline"], comparison["winner"], len(comparison["seeds"])
    verdicts = [
        [
            *(name, variant, f"{task['split']} {task['metric']}", _with_interval(result["score"], ".4f")),
            *(_with_interval(result.get("difference"), "+.4f"), result.get("verdict", "baseline")),
        ]
        for name, task in comparison["tasks"].items()
        for variant, result in task["results"].items()
    ]
    efforts = [
        [
            *(variant, number(result["validation_score"]), str(result["models"]), f"{result['training_rows']:,}"),
            *(f"{result['steps']:,}", f"{result['seconds']:,.1f}"),
        ]
        for variant, result in comparison["variants"].items()
    ]
    return [
        Table(["task", "variant", "metric", "mean", f"against {baseline}", "verdict"], verdicts),
        Table(["variant", "validation score", "models", "training rows", "steps", "seconds"], efforts),
        f"Best on validation: {winner}. To train it: "
        + "; ".join(f"hf-mtl train {shlex.quote(path)}" for path in comparison["recipes"]),
        f"Equal compute: each joint variant trains on {comparison['training_rows']:,} rows, counted over all tasks. "
        "Alone, each task gets as many of its rows as in the recipe's run.",
        f"Intervals are {comparison['confidence']:.0%}, over {seeds} paired seed{'s' * (seeds > 1)}. "
        "They cover the luck of training, not of the choice of test rows.",
        *comparison["notes"],
    ]


def grouping_summary(grouping: Mapping[str, Any]) -> list[str | Table]:
    measure = "loss" if grouping["measure"] == "loss" else "negated score"
    models = {model["name"]: (str(index), model) for index, model in enumerate(grouping["models"], 1)}
    listing = [
        [index, name, f"{model['cost']:g}", ", ".join(model["serves"]), model["recipe"] or "-"]
        for name, (index, model) in models.items()
    ]
    splits = ("validation", "test")
    serving = [
        [task, models[name][0], *(number((models[name][1][split] or {}).get(task)) for split in splits)]
        for task, name in grouping["serving"].items()
    ]
    serving.append(["total", "", *(number(grouping[f"{split}_total"]) for split in splits)])
    blocks: list[str | Table] = [
        Table(["model", "network", "cost", "serves", "recipe"], listing),
        Table(["task", "served by model", *(f"{split} {measure}" for split in splits)], serving),
        f"Method {grouping['method']}: the models cost {grouping['cost']:g} of a budget of {grouping['budget']:g}.",
    ]
    if search := grouping.get("search"):
        blocks.append(
            f"The search took {search['runs']} run{'s' * (search['runs'] > 1)} and {search['seconds']:,.0f} s."
        )
    if grouping["gap"]:
        blocks.append(f"The solver stopped short of a proof: a choice may be better by up to {grouping['gap']:.3g}.")
    return blocks
