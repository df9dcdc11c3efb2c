"""The default method: find the believable labels, train a teacher on them, and let it relabel the rest."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from .base import Labels, NoiseContext, NoiseMethod, StageData, StageName
from .finish import trusted_and_stand_ins
from .gradient_based import Masking
from .posterior import noisy_log_probabilities, normalised, soft, true_probabilities, unit_features, with_trusted

_MOST_TRUSTED_SHARE = 0.25  # of the teacher's rows; the student gets a fifth of the teacher's share
_AMPLE_UNITS = 10  # trusted ones for each class


@dataclass
class Auto(NoiseMethod):
    """Each intervention grows with the estimated noise rate, so that clean labels are left alone."""

    name = "auto"
    finishes = True
    longest_finish = 0.1

    def suited_to(self, labels: Labels) -> NoiseMethod:
        return self if labels.classes else Masking()

    def stages(self, steps: int, labels: Labels) -> dict[StageName, int]:
        half = math.ceil(steps / 2)
        return {"warm_up": half, "main": half, "self_training": math.ceil(2 * steps / 3)}

    def stage_data(self, stage: StageName, context: NoiseContext) -> StageData:
        labels = context.labels
        if stage in ("warm_up", "calibration"):
            # Uncorrected, so that the model treats checked rows like the rest. Its weights are dropped afterwards.
            return StageData(labels.training_rows, labels.noisy)
        return _teacher_data(context) if stage == "main" else _student_data(context)

    def finish_weight(self, context: NoiseContext) -> float:
        labels = context.labels
        # Suspects that were mostly wrong indeed carry more than the noise rate, which they understate, gives them.
        overturned = (labels.checked() != labels.noisy)[labels.repeated & (labels.noisy >= 0)].float().mean().item()
        return min(1.0, max(2 * context.memory["noise_rate"].item(), overturned if overturned > 0.5 else 0.0))


def _teacher_data(context: NoiseContext) -> StageData:
    """The given labels, each as often as it and its class deserve belief."""
    labels, outputs = context.labels, context.predict(features=True)
    features = unit_features(outputs)
    log_noisy = noisy_log_probabilities(outputs.logits, features, labels.noisy)
    beliefs = with_trusted(true_probabilities(log_noisy, features, labels), labels)
    given = soft(labels.noisy, beliefs.shape[1])
    kept = (beliefs * given).sum(1)
    context.memory.update(targets=beliefs, noise_rate=1 - kept.sum() / given.sum())
    reliability = kept @ given / given.sum(0).clamp(min=1)
    weights = kept * (given @ reliability) ** 4
    weights[labels.repeated] = 1.0
    # Rows are drawn by their best unit, and the others' targets scaled down, which scales their losses.
    unit_rows = torch.from_numpy(labels.unit_rows[: len(weights)])
    row_weights = torch.zeros(len(labels.unit_counts)).scatter_reduce(0, unit_rows, weights, "amax")
    targets = soft(labels.checked(), beliefs.shape[1]) * (weights / row_weights[unit_rows].clamp(min=1e-30))[:, None]
    rows = evenly_drawn(labels.training_rows, row_weights.numpy()[labels.training_rows] + 1e-9)
    return StageData(_mixed(rows, context, _trusted_share(context)), targets)


def _student_data(context: NoiseContext) -> StageData:
    labels, memory = context.labels, context.memory
    teacher = context.predict().logits[: len(labels.noisy)].softmax(1)
    memory["targets"] = with_trusted(normalised((teacher + 1e-9) * memory["targets"].sqrt()), labels)
    return StageData(_mixed(labels.training_rows, context, _trusted_share(context) / 5), memory["targets"])


def _trusted_share(context: NoiseContext) -> float:
    """With few trusted units a class, repeating them would favour the classes that chance gave more of them."""
    coverage = (context.labels.trusted >= 0).sum().item() / (_AMPLE_UNITS * context.memory["targets"].shape[1])
    return min(_MOST_TRUSTED_SHARE, 2 * context.memory["noise_rate"].item()) * min(1.0, coverage)


def _mixed(rows: np.ndarray, context: NoiseContext, share: float) -> np.ndarray:
    """`rows` with enough trusted ones to make up `share`. Those that are no training rows come at least once."""
    labels = context.labels
    anchors = trusted_and_stand_ins(labels, context.memory["targets"])
    times = round(len(rows) * share / (1 - share) / len(anchors))
    return np.concatenate([rows, np.tile(anchors, times) if times else labels.new_trusted_rows])


def evenly_drawn(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """As many rows again, each within one of its expected number of draws."""
    bounds = np.cumsum(weights, dtype=np.float64)
    return rows[np.searchsorted(bounds, (np.arange(len(rows)) + 0.5) / len(rows) * bounds[-1])]
