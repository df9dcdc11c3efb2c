import numpy as np
import pytest

from hf_mtl.analysis.networks import choose_estimated
from hf_mtl.analysis.pace import Pace, group_losses
from tests import toys


@pytest.mark.parametrize("seed", range(5))
def test_estimates_equal_those_from_explicit_gradients(seed):
    random = np.random.default_rng(seed)
    gradients, first = random.normal(size=(4, 30)), 1 + random.random(4)
    last = first * random.uniform(0.2, 0.9, 4)

    def pace(task, members):
        step = gradients[members].sum(0)
        return max(gradients[task] @ step, 0) / np.linalg.norm(step)

    found = group_losses(np.vstack([gradients @ gradients.T, first, last]), [3, 1])
    for group in range(16):
        members = [task for task in range(4) if group >> task & 1]
        for place, task in enumerate([3, 1]):
            expected = np.inf
            if task in members:
                rate = np.log(first[task] / last[task]) / pace(task, [0, 1, 2, 3])
                expected = first[task] * np.exp(-rate * pace(task, members))
            assert found[group, place] == pytest.approx(expected)


def test_the_task_with_most_to_learn_gets_a_model_of_its_own():
    names, measured = ["a", "b", "c"], np.vstack([np.eye(3), [1, 3, 1], [0.95, 1.5, 1.2]])
    choice = choose_estimated(names, names, group_losses(measured, range(3)), [], 2)
    assert {name: network.name for name, network in choice.serving.items()} == {"a": "a+c", "b": "b", "c": "a+c"}


def test_the_probe_reads_the_runs_own_losses_and_gradients(tmp_path):
    tasks = toys.four_tasks()
    tasks[0].weight = 2.0
    trainer = toys.trainer(tmp_path, tasks, sampler="all", logging_strategy="steps", logging_steps=1, max_steps=4)
    (probe := Pace()).attach(trainer)
    trainer.train()
    logs, measured = trainer.state.log_history[:4], probe.means()
    for place, task in enumerate(tasks):
        assert measured[-2:, place] == pytest.approx([logs[0][f"{task.name}/loss"], logs[3][f"{task.name}/loss"]])
        squares = [(task.weight * entry[f"{task.name}/gradient_norm"]) ** 2 for entry in logs]
        assert measured[place, place] == pytest.approx(np.mean(squares))


def test_skipped_first_steps_do_not_leave_pace_without_a_first_loss(tmp_path):
    trainer = toys.trainer(tmp_path, sampler="all", max_steps=4)
    (probe := Pace()).attach(trainer)
    observe = probe.observe
    probe.observe = lambda step, result, *rest: result.number and observe(step, result, *rest)
    trainer.train()
    assert probe.means()[-2].min() > 0
