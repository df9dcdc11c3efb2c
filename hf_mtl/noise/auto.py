"""The default method: find the believable labels, train a teacher on them, and let it relabel the rest."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .base import Labels, ModelOutputs, NoiseContext, NoiseMethod, NoNoiseMethod, StageData, StageName
from .features import unit_features
from .finish import trusted_and_stand_ins
from .numeric import expected_targets, true_label_sets, true_scores
from .posterior import (
    given_probabilities,
    noisy_log_probabilities,
    normalised,
    soft,
    true_probabilities,
    with_trusted,
)
from .sources import aggregated

_MOST_TRUSTED_SHARE = 0.25  # of the teacher's rows; the student gets a fifth of the teacher's share
_AMPLE_UNITS = 10  # trusted ones for each class
_NUMERIC_KINDS = ("multi_label", "regression")


@dataclass
class Auto(NoiseMethod):
    """Each intervention grows with the estimated noise rate, so that clean labels are left alone."""

    name = "auto"
    finishes = True
    longest_finish = 0.1
    needs_trusted_rows = False

    def suited_to(self, labels: Labels) -> NoiseMethod:
        return self if labels.classes or labels.kind in _NUMERIC_KINDS else FinishOnly()

    def stages(self, steps: int, labels: Labels) -> dict[StageName, int]:
        half, self_training = math.ceil(steps / 2), math.ceil(2 * steps / 3)
        if len(labels.trusted_rows):
            if labels.classes:
                return {"warm_up": half, "main": half, "self_training": self_training}
            return {"warm_up": half, "main": steps}
        if labels.classes or len(labels.unlabelled_rows):
            return {"main": half if labels.classes and labels.votes else steps, "self_training": self_training}
        return {"main": steps}

    def stage_data(self, stage: StageName, context: NoiseContext) -> StageData:
        if stage == "self_training":
            return _student_data(context)
        labels = aggregated(context.labels)
        if labels.votes and len(labels.trusted_rows):
            # They show better than the votes how far a label can be believed.
            labels = replace(labels, votes=None, soft=None)
        if stage != "main" or not len(labels.trusted_rows):
            # Uncorrected, so that the model treats checked rows like the rest.
            return StageData(labels.training_rows, _sure_part(labels))
        return _teacher_data(context, labels) if labels.classes else _corrected_numbers(context, labels)

    def finish_weight(self, context: NoiseContext) -> float:
        _, wrong = context.labels.overturned()
        # Suspects that were mostly wrong indeed carry more than the noise rate, which they understate, gives them.
        overturned = wrong.sum() / max(len(wrong), 1)
        return min(1.0, max(2 * context.memory["noise_rate"].item(), overturned if overturned > 0.5 else 0.0))


@dataclass
class FinishOnly(NoNoiseMethod):
    """What `auto` means for texts, spans and choices. Masking did no better on them, at several times the cost."""

    epochs: float = 2
    batch_size: int = 8


def _sure_part(labels: Labels) -> Tensor:
    """The given targets. A class that was voted for counts as much as the votes make it sure."""
    if not labels.classes:
        return labels.noisy
    if not labels.votes:
        return labels.noisy if labels.soft is None else given_probabilities(labels)
    return soft(labels.noisy, labels.classes) * given_probabilities(labels).square()


def _corrected_numbers(context: NoiseContext, labels: Labels) -> StageData:
    outputs = context.predict(features=labels.kind == "regression")
    if labels.kind == "regression":
        beliefs, wrong = true_scores(expected_targets(outputs.logits, outputs, labels), labels)
    else:
        beliefs = true_label_sets(outputs, labels)
        wrong = 1 - (1 - (beliefs - labels.noisy).abs()).prod(1)
    beliefs = torch.where(labels.unlabelled[:, None], _answers(outputs, labels), beliefs)
    beliefs = torch.where(labels.repeated[:, None], labels.checked(), beliefs)
    # Trusted rows that repeat no labelled row cannot show how noisy those are.
    context.memory.update(targets=beliefs, noise_rate=wrong.nanmean() if labels.paired.any() else torch.tensor(0.5))
    return StageData(np.concatenate([_with_unlabelled(labels), labels.new_trusted_rows]), beliefs)


def _answers(outputs: ModelOutputs, labels: Labels) -> Tensor:
    """The model's answers for the training units, in the form of targets."""
    logits = outputs.logits[: len(labels.noisy)]
    return logits.softmax(1) if labels.classes else logits.sigmoid() if labels.kind == "multi_label" else logits


def _teacher_data(context: NoiseContext, labels: Labels) -> StageData:
    """The given labels, each as often as it and its class deserve belief."""
    outputs = context.predict(features=True)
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
    """The teacher's answers, weighed with what was believed before. On unlabelled rows, its answers alone."""
    labels, memory = context.labels, context.memory
    teacher = _answers(context.predict(), labels)
    if not labels.classes:
        believed = memory.get("targets", aggregated(labels).noisy)
    elif "noise_rate" in memory or labels.votes:
        earlier = memory["targets"] if "noise_rate" in memory else given_probabilities(aggregated(labels, teacher))
        believed = with_trusted(normalised((teacher + 1e-9) * earlier.sqrt()), labels)
    else:
        believed = given_probabilities(labels)
    if labels.classes:
        teacher = normalised(teacher.square())  # sharpened, or the student would have nothing to learn
    memory["targets"] = torch.where((labels.unlabelled & ~labels.repeated)[:, None], teacher, believed)
    rows = _with_unlabelled(labels)
    if labels.classes and len(labels.trusted_rows):
        return StageData(_mixed(rows, context, _trusted_share(context) / 5), memory["targets"])
    return StageData(np.concatenate([rows, labels.new_trusted_rows]), memory["targets"])


def _with_unlabelled(labels: Labels) -> np.ndarray:
    """The labelled rows are repeated until they are about as many."""
    times = max(round(len(labels.unlabelled_rows) / len(labels.training_rows)), 1)
    return np.concatenate([np.tile(labels.training_rows, times), labels.unlabelled_rows])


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
