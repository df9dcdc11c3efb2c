"""Start each new head as the best linear model on the untrained backbone's features (LP-FT, Kumar et al. 2022).

A random head sends random gradients into the backbone, which distort the features that pretraining gave it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..batching.sources import DataSource, weighted
from ..gradients.process_group import ProcessGroup
from ..gradients.shards import sharded_like
from ..modeling.model import MultiTaskModel
from ..step.model_outputs import gathered_logits
from ..tasks import Task

_BATCH_ROWS = 64
_MOST_ROWS = 4096
_MOST_UNITS = 16384
_PENALTIES = (4096.0, 512.0, 64.0, 8.0, 1.0)  # on standardised features, for the summed loss
_FEW_ROWS, _PENALTY_FOR_FEW = 100, 8.0  # with fewer, held-out rows could not tell penalties apart
_ITERATIONS = 12
# The same classes with less confidence. A probe that is sure of its training rows would leave them no gradient.
_SOFTMAX_SCALE = 0.4


def can_probe(task: Task) -> bool:
    """Whether each unit's logits are a linear function of one feature vector."""
    return task.spec.reads in ("rows", "words") and not task.spec.language_model


def probe_heads(model: MultiTaskModel, source: DataSource, tasks: Sequence[Task], process_group: ProcessGroup) -> None:
    """Fit the output layers of these tasks of the source. Every rank calls this, and gets the same weights."""
    index = source.sample(_MOST_ROWS)
    if all(task.spec.per_word for task in tasks):
        index = source.sample(int(len(index) * min(_MOST_UNITS / source.rows.token_counts()[index].sum(), 1)) + 1)
    with _without_output_layers(model, tasks):
        features = gathered_logits(model, source.rows, tasks, process_group, _BATCH_ROWS, index)
    rows = source.rows.take(index)
    for task in tasks:
        unit_rows = torch.from_numpy(np.repeat(np.arange(len(rows)), rows.unit_counts(task.spec.per_word)))
        targets = rows.targets[task.name]
        scales = weighted(task, rows, torch.ones(len(targets)))
        kept = (task.spec.unit_weights(task, targets) * scales > 0).nonzero()[:_MOST_UNITS, 0]
        layer, fitted = model.head(task.name).output_layer(task), None
        assert layer is not None
        if process_group.rank == 0 and len(kept) and features[task.name].isfinite().all():
            has_bias = layer.bias is not None
            fitted = fit_linear(
                task, features[task.name][kept], targets[kept], unit_rows[kept], has_bias=has_bias, scales=scales[kept]
            )
        if fitted := process_group.broadcast(fitted):
            scale = _SOFTMAX_SCALE if task.spec.categorical else 1.0
            for parameter, values in zip((layer.weight, layer.bias), fitted, strict=True):
                if parameter is not None:
                    parameter.detach().copy_(sharded_like(scale * values, parameter))


@contextmanager
def _without_output_layers(model: MultiTaskModel, tasks: Sequence[Task]) -> Iterator[None]:
    """Inside, the tasks' logits are the features that their output layers read."""
    for task in tasks if not model.can_pack else ():
        model.padding(task)  # found now, with the true layers
    layers = {model.head(task.name).output_layer(task) for task in tasks}
    places = [(m, name, child) for m in model.heads.modules() for name, child in m.named_children() if child in layers]
    for parent, name, _ in places:
        setattr(parent, name, nn.Identity())
    try:
        yield
    finally:
        for parent, name, layer in places:
            setattr(parent, name, layer)


@torch.enable_grad()
def fit_linear(
    task: Task,
    features: Tensor,
    targets: Tensor,
    unit_rows: Tensor,
    *,
    has_bias: bool = True,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weight and bias that minimise the task's loss, under the ridge penalty that held-out rows prefer."""
    scales = torch.ones(len(targets)) if scales is None else scales / scales.mean()  # of the units' losses
    mean, scale = features.mean(0) * has_bias, features.std(0, correction=0)
    scale = scale.clamp(min=0.1 * float(scale.mean()) + 1e-12)
    inputs = (features - mean) / scale
    variances, axes = torch.linalg.eigh(inputs.T @ inputs)
    inputs = inputs @ axes  # along these axes, the loss's curvature is nearly diagonal
    bias = task.spec.starting_bias(task, targets)
    bias = torch.zeros(task.spec.outputs(task)) if bias is None or not has_bias else bias
    fitted, penalty = (torch.zeros(inputs.shape[1], len(bias)), bias), _PENALTY_FOR_FEW
    fit = partial(_minimise, task, variances.clamp(min=0), has_bias)
    if len(unit_rows.unique()) >= _FEW_ROWS:
        held_out = torch.rand(int(unit_rows.max()) + 1, generator=torch.Generator().manual_seed(0))[unit_rows] < 0.2
        best = float("inf")
        for weaker in _PENALTIES:
            weight, bias = fit(inputs[~held_out], targets[~held_out], scales[~held_out], weaker, *fitted)
            losses = task.spec.loss(task, inputs[held_out] @ weight + bias, targets[held_out])
            if (loss := float((losses * scales[held_out]).sum())) > best:
                break
            best, penalty, fitted = loss, weaker, (weight, bias)
    weight, bias = fit(inputs, targets, scales, penalty, *fitted)
    weight = (axes @ weight).T / scale
    return weight, bias - weight @ mean


def _minimise(
    task: Task,
    variances: Tensor,
    has_bias: bool,
    inputs: Tensor,
    targets: Tensor,
    scales: Tensor,
    penalty: float,
    weight: Tensor,
    bias: Tensor,
) -> tuple[Tensor, Tensor]:
    """By L-BFGS, from `weight` and `bias`, in coordinates in which the curvature is about 1."""
    outputs = len(bias)
    # A loss with several targets for a unit is their mean, so each would otherwise get too much of the penalty.
    factor = targets.shape[1] if targets.ndim > 1 and not task.spec.categorical else 1
    steps = torch.cat([variances / (outputs + 2) + penalty, torch.tensor([len(inputs) / (outputs + 2)])]).rsqrt()[
        :, None
    ]
    values = (torch.cat([weight, bias[None]]) / steps).requires_grad_()
    optimizer = torch.optim.LBFGS([values], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        weight, bias = (values * steps).split([len(values) - 1, 1])
        loss = (
            factor * (task.spec.loss(task, inputs @ weight + bias * has_bias, targets) * scales).sum()
            + penalty / 2 * weight.square().sum()
        )
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    found = values.detach() * steps
    return found[:-1], found[-1]
