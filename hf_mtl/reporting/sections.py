"""What the page says about a run, a comparison, a grouping and an audit."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..redaction import without_secrets
from . import figures
from .card import Record
from .logs import RunLog, by_task
from .standings import breakdown_blocks, remarks, standings, standings_table
from .summaries import Table, comparison_summary, grouping_summary, number

Saved = Mapping[str, Any]

_CURVES = {
    "probability": ("Sampler's policy", "Each task's chance in the next draw from its pool."),
    "weight": ("Method weights", "What each task's gradient was multiplied by in the shared update."),
    "gradient_norm": ("Gradient norms", "Over the shared parameters, before any weighting."),
    "masked": ("Masked share", "The share of labels left out for disagreeing with the trusted rows."),
}
_SETTINGS = (
    *("sampler", "loss_scaling", "gradient_method", "noise_method", "learning_rate", "per_device_train_batch_size"),
    "seed",
)
_MOST_NETWORKS = 100
_MOST_CLASSES = 20
_MOST_SOURCES = 200
_LONGEST_CELL = 300


@dataclass
class Section:
    title: str
    blocks: Sequence[str | Table | figures.Image]


def run_sections(state: Saved, results: Saved, settings: Saved, manifest: Saved) -> Iterator[Section]:
    log = RunLog(state["log_history"], (task["name"] for task in manifest.get("tasks", ())))
    facts = [
        f"{state['global_step']:,} steps",
        *(f"{key} {_setting(settings[key])}" for key in _SETTINGS if key in settings),
    ]
    latest = {key: curve[max(curve)] for key, curve in log.plain.items()}
    numbers = {key: value for key, value in results.items() if isinstance(value, int | float)}  # not lists by class
    yield Section("Run", [" · ".join(facts), _scores(log, latest | numbers)])
    if not log.plain["loss"]:
        yield Section("Curves", ["The run logged no training steps. Set logging_steps below its length."])
        return
    evaluated = by_task(log.plain, log.tasks, "eval_")
    panels = {
        task: {"training": log.curves["loss"].get(task, {}), "validation": evaluated.get(task, {}).get("loss", {})}
        for task in log.tasks
    } or {"loss": {"training": log.plain["loss"], "validation": log.plain["eval_loss"]}}
    panels = {task: {kind: curve for kind, curve in curves.items() if curve} for task, curves in panels.items()}
    yield Section("Losses", [figures.curve_panels(panels)])
    metrics = {
        task: {metric: curve for metric, curve in curves.items() if metric != "loss" and len(curve) > 1}
        for task, curves in evaluated.items()
    }
    if metrics := {task: curves for task, curves in metrics.items() if curves}:
        yield Section("Validation scores", [figures.curve_panels(metrics)])
    if len(log.curves["share"]) > 1:
        shares = figures.task_curves(log.curves["share"], log.tasks, stacked=True)
        yield Section("Sampling shares", ["Each task's share of the batches between two log entries.", shares])
    if len(log.tasks) > 1:
        yield Section("Gradient conflicts", _conflicts(log))
    for figure, (title, meaning) in _CURVES.items():
        fewest_tasks = 2 if figure == "weight" else 1  # a lone task's weight says nothing
        if len(log.curves[figure]) >= fewest_tasks:
            yield Section(title, [meaning, figures.task_curves(log.curves[figure], log.tasks)])


def baseline_sections(record: Record) -> Iterator[Section]:
    if found := [one for one in standings(record, record.scores) if one.baselines]:
        yield Section("Baselines", [standings_table(found), *remarks(found)])


def breakdown_sections(breakdowns: Saved) -> Iterator[Section]:
    for task, found in breakdowns.get("tasks", {}).items():
        if blocks := list(breakdown_blocks(found, _MOST_CLASSES, _LONGEST_CELL)):
            yield Section(f"Classes and mistakes: {task} ({found['split']})", blocks)


def source_sections(by_task: Saved) -> Iterator[Section]:
    for task, sources in by_task.items():
        ranked = sorted(sources, key=lambda name: (sources[name]["accuracy"] is None, sources[name]["accuracy"], name))
        shown = {name: sources[name] for name in ranked[:_MOST_SOURCES]}
        uses = Counter(label for source in shown.values() for label in source["accuracy_by_class"])
        classes = sorted(label for label, _ in uses.most_common(_MOST_CLASSES))
        rows = [
            [
                *(_cell(name), number(source["accuracy"], ".1%"), number(source["coverage"], ".1%")),
                *(f"{source['votes']:,}", *(number(source["accuracy_by_class"].get(k), ".1%") for k in classes)),
            ]
            for name, source in shown.items()
        ]
        meaning = "Each source's estimated accuracy, in all and by class, and the share that it voted on. Worst first."
        if len(ranked) > len(shown) or len(uses) > len(classes):
            meaning += f" All {len(ranked):,} sources and their classes are in sources.json."
        yield Section(f"Sources: {task}", [meaning, Table(["source", "accuracy", "coverage", "votes", *classes], rows)])


def _setting(value: Any) -> str:
    """As a recipe would have it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_setting(item)}" for key, item in value.items()) + "}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _scores(log: RunLog, results: Saved) -> Table | str:
    splits = [by_task(results, log.tasks, prefix) for prefix in ("eval_", "test_")]
    rows = [
        [task, metric, *(number(split.get(task, {}).get(metric)) for split in splits)]
        for task in log.tasks
        for metric in dict.fromkeys(metric for split in splits for metric in split.get(task, ()))
    ]
    rows = rows or [  # a stock script's metrics name no task
        ["", key.removeprefix("eval_"), number(value), number(results.get(key.replace("eval", "test", 1)))]
        for key, value in results.items()
        if key.startswith("eval_") and not key.endswith(("_second", "time"))
    ]
    return Table(["task", "metric", "validation", "test"], rows) if rows else "No scores were saved."


