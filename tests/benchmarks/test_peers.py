"""The comparison is like for like: from the same weights, each peer makes our updates."""

import pytest
import torch

from benchmarks.contenders import build
from benchmarks.peers import PEERS
from benchmarks.workload import TaskRows, Workload
from tests import toys


@pytest.fixture(scope="module")
def workload(tiny_bert):
    def task(number, label, labels, *columns):
        rows = toys.sentences(12, seed=number).rename_columns({label: "label", "other": "text_pair"})
        return TaskRows(f"task{number}", rows.select_columns(["text", "label", *columns]), labels)

    tasks = [
        task(0, "mood", toys.MOODS),
        task(1, "size", None, "text_pair"),
        task(2, "mood", toys.MOODS[::-1], "text_pair"),
        task(3, "mood", toys.MOODS),
    ]
    return Workload(tiny_bert, tasks, steps=3, batch_size=4, max_length=12)


def update(name, workload, folder):
    # Adam would magnify the rounding of gradients that are zero, and hide a wrong scale.
    trainer = build(name, workload, {**workload.arguments(str(folder)), "optim": "sgd", "learning_rate": 0.1})
    generator = torch.Generator().manual_seed(0)
    for parameter in trainer.model.heads.parameters():
        torch.nn.init.normal_(parameter, std=0.2, generator=generator)
    before = toys.weights(trainer.model)
    trainer.train()
    return toys.weights(trainer.model) - before


@pytest.fixture(scope="module")
def ours(workload, tmp_path_factory):
    return {name: update(name, workload, tmp_path_factory.mktemp(name)) for name in ("sum", "projection")}


@pytest.mark.parametrize("peer", [name for name in PEERS if not name.endswith("compiled")])
def test_a_peer_makes_our_updates(peer, ours, workload, tmp_path):
    expected = ours["sum" if peer.startswith("stock") else "projection"]
    tolerance = 1e-2 if peer.startswith("torchjd") else 1e-4  # TorchJD regularises the Gram matrix
    assert toys.relative_error(update(peer, workload, tmp_path), expected) < tolerance


def test_the_tasks_conflict_so_the_projection_is_exercised(ours, workload, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.peers.projection_multiples", lambda gram: 0 * gram[0, 1:])
    assert toys.relative_error(update("loop", workload, tmp_path), ours["projection"]) > 0.05


def test_onednn_can_be_turned_off(ours, workload, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    assert toys.relative_error(update("projection/all/no-onednn", workload, tmp_path), ours["projection"]) < 1e-4
    assert not torch.backends.mkldnn.enabled
