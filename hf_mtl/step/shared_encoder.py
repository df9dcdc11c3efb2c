"""The Gram matrix of the tasks' gradients at the encoder's output, which needs no backward pass through it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .passes import MicroBatches, Passes, Route


def output_gram(
    passes: Passes, micro_batches: MicroBatches, routes: Mapping[str, Route], key: Sequence[int]
) -> tuple[Tensor, dict[str, float]]:
    """[tasks, tasks] over the global batch, and the summed losses. Tasks with different rows are orthogonal."""
    names = list(routes)
    gram = torch.zeros(len(names), len(names), device=passes.model.device)
    sums = torch.zeros(len(names), device=passes.model.device)
    together = {name: replace(route, slot=0) for name, route in routes.items()}
    seen: dict[int, list[tuple[int, Tensor]]] = {}
    backbone, outputs = passes.model.backbone, []
    encoder = backbone.get_encoder() if backbone.config.is_encoder_decoder else backbone
    with passes.session(), encoder.register_forward_hook(lambda module, inputs, output: outputs.append(output[0])):
        for pack in passes.packs(micro_batches, together, key):
            for answer, losses in passes.answers(pack):
                own = names.index(answer.task)
                sums[own] += losses.detach().sum()
                loss = losses.sum() * routes[answer.task].multiplier
                gradient = torch.autograd.grad(loss, outputs[-1], retain_graph=True)[0].float()
                same_rows = seen.setdefault(id(pack.parts[answer.part].rows), [])
                same_rows.append((own, gradient))
                for other, theirs in same_rows:
                    gram[own, other] += (gradient * theirs).sum()
            outputs.clear()
    gram = passes.team.total(gram).cpu().double()
    return gram + gram.T - gram.diag().diag(), dict(zip(names, passes.team.total(sums).tolist(), strict=True))
