"""Votes from simulated sources, whose true accuracies and labels are known."""

import numpy as np
import pytest
import torch

from hf_mtl.noise import Labels
from hf_mtl.noise.label_model import class_posterior, label_set_posterior
from hf_mtl.noise.posterior import soft
from hf_mtl.noise.sources import source_report
from hf_mtl.tasks.votes import Votes


def as_votes(units, sources, labels):
    columns = (torch.as_tensor(np.asarray(column)) for column in (units, sources, labels))
    return Votes(*columns, [str(source) for source in range(max(sources) + 1)])


def crowd(accuracies, each, classes=4, rows=1500, shares=None, seed=0):
    random, accuracies = np.random.default_rng(seed), np.array(accuracies)
    truth, units = random.choice(classes, rows, p=shares), np.repeat(np.arange(rows), each)
    sources = random.random((rows, len(accuracies))).argsort(1)[:, :each].ravel()
    wrong = random.random(len(units)) > accuracies[sources]
    labels = (truth[units] + wrong * random.integers(1, classes, len(units))) % classes
    return as_votes(units, sources, labels), torch.from_numpy(truth)


def unknown(truth):
    return torch.full_like(truth, -1)


def accuracy(scores, truth):
    return (scores.argmax(1) == truth).float().mean().item()


def totals(votes, weights, rows, classes=4):
    return torch.zeros(rows, classes).index_put_((votes.units, votes.labels), weights.float(), accumulate=True)


@pytest.mark.parametrize("seed", range(3))
def test_it_is_as_good_as_weighing_by_the_true_accuracies(seed):
    true = torch.tensor([0.95, 0.8, 0.7, 0.5, 0.25, 0.25])
    votes, truth = crowd(true.tolist(), 3, seed=seed)
    best = accuracy(totals(votes, (3 * true / (1 - true)).log()[votes.sources], len(truth)), truth)
    majority = accuracy(totals(votes, torch.ones(len(votes.units)), len(truth)), truth)
    assert accuracy(class_posterior(votes, unknown(truth), 4), truth) > best - 0.015 > majority + 0.05


def test_thousands_of_annotators_with_a_few_votes_each_still_beat_the_majority():
    votes, truth = crowd([0.9, 0.9, 0.25] * 400, 3, rows=3000)
    majority = accuracy(totals(votes, torch.ones(len(votes.units)), len(truth)), truth)
    assert accuracy(class_posterior(votes, unknown(truth), 4), truth) > majority + 0.02


def test_a_lone_vote_is_kept_even_for_a_rare_class():
    votes, truth = crowd([0.9] * 5, 1, classes=2, shares=[0.95, 0.05])
    assert torch.equal(class_posterior(votes, unknown(truth), 2).argmax(1), votes.labels)


def test_annotators_whom_no_trusted_row_covers_keep_their_votes_for_a_rare_class():
    votes, truth = crowd([0.97] * 1000, 1, classes=2, rows=3000, shares=[0.9, 0.1])
    found = class_posterior(votes, torch.where(torch.arange(3000) < 100, truth, -1), 2)
    assert accuracy(found[truth == 1], truth[truth == 1]) > 0.85


def test_annotators_with_one_vote_each_are_not_copies_of_each_other():
    labels = np.tile([0, 0, 1, 1, 1, 0], 20)
    found = class_posterior(as_votes(np.arange(120) // 3, np.arange(120), labels), torch.full((40,), -1), 2)
    assert found.argmax(1).tolist() == [0, 1] * 20


def test_label_sets_that_nothing_contradicts_are_taken_as_they_are():
    said = torch.eye(4)
    assert torch.equal(label_set_posterior(as_votes(range(4), [0] * 4, said), torch.full((4, 4), torch.nan)), said)


def test_the_text_exposes_a_spammer_whom_nobody_overlaps():
    votes, truth = crowd([0.95, 0.95, 0.25], 1)
    found = class_posterior(votes, unknown(truth), 4, (3 * soft(truth, 4)).log_softmax(1)).amax(1)
    assert found[votes.sources == 2].mean() < 0.4 and found[votes.sources == 0].mean() > 0.85


def test_a_narrow_rule_beats_a_sweeping_one_and_its_copies():
    cast = [(row, rule, 0) for rule in range(3) for row in range(270)] + [(row, 3, 1) for row in range(30)]
    found = class_posterior(as_votes(*zip(*cast, strict=True)), torch.full((300,), -1), 3)
    assert found[:270].argmax(1).tolist() == [1] * 30 + [0] * 240
    assert not found[270:].any()


def test_trusted_rows_side_with_the_one_source_that_is_right():
    truth = torch.arange(400) % 2
    mistaken = torch.where(torch.arange(400) % 5 < 2, 1 - truth, truth)
    votes = as_votes(np.tile(np.arange(400), 3), np.repeat(np.arange(3), 400), torch.cat([truth, mistaken, mistaken]))
    assert accuracy(class_posterior(votes, unknown(truth), 2), truth) == pytest.approx(0.6)
    assert accuracy(class_posterior(votes, torch.where(torch.arange(400) < 60, truth, -1), 2), truth) == 1


def test_label_sets_are_recovered_from_annotators_who_miss_labels():
    generator = torch.Generator().manual_seed(0)
    truth = (torch.rand(400, 5, generator=generator) < 0.3).float()
    said = torch.cat([truth * (torch.rand(400, 5, generator=generator) < recall) for recall in (0.9, 0.5, 0.5)])
    votes = as_votes(np.tile(np.arange(400), 3), np.repeat(np.arange(3), 400), said)
    found = label_set_posterior(votes, torch.full((401, 5), torch.nan))
    majority = said.view(3, 400, 5).mean(0).round()
    assert (found[:400].round() != truth).sum() < (majority != truth).sum() / 2
    assert found[400].isnan().all()


def test_the_report_is_near_each_sources_true_accuracy():
    true = [0.95, 0.8, 0.7, 0.3]
    votes, truth = crowd(true, 3)
    rows = np.arange(len(truth))
    labels = Labels(truth * 0, truth[:0], rows * 0 + 1, rows, rows[:0], rows * 0 - 1, 4, votes=votes)
    for found, expected in zip(source_report(labels, None, "abcd").values(), true, strict=True):
        assert found["accuracy"] == pytest.approx(expected, abs=0.05)
        assert found["accuracy_by_class"] == pytest.approx(dict.fromkeys("abcd", expected), abs=0.1)
        assert found["coverage"] == found["votes"] / len(truth) == pytest.approx(0.75, abs=0.03)
