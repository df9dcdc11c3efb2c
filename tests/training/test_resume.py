"""Resuming in one process. tests/devices/ covers several, and signals."""

import random

import numpy as np
import pytest
import torch
from transformers import DataCollatorWithPadding

from hf_mtl import UserError
from tests import toys
from tests.devices import scenarios
from tests.devices.simulating import After, save_and_stop, with_scaler

ONE = scenarios.LAYOUTS["one"]


@pytest.mark.parametrize("name", scenarios.METHODS)
@pytest.mark.every_third
def test_every_method_resumes_bit_exactly(tmp_path, name):
    found = scenarios.resumed(tmp_path, ONE, **scenarios.METHODS[name])
    assert torch.equal(found["weights"], found["unbroken"]["weights"])
    assert found["log"] == found["unbroken"]["log"]


@pytest.mark.parametrize("name", scenarios.STAGED)
def test_a_run_with_stages_resumes_in_each_of_them(tmp_path, name):
    found = scenarios.resumed_in_stages(tmp_path, ONE, 2, **scenarios.STAGED[name])
    assert len(found["resumed"]) > 1
    assert [step for step, weights in found["resumed"].items() if not torch.equal(weights, found["weights"])] == []


def scaled(folder, layout, **settings):
    trainer = with_scaler(scenarios.build(folder, layout, **settings), 4.0, half=True)
    trainer.accelerator.scaler.set_growth_interval(3)
    return trainer


def masking_at_random(folder, layout, **settings):
    def collate(rows):
        batch = DataCollatorWithPadding(toys.tokenizer())(rows)
        chance = (random.random() + np.random.random()) / 4
        batch["input_ids"][torch.rand(batch["input_ids"].shape) < chance] = toys.VOCABULARY.index("[MASK]")
        return batch

    return scenarios.build(folder, layout, given={"data_collator": {"mood": collate}}, **settings)


@pytest.mark.parametrize("stop", [3, 4], ids=["between-epochs", "within-an-epoch"])
@pytest.mark.parametrize("builder", [scaled, masking_at_random])
def test_the_scaler_and_global_random_state_resume(tmp_path, builder, stop):
    found = scenarios.resumed(tmp_path, ONE, builder, stop)
    assert torch.equal(found["weights"], found["unbroken"]["weights"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    toys.trainer(folder, given={"callbacks": [After(2, save_and_stop)]}).train()
    return str(folder / "checkpoint-2")


def relabelled():
    data = toys.datasets(toys.four_tasks())
    data["mood"] = data["mood"].map(lambda row, n: {"mood": "good" if n == 4 else row["mood"]}, with_indices=True)
    return data


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        (lambda: {"train": relabelled()}, "the data of task 'mood' was 48 rows"),
        (lambda: {"train": toys.datasets(toys.four_tasks(), 50)}, "is now 50 rows"),
        (lambda: {"tasks": toys.four_tasks()[:3]}, "the list of tasks was"),
        (lambda: {"tasks": toys.four_tasks(["size"])}, "`role` of task 'size' was primary and is now auxiliary"),
        (lambda: {"gradient_method": "mgda"}, "gradient_method was sum and is now mgda"),
        (lambda: {"seed": 1}, "seed was 42 and is now 1"),
        (lambda: {"given": {"peft_config": scenarios.LORA}}, "the number of trainable parameters was"),
        (lambda: {"per_device_train_batch_size": 5}, "batch_size=4 with gradient_accumulation_steps=2 fits"),
    ],
)
def test_a_change_is_named(tmp_path, checkpoint, changed, named):
    with pytest.raises(UserError, match=named):
        toys.trainer(tmp_path, **changed()).train(checkpoint)


@pytest.mark.parametrize("damage", ["complete.json", "optimizer.pt"])
def test_an_incomplete_checkpoint_is_passed_over_and_replaced(tmp_path, caplog, damage):
    settings = {"save_strategy": "steps", "save_steps": 1}
    unbroken = toys.trainer(tmp_path, **settings)
    unbroken.train()
    (tmp_path / "checkpoint-3" / damage).write_bytes(b"")
    again = toys.trainer(tmp_path, resume_from_checkpoint=True, **settings)
    with pytest.raises(UserError, match="is not a complete checkpoint"):
        again.train(str(tmp_path / "checkpoint-3"))
    with caplog.at_level("INFO", "hf_mtl"):
        again.train()
    assert f"Resuming from {tmp_path / 'checkpoint-2'}" in caplog.text
    assert torch.equal(toys.weights(again.model), toys.weights(unbroken.model))
    assert (tmp_path / "checkpoint-3" / damage).read_bytes()


def test_a_finished_run_takes_no_further_step(tmp_path):
    first = toys.trainer(tmp_path, save_strategy="steps", lr_scheduler_type="constant")
    first.train()
    again = toys.trainer(tmp_path, lr_scheduler_type="constant")
    assert again.train(True).global_step == 3
    assert torch.equal(toys.weights(again.model), toys.weights(first.model))


def test_a_checkpoint_of_weights_alone_is_refused(tmp_path):
    toys.trainer(tmp_path, save_strategy="steps", save_only_model=True).train()
    with pytest.raises(UserError, match="save_only_model"):
        toys.trainer(tmp_path).train(True)
