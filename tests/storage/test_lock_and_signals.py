"""One run owns a folder at a time, and Ctrl-C saves."""

import multiprocessing
import os
import signal

import pytest
import torch

from benchmarks import ranks
from hf_mtl import MultiTaskModel, MultiTaskTrainer, UserError
from hf_mtl.cli import main
from tests import projects, toys
from tests.devices.simulating import After
from tests.storage import scripts
from tests.storage.watching import contents


def train_until_killed(folder, base, pipe):
    trainer = scripts.trainer(folder, base, max_steps=2)
    trainer.add_callback(After(1, lambda control: (pipe.send("training"), pipe.recv())))
    trainer.train()


def train_and_save(folder, base):
    scripts.finish(scripts.trainer(folder, base, seed=5))


def test_a_living_run_keeps_others_out_and_a_killed_one_does_not(tmp_path, tiny_bert, train, finished, capsys):
    ours, theirs = multiprocessing.Pipe()
    (first,) = ranks.start(1, train_until_killed, tmp_path / "out", tiny_bert, theirs)
    try:
        assert ours.poll(ranks.PATIENCE)
        recipe = projects.write(tmp_path, tiny_bert, {"mood": {}, "tags": {}})
        assert train(tmp_path / "out") == train(tmp_path / "out", "--overwrite_output_dir") == 2
        assert main(["compare", str(recipe)]) == main(["group", str(recipe), "--budget", "1"]) == 2
        assert capsys.readouterr().err.count("Another run is writing") == 4
        with pytest.raises(UserError, match="Another run is writing"):
            MultiTaskModel.from_pretrained(finished).save_pretrained(tmp_path / "out")
    finally:
        first.kill()
        first.join()
    assert train(tmp_path / "out") == 0
    assert contents(tmp_path / "out", hidden=True) == contents(tmp_path / "out")


def test_a_model_that_another_run_saved_meanwhile_stays(tmp_path, tiny_bert):
    trainer = scripts.trainer(tmp_path, tiny_bert)
    trainer.train()
    ranks.launch(1, train_and_save, tmp_path, tiny_bert)
    theirs = contents(tmp_path)
    with pytest.raises(UserError, match="meanwhile"):
        trainer.save_model()
    assert contents(tmp_path) == theirs


def press(monkeypatch, method, times=1):
    """Ctrl-C, as that method of the trainer is first called."""
    real = getattr(MultiTaskTrainer, method)

    def pressing(*args, **kwargs):
        monkeypatch.setattr(MultiTaskTrainer, method, real)
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return real(*args, **kwargs)

    monkeypatch.setattr(MultiTaskTrainer, method, pressing)


def test_ctrl_c_saves_and_its_advice_finishes_the_run(tmp_path, train, finished, monkeypatch, capsys):
    handler = signal.getsignal(signal.SIGINT)
    press(monkeypatch, "training_step")
    with pytest.raises(SystemExit, match="130"):
        train(tmp_path, "--save_strategy", "no")
    assert os.listdir(tmp_path) == ["checkpoint-1"] and "--resume_from_checkpoint true" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler
    assert train(tmp_path, "--save_strategy", "no", "--resume_from_checkpoint", "true") == 0
    assert (tmp_path / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


def test_a_second_ctrl_c_stops_at_once(tmp_path, train, monkeypatch):
    press(monkeypatch, "training_step", times=2)
    assert train(tmp_path) == 130
    assert os.listdir(tmp_path) == []


def test_ctrl_c_after_the_last_step_loses_nothing(tmp_path, tiny_bert, train, finished, monkeypatch):
    press(monkeypatch, "save_model")
    with pytest.raises(SystemExit, match="130"):
        train(tmp_path / "command", "--save_strategy", "no")
    assert contents(tmp_path / "command")["model.safetensors"] == contents(finished)["model.safetensors"]

    trainer = scripts.trainer(tmp_path / "script", tiny_bert)
    press(monkeypatch, "log")  # of the summary
    with pytest.raises(SystemExit, match="130"):
        trainer.train()
    saved = MultiTaskModel.from_pretrained(tmp_path / "script" / "checkpoint-1")
    assert torch.equal(toys.weights(saved), toys.weights(trainer.model))


def test_ctrl_c_ends_a_comparison_at_once(tmp_path, tiny_bert, monkeypatch, capsys):
    press(monkeypatch, "training_step")
    assert main(["compare", str(projects.write(tmp_path, tiny_bert, {"mood": {}}))]) == 130
    assert contents(tmp_path / "out", hidden=True) == {} and "resume" not in capsys.readouterr().err
