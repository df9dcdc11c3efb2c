"""Score a model's tasks on their evaluation data."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from ..data.rows import RowSource
from ..data.table import TokenTable
from ..data.tokenizing import place
from ..gradients.shards import reshard
from ..gradients.team import Team
from ..modeling.inference import require_labels, row_logits, task_scores, unit_counts
from ..modeling.model import MultiTaskModel
from ..tasks import BLANK, Task, headline, label_cells, label_column, unknown_labels
from .task_data import sharing_input
from .tokens import Tokenizer

logger = logging.getLogger("hf_mtl")


def shared_logits(
    model: MultiTaskModel, source: RowSource, tasks: Sequence[Task], team: Team, batch_size: int | None
) -> dict[str, Tensor]:
    """Each task's logits for all rows. Every row counts on exactly one rank, and every rank gets all of them."""
    own = np.array_split(np.arange(len(source)), team.size)[team.rank]
    # FSDP needs equally many passes on all ranks, so a rank that is one row short runs a spare one.
    spare = np.zeros(-(-len(source) // team.size) - len(own), dtype=np.int64)
    logits = row_logits(model, source, tasks, batch_size, np.concatenate([own, spare]))
    for task in tasks if len(spare) else ():
        logits[task.name] = logits[task.name][
            : len(logits[task.name]) - source.take(spare).unit_counts(task.spec.per_word).sum()
        ]
    reshard(model)
    shards = team.gather(logits)
    return {task.name: torch.cat([shard[task.name] for shard in shards]) for task in tasks}


class EvaluationSet:
    """One split of some of the tasks, checked and tokenised once."""

    def __init__(
        self, tokenizer: Tokenizer, tasks: Sequence[Task], datasets: Mapping[str, Dataset], *, scored: bool = True
    ) -> None:
        """Unless `scored`, a task's data may lack its label column."""
        self.datasets = datasets
        self.tasks = [task for task in tasks if task.name in datasets]
        self.labelled = [t for t in self.tasks if scored or label_column(t, datasets[t.name].column_names)]
        for task in self.labelled:
            dataset = datasets[task.name]
            require_labels(task, dataset)
            for label, row in list(unknown_labels(task, label_cells(task, dataset)).items())[:20]:
                logger.warning("%s: %r is no training label, and counts as a miss.", place(dataset, task, row), label)
        self._groups = sharing_input(self.tasks, datasets)
        self.tables: dict[str, TokenTable] = {}
        for group in self._groups:
            table = tokenizer(datasets[group[0].name], group)
            self.tables.update({task.name: table for task in group})

    @property
    def rows(self) -> int:
        return sum(len(self.tables[group[0].name]) for group in self._groups)

    def metric_names(self) -> list[str]:
        """The keys of `scores`, found by scoring made-up logits."""
        logits = {}
        for task in self.labelled:
            outputs = len(task.spec.head_config(task)["id2label"])
            logits[task.name] = torch.zeros(sum(unit_counts(self.tables[task.name], task)), outputs)
        return list(self.scores(logits, 0.0))

    def logits(self, model: MultiTaskModel, team: Team, batch_size: int) -> dict[str, Tensor]:
        logits = {}
        for group in self._groups:
            logits.update(shared_logits(model, self.tables[group[0].name], group, team, batch_size))
        return logits

    def scores(self, logits: Mapping[str, Tensor], label_smoothing: float) -> dict[str, float]:
        """`<task>_<metric>`, and `loss` and `score` as means over the primary tasks."""
        by_task = [
            (
                task,
                task_scores(task, self.datasets[task.name], self.tables[task.name], logits[task.name], label_smoothing),
            )
            for task in self.labelled
        ]
        scores = {f"{task.name}_{name}": value for task, own in by_task for name, value in own.items()}
        if primary := [(task, own) for task, own in by_task if task.primary]:
            scores["loss"] = float(np.mean([own["loss"] for _, own in primary]))
            scores["score"] = float(np.mean([headline(task, own) for task, own in primary]))
        return scores

    def arrays(self, task: Task, logits: Tensor, preprocess: Callable[..., Any] | None = None) -> EvalPrediction:
        """Logits and labels in the stock shapes: a line for each row, with tags padded by -100."""
        table = self.tables[task.name]
        labels = table.targets(task.name)
        if task.spec.per_word:
            counts = unit_counts(table, task)
            logits, labels = (pad_sequence(list(t.split(counts)), True, BLANK) for t in (logits, labels))
        elif labels.shape[1:] == (1,):
            labels = labels[:, 0]
        return EvalPrediction((preprocess(logits, labels) if preprocess else logits).numpy(), labels.numpy())
