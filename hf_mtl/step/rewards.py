"""Measure what a step achieved, as the reward of a sampler that learns."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..batching.loader import MultiTaskLoader
from ..gradients.shards import local
from ..kernels import to_host
from .combining import GradientCombiner, StepResult
from .objective import LossWeight
from .task_objective import MicroBatches

_FROM_GRAM = ("alignment", "magnitude", "alignment_and_magnitude")
_FROM_GRADIENTS = ("gain", "gradient_norm", "gradient_l2_gain", *_FROM_GRAM)
_TINY = 1e-8
_FRESH = 1  # keeps the dropout of fresh batches apart from the step's own


def needs_task_gradients(signal: str | None) -> bool:
    return signal in _FROM_GRADIENTS


def similarity(signal: str, gram: Tensor, target: Tensor) -> Tensor:
    """How alike each gradient is to the combination of them that has the coefficients `target`."""
    norms, target_norm = gram.diagonal().sqrt(), (target @ gram @ target).clamp(min=0).sqrt()
    lengths = norms * target_norm
    cosines = torch.where(lengths > 0, gram @ target / lengths, 0.0)
    magnitudes = (2 * lengths + _TINY) / (norms**2 + target_norm**2 + _TINY)
    return {"alignment": cosines, "magnitude": magnitudes}.get(signal, (1 + cosines) / 2 + magnitudes)


def learnability(loss: float, prior_loss: float) -> float:
    """0 for a task that is no better than ignoring the text, 0 for one that is mastered, and 1 half-way."""
    left = loss / prior_loss if 0 < loss < prior_loss else 0.0
    return 4 * left * (1 - left)


class Rewards:
    """Call `before` and `after` around the optimiser. Gains are divided by the learning rate."""

    def __init__(self, signal: str, combiner: GradientCombiner, loader: MultiTaskLoader) -> None:
        self._signal = signal
        self._combiner = combiner
        self._loader = loader
        self._weights: dict[Tensor, Tensor] = {}
        self._trained = [task.name for task in loader.tasks]
        self._primaries = {task.name: task.weight for task in loader.tasks if task.primary}
        if signal == "learnability":
            self._priors = {task.name: source.prior_loss(task) for source in loader.sources for task in source.tasks}

    def before(self, result: StepResult) -> None:
        if self._signal.endswith("prediction_gain"):
            self._batches, self._units, self._loss_weights, self._key = self._judged_on(result)
            self._losses = result.losses if self._signal == "prediction_gain" else self._mean_losses()
        elif self._signal == "l2_gain":  # momentum also moves embedding rows that this step did not touch
            self._weights = {p: local(p).clone() for p in self._combiner.objective.engine.parameters}
        elif self._signal in ("gain", "gradient_l2_gain"):
            self._weights = self._combiner.store.snapshot()

    def after(self, result: StepResult, learning_rate: float) -> dict[str, float]:
        """Each drawn task's reward. With gains on a step's own tasks, an auxiliary earns the primaries' gain."""
        store, names = self._combiner.store, list(result.losses)
        if self._signal == "loss":
            return result.losses
        if self._signal == "learnability":
            return {name: learnability(loss, self._priors[name]) for name, loss in result.losses.items()}
        if self._signal in _FROM_GRAM:
            assert result.gram is not None
            target = result.gram.new_tensor([self._primaries.get(name, 0) * result.plan[name] for name in names])
            scores = similarity(self._signal, result.gram, target).tolist()
            return dict(zip(names, scores, strict=True)) if target.any() else {}
        if self._signal == "gradient_norm":
            assert result.gram is not None
            squares = result.gram.diagonal() + to_host(store.task_specific_squares())[0] / result.loss_scale**2
            return dict(zip(names, squares.tolist(), strict=True))
        if self._signal == "gradient_l2_gain":
            return dict(zip(names, (store.dots(self._weights) / result.loss_scale).tolist(), strict=True))
        if self._signal == "l2_gain":
            changes = [((local(p) - old) * (local(p) + old)).sum() for p, old in self._weights.items()]
            growth = self._combiner.objective.shard_group.sum(torch.stack(changes).sum())
            return dict.fromkeys(names, growth.item() / learning_rate)
        if self._signal == "gain":
            moves = {parameter: self._weights[parameter].sub_(now) for parameter, now in store.weights()}
            gains = dict(zip(names, (store.dots(moves) / result.loss_scale / learning_rate).tolist(), strict=True))
        else:
            gains = {name: (self._losses[name] - loss) / learning_rate for name, loss in self._mean_losses().items()}
        if self._signal in ("target_prediction_gain", "mean_prediction_gain"):
            return dict.fromkeys(names, float(np.mean(list(gains.values())))) if gains else {}
        primary = [gain for name, gain in gains.items() if name in self._primaries]
        return {name: gain if name in self._primaries else sum(primary) for name, gain in gains.items() if primary}

    def longest_sequences(self, result: StepResult) -> dict[str, int]:
        """Over the global batch. The rewards are global too, so every rank's sampler learns the same."""
        names, process_group = list(result.plan), self._combiner.objective.process_group
        longest = torch.zeros(process_group.size, len(names), dtype=torch.int64)
        for number, name in enumerate(names):
            batches = (batch for batches in result.micro_batches for batch in batches if name in batch.tasks)
            longest[process_group.rank, number] = max(int(batch.rows.lengths.max()) for batch in batches)
        return dict(zip(names, process_group.sum(longest).amax(0).tolist(), strict=True))

    def _judged_on(
        self, result: StepResult
    ) -> tuple[MicroBatches, Mapping[str, float], Mapping[str, LossWeight], list[int]]:
        """The batches whose loss is compared, under the same dropout, before and after the update."""
        if self._signal == "prediction_gain":
            return result.micro_batches, result.units, result.loss_weights, [result.number]
        if self._signal == "self_prediction_gain":
            names = list(result.plan)
        elif self._signal == "target_prediction_gain":
            names = list(self._primaries)
        else:
            names = [str(np.random.default_rng([self._loader.seed, result.number]).choice(self._trained))]
        batches = self._loader.draw(dict.fromkeys(names, 1), peek_seed=result.number)
        units = self._combiner.objective.units(batches)
        return batches, units, dict.fromkeys(units, LossWeight(0, 1.0)), [result.number, _FRESH]

    def _mean_losses(self) -> dict[str, float]:
        sums = self._combiner.objective.losses(self._batches, self._loss_weights, self._key)
        return {name: total / self._units[name] for name, total in sums.items()}
