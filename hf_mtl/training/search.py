"""What a hyperparameter search optimises. `Trainer` would by default minimise the sum of all metrics."""

from collections.abc import Callable
from operator import itemgetter

from transformers import TrainingArguments

type SearchObjective = Callable[[dict[str, float]], float]


def search_objective(
    args: TrainingArguments, best_metric: str, objective: SearchObjective | None, direction: str | list[str] | None
) -> tuple[SearchObjective | None, str | list[str]]:
    """The objective and the direction. `best_metric`, "score" or "loss", stands in for `metric_for_best_model`."""
    if objective is not None:
        return objective, direction or "minimize"
    metric, greater = args.metric_for_best_model, args.greater_is_better
    if metric is None:
        metric, greater = best_metric, best_metric == "score"
    natural = "maximize" if greater else "minimize"
    if direction not in (None, natural):
        if direction != "minimize" and best_metric != "score":
            return None, direction  # `Trainer`'s sum of a script's own metrics
        metric = "loss" if direction == "minimize" else "score"
    return itemgetter(f"eval_{metric.removeprefix('eval_')}"), direction or natural
