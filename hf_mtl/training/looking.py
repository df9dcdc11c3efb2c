"""Run the model over all of a noisy task's rows, between two stages."""

from contextlib import nullcontext

import numpy as np
import torch

from ..gradients.shards import reshard
from ..gradients.team import Team
from ..modeling.features import logits_and_features
from ..modeling.model import MultiTaskModel
from ..noise import View
from ..step.passes import Passes
from .evaluation import shared_logits
from .noisy_tasks import NoisyTask

_BATCH_ROWS = 64


@torch.no_grad()
def look(passes: Passes, noisy: NoisyTask, *, features: bool = False) -> View:
    """Ranks share the rows, and each gets the whole result."""
    with passes.autocast():
        if features:
            return _with_features(passes.model, passes.team, noisy)
        return View(shared_logits(passes.model, noisy.rows, [noisy.task], passes.team, _BATCH_ROWS)[noisy.task.name])


def _with_features(model: MultiTaskModel, team: Team, noisy: NoisyTask) -> View:
    task = noisy.task
    order = np.argsort(-noisy.rows.token_counts(), kind="stable")
    batches = np.split(order, range(_BATCH_ROWS, len(order), _BATCH_ROWS))
    found = []
    model.eval()
    with model.packing(prune=False) if model.can_pack else nullcontext():
        for turn in range(0, len(batches), team.size):
            rows = noisy.rows.take(batches[(turn + team.rank) % len(batches)])
            outputs = logits_and_features(model, rows, task)  # even if spare: FSDP needs equally many on all ranks
            if turn + team.rank < len(batches):
                found.append((np.repeat(rows.index, rows.unit_counts(task.spec.per_word)), *outputs))
    reshard(model)
    owners, logits, states = zip(*(batch for own in team.gather(found) for batch in own), strict=True)
    in_order = np.argsort(np.concatenate(owners), kind="stable")
    return View(torch.cat(logits)[in_order], torch.cat(states)[in_order])
