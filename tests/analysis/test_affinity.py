import numpy as np
import pytest
import torch

from hf_mtl.analysis.affinity import Affinities, look_ahead
from tests import toys


def test_look_ahead_follows_the_worked_example():
    theta = torch.zeros(1, dtype=torch.float64)

    def losses():
        return (theta.item() - np.array([1, 2])) ** 2 / 2

    on_a, on_b = (1 - look_ahead(losses, {theta: theta - aim}, 0.1) / losses() for aim in (1, 2))
    assert (on_a[1], on_b[0], theta.item()) == pytest.approx((0.0975, 0.36, 0))


def test_trial_steps_agree_with_the_first_order_form_and_leave_training_alone(tmp_path):
    def train(first_order):
        settings = {"max_steps": 1, "learning_rate": 5e-5, "sampler": "all", "loss_scaling": "none"}
        trainer = toys.trainer(tmp_path / str(first_order), model=toys.backbone(dropout=0.1), **settings)
        (probe := Affinities(first_order)).attach(trainer)
        trainer.train()
        return probe.means(), toys.weights(trainer.model)

    (estimated, weights), (tried, weights_after_trials) = train(True), train(False)
    assert np.abs(estimated).min() > 0
    assert tried == pytest.approx(estimated, rel=0.05, abs=0.02)
    assert torch.equal(weights, weights_after_trials)
