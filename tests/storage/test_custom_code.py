"""A backbone of another class than its config's is never loaded as the stock one."""

import json

import pytest
import torch
from transformers import BertModel

import hf_mtl
from hf_mtl import MultiTaskModel, UserError
from hf_mtl.cli import main
from tests import custom_code, toys

TEXTS = ["a good cat", "the bad dog runs"]
SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("noted", [True, False], ids=["noted", "as-in-0.2.0"])
def test_its_code_runs_only_on_request(tmp_path, noted):
    run = tmp_path / "run"
    trainer = custom_code.trainer(tmp_path / "base", run)
    trainer.train()
    trainer.save_model()
    if not noted:
        manifest = json.loads((run / "hf_mtl.json").read_text())
        del manifest["has_code"]
        (run / "hf_mtl.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="trust_remote_code"):
        hf_mtl.pipeline(run)
    pipe = hf_mtl.pipeline(run, trust_remote_code=True)
    assert type(pipe.model.backbone).__name__ == "Negated" and pipe(TEXTS) == hf_mtl.pipeline(trainer.model)(TEXTS)


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_commands_run_its_code_only_on_request(tmp_path, rows, capsys, command):
    custom_code.trainer(tmp_path / "base", tmp_path / "run").save_model()
    output = ["--output", str(tmp_path / "out.csv")] if command == "predict" else []
    words = [command, str(tmp_path / "run"), str(rows), *output]
    assert main(words) == 2 and "--trust_remote_code" in capsys.readouterr().err
    assert main([*words, "--trust_remote_code"]) == 0


def test_it_resumes_and_trains_on(tmp_path):
    unbroken = custom_code.trainer(tmp_path / "base", tmp_path / "run", **SAVING)
    unbroken.train()
    resumed = custom_code.trainer(tmp_path / "base", tmp_path / "run", **SAVING)
    resumed.train(str(tmp_path / "run" / "checkpoint-2"))
    assert torch.equal(toys.weights(resumed.model), toys.weights(unbroken.model))
    options = {"model": str(tmp_path / "run" / "checkpoint-3"), "model_init_kwargs": {"trust_remote_code": True}}
    toys.trainer(tmp_path / "more", toys.four_tasks()[:2], **options).save_model()
    drop = ["drop", str(tmp_path / "more"), "--task", "tags", "--output", str(tmp_path / "less")]
    assert main(drop) == 2 and main([*drop, "--trust_remote_code"]) == 0
    assert hf_mtl.pipeline(tmp_path / "less", trust_remote_code=True)(TEXTS) == hf_mtl.pipeline(unbroken.model)(TEXTS)


@pytest.mark.parametrize("trusted", [False, True])
def test_code_that_training_did_not_use_is_not_asked_for(tmp_path, trusted):
    custom_code.trainer(tmp_path / "base", tmp_path / "run", trusted=False).save_model()
    assert type(MultiTaskModel.from_pretrained(tmp_path / "run", trust_remote_code=trusted).backbone) is BertModel


def test_a_class_that_could_not_be_saved_is_asked_for(tmp_path):
    class Mine(BertModel):
        pass

    toys.trainer(tmp_path, toys.four_tasks()[:1], model=Mine(toys.config())).save_model()
    with pytest.raises(UserError, match="is a Mine"):
        MultiTaskModel.from_pretrained(tmp_path)
