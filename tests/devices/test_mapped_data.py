"""Data on disk stays on disk."""

import torch
from datasets import concatenate_datasets, load_from_disk

from hf_mtl import Task
from tests import toys
from tests.devices.scenarios import mapped


def test_arrow_files_and_their_tokens_are_mapped_not_copied(tmp_path):
    rows, tasks = concatenate_datasets([toys.sentences(500)] * 10), [Task("mood", text="text", label="mood")]
    rows.save_to_disk(tmp_path / "data")
    weights = {}
    for name, data in (("disk", load_from_disk(tmp_path / "data")), ("memory", rows)):
        trainer = toys.trainer(tmp_path / name, tasks, data)
        trainer.train()
        weights[name] = toys.weights(trainer.model)
        assert len(mapped(tmp_path / name)) == (name == "disk")
    assert torch.equal(weights["disk"], weights["memory"])
    assert not list((tmp_path / "disk").iterdir())
