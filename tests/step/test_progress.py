import copy

import numpy as np
import pytest
import torch
from datasets import Dataset

from hf_mtl import Task, TaskSampler
from hf_mtl.sampling import SIGNALS
from hf_mtl.step.rewards import learnability
from tests import reference, toys


def rewards(tmp_path, monkeypatch, signal, tasks, train=None, **settings):
    """The trainer, and the progress that each step reported."""
    reported = []
    monkeypatch.setattr(
        "hf_mtl.sampling.Planner.feedback", lambda self, plan, progress, longest: reported.append(progress)
    )
    options = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0.0, **settings}
    trainer = toys.trainer(tmp_path / signal, tasks, train, sampler={"name": "exp3", "signal": signal}, **options)
    trainer.initial = copy.deepcopy(trainer.model)
    trainer.train()
    return trainer, reported


AGAINST_THE_PRIMARIES = ("alignment", "magnitude", "alignment_and_magnitude")


@pytest.mark.parametrize("signal", [name for name in SIGNALS if name not in (*AGAINST_THE_PRIMARIES, "learnability")])
def test_each_signal_equals_its_definition(tmp_path, monkeypatch, signal):
    # Every row is the same, so that a fresh batch equals the step's own.
    rows = toys.sentences(3).select([0] * 8)
    tasks = [Task(name, text="text", label="mood", labels=toys.MOODS) for name in "ab"]
    train = dict.fromkeys("ab", rows)
    rate = 1e-3
    trainer, [progress] = rewards(tmp_path, monkeypatch, signal, tasks, train, max_steps=1, learning_rate=rate)
    [(name, reward)] = progress.items()
    before, gradients = reference.task_gradients(trainer.initial, train, tmp_path / "before")
    after, _ = reference.task_gradients(trainer.model, train, tmp_path / "after")
    gradient = reference.flat(gradients[name], list(trainer.initial.parameters())).double()
    old, new = toys.weights(trainer.initial).double(), toys.weights(trainer.model).double()
    gains = {task: (before[task] - after[task]) / rate for task in before}
    expected = {
        "gain": [gradient @ (old - new) / rate],
        "gradient_norm": [gradient @ gradient],
        "prediction_gain": [gains[name]],
        "self_prediction_gain": [gains[name]],
        "target_prediction_gain": [np.mean(list(gains.values()))],
        "mean_prediction_gain": list(gains.values()),
        "l2_gain": [(new @ new - old @ old) / rate],
        "gradient_l2_gain": [gradient @ old],
        "loss": [before[name]],
    }[signal]
    assert any(reward == pytest.approx(float(value), rel=5e-3) for value in expected)


def test_alignment_is_the_cosine_with_the_primaries_weighted_sum(tmp_path, monkeypatch):
    tasks = toys.four_tasks(("tags", "size"))
    tasks[0].weight = 3.0
    train, reported = toys.datasets(tasks, 8), []
    monkeypatch.setattr("hf_mtl.sampling.Planner.feedback", lambda self, plan, progress, _: reported.append(progress))
    trainer = toys.trainer(tmp_path / "run", tasks, train, sampler="flad", max_steps=1)
    initial = copy.deepcopy(trainer.model)
    trainer.train()
    _, gradients = reference.task_gradients(initial, train, tmp_path / "before")
    flat = {name: reference.flat(own, list(initial.backbone.parameters())) for name, own in gradients.items()}
    [name] = {"tags", "size"} & set(reported[0])
    cosine = torch.cosine_similarity(flat[name], 3 * flat["mood"] + flat["animals"], dim=0)
    assert reported[0][name] == pytest.approx(cosine.item(), abs=1e-4)


def test_learnability_tells_real_labels_from_shuffled_ones(tmp_path, monkeypatch):
    assert [learnability(loss, 2.0) for loss in (3, 2, 1.5, 1, 0)] == [0, 0, 0.75, 1, 0]
    real = Dataset.from_dict({"text": toys.MOODS * 200, "mood": toys.MOODS * 200})
    shuffled = Dataset.from_dict({"text": real[:]["text"], "mood": real.shuffle(0)[:]["mood"]})
    tasks, train = [Task(name, text="text", label="mood") for name in "ab"], {"a": real, "b": shuffled}
    settings = {"optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 24, "per_device_train_batch_size": 24}
    _, reported = rewards(tmp_path, monkeypatch, "learnability", tasks, train, **settings)
    means = {name: np.mean([own[name] for own in reported if name in own]) for name in "ab"}
    assert means["a"] > 3 * means["b"]


def test_the_default_reward_follows_the_true_gain_under_dropout(tmp_path, monkeypatch):
    found = [
        rewards(
            tmp_path,
            monkeypatch,
            signal,
            toys.four_tasks(),
            model=toys.backbone(dropout=0.1),
            max_steps=6,
            learning_rate=1e-4,
        )[1]
        for signal in ("gain", "prediction_gain")
    ]
    for first_order, true in zip(*found, strict=True):
        assert first_order == pytest.approx(true, rel=0.05)


def test_an_auxiliary_earns_the_primaries_gain(tmp_path, monkeypatch):
    _, reported = rewards(
        tmp_path, monkeypatch, "gain", toys.four_tasks(("tags", "size")), gradient_method="projection"
    )
    assert all(len(progress) == 2 and len(set(progress.values())) == 1 for progress in reported)


def test_no_feedback_at_a_zero_learning_rate(tmp_path, monkeypatch):
    _, reported = rewards(tmp_path, monkeypatch, "gain", toys.four_tasks(), lr_scheduler_type="linear", warmup_steps=1)
    assert len(reported) == 2


class Rotating(TaskSampler):
    """Moves on to the next task with each reward, so any lag would repeat a task."""

    signal = "gain"
    turn = 0

    def probabilities(self):
        return np.eye(len(self.arms))[self.turn % len(self.arms)]

    def update(self, *args, **kwargs):
        self.turn += 1


def test_a_choice_sees_the_reward_of_the_step_before(tmp_path):
    trainer = toys.trainer(
        tmp_path,
        sampler=Rotating(),
        max_steps=8,
        gradient_accumulation_steps=3,
        logging_strategy="steps",
        logging_steps=1,
    )
    trainer.train()
    names = [task.name for task in trainer.tasks]
    assert [next(n for n in names if entry[f"{n}/share"]) for entry in trainer.state.log_history[:8]] == names * 2
