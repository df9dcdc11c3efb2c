"""Score a task with its kind's metrics and those that it names."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any

import torch
lazy import evaluate

from ..options import ERROR_METRICS
from .base import Task

_LOWER_IS_BETTER = re.compile(rf"(^|_)({ERROR_METRICS})(_|$)", re.I)


def score(task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
    """The task's metrics over the labelled rows, its main metric first. Empty if no row is labelled."""
    built_in = task.spec.metrics(task, predictions, cells)
    if not built_in:
        return {}
    scores: dict[str, float] = {}
    for metric, options in requested_metrics(task):
        if metric in task.spec.metric_names and not _module_options(options):
            scores.update({metric: built_in[metric]} if metric in built_in else {})  # a perplexity needs no predictions
            continue
        for name, value in _compute(task, metric, options, predictions, cells).items():
            # One metric may be asked for twice, with different options.
            scores["_".join([name, *map(str, options.values())]) if name in scores else name] = value
    return scores | {name: value for name, value in built_in.items() if name not in scores}


def main_score(task: Task, scores: Mapping[str, float]) -> float:
    """The first of `scores`, made higher-is-better: an error negated, a perplexity inverted. NaN without any."""
    name, value = next(iter(scores.items()), ("", math.nan))
    if name == "perplexity":
        return 1 / value
    options = next((options for _, options in requested_metrics(task)), {})
    return value if options.get("greater_is_better", not _LOWER_IS_BETTER.search(name)) else -value


def load_metrics(task: Task) -> None:
    """Load the metrics that a resolved task names and try them on made-up rows, so that none fails after training."""
    for metric, options in requested_metrics(task):
        if metric in task.spec.metric_names and not _module_options(options):
            continue
        rows = _trial_rows(task)
        try:
            scores = _compute(replace(task, label_format="names"), metric, options, rows, rows)
        except Exception as error:  # a metric is foreign code, and may raise anything
            choices = f", or choose from: {', '.join(task.spec.metric_names)}" if task.spec.metric_names else ""
            raise task.error(
                f"the metric {_name(metric)!r} cannot be used ({str(error).strip():.300}). Check its name and options, "
                f"or give the path of a local `evaluate` script{choices}."
            ) from error
        if not scores:
            raise task.error(f"the metric {_name(metric)!r} gives no single number. Set an option such as `average`.")


def requested_metrics(task: Task) -> list[tuple[Any, dict[str, Any]]]:
    """Each named metric or module, with its options."""
    if task.metric is None:
        return []
    requests = []
    for entry in task.metric if isinstance(task.metric, list | tuple) else [task.metric]:
        options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        metric = options.pop("name", None)
        if not isinstance(metric, str) and not hasattr(metric, "compute"):
            raise task.error(
                "`metric` must be a name, an `evaluate` module, a mapping with `name`, or a list of these."
            )
        requests.append((metric, options))
    return requests


def _module_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != "greater_is_better"}


def _name(metric: Any) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "name", type(metric).__name__)


@cache
def _load(name: str, config_name: str | None) -> Any:
    return evaluate.load(name, config_name, keep_in_memory=True)


def _compute(
    task: Task, metric: Any, options: Mapping[str, Any], predictions: Sequence[Any], cells: Sequence[Any]
) -> dict[str, float]:
    """One module's scalar results, the main one first."""
    options = _module_options(options)
    module = _load(metric, options.pop("config_name", None)) if isinstance(metric, str) else metric
    features = getattr(module, "features", None) or {}
    feature = (features[0] if isinstance(features, list) else features).get("predictions")
    predicted, true = task.spec.metric_inputs(task, predictions, cells, feature)
    results = module.compute(predictions=predicted, references=true, **options)
    scores = {name: float(value) for name, value in results.items() if isinstance(value, Real)}
    main = [name for name in (_name(module), "overall_f1") if name in scores]  # seqeval lists precision first
    return {name: scores[name] for name in (*main, *scores)}


def _trial_rows(task: Task) -> list[Any]:
    """Varied predictions, which also serve as their own references."""
    if task.spec.per_word and not task.spec.tags_words:
        return [f"answer number {row} is here" for row in range(8)]
    outputs = task.spec.outputs(task)
    rows = torch.arange(8)
    logits = 4 * torch.nn.functional.one_hot(rows % outputs, outputs) - 2 + rows[:, None] / 8
    return task.spec.decode(task, logits, [1] * len(rows))[0]
