"""The model, rows and training arguments that all contenders of a comparison are given."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from datasets import Dataset

from . import shared_data
from .device import ON_CPU

# For comparisons with peers that train transformers' own heads, at one learning rate.
STOCK_HEADS = {"pooling": "stock", "head_init": "random", "head_learning_rate_factor": 1.0, "tune_thresholds": False}

MIXES = {
    "mixed": ("rte", "sst2", "mrpc", "cola", "stsb", "trec", "sick", "agnews_crowd"),
    "short": ("sst2", "cola", "trec", "sick"),
    "long": ("rte", "agnews_crowd", "mrpc"),
}


@dataclass
class TaskRows:
    name: str
    rows: Dataset  # `text`, perhaps `text_pair`, and `label`, in the order in which they are trained on
    labels: list[str] | None  # None for regression


@dataclass
class Workload:
    """The first task is primary, the others are auxiliary. A step takes one batch of each."""

    model: str
    tasks: list[TaskRows]
    steps: int
    batch_size: int
    max_length: int
    bf16: bool = field(default=not ON_CPU, kw_only=True)

    def arguments(self, output_dir: str) -> dict[str, Any]:
        return {
            "output_dir": output_dir,
            "max_steps": self.steps,
            "per_device_train_batch_size": self.batch_size,
            "train_sampling_strategy": "sequential",
            "learning_rate": 5e-5,
            "warmup_steps": 0,
            "optim": "adamw_torch_fused",
            "use_cpu": ON_CPU,
            "bf16": self.bf16,
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
        }


def real_tasks(mix: str, count: int, rows: int) -> list[TaskRows]:
    """`count` tasks of `rows` shuffled rows each. A set that is used again goes on to its next rows."""
    names = MIXES[mix]
    sets = {name: shared_data.load(name) for name in names[:count]}
    tasks = []
    for number in range(count):
        use, position = divmod(number, len(names))
        data = sets[names[position]]
        order = np.random.default_rng(position).permutation(len(data))
        chosen = order.take(np.arange(use * rows, (use + 1) * rows), mode="wrap")
        labels = None if data.features["label"].dtype == "float64" else sorted(data.unique("label"))
        columns = [column for column in ("text", "text_pair", "label") if column in data.column_names]
        own = Dataset.from_dict(data.select_columns(columns)[chosen])
        tasks.append(TaskRows(f"{names[position]}_{use}", own, labels))
    return tasks
