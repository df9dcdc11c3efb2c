"""Score a model's tasks on their evaluation data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from ..batching.table import TokenTable
from ..gradients.process_group import ProcessGroup
from ..modeling.model import MultiTaskModel
from ..modeling.scoring import require_labels, task_scores, unit_counts
from ..step.model_outputs import gathered_logits
from ..tasks import BLANK, Task, label_column, main_score
from .task_data import sharing_input
from .tokens import Tokenizer


def spread_over(process_group: ProcessGroup, function: Callable[[np.ndarray], list[str]], rows: int) -> list[str]:
    """Each rank takes its own rows, and every rank gets all results."""
    local = function(np.array_split(np.arange(rows), process_group.size)[process_group.rank])
    return [item for shard in process_group.gather(local) for item in shard]


class EvaluationSet:
    """One split of some of the tasks, checked and tokenised once."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tasks: Sequence[Task],
        datasets: Mapping[str, Dataset],
        *,
        scored: bool = True,
        quiet: bool = False,
    ) -> None:
        """Unless `scored`, a task's data may lack its label column. If `quiet`, cut rows are not reported."""
        self.datasets = datasets
        self.tasks = [task for task in tasks if task.name in datasets]
        self.labelled = [t for t in self.tasks if scored or label_column(t, datasets[t.name].column_names)]
        for task in self.labelled:
            require_labels(task, datasets[task.name])
        self._groups = sharing_input(self.tasks, datasets)
        self.tables: dict[str, TokenTable] = {}
        for group in self._groups:
            table = tokenizer(datasets[group[0].name], group, None if quiet else "evaluation")
            self.tables.update({task.name: table for task in group})

    @property
    def rows(self) -> int:
        return sum(len(self.tables[group[0].name]) for group in self._groups)

    def metric_names(self, model: MultiTaskModel) -> list[str]:
        """The keys of `scores`, found by scoring made-up outputs."""
        units = {task.name: sum(unit_counts(self.tables[task.name], task)) for task in self.labelled}
        logits = {task.name: torch.zeros(units[task.name], task.spec.outputs(task)) for task in self.labelled}
        return list(self.scores(model, logits, spread=lambda generate, rows: ["text"] * rows))

    def logits(self, model: MultiTaskModel, process_group: ProcessGroup, batch_size: int) -> dict[str, Tensor]:
        logits = {}
        for group in self._groups:
            logits.update(gathered_logits(model, self.tables[group[0].name], group, process_group, batch_size))
        return logits

    def scores(self, model: MultiTaskModel, logits: Mapping[str, Tensor], **options: Any) -> dict[str, float]:
        """`<task>_<metric>`, and `loss` and `score` as means over the primary tasks. `options` go to `task_scores`."""
        by_task = [
            (
                task,
                task_scores(
                    model, task, self.datasets[task.name], self.tables[task.name], logits[task.name], **options
                ),
            )
            for task in self.labelled
        ]
        scores = {f"{task.name}_{name}": value for task, found in by_task for name, value in found.items()}
        if primary := [(task, found) for task, found in by_task if task.primary]:
            scores["loss"] = float(np.mean([found["loss"] for _, found in primary]))
            scores["score"] = float(np.mean([main_score(task, found) for task, found in primary]))
        return scores

    def arrays(self, task: Task, logits: Tensor, preprocess: Callable[..., Any] | None = None) -> EvalPrediction:
        """Logits and labels in the stock shapes: a line for each row, with tags padded by -100."""
        table = self.tables[task.name]
        if task.spec.language_model:  # the tokens' losses, in one line
            return EvalPrediction(logits[:, 0].numpy(), logits[:, 1].long().numpy())
        labels = table.targets(task.name)
        if task.spec.categorical and labels.is_floating_point():
            labels = labels.argmax(1).where(labels.any(1), BLANK)
        if task.spec.per_word:
            counts = unit_counts(table, task)
            logits, labels = (pad_sequence(list(t.split(counts)), True, BLANK) for t in (logits, labels))
        elif labels.shape[1:] == (1,):
            labels = labels[:, 0]
        return EvalPrediction((preprocess(logits, labels) if preprocess else logits).numpy(), labels.numpy())
