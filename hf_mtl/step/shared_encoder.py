"""The Gram matrix of the tasks' gradients at the encoder's output, which needs no backward pass through it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels import to_host
from .objective import LossWeight
from .task_objective import MicroBatches, TaskObjective


def output_gram(
    objective: TaskObjective, micro_batches: MicroBatches, loss_weights: Mapping[str, LossWeight], key: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """[tasks, tasks] over the global batch, and the summed losses. Tasks with different rows are orthogonal."""
    names, backbone, process_group = list(loss_weights), objective.model.backbone, objective.process_group
    gram = torch.zeros(len(names), len(names), device=backbone.device)
    sums = torch.zeros(len(names), device=backbone.device)
    one_slot = {name: replace(weight, slot=0) for name, weight in loss_weights.items()}
    seen: dict[int, list[tuple[int, Tensor]]] = {}
    encoder, outputs = backbone.get_encoder() if backbone.config.is_encoder_decoder else backbone, []
    with objective.running(), encoder.register_forward_hook(lambda module, inputs, output: outputs.append(output[0])):
        for number, micro_batch in enumerate(micro_batches):
            rows_of = {name: id(batch.rows) for batch in micro_batch for name in batch.tasks}
            for packed in objective.packed_batches(micro_batch, one_slot, objective.micro_batch_key(key, number)):
                for name, losses, *_ in objective.task_losses(packed):
                    task = names.index(name)
                    sums[task] += losses.detach().sum()
                    loss = losses.sum() * loss_weights[name].multiplier
                    gradient = torch.autograd.grad(loss, outputs[-1], retain_graph=True)[0].float()
                    same_rows = seen.setdefault(rows_of[name], [])
                    same_rows.append((task, gradient))
                    for other, theirs in same_rows:
                        gram[task, other] += (gradient * theirs).sum()
                outputs.clear()
    gram, sums = to_host(process_group.sum(gram), process_group.sum(sums))
    return gram + gram.T - gram.diag().diag(), sums
