"""How the tasks' heads start, and how fast they learn."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..batching.sources import DataSource
from ..gradients.process_group import ProcessGroup
from ..gradients.shards import local
from ..modeling.model import MultiTaskModel
from ..tasks import Task
from .linear_probe import can_probe, probe_heads

HEADS_GROUP = "heads"  # marks their parameter groups in an optimiser


@torch.no_grad()
def start_at_prior(model: MultiTaskModel, sources: Sequence[DataSource]) -> None:
    """A bias moves slowly, so a head that starts far from its labels' average would bend the backbone instead."""
    for source in sources:
        for task in source.tasks:
            bias = getattr(model.head(task.name).output_layer(task), "bias", None)
            if bias is not None and bias.requires_grad and not bias.any():
                start = task.spec.starting_bias(task, source.some_targets(task))
                bias.copy_(0 if start is None else start)


def start_as_probes(model: MultiTaskModel, sources: Sequence[DataSource], process_group: ProcessGroup) -> list[str]:
    """Returns the names of the tasks whose new heads are now linear probes."""

    def is_ready(task: Task) -> bool:
        head = model.head(task.name)
        return can_probe(task) and all(p.requires_grad for p in head.parameters()) and head.is_new(task)

    probed = []
    for source in sources if not model.parameter_table().has_ties else ():
        names = process_group.broadcast([task.name for task in source.tasks if is_ready(task)])
        if names:
            probe_heads(model, source, [task for task in source.tasks if task.name in names], process_group)
        probed += names
    return probed


def give_heads_their_rate(optimizer: torch.optim.Optimizer, heads: Sequence[Tensor], factor: float) -> None:
    """Move the heads' parameters to groups of their own, after the others."""
    is_head = set(heads).__contains__
    for group in list(optimizer.param_groups) if factor != 1 else ():
        if group.get("lr") is not None and (moved := list(filter(is_head, group["params"]))):
            group["params"] = [parameter for parameter in group["params"] if not is_head(parameter)]
            optimizer.add_param_group(group | {"params": moved, "lr": group["lr"] * factor, HEADS_GROUP: True})


@contextmanager
def restoring(biases: Sequence[Tensor]) -> Iterator[None]:
    kept = [local(bias).clone() for bias in biases]
    yield
    for bias, values in zip(biases, kept, strict=True):
        local(bias).copy_(values)
