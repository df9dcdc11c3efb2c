"""How alike tasks' inputs are, and task weights from what their labels share (Wu, Zhang and Ré 2020)."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..batching.tokenizing import tokenize
from ..errors import UserError
from ..modeling.features import logits_and_features
from ..modeling.loading import assemble, saved_model
from ..modeling.model import MultiTaskModel
from ..tasks import BLANK, Task
from ..training import task_data

_KEPT_VARIANCE = 0.99
_BATCH_ROWS = 32


def covariance_similarity(first: Tensor, second: Tensor) -> float:
    """A score in [0, 1] for two [rows, width] matrices. A matrix scores below 1 with itself unless its rank is 1."""
    return _overlap(_covariance_root(first), _covariance_root(second))


def _covariance_root(features: Tensor) -> Tensor:
    """U·√D for the leading eigenvalues of the uncentred covariance."""
    values, vectors = torch.linalg.eigh(features.double().T @ features.double())
    kept = values.cumsum(0) > (1 - _KEPT_VARIANCE) * values.sum()  # the values rise
    return vectors[:, kept] * values[kept].sqrt()


def _overlap(first: Tensor, second: Tensor) -> float:
    size = first.norm() * second.norm()
    return float((first.T @ second).norm() / size) if size else 0.0


def svd_weights(features: Tensor, labels: Sequence[Tensor], rank: int = 1) -> Tensor:
    """One unnormalised weight for each task's labels, [rows] or [rows, outputs], of the same [rows, width] inputs."""
    return _subspace_lengths([_correlations(features, targets) for targets in labels], rank)


def _correlations(features: Tensor, labels: Tensor) -> Tensor:
    return features.double().T @ labels.double().reshape(len(features), -1)


def _subspace_lengths(blocks: Sequence[Tensor], rank: int) -> Tensor:
    """Each block's length within the leading left singular vectors of all of them."""
    _require_positive("rank", rank)
    leading = torch.linalg.svd(torch.cat(list(blocks), dim=1), full_matrices=False).U[:, :rank]
    return torch.stack([(leading.T @ block).norm() for block in blocks])


def _require_positive(name: str, value: int) -> None:
    if value < 1:
        raise UserError(f"{name} must be at least 1, not {value}.")


@dataclass(frozen=True)
class Sample:
    """A task's labelled rows or words, as the backbone sees them."""

    features: Tensor  # [units, width]
    labels: Tensor  # [units, outputs], with the classes that occur one-hot


def sample_features(
    model: Any,
    datasets: Any,
    tasks: Sequence[Task] | None = None,
    *,
    rows: int = 1000,
    max_length: int | None = None,
    model_init_kwargs: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
) -> dict[str, Sample]:
    """Encode up to `rows` random rows of each task. `model`, `datasets` and `tasks` are as for `MultiTaskTrainer`.

    A row's features are the mean of its last hidden states, and a tagged word's are its own state.
    """
    _require_positive("rows", rows)
    model = saved_model(model, tasks or ())
    declared = task_data.declared_tasks(tasks, datasets, getattr(model, "tasks", ()))
    data = task_data.datasets_by_task("datasets", datasets, declared)
    resolved = task_data.resolved_tasks([task for task in declared if task.name in data], data, {})
    for task in resolved:
        if task.spec.reads == "tokens" or task.spec.has_target_sequence:
            raise task.error(f"similarity cannot be measured for the kind {task.spec.name!r}. Leave the task out.")
    network = assemble(model, resolved, tokenizer, max_length, model_init_kwargs or {}).eval()
    if network is not model:
        network.to(torch.accelerator.current_accelerator(check_available=True))
    return {task.name: _sample(network, network.task(task.name), data[task.name], rows) for task in resolved}


@torch.no_grad()
def _sample(model: MultiTaskModel, task: Task, dataset: Dataset, rows: int) -> Sample:
    chosen = np.sort(np.random.default_rng(0).permutation(len(dataset))[:rows])
    table = tokenize(dataset.select(chosen, keep_in_memory=True), [task], model.tokenizer)
    found = []
    with model.packing(prune=False) if model.can_pack else nullcontext():
        for batch in np.split(np.arange(len(chosen)), range(_BATCH_ROWS, len(chosen), _BATCH_ROWS)):
            _, states = logits_and_features(model, table.take(batch), task)
            found.append(states[:, 0 if task.spec.per_word else 1])
    targets = table.targets(task.name)
    if targets.is_floating_point():
        labels = targets.reshape(len(targets), -1)
        labelled = labels.isfinite().all(1)
    else:
        labelled = targets != BLANK
        labels = targets[:, None] == targets[labelled].unique()  # not every class: that may be a whole vocabulary
    if not labelled.any():
        raise task.error(f"none of the {len(chosen)} sampled rows has a label. Raise `rows`.")
    return Sample(torch.cat(found)[labelled], labels[labelled].float())


def task_similarities(samples: Mapping[str, Sample]) -> dict[str, dict[str, float]]:
    """`covariance_similarity` of every two tasks, and of each with itself."""
    roots = {name: _covariance_root(sample.features) for name, sample in samples.items()}
    return {name: {other: _overlap(roots[name], roots[other]) for other in roots} for name in roots}


def task_weights(samples: Mapping[str, Sample], rank: int = 1) -> dict[str, float]:
    """SVD weights with a mean of 1, for `Task.weight`.

    Labels are centred and scaled first, or the weights would reflect their units and the number of rows.
    """
    blocks = []
    for sample in samples.values():
        centred = sample.labels - sample.labels.mean(0)
        blocks.append(_correlations(sample.features, centred / (centred.norm() or 1)) / len(centred) ** 0.5)
    lengths = _subspace_lengths(blocks, rank)
    if not lengths.any():
        raise UserError("No task's sampled labels vary with its text. Check the labels, or raise `rows`.")
    return dict(zip(samples, (lengths / lengths.mean()).tolist(), strict=True))
