"""Scores, label sets and the noise rate's interval, on simulations whose truth is known."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from hf_mtl.noise import Labels, ModelOutputs
from hf_mtl.noise.interval import noise_rate_interval
from hf_mtl.noise.numeric import true_label_sets, true_scores
from hf_mtl.noise.suspicion import judge


def checked(noisy, truth, count, units_a_row=1, **fields):
    """With the first `count` rows trusted."""
    rows, units = np.arange(len(noisy) // units_a_row + count), np.arange(len(noisy))
    repeats = np.where(units < count * units_a_row, units, -1)
    training, trusted = np.split(rows, [len(rows) - count])
    return Labels(noisy, truth[: count * units_a_row], rows * 0 + units_a_row, training, trusted, repeats, **fields)


def outputs(logits, count):
    features = torch.randn(len(logits), 2, 4, generator=torch.Generator().manual_seed(1))
    return ModelOutputs(*(torch.cat([values, values[:count]]) for values in (logits, features)))


@pytest.mark.parametrize("count", [0, 100])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_swapped_scores_are_counted_and_corrected(rate, count):
    torch.manual_seed(0)
    truth = 1000 + 50 * torch.rand(2000, 1)
    noisy = torch.where(torch.rand(2000, 1) < rate, truth[torch.randperm(2000)], truth)
    labels = checked(noisy, truth, count, classes=None, kind="regression")
    found, wrong = true_scores(truth + 4 * torch.randn(2000, 1), labels)
    assert wrong.mean().item() == pytest.approx(rate, abs=0.06)
    assert (found - truth).square().mean() < 0.2 * (noisy - truth).square().mean() + truth.var() / 200


@pytest.mark.parametrize("skill", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("scale", ["coarse", "skewed", "mostly zeros"])
def test_right_scores_are_not_taken_for_noise_on_any_scale(skill, scale):
    torch.manual_seed(0)
    draws = torch.randn(2000, 1)
    truth = {"coarse": draws.round().clamp(-2, 2), "skewed": draws.exp(), "mostly zeros": (draws - 1).relu()}[scale]
    labels = checked(truth, truth, 0, classes=None, kind="regression")
    assert (
        true_scores(truth.mean() + truth.std() * (skill * draws + torch.randn(2000, 1)) / (1 + skill), labels)[1].mean()
        < 0.05
    )


def test_trusted_rows_remove_a_bias_of_all_scores():
    torch.manual_seed(0)
    truth = torch.randn(500, 1)
    labels = checked(truth + 1, truth, 100, classes=None, kind="regression")
    found, _ = true_scores(truth + 1 + torch.randn(500, 1) / 2, labels)
    assert (found - truth).abs().mean() < 0.2


@pytest.mark.parametrize("recall", [1.0, 0.5])
def test_missed_labels_are_put_back(recall):
    torch.manual_seed(0)
    truth = (torch.rand(800, 5) < 0.2).float()
    noisy = truth * (torch.rand(800, 5) < recall)
    labels = checked(noisy, truth, 100, classes=None, kind="multi_label")
    found = true_label_sets(outputs(4 * truth - 4 + torch.randn(800, 5), 100), labels)
    assert (found.round() != truth).sum() <= (noisy != truth).sum() / 3


@pytest.mark.parametrize("first_blank", [0, 10], ids=["only blank rows are trusted", "others too"])
def test_blank_label_sets_get_the_models_answer_beside_trusted_rows(first_blank):
    truth = torch.eye(4).repeat(50, 1)
    noisy = truth.clone()
    noisy[first_blank:40], noisy[-1] = torch.nan, 1 - truth[-1]
    found = judge(outputs(8 * truth - 4, 20), checked(noisy, truth, 20, classes=None, kind="multi_label"))
    assert found.logits.isfinite().all() and torch.equal(found.logits[20:40].argmax(1), truth[20:40].argmax(1))
    assert found.suspicion[-1] > found.suspicion[40:-1].max()


def test_the_interval_is_wilsons_and_holds_the_estimate():
    noisy = torch.zeros(300).long()
    labels = checked(noisy, (torch.arange(300) < 20).long(), 100, classes=2)
    low, high = binomtest(20, 100).proportion_ci(method="wilson")
    assert noise_rate_interval(labels, 0.2) == pytest.approx((low, high))
    assert noise_rate_interval(labels, 0.05) == pytest.approx((0.05, high))
    assert noise_rate_interval(checked(noisy, noisy, 0, classes=2), 0.2) is None


def test_the_interval_for_tags_allows_for_mistakes_that_come_by_the_sentence():
    random, held = np.random.default_rng(0), 0
    for _ in range(200):
        wrong = (random.random((100, 1)) < 0.2) & (random.random((100, 10)) < 0.75)
        labels = checked(torch.zeros(1000).long(), torch.from_numpy(wrong.ravel()).long(), 100, 10, classes=2)
        low, high = noise_rate_interval(labels, wrong.mean())
        held += low < 0.15 < high
    assert 180 <= held < 200