def _conflicts(log: RunLog) -> list[str | figures.Image]:
    cosines = log.cosines()
    if np.isnan(cosines).all():
        return [
            "This run logged no gradient cosines. They are known only for steps that take several tasks and keep "
            "their gradients apart, as projection, metabalance, mgda and unit_norm do. A plain sum does not."
        ]
    meaning = (
        "The mean cosine between two tasks' gradients on the shared parameters. Red pairs pull against each other."
    )
    return [meaning, figures.heat_map(cosines, log.tasks)]


def comparison_sections(comparison: Saved) -> Iterator[Section]:
    verdicts, efforts, winner, *terms = comparison_summary(comparison)
    yield Section("Comparison", [winner, efforts])
    plot = figures.differences(comparison["tasks"])
    yield Section(f"Differences from {comparison['baseline']}", [plot, verdicts])
    changes = [
        [name, ", ".join(f"{key}: {_setting(value)}" for key, value in without_secrets(variant["settings"]).items())]
        for name, variant in comparison["variants"].items()
        if variant.get("settings")
    ]
    yield Section("Terms", [*terms, *[Table(["variant", "changes to the recipe"], changes)] * bool(changes)])


def grouping_sections(grouping: Saved) -> Iterator[Section]:
    models, serving, *terms = grouping_summary(grouping)
    yield Section("Grouping", [*terms, models, serving])
    if affinities := grouping.get("affinities"):
        plot = figures.heat_map(
            np.array(affinities["values"], dtype=float), affinities["tasks"], ("a step on", "helps")
        )
        meaning = "The share of a task's loss that a step on another removes, over the learning rate. Red steps hurt."
        yield Section("Task affinities", [meaning, plot])
    tasks, split = list(grouping["serving"]), "early" if grouping["method"] == "esa" else "validation"
    rows = [
        [network["name"], f"{network['cost']:g}", *(number(network[split].get(task)) for task in tasks)]
        for network in grouping["networks"]
        if network[split]
    ]
    meaning = f"On validation{', after a brief training' * (split == 'early')}. Lower is better."
    meaning += f" The first {_MOST_NETWORKS} of {len(rows):,} are listed." * (len(rows) > _MOST_NETWORKS)
    yield Section("Measured networks", [meaning, Table(["network", "cost", *tasks], rows[:_MOST_NETWORKS])])


def audit_sections(name: str, summary: Saved, suspects: Mapping[str, Sequence[Any]]) -> Iterator[Section]:
    """`suspects` holds the first rows of the file `name`, by column."""
    counts = f"{summary['rows']:,} rows, {summary['trusted_rows']:,} trusted rows"
    rate = summary["noise_rate"]
    estimate = "This kind of task has no noise rate" if rate is None else f"About {rate:.1%} of the labels are wrong"
    if interval := summary.get("noise_rate_interval"):
        estimate += " ({:.1%} to {:.1%}, if the trusted rows are a random sample)".format(*interval)
    blocks: list[str | Table] = [f"{counts}. {estimate}."]
    if confusions := summary["confusions"]:
        rows = [
            [pair["given"] or "(absent)", pair["suggested"] or "(absent)", f"{pair['count']:,}"] for pair in confusions
        ]
        blocks.append(Table(["given", "suggested", "estimated count"], rows))
    yield Section(f"Label confusions: {name}", blocks)
    if suspects:
        rows = [list(map(_cell, row)) for row in zip(*suspects.values(), strict=True)]
        yield Section(f"Top suspects: {name}", [Table([*suspects], rows)])


def _cell(value: Any) -> str:
    text = "" if value is None else " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text[:_LONGEST_CELL] + "…" * (len(text) > _LONGEST_CELL)
