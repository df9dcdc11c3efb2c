import json

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import entropy

from hf_mtl import UserError
from hf_mtl.sampling.counterfactual import best_policy, estimated_value, improvement_reward
from hf_mtl.sampling.draw_log import FILE_NAME, Draw, read_draws, write_draws
from tests import toys
from tests.devices.simulating import After, save_and_stop
from tests.sampling import bandits


def test_worked_examples():
    # Tasks (0, 0, 1) with rewards (1, 0, 0.5), each drawn with chance 0.5.
    assert estimated_value(np.array([0.8, 0.2]), np.array([2, 1]), np.array([4, 2])) == approx(0.5)
    assert best_policy(np.array([2, 0]), np.array([2, 2]), 0.5) == approx((0.880797, 0.119203), abs=1e-6)
    assert improvement_reward(0.5, 0.6) == approx(0.393469, abs=1e-6)
    assert improvement_reward(0.5, 0.5) == improvement_reward(0.5, 0.0) == 0


@pytest.mark.parametrize("seed", range(8))
def test_no_random_policy_is_better_than_the_fit(seed):
    random = np.random.default_rng(seed)
    weights, strength = random.lognormal(3, 1.5, 3), random.uniform(0.03, 0.3)
    rewards = weights * random.random(3)
    policies = np.vstack([best_policy(rewards, weights, strength), random.dirichlet([0.5] * 3, 5000)])
    objectives = policies @ rewards / (policies @ weights) + strength * entropy(policies, axis=1)
    assert objectives[0] >= objectives.max() - 1e-7


def test_fits_a_saved_log_and_stays_fixed(tmp_path):
    # Each task's first visit earns nothing, so `a` earns 1 − exp(−0.5) in one of two visits.
    visits = [("a", 1.0), ("a", 0.5), *((name, 1.0) for name in "bbccdd")]
    write_draws(tmp_path, [Draw(step, name, 1, 0.25, loss) for step, (name, loss) in enumerate(visits)])
    planner = bandits.started({"name": "counterfactual", "run": str(tmp_path)})
    expected = np.exp([0.393469 / 2 / 0.2, 0, 0, 0])
    assert list(planner.probabilities().values()) == approx(expected / expected.sum(), abs=1e-5)
    assert planner.signal is None


def test_refits_after_each_third():
    planner, policies = bandits.started("counterfactual", steps=30), []
    for step in range(30):
        policies.append(planner.probabilities())
        plan = planner.plan(step)
        planner.feedback(plan, dict.fromkeys(plan, 1 / (step + 1)), dict.fromkeys(plan, 1))
    assert [step for step in range(1, 30) if policies[step] != policies[step - 1]] == [10, 20]


@pytest.mark.parametrize("seed", range(3))
def test_learning_samplers_beat_uniform_where_the_best_mix_is_known(tmp_path, seed):
    def final_loss(sampler):
        planner = bandits.started(sampler, 600, seed)
        loss = bandits.learn(planner, 600)
        write_draws(tmp_path, planner.draws)
        return loss

    best, uniform = bandits.losses(600 * bandits.NEEDS, 600).sum(), final_loss("uniform")
    for sampler in ({"name": "counterfactual", "run": tmp_path}, "counterfactual", "exp3"):
        assert best <= final_loss(sampler) < uniform - (uniform - best) / 4, sampler


@pytest.mark.parametrize(
    "text, message", [(None, "missing or damaged"), ('{"step": 0}', "missing or damaged"), ("", "never drew a, b")]
)
def test_refuses_an_unusable_log(tmp_path, text, message):
    if text is not None:
        (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(UserError, match=message):
        bandits.started({"name": "counterfactual", "run": tmp_path})


@pytest.mark.parametrize("sampler", ["flad", "counterfactual", {"name": "counterfactual", "signal": "learnability"}])
def test_a_run_resumes_exactly_and_saves_its_draws(tmp_path, sampler):
    def trained(folder, callbacks=(), resume=None):
        tasks, given = toys.four_tasks(("tags", "animals", "size")), {"callbacks": list(callbacks)}
        settings = {"max_steps": 12, "logging_strategy": "steps", "logging_steps": 1}
        trainer = toys.trainer(tmp_path / folder, tasks, given=given, sampler=sampler, **settings)
        trainer.train(resume)
        trainer.save_model()
        return trainer

    unbroken = trained("unbroken")
    trained("resumed", [After(7, save_and_stop)])
    assert torch.equal(toys.weights(trained("resumed", resume=True).model), toys.weights(unbroken.model))
    draws, log = read_draws(tmp_path / "unbroken"), unbroken.state.log_history
    assert draws == read_draws(tmp_path / "resumed")
    assert {draw.step for draw in draws} == set(range(12))
    for draw in draws:
        assert draw.loss == log[draw.step][f"{draw.task}/loss"]
        if draw.step:  # the log shows the policy after the step's feedback
            assert draw.probability == log[draw.step - 1].get(f"{draw.task}/probability", 1)
    first = json.loads((tmp_path / "unbroken" / FILE_NAME).read_text().splitlines()[0])
    assert list(first) == ["step", "task", "draws", "probability", "loss", "format_version"]
