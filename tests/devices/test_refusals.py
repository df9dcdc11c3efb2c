"""What cannot work is refused before the first step, and nothing trains differently in silence."""

import pytest
import torch
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

from hf_mtl import MultiTaskTrainer, UserError
from hf_mtl.training.devices import check_devices
from tests import toys


def fsdp(**options):
    return {"distributed_type": DistributedType.FSDP, "fsdp_plugin": FullyShardedDataParallelPlugin(**options)}


@pytest.mark.parametrize(
    ("launched", "remedy"),
    [
        (lambda: {"distributed_type": DistributedType.DEEPSPEED}, "DDP or FSDP2"),
        (lambda: {"distributed_type": DistributedType.MEGATRON_LM}, "DDP or FSDP2"),
        (lambda: {"parallelism_config": object()}, "Only data parallelism"),
        (lambda: fsdp(fsdp_version=1), "fsdp_version to 2"),
        (lambda: fsdp(fsdp_version=2, cpu_offload=True), "offloading off"),
        (lambda: fsdp(fsdp_version=2, ignored_modules="heads"), "Leave ignored_modules out"),
    ],
)
def test_launches_that_cannot_work(tmp_path, monkeypatch, launched, remedy):
    trainer = toys.trainer(tmp_path)
    with monkeypatch.context() as patch:
        settings = launched()
        for name, value in settings.items():
            patch.setattr(trainer.accelerator.state, name, value, raising=False)
        trainer.is_fsdp_enabled = "fsdp_plugin" in settings
        with pytest.raises(UserError, match=remedy):
            check_devices(trainer.model, trainer.accelerator, is_model_parallel=trainer.is_model_parallel)


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [("deepspeed", "zero3.json", "use DDP or FSDP2"), ("parallelism_config", "tp", "only data parallelism")],
)
def test_settings_that_cannot_work(tmp_path, name, value, remedy):
    args = toys.arguments(tmp_path)
    setattr(args, name, value)  # the constructor would ask for the library first
    with pytest.raises(UserError, match=remedy):
        MultiTaskTrainer(toys.backbone(), args)


def test_reentrant_checkpointing(tmp_path):
    with pytest.raises(UserError, match="use_reentrant=False"):
        toys.trainer(tmp_path, activation_checkpointing=True, activation_checkpointing_kwargs={"use_reentrant": True})


def test_processes_that_did_not_connect(tmp_path, monkeypatch):
    trainer = toys.trainer(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="use_cpu"):
        check_devices(trainer.model, trainer.accelerator, is_model_parallel=trainer.is_model_parallel)


def test_several_gpus_without_a_launcher_train_as_one(tmp_path, caplog):
    tasks, args = toys.four_tasks(), toys.arguments(tmp_path / "four")
    args._n_gpu = 4
    data = {"train_dataset": toys.datasets(tasks), "processing_class": toys.tokenizer(), "tasks": tasks}
    four = MultiTaskTrainer(toys.backbone(), args, **data)
    four.train()
    one = toys.trainer(tmp_path / "one")
    one.train()
    assert "one of 4 GPUs" in caplog.text
    assert torch.equal(toys.weights(four.model), toys.weights(one.model))
