"""Which checkpoints a run keeps, and which it resumes."""

import pytest
import torch

from hf_mtl import Task
from tests import toys
from tests.devices.simulating import After, save_and_stop

MOOD = [Task("mood", text="text", label="mood")]


def steps_saved(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


def test_the_limit_spares_the_best_checkpoint(tmp_path):
    scores = iter([1, 5, 2, 3, 4])
    given = {"eval_dataset": toys.sentences(3), "compute_metrics": lambda _: {"given": next(scores)}}
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "mood_given", "save_total_limit": 2}
    trainer, weights = toys.trainer(tmp_path, MOOD, given=given, max_steps=5, **each_step, **best), []
    trainer.add_callback(After(2, lambda control: weights.append(toys.weights(trainer.model))))
    trainer.train()
    assert steps_saved(tmp_path) == [2, 5]
    assert torch.equal(toys.weights(trainer.model), weights[0])


@pytest.mark.parametrize(("limit", "left"), [(None, [5, 10, 15]), (2, [10, 15])])
def test_resuming_takes_the_highest_step_and_keeps_earlier_checkpoints(tmp_path, caplog, limit, left):
    settings = {"max_steps": 15, "save_strategy": "steps", "save_steps": 5, "save_total_limit": limit}
    toys.trainer(tmp_path, MOOD, given={"callbacks": [After(10, save_and_stop)]}, **settings).train()
    with caplog.at_level("INFO", "hf_mtl"):
        toys.trainer(tmp_path, MOOD, **settings).train(resume_from_checkpoint=True)
    assert f"Resuming from {tmp_path / 'checkpoint-10'}" in caplog.text
    assert steps_saved(tmp_path) == left
