"""The rows and the trainers of the cases that a stock task model can serve."""

from typing import Any

import numpy as np
from datasets import Dataset
from transformers import Trainer

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task

from . import shared_data
from .one_head_peers import PEERS, OneHeadWorkload
from .workload import STOCK_HEADS, TaskRows


def task_rows(name: str, count: int, text: str = "text", label: str = "label", *, classes: bool = True) -> TaskRows:
    """`count` shuffled rows of a real set, which is repeated if it has fewer."""
    data = shared_data.load(name)
    cells = data[np.random.default_rng(0).permutation(len(data)).take(np.arange(count), mode="wrap")]
    labels = np.unique(np.hstack(data[:][label])).tolist() if classes else None
    return TaskRows(f"{name}_{label}", Dataset.from_dict({"text": cells[text], "label": cells[label]}), labels)


def multi_task_trainer(
    workload: OneHeadWorkload, arguments: dict[str, Any], trusted: Dataset | None = None
) -> MultiTaskTrainer:
    label = "text" if workload.kind == "causal_lm" else "label"
    tasks = [
        Task(task.name, workload.kind, "text", "", label, "auxiliary" if number else "primary", labels=task.labels)
        for number, task in enumerate(workload.tasks)
    ]
    return MultiTaskTrainer(
        workload.model,
        MultiTaskConfig(
            **STOCK_HEADS,
            **arguments,
            sampler="all",
            max_length=workload.max_length,
            model_init_kwargs={"dtype": str(workload.dtype).removeprefix("torch.")},
        ),
        train_dataset={task.name: task.rows for task in workload.tasks},
        tasks=tasks,
        trusted_dataset=trusted,
        peft_config=workload.lora(),
    )


def build(name: str, workload: OneHeadWorkload, arguments: dict[str, Any]) -> Trainer:
    """`name` is a peer, or one of our gradient methods."""
    if name in PEERS:
        return PEERS[name](workload, arguments)
    return multi_task_trainer(workload, arguments | {"gradient_method": name})
