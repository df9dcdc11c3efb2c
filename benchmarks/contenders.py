"""From a contender's name to its trainer."""

from typing import Any

import torch
from transformers import Trainer

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task

from .peers import PEERS
from .workload import STOCK_HEADS, Workload

NO_ONEDNN = "/no-onednn"
_SETTINGS = {NO_ONEDNN: {}, "/no-graphs": {"cuda_graphs": False}, "/compiled": {"torch_compile": True}}


def build(name: str, workload: Workload, arguments: dict[str, Any]) -> Trainer:
    """`name` is a peer, or ours as `METHOD[/SAMPLER][/SETTING]`. `/no-onednn` holds for the whole process."""
    if name in PEERS:
        return PEERS[name](workload, arguments)
    if name.endswith(NO_ONEDNN):
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    for suffix, setting in _SETTINGS.items():
        if name.endswith(suffix):
            name, arguments = name.removesuffix(suffix), arguments | setting
    method, _, sampler = name.partition("/")
    tasks = [
        Task(
            task.name,
            kind="classification" if task.labels else "regression",
            labels=task.labels,
            role="auxiliary" if number else "primary",
        )
        for number, task in enumerate(workload.tasks)
    ]
    choice = {"name": sampler or "all"} | ({"shares": {task.name: 1 for task in tasks}} if sampler == "fixed" else {})
    return MultiTaskTrainer(
        workload.model,
        MultiTaskConfig(
            **STOCK_HEADS, **arguments, gradient_method=method, sampler=choice, max_length=workload.max_length
        ),
        train_dataset={task.name: task.rows for task in workload.tasks},
        tasks=tasks,
    )
