"""Evaluate each task by its own metrics."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from transformers.trainer_utils import speed_metrics

from ..config import MultiTaskConfig
from ..errors import UserError
from ..gradients.process_group import ProcessGroup
from ..modeling.model import MultiTaskModel
from ..tasks import Task
from ..tasks.kinds.language import LanguageKind
from ..tasks.votes import all_tallied
from . import task_data
from .evaluation import EvaluationSet, spread_over
from .tokens import Tokenizer


class Evaluator:
    def __init__(
        self, args: MultiTaskConfig, tasks: Sequence[Task], tokenizer: Tokenizer, process_group: ProcessGroup
    ) -> None:
        self._args = args
        self._tasks = tasks
        self._tokenizer = tokenizer
        self._process_group = process_group

    def refuse_generating(self, obstacle: str) -> None:
        for task in self._tasks:
            if isinstance(task.spec, LanguageKind) and task.spec.generates(task):
                raise UserError(
                    f"{obstacle} cannot generate texts to score {task.name!r}. Set the task's metric to 'perplexity'."
                )

    def prepare(self, dataset: Any, argument: str, *, scored: bool = True, quiet: bool = False) -> EvaluationSet:
        """Check and tokenise what the user passed as `argument`."""
        datasets = task_data.datasets_by_task(argument, dataset, self._tasks)
        # Predictions are for the rows as they are given, so those are not gathered into items.
        datasets = all_tallied([task for task in self._tasks if scored or not task.annotator], datasets)
        return EvaluationSet(self._tokenizer, self._tasks, datasets, scored=scored, quiet=quiet)

    def score(
        self,
        model: MultiTaskModel,
        data: EvaluationSet,
        prefix: str,
        *,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        compute_metrics: Any = None,
        preprocess: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Each task's logits, and the metrics. The last two arguments are `Trainer`'s."""
        start, size, smoothing = time.time(), self._args.per_device_eval_batch_size, self._args.label_smoothing_factor
        with autocast():
            logits = data.logits(model, self._process_group, size)
            spread = partial(spread_over, self._process_group)
            scores = data.scores(model, logits, label_smoothing=smoothing, batch_size=size, spread=spread)
        functions = task_data.by_task("compute_metrics", compute_metrics, self._tasks)
        for task in (task for task in data.labelled if task.name in functions):
            computed = functions[task.name](data.arrays(task, logits[task.name], preprocess))
            scores.update({f"{task.name}_{name}": float(value) for name, value in computed.items()})
        if self._args.prediction_loss_only:
            scores = {name: value for name, value in scores.items() if name.endswith(("loss", "score"))}
        metrics = {f"{prefix}_{name}": value for name, value in scores.items()}
        return logits, metrics | speed_metrics(prefix, start, num_samples=data.rows)
