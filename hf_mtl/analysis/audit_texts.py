"""Judge target texts and choices: how surprising each is, and whether it pulls against the trusted rows."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..batching.packing import PackedBatch
from ..batching.sources import TaskBatch
from ..gradients.alignment import loss_alignments
from ..step.noisy_tasks import NoisyTask
from ..step.objective import LossWeight
from ..step.task_objective import TaskObjective

KINDS = ("causal_lm", "seq2seq", "multiple_choice")
_BATCH_ROWS = 8  # forward mode holds two sets of logits over the whole vocabulary
_MOST_TRUSTED_ROWS = 1024  # their mean gradient has settled by then


def evidence(objective: TaskObjective, noisy: NoisyTask, rows: int) -> dict[str, np.ndarray]:
    """For each of the training `rows`, means over its target tokens. NaN without a target.

    `loss` is always there. With trusted rows, `opposed` is the share of tokens that masking would drop, and
    `alignment` their gradients' product with the trusted rows' gradient.
    """
    labels, process_group = noisy.labels, objective.process_group
    objective.model.eval()
    direction = _trusted_gradient(objective, noisy) if len(labels.trusted_rows) else None
    found = []
    with objective.running(), torch.no_grad():
        for batch, is_spare in _batches(objective, noisy, labels.training_rows):
            tokens = _token_evidence(objective, batch, direction)  # even if spare: FSDP needs equally many on all ranks
            if not is_spare:
                counts = labels.unit_counts[batch.rows.index].tolist()
                means = [row.mean(0) for row in tokens.float().cpu().split(counts)]
                found.append((batch.rows.index, torch.stack(means).numpy()))
    names = ("loss", "opposed", "alignment") if direction else ("loss",)
    table = np.full((rows, len(names)), np.nan)
    for index, values in (batch for shard in process_group.gather(found) for batch in shard):
        table[index] = values
    return dict(zip(names, table.T, strict=True))


def suspicion(found: dict[str, np.ndarray]) -> np.ndarray:
    """The loss's rank, from 0 to 1. On crawled pairs that people judged, the gradients added nothing to it."""
    ranks = rankdata(found["loss"], nan_policy="omit")
    return (ranks - 0.5) / np.isfinite(ranks).sum()


def _batches(objective: TaskObjective, noisy: NoisyTask, rows: np.ndarray) -> Iterator[tuple[TaskBatch, bool]]:
    """This rank's batches, and whether each only repeats another rank's."""
    name, process_group = noisy.task.name, objective.process_group
    parts = np.split(rows, range(_BATCH_ROWS, len(rows), _BATCH_ROWS))
    turns = range(process_group.rank, len(parts) + -len(parts) % process_group.size, process_group.size)
    taken = ((noisy.rows.take(parts[turn % len(parts)]), turn >= len(parts)) for turn in turns)
    return ((TaskBatch(batch, (name,), {name: len(batch)}), is_spare) for batch, is_spare in taken)


def _trusted_gradient(objective: TaskObjective, noisy: NoisyTask) -> dict[Tensor, Tensor]:
    rows = np.sort(np.random.default_rng(0).permutation(noisy.labels.trusted_rows)[:_MOST_TRUSTED_ROWS])
    weight, store = 1 / noisy.labels.unit_counts[rows].sum(), objective.new_store()
    store.begin(1)
    for batch, is_spare in _batches(objective, noisy, rows):
        objective.backward([[batch]], {noisy.task.name: LossWeight(0, 0.0 if is_spare else float(weight))}, store, [0])
    store.finish()
    return store.gradient(0)


def _token_evidence(objective: TaskObjective, batch: TaskBatch, direction: dict[Tensor, Tensor] | None) -> Tensor:
    losses: list[Tensor] = []

    def compute() -> list[Tensor]:
        losses.append(objective.task_losses(PackedBatch([batch]))[0].losses)
        return losses

    if direction is None:
        return compute()[0][:, None]
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no forward mode
        [alignments] = loss_alignments(objective.model, direction, compute)
    return torch.stack([losses[0], (alignments <= 0).float(), alignments], 1)
