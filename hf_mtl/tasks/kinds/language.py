"""What the kinds with a language-model head share. A unit is one predicted token."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base import BLANK, Task, entropy
from ..metrics import compute, generation_scores
from ..scoring import requested_metrics
from .sequence import SequenceKind


class LanguageKind(SequenceKind):
    per_word = True
    language_model = True
    metric_names: tuple[str, ...] = ("perplexity",)

    def head_config(self, task: Task) -> dict[str, Any]:
        return {}

    def outputs(self, task: Task) -> int:
        return 2

    def unit_weights(self, task: Task, targets: Tensor) -> Tensor:
        return (targets != BLANK).float()

    def loss(self, task: Task, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return functional.cross_entropy(
            logits, targets, ignore_index=BLANK, reduction="none", label_smoothing=label_smoothing
        )

    def prior_loss(self, task: Task, targets: Tensor) -> float:
        return float(entropy(targets[targets != BLANK].bincount()))

    def summarize(self, task: Task, logits: Tensor, targets: Tensor | None) -> Tensor:
        """[units, 2]: the loss and the target, or without targets the likeliest token's. Logits would not fit."""
        targets = logits.argmax(1) if targets is None else targets.to(logits.device)
        return torch.stack([self.loss(task, logits, targets), targets.float()], 1)

    def likelihood(self, summaries: Tensor) -> dict[str, float]:
        loss = (summaries[:, 0].double().sum() / (summaries[:, 1] != BLANK).sum()).item()
        return {"perplexity": math.exp(min(loss, 700)), "loss": loss}

    def generates(self, task: Task) -> bool:
        """Whether scoring needs generated texts."""
        return any(metric != "perplexity" for metric, _ in requested_metrics(task))

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        return compute(generation_scores, *self.metric_inputs(task, predictions, cells))
