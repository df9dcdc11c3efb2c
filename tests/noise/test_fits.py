"""The closed-form and convex parts, against worked examples, slow references and simulations."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from hf_mtl.noise import Auto, Finish, Labels, ModelOutputs, NoiseContext
from hf_mtl.noise.auto import evenly_drawn
from hf_mtl.noise.base import representativeness
from hf_mtl.noise.correction import corrected, posterior
from hf_mtl.noise.features import left_out_ridge
from hf_mtl.noise.posterior import soft


def simulated(repeated, new, classes=3, rows=600):
    """Separate clusters, of which the second is mostly labelled as the first, and a model that has learnt just that."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(rows + new) % classes
    noisy = torch.where((truth == 1) & (torch.rand(len(truth), generator=generator) < 0.7), 0, truth)[:rows]
    logits = soft(truth, classes) + 0.01
    logits[truth == 1, :2] = torch.tensor([0.7, 0.3])
    features = torch.randn(classes, 2, 8, generator=generator)[truth]
    features += torch.randn(features.shape, generator=generator) / 3
    trusted = np.r_[np.arange(repeated), rows + np.arange(new)]
    order, repeats = np.r_[np.arange(rows), trusted], np.where(np.arange(rows) < repeated, np.arange(rows), -1)
    counts, numbers = np.ones(len(order), int), np.arange(len(order))
    labels = Labels(noisy, truth[trusted], counts, numbers[:rows], numbers[rows:], repeats, classes)
    return NoiseContext(labels, lambda **_: ModelOutputs(logits.log()[order], features[order])), truth[:rows]


def test_the_worked_example_of_correction():
    found = posterior(torch.tensor([[0.6, 0.4]]), torch.tensor([[0.9, 0.1], [0.3, 0.7]]), torch.tensor([1]))
    assert found[0].tolist() == pytest.approx([0.176471, 0.823529], abs=1e-6)


def test_correction_finds_the_confusion_and_keeps_an_empty_class_finite():
    context, truth = simulated(0, 0)
    beliefs, confusion = corrected((8 * soft(truth, 4)).softmax(1), context.labels.noisy)
    assert confusion[1, :2].tolist() == pytest.approx([0.7, 0.3], abs=0.06)
    assert confusion[3].argmax() == 3
    assert torch.equal(beliefs.argmax(1), truth)


def test_the_left_out_ridge_equals_refitting_without_each_unit():
    generator = torch.Generator().manual_seed(0)
    features, targets = torch.randn(12, 5, generator=generator), torch.randn(9, 2, generator=generator)
    found, centred = left_out_ridge(features, targets, torch.arange(9)), targets - targets.mean(0)
    for unit in range(12):
        others = [other for other in range(9) if other != unit]
        ridge = Ridge(fit_intercept=False).fit(features[others].numpy(), centred[others].numpy())
        assert np.allclose(found[unit].numpy(), ridge.predict(features[[unit]].numpy())[0], atol=1e-5)


@pytest.mark.parametrize(("repeated", "new"), [(60, 0), (0, 60), (30, 30)])
def test_auto_finds_the_true_labels_from_either_sort_of_trusted_row(repeated, new):
    context, truth = simulated(repeated, new)
    data = Auto().stage_data("main", context)
    wrong = (context.labels.noisy != truth).float().mean().item()
    assert (context.memory["targets"].argmax(1) == truth).float().mean() > 0.97
    assert context.memory["noise_rate"].item() == pytest.approx(wrong, abs=0.05)
    drawn = data.rows[data.rows < len(truth)]
    assert (data.targets.argmax(1) == truth)[drawn].float().mean() > 0.95
    assert np.array_equal(Auto().stage_data("main", context).rows, data.rows)


@pytest.mark.parametrize("beliefs", [False, True], ids=["plain", "after auto"])
def test_a_finish_has_stand_ins_for_classes_without_a_trusted_row(beliefs):
    context, truth = simulated(2, 0, classes=5)
    if beliefs:
        Auto().stage_data("main", context)
    rows = Finish().stage_data(context).rows
    assert sorted(truth[rows[rows < len(truth)]].tolist()) == [2, 3, 4]


def test_representativeness_tells_suspects_from_a_random_sample():
    labels = simulated(60, 0)[0].labels
    plausibility = torch.rand(600, generator=torch.Generator().manual_seed(0))
    assert representativeness(plausibility[:, None].expand(-1, 3), labels) == 1
    assert representativeness(plausibility.sort().values[:, None].expand(-1, 3), labels) == pytest.approx(0.125)


@pytest.mark.parametrize("seed", range(5))
def test_even_draws_are_within_one_of_their_expectation(seed):
    weights = np.random.default_rng(seed).exponential(size=50) ** 3
    counts = np.bincount(evenly_drawn(np.arange(50), weights), minlength=50)
    assert np.abs(counts - 50 * weights / weights.sum()).max() < 1


@pytest.mark.parametrize("seed", range(3))
def test_suspects_that_share_one_label_cast_no_doubt_on_the_others(seed):
    generator = torch.Generator().manual_seed(seed)
    truth, rows = torch.arange(900) % 3, np.arange(960)
    noisy = torch.where((truth == 1) & (torch.rand(900, generator=generator) < 0.3), 0, truth)
    suspects = (noisy != truth).nonzero()[:60, 0].numpy()  # all given 0, and all truly 1
    repeats = np.full(900, -1)
    repeats[suspects] = np.arange(60)
    labels = Labels(noisy, truth[suspects], np.ones(960, int), rows[:900], rows[900:], repeats, 3)
    order = np.r_[rows[:900], suspects]
    logits = soft(truth, 3) + torch.randn(900, 3, generator=generator) / 2
    features = torch.randn(900, 2, 8, generator=generator)
    context = NoiseContext(labels, lambda **_: ModelOutputs(logits[order], features[order]))
    Auto().stage_data("main", context)
    assert context.memory["targets"][noisy == 2, 2].mean() > 0.8
