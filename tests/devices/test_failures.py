"""Signals, deaths and full disks, in real processes."""

import os
import resource
import signal

import pytest
import torch

from benchmarks import ranks
from hf_mtl import MultiTaskModel, UserError
from tests import toys
from tests.devices import scenarios
from tests.devices.scenarios import LAYOUTS
from tests.devices.simulating import After


def train(folder, layout, trouble=None, resume=False, settings=None):
    """`trouble` strikes the last rank at the end of step 2."""
    trainer = scenarios.build(folder, LAYOUTS[layout], dropout=0.1, **scenarios.MOVING | (settings or {}))
    if trouble and trainer.args.process_index == trainer.args.world_size - 1:
        trainer.add_callback(After(2, trouble))
    trainer.train(resume)
    trainer.save_model()


def terminate(control):
    os.kill(os.getpid(), signal.SIGTERM)


def die(control):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(control):
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))  # room for the weights, but not for the optimiser


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folders = {layout: tmp_path_factory.mktemp(layout) for layout in ("one", "ddp")}
    for layout, folder in folders.items():
        ranks.launch(LAYOUTS[layout].ranks, train, folder, layout)
    return {layout: toys.weights(MultiTaskModel.from_pretrained(folder)) for layout, folder in folders.items()}


EACH_STEP = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


@pytest.mark.parametrize(
    ("layout", "trouble", "settings", "statuses", "left"),
    [
        ("one", terminate, {"save_only_model": True}, [143], "checkpoint-2"),
        ("one", terminate, EACH_STEP, [143], "checkpoint-2"),
        ("ddp", terminate, {}, [143, 143], "checkpoint-2"),
        ("ddp", die, EACH_STEP, [1, -signal.SIGKILL], "checkpoint-1"),
        ("one", fill_disk, EACH_STEP, [1], "checkpoint-1"),
    ],
    ids=["sigterm", "sigterm-after-a-save", "sigterm-on-one-rank", "death-of-one-rank", "full-disk"],
)
def test_trouble_ends_every_rank_and_the_run_resumes(tmp_path, unbroken, layout, trouble, settings, statuses, left):
    size = LAYOUTS[layout].ranks
    assert ranks.finish(ranks.start(size, train, tmp_path, layout, trouble, False, settings)) == statuses
    assert os.listdir(tmp_path) == [left]
    ranks.launch(size, train, tmp_path, layout, None, True)
    assert torch.equal(toys.weights(MultiTaskModel.from_pretrained(tmp_path)), unbroken[layout])


def refused_alike(folder):
    """Only the rank that tokenises sees the row."""
    rows = toys.sentences().map(lambda row, n: {"tags": row["tags"] + ["O"] * (n == 7)}, with_indices=True)
    trainer = scenarios.build(folder, LAYOUTS["ddp"])
    with pytest.raises(UserError, match="tags"):
        trainer.evaluate({"tags": rows})
    with pytest.raises(UserError, match="holds no complete checkpoint"):
        trainer.train(resume_from_checkpoint=True)


def test_a_mistake_is_raised_on_every_rank(tmp_path):
    assert ranks.finish(ranks.start(2, refused_alike, tmp_path)) == [0, 0]
